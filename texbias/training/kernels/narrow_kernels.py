"""Triton kernels for `narrow`. x is (rows, K), the block's output y (rows, C), and z = y Wᵀ (rows, N)."""

import triton
import triton.language as tl

from texbias.training.kernels.norm_kernels import (
    apply_relu,
    compute_input_gradient,
    get_tile_offsets,
    load_scale_and_shift,
)
from texbias.training.kernels.widen_kernels import load_input_tile


@triton.jit
def _get_skip_offsets(
    first_row: tl.tensor,
    channel: tl.tensor,
    row_count: tl.tensor,
    C: tl.constexpr,
    ROWS: tl.constexpr,
    HEIGHT: tl.constexpr,  # of y, or 0 if the skip connection has stride 1
    WIDTH: tl.constexpr,
) -> tuple:
    """Return the offsets of a tile of y in the skip connection's tensor, and a mask of those that exist."""
    row = first_row + tl.arange(0, ROWS)[:, None]
    mask = row < row_count
    if HEIGHT > 0:
        image, y_row, y_column = row // (HEIGHT * WIDTH), row // WIDTH % HEIGHT, row % WIDTH
        mask = mask & ((y_row | y_column) % 2 == 0)
        row = (image * ((HEIGHT + 1) // 2) + y_row // 2) * ((WIDTH + 1) // 2) + y_column // 2
    return row.to(tl.int64) * C + channel[None, :], mask


@triton.jit
def compute_narrow_forward(
    x: tl.tensor,
    input_coefficients: tl.tensor,
    weight: tl.tensor,  # (C, K)
    coefficients: tl.tensor,
    residual: tl.tensor,
    next_weight: tl.tensor,  # (N, C)
    y: tl.tensor,  # out
    skip: tl.tensor,  # out, unless HEIGHT is 0: every second row and column of y
    z: tl.tensor,  # out
    sums: tl.tensor,  # out, (row tiles, 2, N): of z and of z²
    row_count: tl.tensor,
    K: tl.constexpr,
    C: tl.constexpr,
    N: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A program computes whole rows, so each tile of y enters the second product from registers."""
    row_tile = tl.num_programs(0) - 1 - tl.program_id(0)  # the end of x is still cached
    first_row, depth, next_channel = row_tile * ROWS, tl.arange(0, K), tl.arange(0, N)
    inputs = load_input_tile(x, input_coefficients, first_row, depth, row_count, K, ROWS)
    total = tl.zeros((ROWS, N), tl.float32)
    for first_channel in range(0, C, COLUMNS):
        channel = first_channel + tl.arange(0, COLUMNS)
        offsets, mask = get_tile_offsets(first_row, channel, row_count, C, ROWS)
        scale, shift = load_scale_and_shift(coefficients, channel, C)
        weights = tl.load(weight + channel[None, :] * K + depth[:, None])
        value = tl.dot(inputs, weights, input_precision="ieee") * scale + shift
        output = apply_relu(value + tl.load(residual + offsets, mask, 0.0).to(tl.float32)).to(inputs.dtype)
        tl.store(y + offsets, output, mask)
        if HEIGHT > 0:
            offsets, mask = _get_skip_offsets(first_row, channel, row_count, C, ROWS, HEIGHT, WIDTH)
            tl.store(skip + offsets, output, mask)
        next_weights = tl.load(next_weight + next_channel[None, :] * C + channel[:, None])
        total = tl.dot(output, next_weights, total, input_precision="ieee")
    offsets, mask = get_tile_offsets(first_row, next_channel, row_count, N, ROWS)
    rounded = total.to(inputs.dtype)
    tl.store(z + offsets, rounded, mask)
    total = tl.where(mask, rounded.to(tl.float32), 0.0)
    tl.store(sums + row_tile * 2 * N + next_channel, tl.sum(total, 0))
    tl.store(sums + row_tile * 2 * N + N + next_channel, tl.sum(total * total, 0))


@triton.jit
def compute_narrow_backward(
    next_grad: tl.tensor,  # of the ReLU after z's batch norm
    z: tl.tensor,
    next_coefficients: tl.tensor,
    grad_coefficients: tl.tensor,
    next_weight: tl.tensor,
    skip_grad: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    input_coefficients: tl.tensor,
    residual_grad: tl.tensor,  # out
    sums: tl.tensor,  # out, (parts, C × K + C + N × C): residual_gradᵀ x, its column sums, and z_gradᵀ y
    row_count: tl.tensor,
    K: tl.constexpr,
    C: tl.constexpr,
    N: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A program owns some channels of y. Its products are transposed, since Hopper's need 64 rows."""
    channel = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    depth, next_channel = tl.arange(0, K), tl.arange(0, N)
    weight_offsets = next_channel[None, :] * C + channel[:, None]
    next_weights = tl.load(next_weight + weight_offsets)
    product, next_product = tl.zeros((COLUMNS, K), tl.float32), tl.zeros((COLUMNS, N), tl.float32)
    column_sums = tl.zeros((COLUMNS,), tl.float32)
    start, step = tl.program_id(1) * ROWS, tl.num_programs(1) * ROWS
    # Hoisting loop invariants would spill registers at 256 channels.
    for first_row in tl.range(start, row_count, step, num_stages=STAGES, disable_licm=True):
        offsets, mask = get_tile_offsets(first_row, next_channel, row_count, N, ROWS)
        value = tl.load(z + offsets, mask, 0.0).to(tl.float32)
        scale, shift = load_scale_and_shift(next_coefficients, next_channel, N)
        z_grad = tl.where(
            value * scale + shift > 0, tl.load(next_grad + offsets, mask, 0.0).to(tl.float32), 0.0
        )
        z_grad = compute_input_gradient(value, z_grad, next_channel, next_coefficients, grad_coefficients, N)
        z_grad = tl.where(mask, z_grad, 0.0).to(next_weights.dtype)

        offsets, mask = _get_skip_offsets(first_row, channel, row_count, C, ROWS, HEIGHT, WIDTH)
        grad = tl.load(skip_grad + offsets, mask, 0.0).to(tl.float32)
        grad += tl.trans(tl.dot(next_weights, tl.trans(z_grad), input_precision="ieee"))
        offsets, mask = get_tile_offsets(first_row, channel, row_count, C, ROWS)
        output = tl.load(y + offsets, mask, 0.0)
        is_positive = output.to(tl.float32) > 0
        grad = tl.where(is_positive, grad, 0.0).to(output.dtype)
        tl.store(residual_grad + offsets, grad, mask)
        grad = tl.trans(grad)
        column_sums += tl.sum(grad.to(tl.float32), 1)
        inputs = load_input_tile(x, input_coefficients, first_row, depth, row_count, K, ROWS)
        product = tl.dot(grad, inputs, product, input_precision="ieee")
        # This copies the tile, which avoids the prefetch race that `compute_gradient_products` describes.
        output = tl.where(is_positive, output, tl.zeros_like(output))
        next_product = tl.dot(tl.trans(output), z_grad, next_product, input_precision="ieee")
    part = sums + tl.program_id(1) * (C * K + C + N * C)
    tl.store(part + channel[:, None] * K + depth[None, :], product)
    tl.store(part + C * K + channel, column_sums)
    tl.store(part + C * K + C + weight_offsets, next_product)
