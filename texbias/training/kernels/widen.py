"""A widening 1 × 1 convolution fused with its batch norm, which never stores the convolution's output.

That output is z = x Wᵀ, so its mean and variance follow from those of the narrow x: a channel's sum of
squared deviations is w S wᵀ, where S is x's scatter matrix. One product then gives the normalised result.
Batch norm's input gradient is scale × grad + slope × (z - mean) + intercept. Substituting x Wᵀ for z leaves
products of only grad and x.

The `prologue` fusion adds the batch norm and ReLU before this layer. Their output is never stored: each
product applies them to the tiles of x that it loads. The `narrow` fusion adds the layers after it.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor, nn

from texbias.training.kernels import input_gradient, narrow, norm
from texbias.training.kernels import widen_kernels as kernels
from texbias.training.kernels.check import verify_kernel
from texbias.training.kernels.selection import MismatchError

# An estimate: with fewer outputs, the thirty launches for the small matrices may cost more than is saved.
_MIN_OUTPUT_COUNT = 2**25
_PROGRAM_COUNT = 256  # for the partial sums: about two per multiprocessor of a large GPU


def supports_module(conv: nn.Module, output_count: int) -> bool:
    if type(conv) is not nn.Conv2d or conv.bias is not None:
        return False
    return (
        (conv.kernel_size, conv.padding, conv.groups) == ((1, 1), (0, 0), 1)
        and conv.stride in ((1, 1), (2, 2))
        and conv.in_channels % 64 == 0
        and 2 * conv.in_channels <= conv.out_channels
        and conv.out_channels % 64 == 0
        and output_count >= _MIN_OUTPUT_COUNT
    )


class _Layers(NamedTuple):
    input_norm: nn.BatchNorm2d | None
    norm: nn.BatchNorm2d
    next_norm: nn.BatchNorm2d | None
    output_stride: int
    is_shortcut: bool


def apply_conv_norm(
    x: Tensor,
    conv: nn.Conv2d,
    module: nn.BatchNorm2d,
    residual: Tensor | None = None,
    input_norm: nn.BatchNorm2d | None = None,
    next_conv: nn.Conv2d | None = None,
    next_norm: nn.BatchNorm2d | None = None,
    output_stride: int = 1,
    is_shortcut: bool = False,
) -> tuple[Tensor, ...]:
    """Equivalent to `norm.apply_batch_norm(conv(x), module, residual is not None, residual)`.

    The stride of `conv` is ignored: the caller applies it to `x`, with `shortcut.subsample`.
    With `is_shortcut` or `input_norm`, one kernel computes the input gradient instead of two of torch's.
    With `input_norm`, the convolution's input is `relu(input_norm(x))`.
    With `next_conv` and `next_norm`, which require a residual, the two results are the output `y` subsampled
    by `output_stride`, and `relu(next_norm(next_conv(y)))`.
    """
    parameters = (
        *((input_norm.weight, input_norm.bias) if input_norm else (None, None)),
        *(conv.weight, module.weight, module.bias),
        *((next_conv.weight, next_norm.weight, next_norm.bias) if next_conv and next_norm else ()),
    )
    layers = _Layers(input_norm, module, next_norm, output_stride, is_shortcut)
    with torch.autocast("cuda", enabled=False):  # the small matrices need float32
        return _FusedConvNorm.apply(layers, residual, x, *parameters)


def _compute_gradient_products(
    grads: list[Tensor], x: Tensor, relu_mask: Tensor | None = None, input_coefficients: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the masked sum `grad` of `grads`, gradᵀ x, and the column sums of `grad`."""
    out_channels, in_channels = grads[0].shape[1], x.shape[1]
    row_count = x.numel() // in_channels
    columns, depth = (math.gcd(count, 128) for count in (out_channels, in_channels))
    tiles = in_channels // depth, out_channels // columns
    part_count = max(1, min(triton.cdiv(row_count, 128), _PROGRAM_COUNT // math.prod(tiles)))
    grad = grads[0] if relu_mask is None else torch.empty_like(grads[0])
    sums = x.new_empty((part_count, out_channels * in_channels + out_channels), dtype=torch.float32)
    kernels.compute_gradient_products[(*tiles, part_count)](
        *(grads[0], grads[-1], x if relu_mask is None else relu_mask, grad, x, input_coefficients),
        *(input_coefficients if grads[0] is x else None, sums, row_count),
        *(in_channels, out_channels, 32, columns, depth, relu_mask is not None, len(grads) > 1),
        num_warps=8,
    )
    product, total = sums.sum(0).split([out_channels * in_channels, out_channels])
    return grad, product.view(out_channels, in_channels), total


def _compute_output(
    x: Tensor,
    input_coefficients: Tensor | None,
    filters: Tensor,
    coefficients: Tensor,
    residual: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """Return the output, and with a residual the ReLU's mask."""
    y = norm.allocate_output(x, len(filters))
    launch = norm.LaunchConfig(y, 8192)
    relu_mask = None if residual is None else y.new_empty(y.numel() // 32, dtype=torch.int32)
    kernels.compute_conv_norm[launch.apply_grid](
        *(x, input_coefficients, filters, y if residual is None else norm.to_channels_last(residual)),
        *(y, y if relu_mask is None else relu_mask, coefficients, launch.row_count, x.shape[1]),
        DEPTH=64,
        RESIDUAL=residual is not None,
        **launch.tile_arguments,
    )
    return y, relu_mask


class _FusedConvNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, layers: _Layers, residual: Tensor | None, x: Tensor, *parameters: Any
    ) -> tuple[Tensor, Tensor]:
        x, filters = norm.to_channels_last(x), parameters[2].flatten(1).to(x.dtype)
        row_count, filter_matrix = x.numel() // x.shape[1], filters.float()
        input_coefficients = (
            norm.compute_batch_statistics(x, layers.input_norm) if layers.input_norm else None
        )
        _, gram, total = _compute_gradient_products([x], x, None, input_coefficients)
        mean = total / row_count
        filter_scatter = filter_matrix @ gram.addr_(total, mean, alpha=-1)
        squares = torch.linalg.vecdot(filter_scatter, filter_matrix)
        sums = torch.stack([torch.zeros_like(squares), squares])[None]
        coefficients = norm.compute_coefficients(filter_matrix @ mean, sums, row_count, layers.norm)
        operands = x, input_coefficients, filters, coefficients
        saved: Sequence[Tensor | None]
        if layers.next_norm and residual is not None:
            outputs, saved = narrow.compute_outputs(
                *operands, residual, parameters[5], layers.next_norm, layers.output_stride
            )
        else:
            y, relu_mask = _compute_output(*operands, residual)
            outputs, saved = (y, y.detach()), [relu_mask]
        context.set_materialize_grads(layers.next_norm is not None)
        context.save_for_backward(
            x, input_coefficients, filter_matrix, mean, filter_scatter, coefficients, *saved
        )
        context.layers, context.has_residual = layers, residual is not None
        return outputs

    @staticmethod
    def backward(context: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        x, input_coefficients, filter_matrix, mean, filter_scatter, coefficients, *saved = (
            context.saved_tensors
        )
        output_grads, next_grads = norm.collect_gradients(grads), list[Tensor]()
        if context.layers.next_norm:
            grad, product, total, *next_grads = narrow.compute_gradients(
                output_grads, x, input_coefficients, narrow.SavedTensors(*saved), context.layers.output_stride
            )
        else:
            grad, product, total = _compute_gradient_products(output_grads, x, saved[0], input_coefficients)
        product.addr_(total, mean, alpha=-1)
        sums = torch.stack([total, torch.linalg.vecdot(product, filter_matrix)])[None]
        weight_grad, bias_grad, grad_coefficients = norm.compute_gradient_coefficients(
            sums, coefficients, x.numel() // x.shape[1]
        )
        slope, intercept = grad_coefficients
        scale, slope = coefficients[0, :, None], slope[:, None]
        filters_grad = (scale * product).addcmul_(slope, filter_scatter)
        grad_factor = (scale * filter_matrix).to(x.dtype)
        x_factor = (filter_matrix.T @ (slope * filter_matrix)).to(x.dtype)
        constant = intercept @ filter_matrix - mean @ x_factor.float()
        input_grads: Sequence[Tensor | None]
        if input_coefficients is None and not context.layers.is_shortcut:
            x_grad = torch.addmm(constant.to(x.dtype), _flatten_to_rows(x), x_factor)
            x_grad.addmm_(_flatten_to_rows(grad), grad_factor)
            input_grads = x_grad.view(len(x), *x.shape[2:], -1).permute(0, 3, 1, 2), None, None
        else:
            input_grads = input_gradient.compute_gradients(
                x, input_coefficients, x_factor, grad, grad_factor, constant
            )
        return (
            *(None, grad if context.has_residual else None, *input_grads),
            *(filters_grad[:, :, None, None], weight_grad, bias_grad, *next_grads),
        )


def _flatten_to_rows(tensor: Tensor) -> Tensor:
    return tensor.permute(0, 2, 3, 1).flatten(0, 2)


def _verify_long_reductions(device: torch.device, precision: torch.dtype) -> None:
    """Sums of small integers are exact, so even one tile that a prefetch overwrote is detected."""
    generator = torch.Generator().manual_seed(0)
    for in_channels in (64, 128):
        # Eight tiles per program.
        x = torch.randint(3, (_PROGRAM_COUNT, in_channels, 16, 16), generator=generator)
        x = norm.to_channels_last(x.to(device, precision))
        reference = _flatten_to_rows(x).double()
        full_mask = x.new_full((x.numel() // 32,), -1, dtype=torch.int32)
        for grads, relu_mask in (([x], None), ([x, x], full_mask)):
            results = _compute_gradient_products(grads, x, relu_mask)
            _, product, total = (result.double() / len(grads) for result in results)
            if not (product.equal(reference.T @ reference) and total.equal(reference.sum(0))):
                raise MismatchError(
                    f"The 1 × 1 convolution kernels' reductions are inexact at {in_channels} channels."
                )


def verify_numerics(device: torch.device, precision: torch.dtype) -> None:
    _verify_long_reductions(device, precision)
    verify = partial(verify_kernel, "1 × 1 convolution", device=device, precision=precision)

    def build_layers(in_channels: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(in_channels, 256, 1, bias=False), nn.BatchNorm2d(256))

    # The ReLU gives the input a nonzero mean, as in a network.
    verify(
        lambda pair, x: apply_conv_norm(x.relu(), *pair)[:1],
        lambda pair, x: pair(x.relu()),
        build_layers(64),
        [(3, 64, 5, 5)],
    )
    for in_channels in (64, 256):
        verify(
            lambda pair, x, skip: apply_conv_norm(x.relu(), pair[0], pair[1], skip),
            lambda pair, x, skip: (pair(x.relu()) + skip).relu(),
            build_layers(in_channels),
            [(3, in_channels, 5, 5), (3, 256, 5, 5)],
        )
