"""Verification of the fusions that extend `widen`: `shortcut`, `prologue`, `narrow` and `narrow256`."""

from typing import Any

import torch
from torch import Tensor, nn

from texbias.training.kernels import shortcut, widen
from texbias.training.kernels.check import verify_kernel

_IMAGE_COUNT, _IMAGE_SIZE = 3, (7, 8)  # 168 rows: several tiles in each kernel, of which the last is partial
_WIDE_CHANNELS = 256


def verify_shortcut(device: torch.device, precision: torch.dtype) -> None:
    verify_kernel(
        "strided 1 × 1 convolution",
        lambda pair, x: widen.apply_conv_norm(
            shortcut.subsample(x.relu()), pair[0], pair[1], is_shortcut=True
        )[:1],
        lambda pair, x: pair(x.relu()),
        nn.Sequential(nn.Conv2d(256, 512, 1, 2, bias=False), nn.BatchNorm2d(512)),
        *([(_IMAGE_COUNT, 256, *_IMAGE_SIZE)], device, precision),
    )


def verify_prologue(device: torch.device, precision: torch.dtype) -> None:
    for depth in (64, 256):
        _verify_block(device, precision, depth, has_prologue=True)


def verify_narrow(device: torch.device, precision: torch.dtype) -> None:
    _verify_block(device, precision, 64, has_prologue=False, next_channels=64)
    _verify_block(device, precision, 64, has_prologue=True, next_channels=128, stride=2)


def verify_narrow256(device: torch.device, precision: torch.dtype) -> None:
    _verify_block(device, precision, 256, has_prologue=True, next_channels=256, stride=2)


def _verify_block(
    device: torch.device,
    precision: torch.dtype,
    depth: int,
    has_prologue: bool,
    next_channels: int = 0,
    stride: int = 1,
) -> None:
    layers = nn.ModuleDict(
        {"conv": nn.Conv2d(depth, _WIDE_CHANNELS, 1, bias=False), "module": nn.BatchNorm2d(_WIDE_CHANNELS)}
    )
    if has_prologue:
        layers["input_norm"] = nn.BatchNorm2d(depth)
    if next_channels:
        layers["next_conv"] = nn.Conv2d(_WIDE_CHANNELS, next_channels, 1, bias=False)
        layers["next_norm"] = nn.BatchNorm2d(next_channels)

    def round_to_precision(tensor: Tensor) -> Tensor:
        """Round where the kernels do. Otherwise rounding alone would flip some of the later ReLUs."""
        return tensor.to(precision).double()

    def compute_fused(layers: Any, x: Tensor, residual: Tensor) -> tuple[Tensor, ...]:
        return widen.apply_conv_norm(x, residual=residual, output_stride=stride, **layers)

    def compute_reference(layers: Any, x: Tensor, residual: Tensor) -> Tensor | tuple[Tensor, ...]:
        if has_prologue:
            x = round_to_precision(layers.input_norm(x).relu())
        y = (layers.module(layers.conv(x)) + residual).relu()
        if not next_channels:
            return y
        z = round_to_precision(layers.next_conv(round_to_precision(y)))
        return y[:, :, ::stride, ::stride], layers.next_norm(z).relu()

    shapes = [(_IMAGE_COUNT, channel_count, *_IMAGE_SIZE) for channel_count in (depth, _WIDE_CHANNELS)]
    verify_kernel("bottleneck", compute_fused, compute_reference, layers, shapes, device, precision)
