"""The orthogonalised updates of Muon (Jordan et al. 2024), as in `torch.optim.Muon`."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

_COEFFICIENTS, _ITERATION_COUNT, _EPSILON = (3.4445, -4.7750, 2.0315), 5, 1e-7


def is_matrix(weight: Tensor) -> bool:
    """Whether `weight` mixes channels. A depthwise convolution's does not."""
    return weight.ndim > 1 and min(weight.shape[:2]) > 1


def orthogonalise_in_place(updates: Sequence[Tensor]) -> None:
    """Flatten each update to (outputs, inputs), orthogonalise it, and scale it to AdamW's typical size.

    Updates of one shape are a batch, so the number of launches does not grow with the network's depth.
    """
    groups = defaultdict(list)
    for update in updates:
        groups[update.shape].append(update)
    for shape, group in groups.items():
        matrices = torch.stack(group).flatten(2)
        result = _run_newton_schulz(matrices).float() * (0.2 * math.sqrt(max(matrices.shape[1:])))
        torch._foreach_copy_(group, result.unflatten(2, shape[1:]).unbind())


def _run_newton_schulz(matrices: Tensor) -> Tensor:
    if matrices.shape[1] > matrices.shape[2]:  # the Gram matrix of the transpose is smaller
        return _run_newton_schulz(matrices.mT).mT
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=_EPSILON)
    # Emulated bfloat16 is slower than float32.
    matrices = matrices.bfloat16() if matrices.is_cuda or torch.cpu._is_avx512_bf16_supported() else matrices
    linear, cubic, quintic = _COEFFICIENTS
    for _ in range(_ITERATION_COUNT):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=linear)
    return matrices
