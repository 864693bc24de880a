"""The input gradient of `widen` in one kernel, including the sums for a batch norm that precedes it."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from texbias.training.kernels import norm
from texbias.training.kernels.norm_kernels import (
    get_reversed_tile_origin,
    get_tile_offsets,
    load_scale_and_shift,
)
from texbias.training.kernels.widen_kernels import load_input_tile

_TILE_ROWS = 128


@triton.jit
def _accumulate_product(
    total: tl.tensor,
    x: tl.tensor,
    input_coefficients: tl.tensor,
    factor: tl.tensor,  # pointers to the tile's columns in the first row of a (SIZE, K) matrix
    first_row: tl.tensor,
    row_count: tl.tensor,
    SIZE: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:
    for first_depth in range(0, SIZE, 64):
        depth = first_depth + tl.arange(0, 64)
        inputs = load_input_tile(x, input_coefficients, first_row, depth, row_count, SIZE, ROWS)
        total = tl.dot(inputs, tl.load(factor + depth[:, None] * K), total, input_precision="ieee")
    return total


@triton.jit
def compute_widen_backward(
    x: tl.tensor,
    input_coefficients: tl.tensor,
    x_factor: tl.tensor,
    grad: tl.tensor,
    grad_factor: tl.tensor,
    constant: tl.tensor,
    input_grad: tl.tensor,  # out: with `input_coefficients`, the gradient of the batch norm's output
    sums: tl.tensor,  # out, (row tiles, 2, K): with `input_coefficients`, as from `compute_backward_sums`
    row_count: tl.tensor,
    K: tl.constexpr,
    C: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    first_row, first_channel = get_reversed_tile_origin(K, ROWS, COLUMNS)
    channel = first_channel + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    total = _accumulate_product(
        total, grad, None, grad_factor + channel[None, :], first_row, row_count, C, K, ROWS
    )
    total = _accumulate_product(
        total, x, input_coefficients, x_factor + channel[None, :], first_row, row_count, K, K, ROWS
    )
    offsets, mask = get_tile_offsets(first_row, channel, row_count, K, ROWS)
    total += tl.load(constant + channel)[None, :]
    if input_coefficients is not None:
        value = tl.load(x + offsets, mask, 0.0).to(tl.float32)
        scale, shift = load_scale_and_shift(input_coefficients, channel, K)
        total = tl.where(mask & (value * scale + shift > 0), total, 0.0)
        mean = tl.load(input_coefficients + 2 * K + channel)[None, :]
        part = sums + first_row // ROWS * 2 * K + channel
        tl.store(part, tl.sum(total, 0))
        tl.store(part + K, tl.sum(total * (value - mean), 0))
    tl.store(input_grad + offsets, total, mask)


def compute_gradients(
    x: Tensor,
    coefficients: Tensor | None,
    x_factor: Tensor,
    grad: Tensor,
    grad_factor: Tensor,
    constant: Tensor,
) -> tuple[Tensor | None, ...]:
    """Return the gradient of `x`, and with `coefficients` those of the batch norm's weight and bias.

    The gradient of the convolution's input `a` is `a @ x_factor + grad @ grad_factor + constant`.
    """
    channel_count, input_grad = x.shape[1], torch.empty_like(x)
    row_count, column_count = x.numel() // channel_count, math.gcd(channel_count, 128)
    sums = constant.new_empty((triton.cdiv(row_count, _TILE_ROWS), 2, channel_count))
    compute_widen_backward[(len(sums) * channel_count // column_count,)](
        *(x, coefficients, x_factor, grad, grad_factor, constant, input_grad, sums, row_count),
        *(channel_count, grad.shape[1], _TILE_ROWS, column_count),
        num_warps=8,
    )
    if coefficients is None:
        return input_grad, None, None
    return norm.compute_gradients(x, input_grad, sums.sum(0, keepdim=True), coefficients, relu=False)
