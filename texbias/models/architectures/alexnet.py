"""AlexNets of other widths, with torchvision's module names."""

from collections import OrderedDict

from torch import nn


def build_alexnet_narrow(output_count: int) -> nn.Module:
    """Hermann & Kornblith, C.1.3: the width of the hidden layers is proportional to `output_count`."""
    features = _build_features((64, 192, 384, 256, 256), kernel_sizes=(11, 5), stride=4, pool_size=3)
    hidden_width = round(4096 * output_count / 1000)
    return _build_alexnet(features, 256, 6, hidden_width, dropout=0.5, output_count=output_count)


def build_small_alexnet(output_count: int) -> nn.Module:
    """A reduced AlexNet that trains in seconds on one CPU core at 32 px."""
    features = _build_features((16, 32, 48, 48, 48), kernel_sizes=(5, 3), stride=2, pool_size=2)
    model = _build_alexnet(features, 48, 2, hidden_width=128, dropout=0.1, output_count=output_count)
    # Without batch norm, torch's default initialisation makes activations vanish and stalls a short run.
    for layer in list(model.modules())[:-1]:
        if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
            nn.init.kaiming_normal_(layer.weight)
            nn.init.zeros_(layer.bias)
    return model


def _build_features(
    widths: tuple[int, ...], kernel_sizes: tuple[int, int], stride: int, pool_size: int
) -> nn.Sequential:
    layers: list[nn.Module] = []
    channels = 3
    for index, (width, kernel_size) in enumerate(zip(widths, (*kernel_sizes, 3, 3, 3), strict=True)):
        padding = min(2, kernel_size // 2)
        convolution = nn.Conv2d(channels, width, kernel_size, 1 if index else stride, padding)
        layers += [convolution, nn.ReLU(inplace=True)]
        if index in (0, 1, 4):
            layers.append(nn.MaxPool2d(pool_size, 2))
        channels = width
    return nn.Sequential(*layers)


def _build_alexnet(
    features: nn.Module, channels: int, pooled_size: int, hidden_width: int, dropout: float, output_count: int
) -> nn.Sequential:
    layers: list[nn.Module] = []
    for input_count in (channels * pooled_size**2, hidden_width):
        layers += [nn.Dropout(dropout), nn.Linear(input_count, hidden_width), nn.ReLU(inplace=True)]
    classifier = nn.Sequential(*layers, nn.Linear(hidden_width, output_count))
    pool = nn.AdaptiveAvgPool2d(pooled_size)
    modules = OrderedDict(features=features, avgpool=pool, flatten=nn.Flatten(), classifier=classifier)
    return nn.Sequential(modules)
