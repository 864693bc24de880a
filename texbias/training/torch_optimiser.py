"""Adapts a user's `torch.optim.Optimizer` to the interface of the built-in optimisers."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from texbias.config.components import Component
from texbias.config.fields import FIELDS
from texbias.config.recipe import Recipe
from texbias.errors import InputError
from texbias.training.parameter_groups import find_norm_parameters

# The recipe's fields decide these, so that `lr`, `lr_wd` and `momentum` mean the same with every optimiser.
_RECIPE_ARGUMENTS = ("lr", "weight_decay", "momentum")


class TorchOptimiser:
    """The component is `f(parameter_groups, lr, **arguments)`. Each group has its `weight_decay`."""

    def __init__(
        self, model: nn.Module, component: Component, layer_depths: Mapping[torch.Tensor, int]
    ) -> None:
        for name in dict(component.arguments).keys() & _RECIPE_ARGUMENTS:
            raise InputError(
                f"optimiser.{name} is not possible: set the field {name}, which {component.name} gets."
            )
        self.parameters: list[torch.Tensor] = [p for p in model.parameters() if p.requires_grad]
        self._norm_parameters, self._component = find_norm_parameters(model), component
        self._layer_depths = layer_depths
        self.reset(Recipe())

    def reset(self, recipe: Recipe) -> None:
        component, self._max_norm = self._component, recipe.grad_clip
        groups = self._create_groups(recipe)
        if "momentum" in component.get_parameters():
            component = Component(component, momentum=recipe.momentum)
        elif recipe.momentum != FIELDS["momentum"].default:
            raise InputError(
                f"momentum={recipe.momentum} has no effect: {component.name} has no such parameter."
            )
        self._optimiser = component.bind("optimiser", "parameter_groups", "lr")(groups, recipe.lr)
        if not isinstance(self._optimiser, torch.optim.Optimizer):
            raise InputError(
                f"The optimiser {component.name} must return a torch.optim.Optimizer, "
                f"and returned a {type(self._optimiser).__name__}."
            )
        # The schedule keeps any ratio that the component set between the groups' rates.
        self._rate_factors = [group["lr"] / recipe.lr for group in self._optimiser.param_groups]

    def _create_groups(self, recipe: Recipe) -> list[dict[str, Any]]:
        parameters_by_key = defaultdict(list)
        for p in self.parameters:
            parameters_by_key[p in self._norm_parameters, self._layer_depths.get(p, 0)].append(p)
        groups = []
        for (is_norm, depth), parameters in sorted(parameters_by_key.items()):
            decay = recipe.effective_weight_decay * (recipe.decay_norms or not is_norm)
            layer_rate = {"lr": recipe.lr * recipe.layer_decay**depth} if self._layer_depths else {}
            groups.append({"params": parameters, "weight_decay": decay} | layer_rate)
        return groups

    def set_learning_rate(self, rate: float) -> None:
        for group, factor in zip(self._optimiser.param_groups, self._rate_factors, strict=True):
            group["lr"] = rate * factor

    def step(self) -> None:
        if self._max_norm:
            nn.utils.clip_grad_norm_(self.parameters, self._max_norm)
        self._optimiser.step()
        for parameter in self.parameters:
            parameter.grad = None

    def get_state_tensors(self) -> list[torch.Tensor]:
        """Its state is created by the first step, so a checkpoint holds `state_dict` instead."""
        return []

    def state_dict(self) -> dict[str, Any]:
        return self._optimiser.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._optimiser.load_state_dict(state)
