"""A network that trains in seconds on one CPU core."""

from torch import nn

_WIDTHS_AND_STRIDES = ((16, 2), (32, 2), (32, 1), (64, 2), (64, 2), (128, 1))


def build_small_cnn(output_count: int) -> nn.Module:
    layers: list[nn.Module] = []
    channels = 3
    for width, stride in _WIDTHS_AND_STRIDES:
        convolution = nn.Conv2d(channels, width, 3, stride, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
        channels = width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, output_count))
