"""Triton kernels for batch norm with ReLU and residual add, on channels-last tensors viewed as (rows, C).

Each direction takes three launches: one for partial sums, a small one that reduces them to per-channel
coefficients, and one that applies those. Sums are reduced in a fixed order, so results are deterministic.
"""

import triton
import triton.language as tl


@triton.jit
def get_tile_offsets(
    first_row: tl.tensor, channel: tl.tensor, row_count: tl.tensor, C: tl.constexpr, ROWS: tl.constexpr
) -> tuple:
    row = first_row + tl.arange(0, ROWS)
    return row.to(tl.int64)[:, None] * C + channel[None, :], (row < row_count)[:, None]


@triton.jit
def get_reversed_tile_origin(C: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple:
    """Return this program's first row and channel, in reverse order: the tensor's end is still cached."""
    tile_index = tl.num_programs(0) - 1 - tl.program_id(0)
    return tile_index // (C // COLUMNS) * ROWS, tile_index % (C // COLUMNS) * COLUMNS


@triton.jit
def get_program_tile(
    row_count: tl.tensor, C: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple:
    first_row, first_channel = get_reversed_tile_origin(C, ROWS, COLUMNS)
    channel = first_channel + tl.arange(0, COLUMNS)
    offsets, mask = get_tile_offsets(first_row, channel, row_count, C, ROWS)
    return first_row + tl.arange(0, ROWS), channel, offsets, mask


@triton.jit
def load_scale_and_shift(coefficients: tl.tensor, channel: tl.tensor, C: tl.constexpr) -> tuple:
    return tl.load(coefficients + channel)[None, :], tl.load(coefficients + C + channel)[None, :]


@triton.jit
def apply_relu(value: tl.tensor) -> tl.tensor:
    return tl.where(value < 0, 0.0, value)  # propagates NaN, so that divergence reaches the loss


@triton.jit
def compute_input_gradient(
    value: tl.tensor,
    output_grad: tl.tensor,
    channel: tl.tensor,
    coefficients: tl.tensor,
    grad_coefficients: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    scale = tl.load(coefficients + channel)[None, :]
    mean = tl.load(coefficients + 2 * C + channel)[None, :]
    slope = tl.load(grad_coefficients + channel)[None, :]
    intercept = tl.load(grad_coefficients + C + channel)[None, :]
    return scale * output_grad + slope * (value - mean) + intercept


@triton.jit
def _store_partial_sums(
    sums: tl.tensor, channel: tl.tensor, first: tl.tensor, second: tl.tensor, C: tl.constexpr
) -> None:
    pointers = sums + tl.program_id(1) * 2 * C + channel
    tl.store(pointers, tl.sum(first, 0))
    tl.store(pointers + C, tl.sum(second, 0))


@triton.jit
def _reduce_partial_sums(
    sums: tl.tensor, part_count: tl.tensor, C: tl.constexpr, PARTS: tl.constexpr
) -> tuple:
    channel = tl.program_id(0) * 8 + tl.arange(0, 8)
    part = tl.arange(0, PARTS)[:, None]
    pointers = sums + part * 2 * C + channel[None, :]
    first, second = tl.load(pointers, part < part_count, 0.0), tl.load(pointers + C, part < part_count, 0.0)
    return channel, tl.sum(first, 0), tl.sum(second, 0)


@triton.jit
def compute_forward_sums(
    x: tl.tensor,
    sums: tl.tensor,
    row_count: tl.tensor,
    C: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    channel = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    # Subtract the first row: a large mean would otherwise cause catastrophic cancellation in the variance.
    origin = tl.load(x + channel).to(tl.float32)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first_row in range(tl.program_id(1) * ROWS, row_count, tl.num_programs(1) * ROWS):
        offsets, mask = get_tile_offsets(first_row, channel, row_count, C, ROWS)
        centered = tl.where(mask, tl.load(x + offsets, mask, 0.0).to(tl.float32) - origin, 0.0)
        total += centered
        squares += centered * centered
    _store_partial_sums(sums, channel, total, squares, C)


@triton.jit
def compute_forward_coefficients(
    origin: tl.tensor,
    sums: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    batch_count: tl.tensor,
    coefficients: tl.tensor,  # out, (4, C): scale, shift, mean, 1 / std
    row_count: tl.tensor,
    part_count: tl.tensor,
    eps: tl.tensor,
    momentum: tl.tensor,
    C: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    channel, total, squares = _reduce_partial_sums(sums, part_count, C, PARTS)
    centered_mean = total / row_count
    variance = tl.maximum(
        squares / row_count - centered_mean * centered_mean, 0.0, propagate_nan=tl.PropagateNan.ALL
    )
    mean = tl.load(origin + channel).to(tl.float32) + centered_mean
    inverse_std = tl.rsqrt(variance + eps)
    scale = tl.load(weight + channel) * inverse_std
    tl.store(coefficients + channel, scale)
    tl.store(coefficients + C + channel, tl.load(bias + channel) - mean * scale)
    tl.store(coefficients + 2 * C + channel, mean)
    tl.store(coefficients + 3 * C + channel, inverse_std)
    old_mean, old_var = tl.load(running_mean + channel), tl.load(running_var + channel)
    tl.store(running_mean + channel, old_mean + momentum * (mean - old_mean))
    tl.store(running_var + channel, old_var + momentum * (variance * row_count / (row_count - 1) - old_var))
    if tl.program_id(0) == 0:
        tl.store(batch_count, tl.load(batch_count) + 1)


@triton.jit
def apply_forward_coefficients(
    x: tl.tensor,
    residual: tl.tensor,
    y: tl.tensor,
    coefficients: tl.tensor,
    row_count: tl.tensor,
    C: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RELU: tl.constexpr,
    RESIDUAL: tl.constexpr,
) -> None:
    _, channel, offsets, mask = get_program_tile(row_count, C, ROWS, COLUMNS)
    scale, shift = load_scale_and_shift(coefficients, channel, C)
    value = tl.load(x + offsets, mask, 0.0).to(tl.float32) * scale + shift
    if RESIDUAL:
        value += tl.load(residual + offsets, mask, 0.0).to(tl.float32)
    if RELU:
        value = apply_relu(value)
    tl.store(y + offsets, value, mask)


@triton.jit
def compute_backward_sums(
    x: tl.tensor,
    y: tl.tensor,
    grad: tl.tensor,
    skip_grad: tl.tensor,
    residual_grad: tl.tensor,  # out
    coefficients: tl.tensor,
    sums: tl.tensor,
    row_count: tl.tensor,
    C: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RELU: tl.constexpr,
    RESIDUAL: tl.constexpr,
    SKIP: tl.constexpr,
) -> None:
    channel = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    scale, shift = load_scale_and_shift(coefficients, channel, C)
    mean = tl.load(coefficients + 2 * C + channel)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    products = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first_row in range(tl.program_id(1) * ROWS, row_count, tl.num_programs(1) * ROWS):
        offsets, mask = get_tile_offsets(first_row, channel, row_count, C, ROWS)
        value = tl.load(x + offsets, mask, 0.0).to(tl.float32)
        output_grad = tl.load(grad + offsets, mask, 0.0).to(tl.float32)
        if SKIP:
            output_grad += tl.load(skip_grad + offsets, mask, 0.0).to(tl.float32)
        if RESIDUAL:
            output_grad = tl.where(tl.load(y + offsets, mask, 0.0).to(tl.float32) > 0, output_grad, 0.0)
            tl.store(residual_grad + offsets, output_grad, mask)
        elif RELU:  # recomputing the sign avoids a load of y
            output_grad = tl.where(value * scale + shift > 0, output_grad, 0.0)
        total += output_grad
        products += output_grad * (value - mean)
    _store_partial_sums(sums, channel, total, products, C)


@triton.jit
def compute_backward_coefficients(
    sums: tl.tensor,
    coefficients: tl.tensor,
    weight_grad: tl.tensor,
    bias_grad: tl.tensor,
    grad_coefficients: tl.tensor,  # out, (2, C): x_grad = scale × grad + slope × (x - mean) + intercept
    row_count: tl.tensor,
    part_count: tl.tensor,
    C: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    channel, total, products = _reduce_partial_sums(sums, part_count, C, PARTS)
    scale, inverse_std = tl.load(coefficients + channel), tl.load(coefficients + 3 * C + channel)
    tl.store(weight_grad + channel, products * inverse_std)
    tl.store(bias_grad + channel, total)
    tl.store(grad_coefficients + channel, -scale * inverse_std * inverse_std * products / row_count)
    tl.store(grad_coefficients + C + channel, -scale * total / row_count)


@triton.jit
def apply_backward_coefficients(
    x: tl.tensor,
    grad: tl.tensor,
    x_grad: tl.tensor,
    coefficients: tl.tensor,
    grad_coefficients: tl.tensor,
    row_count: tl.tensor,
    C: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RELU: tl.constexpr,
) -> None:
    _, channel, offsets, mask = get_program_tile(row_count, C, ROWS, COLUMNS)
    value = tl.load(x + offsets, mask, 0.0).to(tl.float32)
    output_grad = tl.load(grad + offsets, mask, 0.0).to(tl.float32)
    if RELU:
        scale, shift = load_scale_and_shift(coefficients, channel, C)
        output_grad = tl.where(value * scale + shift > 0, output_grad, 0.0)
    target = x_grad + offsets
    input_grad = compute_input_gradient(value, output_grad, channel, coefficients, grad_coefficients, C)
    tl.store(target, input_grad, mask)
