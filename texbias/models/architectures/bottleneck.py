"""ResNets with a custom stem and custom spatial layers, and torchvision's module names."""

from collections import OrderedDict
from collections.abc import Callable, Sequence

from torch import Tensor, fx, nn

RESNET50_DEPTHS = (3, 4, 6, 3)


class Bottleneck(nn.Module):
    def __init__(self, channels: int, width: int, stride: int, spatial_layer: nn.Module) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(channels, width, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = spatial_layer, nn.BatchNorm2d(width)
        self.conv3, self.bn3 = nn.Conv2d(width, 4 * width, 1, bias=False), nn.BatchNorm2d(4 * width)
        self.relu = nn.ReLU(inplace=True)
        self.downsample = None
        if stride > 1 or channels != 4 * width:
            projection = nn.Conv2d(channels, 4 * width, 1, stride, bias=False)
            self.downsample = nn.Sequential(projection, nn.BatchNorm2d(4 * width))

    def forward(self, x: Tensor) -> Tensor:
        shortcut = x if self.downsample is None else self.downsample(x)
        x = self.relu(self.bn1(self.conv1(x)))
        x = self.relu(self.bn2(self.conv2(x)))
        return self.relu(self.bn3(self.conv3(x)) + crop_to_match(shortcut, x))


@fx.wrap  # one node when traced, since it branches on shapes
def crop_to_match(shortcut: Tensor, branch: Tensor) -> Tensor:
    """An unpadded filter shrinks the branch. BagNet's weights expect the shortcut's top left corner."""
    if shortcut.shape[2:] == branch.shape[2:]:
        return shortcut
    return shortcut[:, :, : branch.shape[2], : branch.shape[3]]


def build_resnet(
    stem: dict[str, nn.Module],
    build_spatial_layer: Callable[[int, int], nn.Module],
    width: int,
    depths: Sequence[int],
    strides: Sequence[int],
    output_count: int,
) -> nn.Sequential:
    """`stem` outputs `width` channels. `build_spatial_layer(width, stride)` replaces a 3 × 3 convolution."""
    modules, channels = OrderedDict(stem), width
    for stage, (depth, first_stride) in enumerate(zip(depths, strides, strict=True), start=1):
        blocks = []
        for stride in [first_stride] + [1] * (depth - 1):
            blocks.append(Bottleneck(channels, width, stride, build_spatial_layer(width, stride)))
            channels = 4 * width
        modules[f"layer{stage}"] = nn.Sequential(*blocks)
        width *= 2
    head = nn.Linear(channels, output_count)
    modules.update(avgpool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=head)
    return initialise_convolutions(nn.Sequential(modules))


def initialise_convolutions(model: nn.Sequential) -> nn.Sequential:
    """Apply the initialisation of torchvision's ResNets."""
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out")
    return model
