"""CORnets (Kubilius et al. 2018): four areas named after those of the ventral stream, and a linear decoder.

The state-dict keys are those of the published checkpoints.
"""

from collections import OrderedDict

import torch.nn.functional as F
from torch import Tensor, nn

from texbias.models.architectures.bottleneck import initialise_convolutions

_LATER_AREAS = {"V2": 128, "V4": 256, "IT": 512}


def build_cornet_z(output_count: int) -> nn.Module:
    def build_area(convolution: nn.Conv2d) -> nn.Module:
        pool = nn.MaxPool2d(3, 2, padding=1)
        return _build_sequential(conv=convolution, nonlin=nn.ReLU(inplace=True), pool=pool)

    areas = {"V1": build_area(nn.Conv2d(3, 64, 7, 2, padding=3))}
    for name, width in _LATER_AREAS.items():
        areas[name] = build_area(nn.Conv2d(width // 2, width, 3, padding=1))
    model = _build_sequential(**areas, decoder=_build_decoder(output_count))
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
    return model


def build_cornet_s(output_count: int) -> nn.Module:
    v1 = _build_sequential(
        conv1=nn.Conv2d(3, 64, 7, 2, padding=3, bias=False),
        norm1=nn.BatchNorm2d(64),
        nonlin1=nn.ReLU(inplace=True),
        pool=nn.MaxPool2d(3, 2, padding=1),
        conv2=nn.Conv2d(64, 64, 3, padding=1, bias=False),
        norm2=nn.BatchNorm2d(64),
        nonlin2=nn.ReLU(inplace=True),
    )
    areas = {name: _AreaS(width, passes=4 if name == "V4" else 2) for name, width in _LATER_AREAS.items()}
    return initialise_convolutions(_build_sequential(V1=v1, **areas, decoder=_build_decoder(output_count)))


class _AreaS(nn.Module):
    """One bottleneck, applied `passes` times with separate batch norms. The first pass has stride 2."""

    def __init__(self, width: int, passes: int) -> None:
        super().__init__()
        self.passes = passes
        self.conv_input = nn.Conv2d(width // 2, width, 1, bias=False)
        self.skip, self.norm_skip = nn.Conv2d(width, width, 1, 2, bias=False), nn.BatchNorm2d(width)
        self.conv1 = nn.Conv2d(width, 4 * width, 1, bias=False)
        self.conv2 = nn.Conv2d(4 * width, 4 * width, 3, padding=1, bias=False)
        self.conv3 = nn.Conv2d(4 * width, width, 1, bias=False)
        for time_step in range(passes):
            for index, channels in enumerate((4 * width, 4 * width, width), start=1):
                self.add_module(f"norm{index}_{time_step}", nn.BatchNorm2d(channels))

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv_input(x)
        for time_step in range(self.passes):
            norm1, norm2, norm3 = (self.get_submodule(f"norm{index}_{time_step}") for index in (1, 2, 3))
            hidden = norm1(self.conv1(x)).relu_()
            if time_step == 0:
                x = self.norm_skip(self.skip(x))
                hidden = F.conv2d(hidden, self.conv2.weight, stride=2, padding=1)
            else:
                hidden = self.conv2(hidden)
            x = (x + norm3(self.conv3(norm2(hidden).relu_()))).relu_()
        return x


class CORnetR(nn.Module):
    """Five time steps from V1 to IT, in which each area adds its previous output to its input."""

    def __init__(self, output_count: int) -> None:
        super().__init__()
        self.V1 = _AreaR(3, 64, kernel_size=7, stride=4)
        self.V2, self.V4, self.IT = (
            _AreaR(width // 2, width, kernel_size=3, stride=2) for width in _LATER_AREAS.values()
        )
        self.decoder = _build_decoder(output_count)

    def forward(self, images: Tensor) -> Tensor:
        later_areas = (self.V2, self.V4, self.IT)
        v1_input = self.V1.project_input(images)  # constant across time steps
        # The first time step reaches only V1.
        v1_state, states = self.V1(v1_input), [area.get_initial_state() for area in later_areas]
        for _ in range(4):
            x = v1_state = self.V1(v1_input + v1_state)
            for index, area in enumerate(later_areas):
                x = states[index] = area(area.project_input(x) + states[index])
        return self.decoder(x)


class _AreaR(nn.Module):
    def __init__(self, channels: int, width: int, kernel_size: int, stride: int) -> None:
        super().__init__()
        self.conv_input = nn.Conv2d(channels, width, kernel_size, stride, padding=kernel_size // 2)
        self.norm_input = nn.GroupNorm(32, width)
        self.conv1 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.norm1 = nn.GroupNorm(32, width)

    def project_input(self, x: Tensor) -> Tensor:
        return self.norm_input(self.conv_input(x)).relu()

    def get_initial_state(self) -> Tensor:
        """Return the output for an input of zeros, which is independent of position and resolution."""
        return self.norm1.bias.relu()[:, None, None]

    def forward(self, x: Tensor) -> Tensor:
        return self.norm1(self.conv1(x)).relu()


def _build_decoder(output_count: int) -> nn.Module:
    linear = nn.Linear(512, output_count)
    return _build_sequential(avgpool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), linear=linear)


def _build_sequential(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))
