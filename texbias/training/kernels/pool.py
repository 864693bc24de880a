"""The stem's batch norm, ReLU and 3 × 3 max-pool as one layer, which never stores the unpooled output."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from texbias.training.kernels import norm
from texbias.training.kernels.check import verify_kernel
from texbias.training.kernels.norm_kernels import (
    apply_relu,
    compute_input_gradient,
    get_program_tile,
    load_scale_and_shift,
)

_TILE_SIZE = 2048  # elements: fewer than batch norm's, since each needs several concurrent loads


def supports_module(pool: nn.Module) -> bool:
    if type(pool) is not nn.MaxPool2d:
        return False
    return (pool.kernel_size, pool.stride, pool.padding, pool.dilation, pool.ceil_mode) == (3, 2, 1, 1, False)


def apply_norm_relu_pool(x: Tensor, module: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    """Return `max_pool2d(relu(module(x)), 3, 2, 1)` twice, as `norm.apply_batch_norm` does."""
    return _FusedNormReluPool.apply(x, module.weight, module.bias, module)


@triton.jit
def _unravel_pixel_index(row: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> tuple:
    row = row[:, None]
    return (row // (HEIGHT * WIDTH)).to(tl.int64), row // WIDTH % HEIGHT, row % WIDTH


@triton.jit
def compute_pool_forward(
    x: tl.tensor,
    y: tl.tensor,
    selected_x: tl.tensor,  # out: the element of x that each element of y was computed from
    taps: tl.tensor,  # out: its index in the window, from 0 to 8
    coefficients: tl.tensor,
    row_count: tl.tensor,  # of y
    HEIGHT: tl.constexpr,  # of x
    WIDTH: tl.constexpr,
    C: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, channel, offsets, mask = get_program_tile(row_count, C, ROWS, COLUMNS)
    image, pooled_row, pooled_column = _unravel_pixel_index(row, (HEIGHT + 1) // 2, (WIDTH + 1) // 2)
    scale, shift = load_scale_and_shift(coefficients, channel, C)
    max_value = tl.full((ROWS, COLUMNS), float("-inf"), tl.float32)
    max_x = tl.zeros((ROWS, COLUMNS), tl.float32)
    max_tap = tl.zeros((ROWS, COLUMNS), tl.int32)
    for tap in tl.static_range(9):
        x_row, x_column = 2 * pooled_row + (tap // 3 - 1), 2 * pooled_column + (tap % 3 - 1)
        tap_mask = mask & (x_row >= 0) & (x_row < HEIGHT) & (x_column >= 0) & (x_column < WIDTH)
        source = ((image * HEIGHT + x_row) * WIDTH + x_column) * C + channel[None, :]
        tap_x = tl.load(x + source, tap_mask, 0.0).to(tl.float32)
        value = tap_x * scale + shift
        # As in torch, the first of equal values is selected, and NaN always is.
        is_new_max = tap_mask & ((value > max_value) | (value != value))
        max_value = tl.where(is_new_max, value, max_value)
        max_x = tl.where(is_new_max, tap_x, max_x)
        max_tap = tl.where(is_new_max, tap, max_tap)
    tl.store(y + offsets, apply_relu(max_value), mask)
    tl.store(selected_x + offsets, max_x, mask)
    tl.store(taps + offsets, max_tap, mask)


@triton.jit
def compute_pool_backward(
    x: tl.tensor,
    grad: tl.tensor,  # with the shape of y
    taps: tl.tensor,
    x_grad: tl.tensor,
    coefficients: tl.tensor,
    grad_coefficients: tl.tensor,
    row_count: tl.tensor,  # of x
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    C: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each pixel gathers from the up to four windows that contain it, which avoids atomic adds."""
    row, channel, offsets, mask = get_program_tile(row_count, C, ROWS, COLUMNS)
    image, x_row, x_column = _unravel_pixel_index(row, HEIGHT, WIDTH)
    POOLED_HEIGHT: tl.constexpr = (HEIGHT + 1) // 2
    POOLED_WIDTH: tl.constexpr = (WIDTH + 1) // 2
    output_grad = tl.zeros((ROWS, COLUMNS), tl.float32)
    for window in tl.static_range(4):
        pooled_row, pooled_column = x_row // 2 + window // 2, x_column // 2 + window % 2
        tap_row, tap_column = x_row - 2 * pooled_row + 1, x_column - 2 * pooled_column + 1
        tap_mask = mask & (tap_row >= 0) & (tap_column >= 0)
        tap_mask = tap_mask & (pooled_row < POOLED_HEIGHT) & (pooled_column < POOLED_WIDTH)
        source = ((image * POOLED_HEIGHT + pooled_row) * POOLED_WIDTH + pooled_column) * C + channel[None, :]
        is_selected = tl.load(taps + source, tap_mask, 0) == 3 * tap_row + tap_column
        output_grad += tl.where(is_selected, tl.load(grad + source, tap_mask, 0.0).to(tl.float32), 0.0)
    value = tl.load(x + offsets, mask, 0.0).to(tl.float32)
    target = x_grad + offsets
    input_grad = compute_input_gradient(value, output_grad, channel, coefficients, grad_coefficients, C)
    tl.store(target, input_grad, mask)


class _FusedNormReluPool(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, x: Tensor, weight: Tensor, bias: Tensor, module: nn.BatchNorm2d
    ) -> tuple[Tensor, Tensor]:
        x = norm.to_channels_last(x)
        y, selected_x, taps = (
            torch.empty_like(x[:, :, ::2, ::2], dtype=dtype, memory_format=torch.channels_last)
            for dtype in (x.dtype, x.dtype, torch.uint8)
        )
        launch, coefficients = norm.LaunchConfig(y, _TILE_SIZE), norm.compute_batch_statistics(x, module)
        compute_pool_forward[launch.apply_grid](
            x, y, selected_x, taps, coefficients, launch.row_count, *x.shape[2:], **launch.tile_arguments
        )
        context.set_materialize_grads(False)
        context.save_for_backward(x, y, selected_x, taps, coefficients)
        return y, y.detach()

    @staticmethod
    def backward(context: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        x, y, selected_x, taps, coefficients = context.saved_tensors
        launch, x_grad = norm.LaunchConfig(x, _TILE_SIZE), torch.empty_like(x)
        # Only the selected pixels have an output gradient, so the sums need not read the others.
        output_grad, sums = norm.compute_gradient_sums(
            selected_x, y, norm.collect_gradients(grads), coefficients, relu=True
        )
        weight_grad, bias_grad, grad_coefficients = norm.compute_gradient_coefficients(
            sums, coefficients, launch.row_count
        )
        compute_pool_backward[launch.apply_grid](
            *(x, output_grad, taps, x_grad, coefficients, grad_coefficients, launch.row_count, *x.shape[2:]),
            **launch.tile_arguments,
        )
        return x_grad, weight_grad, bias_grad, None


def verify_numerics(device: torch.device, precision: torch.dtype) -> None:
    verify_kernel(
        "max-pool",
        lambda bn, x: apply_norm_relu_pool(x, bn),
        lambda bn, x: nn.functional.max_pool2d(bn(x).relu(), 3, 2, 1),
        *(nn.BatchNorm2d(64), [(3, 64, 7, 6)], device, precision),
    )
