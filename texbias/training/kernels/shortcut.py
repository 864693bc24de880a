"""A 1 × 1 convolution of stride 2 is an unstrided one on every second row and column, which `widen` fuses."""

from typing import Any

import torch
from torch import Tensor


def subsample(x: Tensor) -> Tensor:
    """Return `x[:, :, ::2, ::2]`. Unlike with indexing, the gradient is channels-last and is filled once."""
    return _Subsample.apply(x)


class _Subsample(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        context.shape = x.shape
        return x[:, :, ::2, ::2].clone(memory_format=torch.channels_last)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> Tensor:
        x_grad = torch.empty(
            context.shape, dtype=grad.dtype, device=grad.device, memory_format=torch.channels_last
        ).zero_()
        x_grad[:, :, ::2, ::2] = grad
        return x_grad
