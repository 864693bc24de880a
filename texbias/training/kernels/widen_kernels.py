"""Triton matrix products for `widen`. x is (rows, K), the weights (C, K) and the output (rows, C)."""

import triton
import triton.language as tl

from texbias.training.kernels.norm_kernels import (
    apply_relu,
    get_reversed_tile_origin,
    get_tile_offsets,
    load_scale_and_shift,
)


@triton.jit
def load_input_tile(
    x: tl.tensor,
    input_coefficients: tl.tensor,  # None, or those of a batch norm to apply to x, followed by a ReLU
    first_row: tl.tensor,
    depth: tl.tensor,
    row_count: tl.tensor,
    K: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:
    offsets, mask = get_tile_offsets(first_row, depth, row_count, K, ROWS)
    tile = tl.load(x + offsets, mask, 0.0)
    if input_coefficients is not None:
        scale, shift = load_scale_and_shift(input_coefficients, depth, K)
        tile = tl.where(mask, apply_relu(tile.to(tl.float32) * scale + shift), 0.0).to(tile.dtype)
    return tile


@triton.jit
def _get_mask_word_offsets(
    first_row: tl.tensor,
    first_channel: tl.tensor,
    row_count: tl.tensor,
    C: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple:
    """Return the offsets of a tile's ReLU mask, at 32 bits per word: Triton prefetches no smaller type."""
    word_index = first_channel // 32 + tl.arange(0, COLUMNS // 32)
    return get_tile_offsets(first_row, word_index, row_count, C // 32, ROWS)


@triton.jit
def compute_conv_norm(
    x: tl.tensor,
    input_coefficients: tl.tensor,
    weight: tl.tensor,
    residual: tl.tensor,
    y: tl.tensor,
    relu_mask: tl.tensor,  # out: one bit per element of y, set where it is positive
    coefficients: tl.tensor,
    row_count: tl.tensor,
    K: tl.constexpr,
    C: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    RESIDUAL: tl.constexpr,
) -> None:
    first_row, first_channel = get_reversed_tile_origin(C, ROWS, COLUMNS)
    channel = first_channel + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first_depth in range(0, K, DEPTH):
        depth = first_depth + tl.arange(0, DEPTH)
        weights = tl.load(weight + channel[None, :] * K + depth[:, None])
        inputs = load_input_tile(x, input_coefficients, first_row, depth, row_count, K, ROWS)
        total = tl.dot(inputs, weights, total, input_precision="ieee")
    offsets, mask = get_tile_offsets(first_row, channel, row_count, C, ROWS)
    scale, shift = load_scale_and_shift(coefficients, channel, C)
    value = total * scale + shift
    if RESIDUAL:
        value = apply_relu(value + tl.load(residual + offsets, mask, 0.0).to(tl.float32))
        is_positive = tl.reshape((value > 0).to(tl.int32), (ROWS, COLUMNS // 32, 32))
        bits = is_positive << tl.arange(0, 32)[None, None, :]
        word_offsets, _ = _get_mask_word_offsets(first_row, first_channel, row_count, C, ROWS, COLUMNS)
        tl.store(relu_mask + word_offsets, tl.sum(bits, 2), mask)
    tl.store(y + offsets, value, mask)


@triton.jit
def compute_gradient_products(
    grad: tl.tensor,
    skip_grad: tl.tensor,
    relu_mask: tl.tensor,
    residual_grad: tl.tensor,  # out
    x: tl.tensor,
    input_coefficients: tl.tensor,
    grad_coefficients: tl.tensor,  # `input_coefficients` if `grad` is `x`, otherwise None
    sums: tl.tensor,  # out, (parts, C × K + C): output_gradᵀ x, then the column sums of output_grad
    row_count: tl.tensor,
    K: tl.constexpr,
    C: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    RESIDUAL: tl.constexpr,
    SKIP: tl.constexpr,
) -> None:
    """The output gradient is `grad`. After a residual add it is `grad + skip_grad`, masked by `relu_mask`."""
    first_depth, first_channel = tl.program_id(0) * DEPTH, tl.program_id(1) * COLUMNS
    depth, channel = first_depth + tl.arange(0, DEPTH), first_channel + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS, DEPTH), tl.float32)
    # The column sums also use tl.dot. On Hopper, a prefetch can overwrite a tile that tl.dot is still
    # reading if any other operation reads that tile too (triton-lang/triton#6691).
    ones = tl.full((ROWS, 16), 1.0, tl.float32).to(x.dtype.element_ty)
    column_sums = tl.zeros((COLUMNS, 16), tl.float32)
    for first_row in range(tl.program_id(2) * ROWS, row_count, tl.num_programs(2) * ROWS):
        offsets, mask = get_tile_offsets(first_row, channel, row_count, C, ROWS)
        output_grad = load_input_tile(grad, grad_coefficients, first_row, channel, row_count, C, ROWS)
        if SKIP:
            grad_sum = output_grad.to(tl.float32) + tl.load(skip_grad + offsets, mask, 0.0).to(tl.float32)
            output_grad = grad_sum.to(output_grad.dtype)
        if RESIDUAL:
            word_offsets, _ = _get_mask_word_offsets(first_row, first_channel, row_count, C, ROWS, COLUMNS)
            bits = tl.load(relu_mask + word_offsets, mask, 0)[:, :, None] >> tl.arange(0, 32)[None, None, :]
            is_positive = tl.reshape(bits & 1, (ROWS, COLUMNS)) != 0
            output_grad = tl.where(is_positive, output_grad, tl.zeros_like(output_grad))
            stored_row_count = tl.where(first_depth == 0, row_count, 0)
            _, store_mask = get_tile_offsets(first_row, channel, stored_row_count, C, ROWS)
            tl.store(residual_grad + offsets, output_grad, store_mask)
        inputs = load_input_tile(x, input_coefficients, first_row, depth, row_count, K, ROWS)
        total = tl.dot(tl.trans(output_grad), inputs, total, input_precision="ieee")
        column_sums = tl.dot(tl.trans(output_grad), ones, column_sums, input_precision="ieee")
    part = sums + tl.program_id(2) * (C * K + C)
    tl.store(part + channel[:, None] * K + depth[None, :], total)
    if first_depth == 0:
        tl.store(part + C * K + channel, tl.sum(column_sums, 1) / 16)
