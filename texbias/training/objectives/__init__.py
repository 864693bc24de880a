"""What a training step does. An objective owns its modules, its optimisers and its number of views."""

import copy

from torch import nn

from texbias.config.components import Component, import_component
from texbias.config.objectives import BUILTIN_OBJECTIVES
from texbias.errors import InputError
from texbias.training.objectives.base import Objective
from texbias.training.objectives.loss_function import LossFunctionObjective


def create_objective(component: Component) -> Objective:
    """`component` is a built-in name, an `Objective` subclass, or `f(logits, targets, **arguments)`."""
    if spec := BUILTIN_OBJECTIVES.get(component.name):
        objective = Component(spec.class_name, **dict(component.arguments)).bind("objective")()
        objective.uses_labels = spec.uses_labels
        return objective
    if not component.is_class:
        loss_function = component.bind("objective", "logits", "targets")
        module = import_component(component.name)
        # Each run trains its own copy of a module's parameters.
        return LossFunctionObjective(
            copy.deepcopy(module) if isinstance(module, nn.Module) else loss_function
        )
    if isinstance(instance := component.bind("objective")(), Objective):
        return instance
    if not callable(instance):
        raise InputError(
            f"The objective {component.name} must subclass texbias.Objective, or be a loss function."
        )
    return LossFunctionObjective(instance)
