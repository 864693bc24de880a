"""SGD in 5 passes over the parameters, where torch's foreach operations take 15.

torch's fused SGD does the same, but would make the weight decay and momentum constants of a CUDA graph.
"""

from collections import defaultdict

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from texbias.config.recipe import Recipe
from texbias.training.kernels.selection import MismatchError
from texbias.training.optimiser import Optimiser
from texbias.training.step_config import StepConfig

SUPPORTED_OPTIMISERS = ("sgd", "nesterov")

_TENSORS_PER_LAUNCH, _BLOCK_SIZE = 32, 2048


@triton.jit
def update_kernel(
    weights: tl.tuple,
    velocities: tl.tuple,
    gradients: tl.tuple,
    counts: tl.tuple,
    lr: tl.tensor,
    decay: tl.tensor,
    momentum: tl.tensor,
    NESTEROV: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # The programs cover the tensors consecutively. Find this program's tensor and its block within it.
    block = tl.program_id(0)
    weight, velocity, gradient, count = weights[0], velocities[0], gradients[0], counts[0]
    for i in tl.static_range(1, len(counts)):
        is_in_later_tensor = block * BLOCK >= count
        block = tl.where(is_in_later_tensor, block - (count + BLOCK - 1) // BLOCK, block)
        weight = tl.where(is_in_later_tensor, weights[i], weight)
        velocity = tl.where(is_in_later_tensor, velocities[i], velocity)
        gradient = tl.where(is_in_later_tensor, gradients[i], gradient)
        count = tl.where(is_in_later_tensor, counts[i], count)

    offsets = block * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < count
    old_weight = tl.load(weight + offsets, mask)
    decayed_gradient = tl.load(gradient + offsets, mask) + tl.load(decay) * old_weight
    step = tl.load(momentum) * tl.load(velocity + offsets, mask) + decayed_gradient
    tl.store(velocity + offsets, step, mask)
    if NESTEROV:
        step = tl.load(momentum) * step + decayed_gradient
    tl.store(weight + offsets, old_weight - tl.load(lr) * step, mask)


def is_supported(step_config: StepConfig) -> bool:
    """The kernel has one learning rate. Ranks select kernels separately, and must round updates alike."""
    is_implemented = step_config.optimiser in SUPPORTED_OPTIMISERS and not step_config.has_layer_decay
    return is_implemented and step_config.rank_count == 1


class FusedSGD(Optimiser):
    """Ignores strides: autograd gives each gradient the memory layout of its weight."""

    def _apply_gradients(self, gradients: dict[Tensor, Tensor]) -> None:
        groups = defaultdict(list)
        for weight in gradients:
            # Triton uses 16-byte loads only if every element count of a launch is a multiple of 16.
            groups[weight in self._norm_parameters, weight.numel() % 16 == 0].append(weight)
        for (is_norm, _), group in groups.items():
            for start in range(0, len(group), _TENSORS_PER_LAUNCH):
                weights = group[start : start + _TENSORS_PER_LAUNCH]
                counts = [weight.numel() for weight in weights]
                # Pad with empty entries. Otherwise Triton would compile a kernel for each tuple length.
                padding_count = _TENSORS_PER_LAUNCH - len(weights)
                weights += weights[:1] * padding_count
                update_kernel[(sum(triton.cdiv(count, _BLOCK_SIZE) for count in counts),)](
                    tuple(weights),
                    tuple(self._velocities[weight] for weight in weights),
                    tuple(gradients[weight] for weight in weights),
                    (*counts, *[0] * padding_count),
                    self.lr,
                    self._get_decay(is_norm),
                    self._momentum,
                    self._algorithm == "nesterov",
                    _BLOCK_SIZE,
                )


def verify_numerics(device: torch.device, precision: torch.dtype) -> None:
    """Raise `MismatchError` if the kernel disagrees with the plain optimiser on this device."""
    for algorithm in SUPPORTED_OPTIMISERS:
        _verify_algorithm(device, algorithm)


def _verify_algorithm(device: torch.device, algorithm: str) -> None:
    final_states = []
    for optimiser_type in (FusedSGD, Optimiser):
        generator = torch.Generator().manual_seed(0)
        layers = nn.Sequential(nn.Linear(80, 64), nn.BatchNorm1d(64), nn.Linear(64, 35), nn.Linear(35, 1))
        for weight in layers.parameters():
            weight.data = torch.randn(weight.shape, generator=generator)
        optimiser = optimiser_type(layers.to(device), algorithm)
        optimiser.reset(Recipe(weight_decay=0.3, momentum=0.8, decay_norms=False))
        optimiser.lr.fill_(0.1)
        for _ in range(2):
            for weight in layers.parameters():
                weight.grad = torch.randn(weight.shape, generator=generator).to(device)
            optimiser.step()
        tensors = [*layers.parameters(), *optimiser.get_state_tensors()]
        final_states.append(nn.utils.parameters_to_vector(tensors).detach())
    if not (error := float((final_states[0] - final_states[1]).abs().max())) < 1e-5:
        raise MismatchError(f"The update kernel differs from torch's by {error:.2g}.")
