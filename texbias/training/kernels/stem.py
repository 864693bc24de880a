"""A strided RGB convolution as an unstrided one on more channels, since 3 channels underuse tensor cores."""

import math

import torch.nn.functional as F
from torch import Tensor, nn


class FoldedConv2d(nn.Conv2d):
    """In training, moves each stride × stride block of pixels and of filter taps into the channels.

    ResNet's 7 × 7 stem becomes 4 × 4 on 16 channels, and AlexNet's 11 × 11 becomes 3 × 3 on 48.
    """

    def forward(self, images: Tensor) -> Tensor:
        if not self.training:
            return super().forward(images)
        stride, padding, kernel_size = self.stride[0], int(self.padding[0]), self.kernel_size[0]
        block_count = math.ceil(kernel_size / stride)
        # Negative where the filter never reaches the last pixels.
        bottom, right = (
            ((size + 2 * padding - kernel_size) // stride + block_count) * stride - size - padding
            for size in images.shape[2:]
        )
        extra_taps = block_count * stride - kernel_size
        return F.conv2d(
            _fold_into_channels(images, stride, (padding, right, padding, bottom)),
            _fold_into_channels(self.weight, stride, (0, extra_taps, 0, extra_taps)),
            self.bias,
        )


def _fold_into_channels(tensor: Tensor, stride: int, padding: tuple[int, ...]) -> Tensor:
    extra_channels = 0 if 3 * stride**2 % 8 == 0 else 1
    padded = F.pad(tensor.permute(0, 2, 3, 1), (0, extra_channels, *padding))
    blocks = padded.unflatten(2, (-1, stride)).unflatten(1, (-1, stride)).transpose(2, 3)
    return blocks.flatten(3).permute(0, 3, 1, 2)


def find_stems(model: nn.Module) -> list[nn.Conv2d]:
    return [
        module
        for module in model.modules()
        if type(module) is nn.Conv2d
        and module.training
        and (module.in_channels, module.groups, module.dilation, module.padding_mode)
        == (3, 1, (1, 1), "zeros")
        and module.stride[0] % 2 == 0
        and all(len(set(pair)) == 1 for pair in (module.kernel_size, module.stride, module.padding))
    ]


def fold_stems(model: nn.Module) -> None:
    """Convert each stem to a `FoldedConv2d` in place. The state dict is unchanged."""
    for module in find_stems(model):
        module.__class__ = FoldedConv2d
