"""Training-mode batch norm fused with the ReLU and residual add after it, to reduce memory traffic."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import triton
from torch import Tensor, nn

from texbias.training.kernels import norm_kernels as kernels
from texbias.training.kernels.check import verify_kernel

_TILE_SIZE = 4096  # elements
_PROGRAM_COUNT = 512  # for the partial sums: about four per multiprocessor of a large GPU


def supports_module(module: nn.Module) -> bool:
    return (
        type(module) is nn.BatchNorm2d
        and module.training
        and module.affine
        and module.track_running_stats
        and module.momentum is not None
        and module.num_features % 16 == 0
    )


def apply_batch_norm(
    x: Tensor, module: nn.BatchNorm2d, relu: bool, residual: Tensor | None = None
) -> tuple[Tensor, ...]:
    """Return `module(x)`, with a ReLU if `relu` is set, or `relu(module(x) + residual)`.

    The result is returned twice. With a residual, one is for the next block's branch and one for its skip
    connection: their gradients then arrive separately, and are added in a pass that reads them anyway.
    """
    return _FusedBatchNorm.apply(x, module.weight, module.bias, residual, module, relu)


class LaunchConfig:
    """The grids and tile shape that partition a channels-last tensor among kernel programs."""

    def __init__(self, x: Tensor, tile_size: int = _TILE_SIZE) -> None:
        channel_count = x.shape[1]
        column_count = math.gcd(channel_count, 128)
        self.row_count, tile_rows = x.numel() // channel_count, tile_size // column_count
        row_tiles, column_tiles = triton.cdiv(self.row_count, tile_rows), channel_count // column_count
        part_count = max(1, min(row_tiles, _PROGRAM_COUNT // column_tiles))
        self.sums_grid, self.sums_shape = (column_tiles, part_count), (part_count, 2, channel_count)
        self.apply_grid = (row_tiles * column_tiles,)
        self.tile_arguments = {"C": channel_count, "ROWS": tile_rows, "COLUMNS": column_count, "num_warps": 8}


def to_channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)


def allocate_output(x: Tensor, channel_count: int) -> Tensor:
    """Return an uninitialised channels-last tensor with the pixels of `x`."""
    return x.new_empty((len(x), *x.shape[2:], channel_count)).permute(0, 3, 1, 2)


def compute_batch_statistics(x: Tensor, module: nn.BatchNorm2d) -> Tensor:
    """Return the result of `compute_coefficients` for the batch `x`."""
    launch = LaunchConfig(x)
    sums = x.new_empty(launch.sums_shape, dtype=torch.float32)
    kernels.compute_forward_sums[launch.sums_grid](x, sums, launch.row_count, **launch.tile_arguments)
    return compute_coefficients(x[0, :, 0, 0], sums, launch.row_count, module)


def compute_coefficients(origin: Tensor, sums: Tensor, row_count: int, module: nn.BatchNorm2d) -> Tensor:
    """Return scale, shift, mean and 1 / std from sums of `x - origin`, and update the running statistics."""
    part_count, _, channel_count = sums.shape
    coefficients = sums.new_empty((4, channel_count))
    buffers = module.running_mean, module.running_var, module.num_batches_tracked
    kernels.compute_forward_coefficients[(channel_count // 8,)](
        *(origin, sums, module.weight, module.bias, *buffers, coefficients),
        *(row_count, part_count, module.eps, module.momentum),
        *(channel_count, triton.next_power_of_2(part_count)),
    )
    return coefficients


def collect_gradients(grads: Sequence[Tensor | None]) -> list[Tensor]:
    """Return the defined gradients of an output that was returned twice, as channels-last tensors."""
    return [to_channels_last(grad) for grad in grads if grad is not None]


def compute_gradient_sums(
    x: Tensor, y: Tensor | None, grads: list[Tensor], coefficients: Tensor, relu: bool
) -> tuple[Tensor, Tensor]:
    """Return the output gradient and its partial sums. With `y`, that is `sum(grads)` masked by `y > 0`."""
    launch, grad = LaunchConfig(x), grads[0] if y is None else torch.empty_like(x)
    sums = coefficients.new_empty(launch.sums_shape)
    kernels.compute_backward_sums[launch.sums_grid](
        *(x, x if y is None else y, grads[0], grads[-1], grad, coefficients, sums, launch.row_count),
        RELU=relu,
        RESIDUAL=y is not None,
        SKIP=len(grads) > 1,
        **launch.tile_arguments,
    )
    return grad, sums


def compute_gradient_coefficients(
    sums: Tensor, coefficients: Tensor, row_count: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the weight's gradient, the bias's gradient, and the slope and intercept of the input's."""
    part_count, _, channel_count = sums.shape
    weight_grad, bias_grad = coefficients.new_empty(channel_count), coefficients.new_empty(channel_count)
    outputs = weight_grad, bias_grad, coefficients.new_empty((2, channel_count))
    kernels.compute_backward_coefficients[(channel_count // 8,)](
        sums, coefficients, *outputs, row_count, part_count, channel_count, triton.next_power_of_2(part_count)
    )
    return outputs


def compute_gradients(
    x: Tensor, grad: Tensor, sums: Tensor, coefficients: Tensor, relu: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `x`, the weight and the bias. With `relu`, `grad` is masked first."""
    launch, x_grad = LaunchConfig(x), torch.empty_like(x)
    weight_grad, bias_grad, grad_coefficients = compute_gradient_coefficients(
        sums, coefficients, launch.row_count
    )
    kernels.apply_backward_coefficients[launch.apply_grid](
        x, grad, x_grad, coefficients, grad_coefficients, launch.row_count, RELU=relu, **launch.tile_arguments
    )
    return x_grad, weight_grad, bias_grad


def apply_coefficients(x: Tensor, coefficients: Tensor, relu: bool, residual: Tensor | None = None) -> Tensor:
    launch, y = LaunchConfig(x), torch.empty_like(x)
    kernels.apply_forward_coefficients[launch.apply_grid](
        *(x, x if residual is None else to_channels_last(residual), y, coefficients, launch.row_count),
        RELU=relu,
        RESIDUAL=residual is not None,
        **launch.tile_arguments,
    )
    return y


class _FusedBatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        residual: Tensor | None,
        module: nn.BatchNorm2d,
        relu: bool,
    ) -> tuple[Tensor, Tensor]:
        x = to_channels_last(x)
        coefficients = compute_batch_statistics(x, module)
        y = apply_coefficients(x, coefficients, relu, residual)
        context.set_materialize_grads(False)
        context.save_for_backward(x, None if residual is None else y, coefficients)
        context.relu = relu
        return y, y.detach()

    @staticmethod
    def backward(context: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        x, y, coefficients = context.saved_tensors
        grad, sums = compute_gradient_sums(x, y, collect_gradients(grads), coefficients, context.relu)
        x_grad, weight_grad, bias_grad = compute_gradients(
            x, grad, sums, coefficients, context.relu and y is None
        )
        return x_grad, weight_grad, bias_grad, None if y is None else grad, None, None


def verify_numerics(device: torch.device, precision: torch.dtype) -> None:
    """Raise `MismatchError` if any specialisation of the kernels disagrees with torch on this device."""
    verify = partial(verify_kernel, "batch-norm", device=device, precision=precision)
    shape = (3, 128, 5, 5)
    verify(
        lambda bn, x: apply_batch_norm(x, bn, False)[:1],
        lambda bn, x: bn(x),
        nn.BatchNorm2d(48),
        [(3, 48, 7, 7)],
    )
    verify(
        lambda bn, x: apply_batch_norm(x, bn, True)[:1],
        lambda bn, x: bn(x).relu(),
        nn.BatchNorm2d(128),
        [shape],
    )
    verify(
        lambda bn, x, skip: apply_batch_norm(x, bn, True, skip),
        lambda bn, x, skip: (bn(x) + skip).relu(),
        nn.BatchNorm2d(128),
        [shape, shape],
    )
