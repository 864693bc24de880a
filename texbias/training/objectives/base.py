"""The base class of every objective, built-in or the user's.

A built-in step must be fit for capture as a CUDA graph: it never waits for the device or branches on data.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from texbias.config.components import is_user_component
from texbias.config.recipe import Recipe
from texbias.data.loading.augment import AreaBound, Normaliser
from texbias.errors import InputError
from texbias.models.readout import set_training_mode
from texbias.training.augmentation import describe_value
from texbias.training.optimiser import Optimiser, OptimiserOptions
from texbias.training.parameter_groups import compute_layer_depths
from texbias.training.replica import Replica
from texbias.training.step_config import StepConfig
from texbias.training.torch_optimiser import TorchOptimiser

LossFunction = Callable[[Tensor, Tensor], Tensor]


def list_model_tensors(model: nn.Module) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]


@torch.no_grad()
def copy_tensors(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    """Copy in place, because a captured graph holds the addresses of `tensors`."""
    for tensor, value in zip(tensors, values, strict=True):
        tensor.copy_(value)


class Objective:
    """A subclass defines `compute_loss`, and takes its own arguments, if any, in `__init__`."""

    uses_labels = True  # if not, the model's outputs are no classes, and it has no shape bias
    view_count = 1  # the crops of each image that a step gets, next to each other
    pass_count = 1  # the forward passes of the model for each image
    relative_cost = 1  # the duration of a pass, as a multiple of the model's own, for the progress bar
    accepts_soft_targets = False  # if so, mixup and label smoothing give it probabilities (N, outputs)
    grey_probability = 0.0  # that a crop is converted to greyscale
    is_contrastive = False  # if so, its loss depends on the number of images in a part
    replica: Replica | None = None  # set during a run with several ranks

    def compute_loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """Return a scalar, from normalised images (N, 3, height, width) and their class indices (N,)."""
        raise NotImplementedError("it does not define compute_loss(self, inputs, targets)")

    def compute_outputs(self, inputs: Tensor) -> Tensor:
        """Run the model in the run's precision, and return float32."""
        with self._use_autocast(inputs):
            return self._forward(inputs).float()

    def get_area_range(self, recipe: Recipe) -> tuple[AreaBound, AreaBound]:
        """Return the least and the greatest fraction of an image's area that a random crop takes."""
        return recipe.min_area, 1

    def set_normaliser(self, normalise: Normaliser) -> None:
        """Receive the normalisation of the run's inputs, before its first step."""

    def augment_views(self, inputs: Tensor, seed: int, step: int) -> Tensor:
        """Apply the objective's own augmentation to a whole batch, after the recipe's and outside `step`."""
        return inputs

    def get_output_count(self, step_config: StepConfig) -> int:
        return step_config.output_count

    def build_modules(self, step_config: StepConfig) -> nn.ModuleDict:
        """Build every module that trains. `model` is the network that is scored and kept."""
        return nn.ModuleDict({"model": step_config.build_network(self.get_output_count(step_config))})

    def create_validation_task(self, pixels: Tensor) -> tuple[Tensor, Tensor] | None:
        """Return the uint8 inputs and the targets of `task_accuracy`, or None for the dataset's labels."""
        return None

    def validate_recipe(self, recipe: Recipe) -> None:
        """Raise `InputError` if this objective cannot train `recipe`."""
        if recipe.beta2 != Recipe.beta2 and is_user_component(recipe.optimiser):
            raise InputError(
                f"beta2={recipe.beta2} has no effect on optimiser={recipe.optimiser}. "
                "Set the optimiser's own arguments as optimiser.NAME."
            )
        if self.uses_labels:
            return
        if recipe.readout != "none":
            raise InputError(
                f"A readout is supervised. To put it on such a backbone, "
                f"set init.objective={recipe.objective}."
            )
        if recipe.keep == "best" and type(self).create_validation_task is Objective.create_validation_task:
            raise InputError(
                f"objective={recipe.objective} has no accuracy by which to keep the best checkpoint."
            )

    def attach(
        self,
        modules: nn.ModuleDict,
        step_config: StepConfig,
        precision: torch.dtype,
        forward: Callable[[Tensor], Tensor],
        optimiser_type: type[Optimiser] = Optimiser,
    ) -> None:
        """`forward` is the model in training mode. It and `optimiser_type` may be faster equivalents."""
        self.module_dict, self.model, self.step_config = modules, modules["model"], step_config
        self._precision, self._forward = precision, forward
        component = step_config.get_component("optimiser")
        depths = compute_layer_depths(self.model, step_config.arch) if step_config.has_layer_decay else {}
        options = OptimiserOptions(step_config.has_custom_beta2, step_config.clips_gradients, depths)
        self.optimisers: dict[Optimiser | TorchOptimiser, float] = {}
        for module, multiplier in self._get_lr_multipliers().items():
            if component.is_user_defined:
                self.optimisers[TorchOptimiser(module, component, depths)] = multiplier
            else:
                self.optimisers[optimiser_type(module, component.name, options)] = multiplier

    def _get_lr_multipliers(self) -> dict[nn.Module, float]:
        """Return the modules that have an optimiser each, with their multiple of the recipe's `lr`."""
        return {self.module_dict: 1.0}

    def step(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """Update the modules, and return the loss without waiting for the device."""
        return self._update_parameters(self.compute_loss, inputs, targets, list(self.optimisers))

    def list_batch_means(self) -> list[Tensor]:
        """Return the buffers in which `compute_loss` accumulates a mean over its rank's images.

        They are averaged over the ranks with the gradients. A subclass with its own `step` must override
        this to allow `gpus` above 1.
        """
        return []

    def _update_parameters(
        self,
        compute_loss: LossFunction,
        inputs: Tensor,
        targets: Tensor,
        optimisers: list[Optimiser | TorchOptimiser],
    ) -> Tensor:
        """Take one update, from the mean gradient over the batch's parts."""
        part_size, losses = self.step_config.part_size * self.view_count, []
        parameters = [parameter for optimiser in optimisers for parameter in optimiser.parameters]
        if self.replica:
            self.replica.record_statistics()
        for part_inputs, part_targets in zip(inputs.split(part_size), targets.split(part_size), strict=True):
            loss = compute_loss(part_inputs, part_targets)
            if not isinstance(loss, Tensor) or loss.ndim:
                raise InputError(
                    f"The objective {self.step_config.objective} must return its loss as a tensor "
                    f"of shape (), and returned {describe_value(loss)}."
                )
            if len(part_inputs) < len(inputs):
                loss = loss * (len(part_inputs) / len(inputs))
            loss.backward(inputs=parameters)
            losses.append(loss.detach())
        loss = sum(losses[1:], losses[0])
        if self.replica:
            self.replica.synchronise(parameters, [loss, *self.list_batch_means()])
        for optimiser in optimisers:
            optimiser.step()
        return loss

    def _use_autocast(self, inputs: Tensor) -> AbstractContextManager[object]:
        if self._precision == torch.float32:
            return nullcontext()
        # Autocast's cache of weights would be stale when a graph is replayed.
        return torch.autocast(inputs.device.type, torch.bfloat16, cache_enabled=False)

    def set_learning_rate(self, rate: float) -> None:
        for optimiser, multiplier in self.optimisers.items():
            optimiser.set_learning_rate(rate * multiplier)

    def reset(self, initial_modules: nn.ModuleDict, recipe: Recipe) -> None:
        self.replica = None
        self.module_dict.zero_grad()  # a rank's previous run may have been stopped within a step
        copy_tensors(list_model_tensors(self.module_dict), list_model_tensors(initial_modules))
        for optimiser in self.optimisers:
            optimiser.reset(recipe)
        set_training_mode(self.model)

    def get_state_tensors(self) -> list[Tensor]:
        """Return every tensor that training changes, without copying it."""
        optimiser_state = (
            tensor for optimiser in self.optimisers for tensor in optimiser.get_state_tensors()
        )
        return [*list_model_tensors(self.module_dict), *optimiser_state]
