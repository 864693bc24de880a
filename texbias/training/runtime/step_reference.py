"""One training step in plain torch, against which a faster step of the same network is checked."""

import torch
from torch import Tensor, nn

from texbias.config.recipe import Recipe
from texbias.training.kernels.selection import MismatchError, synchronize
from texbias.training.objectives.base import copy_tensors, list_model_tensors
from texbias.training.runtime.slots import ExecutionSlot

# The tolerance, as a multiple of the plain step's rounding error.
_ERROR_FACTOR = 4


class StepReference:
    """Compares the loss and the change in each weight, running statistic and optimiser tensor.

    A deep network amplifies rounding errors, so no fixed tolerance fits. Each tensor's tolerance is derived
    from how far the plain step moves when its weights are perturbed by one rounding error.
    """

    def __init__(
        self, plain_slot: ExecutionSlot, batch: tuple[Tensor, Tensor], precision: torch.dtype
    ) -> None:
        modules, self._batch = plain_slot.objective.module_dict, batch
        _condition_weights(modules)
        self._initial_tensors = [tensor.detach().clone() for tensor in list_model_tensors(modules)]
        self._expected_changes = self._compute_changes(plain_slot, self._initial_tensors)
        # The lower bound covers convolution algorithms that lose more than one bit of float32.
        epsilon, generator = max(torch.finfo(precision).eps / 2, 1e-4), torch.Generator(batch[0].device)
        errors, weight_count = [], len(list(modules.parameters()))
        for seed in range(2):
            perturbed = [tensor.clone() for tensor in self._initial_tensors]
            generator.manual_seed(seed)
            for weight in perturbed[:weight_count]:
                weight *= torch.empty_like(weight).uniform_(1 - epsilon, 1 + epsilon, generator=generator)
            errors.append(self._compute_errors(self._compute_changes(plain_slot, perturbed)))
        stored_tensors = [self._expected_changes[0], *plain_slot.objective.get_state_tensors()]
        storage_errors = 1e-7 * _compute_norms(stored_tensors)
        step_errors = torch.maximum(*errors) + epsilon * _compute_norms(self._expected_changes)
        self._tolerances = _ERROR_FACTOR * (step_errors + storage_errors)

    def verify(self, slot: ExecutionSlot) -> None:
        """Raise `MismatchError` unless the step of `slot` matches the plain one. Overwrites its weights."""
        errors = self._compute_errors(self._compute_changes(slot, self._initial_tensors))
        if len(mismatches := (~(errors <= self._tolerances)).nonzero()):
            index = int(mismatches[0])
            modules = slot.objective.module_dict
            names = ["the loss", *dict(modules.named_parameters()), *dict(modules.named_buffers())]
            name = names[index] if index < len(names) else "the optimiser state"
            raise MismatchError(
                f"{name} differs from plain torch's by {errors[index]:.3g}, "
                f"and the tolerance is {self._tolerances[index]:.3g}."
            )

    def _compute_changes(self, slot: ExecutionSlot, initial_tensors: list[Tensor]) -> list[Tensor]:
        device, objective = self._batch[0].device, slot.objective
        synchronize(device)
        with slot.use_stream():
            objective.reset(objective.module_dict, Recipe())
            copy_tensors(list_model_tensors(objective.module_dict), initial_tensors)
            objective.set_learning_rate(1e-3)
            slot.generator.manual_seed(0)  # for equal dropout masks
            changes = [-tensor.detach().float() for tensor in objective.get_state_tensors()]
            loss = slot.step(*self._batch)
            for change, tensor in zip(changes, objective.get_state_tensors(), strict=True):
                change += tensor.detach()
        synchronize(device)
        return [loss, *changes]

    def _compute_errors(self, changes: list[Tensor]) -> Tensor:
        pairs = zip(changes, self._expected_changes, strict=True)
        return torch.stack([(actual - expected).norm() for actual, expected in pairs])


def _compute_norms(tensors: list[Tensor]) -> Tensor:
    return torch.stack([tensor.detach().float().norm() for tensor in tensors])


def _condition_weights(modules: nn.ModuleDict) -> None:
    """Make the gradients well conditioned, with positive batch-norm biases that keep most ReLUs active.

    Random values also expose errors that initial values of 0 and 1 would hide: a zero head, as in ViT,
    passes no gradient back.
    """
    generator = torch.Generator().manual_seed(0)
    for parameter in modules.parameters():
        if not parameter.any():
            parameter.data.copy_(0.02 * torch.randn(parameter.shape, generator=generator))
    for module in modules.modules():
        if isinstance(module, nn.BatchNorm2d) and module.affine:
            for parameter, low in ((module.weight, 0.5), (module.bias, 1.0)):
                parameter.data.copy_(low + torch.rand(parameter.shape, generator=generator) / 2)
