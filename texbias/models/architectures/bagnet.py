"""BagNets (Brendel & Bethge 2019): ResNets that average the evidence of small patches."""

from collections.abc import Sequence

from torch import nn

from texbias.models.architectures.bottleneck import RESNET50_DEPTHS, build_resnet


def build_bagnet17(output_count: int) -> nn.Module:
    return _build_bagnet(64, RESNET50_DEPTHS, (2, 2, 2, 1), output_count)


def build_small_bagnet(output_count: int) -> nn.Module:
    """A reduced version for 32 px, with a receptive field of 9 px."""
    return _build_bagnet(8, (1, 1, 1), (2, 2, 1), output_count)


def _build_bagnet(width: int, depths: Sequence[int], strides: Sequence[int], output_count: int) -> nn.Module:
    def build_spatial_layer(channels: int, stride: int) -> nn.Module:
        # Only the strided layers enlarge the receptive field, and nothing is padded.
        return nn.Conv2d(channels, channels, 3 if stride > 1 else 1, stride, bias=False)

    stem = {
        "conv1": nn.Conv2d(3, width, 1, bias=False),
        "conv2": nn.Conv2d(width, width, 3, bias=False),
        "bn1": nn.BatchNorm2d(width),
        "relu": nn.ReLU(inplace=True),
    }
    return build_resnet(stem, build_spatial_layer, width, depths, strides, output_count)
