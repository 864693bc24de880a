"""The next block's narrowing 1 × 1 convolution, batch norm and ReLU, fused with the output y of `widen`.

The forward pass multiplies y before it leaves the registers. The backward pass is one kernel for the batch
norm's input gradient, both gradients of the convolution, the skip add, the ReLU and the products of `widen`.
"""

from typing import NamedTuple

import torch
import triton
from torch import Tensor, nn

from texbias.training.kernels import narrow_kernels as kernels
from texbias.training.kernels import norm

# Tiles hold whole rows of the narrow tensors, so their channel counts are powers of 2. At 256 the tiles
# must be small, which may cost more than is saved, so that is a separate candidate.
_FUSION_BY_CHANNEL_COUNT = {64: "narrow", 128: "narrow", 256: "narrow256"}
# The rows and columns of a tile of y.
_FORWARD_TILES = {"narrow": (128, 32), "narrow256": (128, 16)}
_BACKWARD_TILES = {"narrow": (32, 128), "narrow256": (16, 64)}
_PROGRAM_COUNT = 128  # of the backward kernel, whose registers allow one per multiprocessor


class SavedTensors(NamedTuple):
    y: Tensor
    z: Tensor  # the narrowing convolution's output
    filters: Tensor
    coefficients: Tensor


def supports_module(conv: nn.Module, depth: int) -> bool:
    """`depth` is the number of input channels of the widening convolution before `conv`."""
    return (
        type(conv) is nn.Conv2d
        and conv.bias is None
        and (conv.kernel_size, conv.stride, conv.padding, conv.groups) == ((1, 1), (1, 1), (0, 0), 1)
        and conv.in_channels % 128 == 0
        and {depth, conv.out_channels} <= set(_FUSION_BY_CHANNEL_COUNT)
    )


def get_fusion_name(depth: int, next_channel_count: int) -> str:
    return _FUSION_BY_CHANNEL_COUNT[max(depth, next_channel_count)]


def _get_stage_count(device: torch.device) -> int:
    """Three pipeline stages need more than the 99 KiB of shared memory of a consumer GPU."""
    if device.type != "cuda":
        return 3
    return 3 if torch.cuda.get_device_properties(device).shared_memory_per_block_optin >= 2**17 else 2


def compute_outputs(
    x: Tensor,
    input_coefficients: Tensor | None,
    filters: Tensor,
    coefficients: Tensor,
    residual: Tensor,
    next_filters: Tensor,
    next_norm: nn.BatchNorm2d,
    skip_stride: int,
) -> tuple[tuple[Tensor, Tensor], SavedTensors]:
    """Return y at `skip_stride` with the output of the last ReLU, and the tensors for `compute_gradients`."""
    next_filters = next_filters.flatten(1).to(x.dtype)
    y, z = norm.allocate_output(x, len(filters)), norm.allocate_output(x, len(next_filters))
    row_count, channel_counts = x.numel() // x.shape[1], (x.shape[1], y.shape[1], z.shape[1])
    skip = y if skip_stride == 1 else norm.allocate_output(y[:, :, ::2, ::2], y.shape[1])
    tile_rows, tile_columns = _FORWARD_TILES[get_fusion_name(x.shape[1], z.shape[1])]
    sums = coefficients.new_empty((triton.cdiv(row_count, tile_rows), 2, z.shape[1]))
    kernels.compute_narrow_forward[(len(sums),)](
        *(x, input_coefficients, filters, coefficients, norm.to_channels_last(residual), next_filters),
        *(y, skip, z, sums, row_count, *channel_counts, tile_rows, tile_columns),
        *((0, 0) if skip_stride == 1 else y.shape[2:]),
        num_warps=8,
        num_stages=_get_stage_count(x.device),
    )
    # A convolution without a bias has a small mean, so the sums need no offset against cancellation.
    origin = sums.new_zeros(z.shape[1])
    next_coefficients = norm.compute_coefficients(origin, sums.sum(0, keepdim=True), row_count, next_norm)
    saved = SavedTensors(y, z, next_filters, next_coefficients)
    return (skip, norm.apply_coefficients(z, next_coefficients, relu=True)), saved


def compute_gradients(
    grads: list[Tensor], x: Tensor, input_coefficients: Tensor | None, saved: SavedTensors, skip_stride: int
) -> tuple[Tensor, ...]:
    """`grads` are the gradients of the skip connection and of the last ReLU's output.

    Return the residual's gradient `grad`, gradᵀ x, the column sums of `grad`, and the gradients of the
    narrowing convolution's filters and its batch norm's weight and bias.
    """
    (skip_grad, next_grad), (y, z, filters, coefficients) = grads, saved
    depth, channel_count, row_count = x.shape[1], y.shape[1], x.numel() // x.shape[1]
    _, sums = norm.compute_gradient_sums(z, None, [next_grad], coefficients, relu=True)
    weight_grad, bias_grad, grad_coefficients = norm.compute_gradient_coefficients(
        sums, coefficients, row_count
    )
    tile_rows, tile_columns = _BACKWARD_TILES[get_fusion_name(depth, z.shape[1])]
    tile_count, sizes = channel_count // tile_columns, [channel_count * depth, channel_count, filters.numel()]
    part_count = max(1, min(triton.cdiv(row_count, 128), _PROGRAM_COUNT // tile_count))
    grad, sums = torch.empty_like(y), coefficients.new_empty((part_count, sum(sizes)))
    kernels.compute_narrow_backward[(tile_count, part_count)](
        *(next_grad, z, coefficients, grad_coefficients, filters, skip_grad, y, x, input_coefficients),
        *(grad, sums, row_count, depth, channel_count, z.shape[1], tile_rows, tile_columns),
        *((0, 0) if skip_stride == 1 else y.shape[2:]),
        STAGES=_get_stage_count(x.device),
        num_warps=8,
    )
    product, total, filters_grad = sums.sum(0).split(sizes)
    return (
        grad,
        product.view(-1, depth),
        total,
        filters_grad.view(*filters.shape, 1, 1),
        weight_grad,
        bias_grad,
    )
