"""AdaIN's encoder and decoder, with the layer indices of the published checkpoints."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import nn

from texbias.stylize.settings import ADAIN_LAYERS

# The output channels of each convolution, grouped into blocks of one resolution.
BlockChannels = Sequence[Sequence[int]]


def build_encoder(blocks: BlockChannels) -> nn.Sequential:
    """Build a VGG for pixels in [0, 1]. Its first layer applies VGG's input normalisation."""
    layers: list[nn.Module] = [nn.Conv2d(3, 3, 1)]
    for previous_block, block in pairwise([[3], *blocks]):
        layers += [*_build_block(previous_block[-1], block), nn.MaxPool2d(2, ceil_mode=True)]
    return nn.Sequential(*layers[:-1])


def build_decoder(channels: int, blocks: BlockChannels) -> nn.Sequential:
    layers: list[nn.Module] = []
    for previous_block, block in pairwise([[channels], *blocks]):
        layers += [*_build_block(previous_block[-1], block), nn.Upsample(scale_factor=2)]
    return nn.Sequential(*layers[:-2])  # the output layer has no ReLU


def _build_block(channels: int, block: Sequence[int]) -> list[nn.Module]:
    return [
        layer
        for in_channels, out_channels in pairwise([channels, *block])
        for layer in (nn.ReflectionPad2d(1), nn.Conv2d(in_channels, out_channels, 3), nn.ReLU(inplace=True))
    ]


def list_convolutions(network: nn.Sequential) -> list[nn.Conv2d]:
    return [layer for layer in network if isinstance(layer, nn.Conv2d)]


def get_block_channels(network: nn.Sequential) -> list[list[int]]:
    blocks: list[list[int]] = [[]]
    for layer in network:
        if isinstance(layer, nn.MaxPool2d | nn.Upsample):
            blocks.append([])
        elif isinstance(layer, nn.Conv2d) and layer.kernel_size == (3, 3):
            blocks[-1].append(layer.out_channels)
    return blocks


def build_mirrored_decoder(encoder: nn.Sequential, width: float = 1.0) -> nn.Sequential:
    """Build an untrained decoder that mirrors the encoder layer by layer, with `width` times its channels."""
    blocks = get_block_channels(encoder)
    in_channels = [3, *(math.ceil(width * channels) for block in blocks for channels in block)][:-1]
    mirrored_blocks = [[in_channels.pop() for _ in block] for block in reversed(blocks)]
    decoder = build_decoder(blocks[-1][-1], mirrored_blocks)
    # With torch's default initialisation the activations vanish with depth. The output starts near grey.
    *hidden_layers, output_layer = list_convolutions(decoder)
    for layer in hidden_layers:
        nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    output_layer.load_state_dict({"weight": 0.05 * output_layer.weight, "bias": torch.full((3,), 0.45)})
    return decoder


def truncate_encoder(encoder: nn.Sequential, layer: str) -> nn.Sequential:
    last_index = _list_style_layer_indices(encoder)[ADAIN_LAYERS.index(layer) + 1]
    return nn.Sequential(*list(encoder)[: last_index + 1])


def _list_style_layer_indices(encoder: nn.Sequential) -> list[int]:
    """Return the indices of relu1_1, relu2_1 and so on."""
    return [3, *(i + 3 for i, layer in enumerate(encoder) if isinstance(layer, nn.MaxPool2d))]


def extract_style_features(encoder: nn.Sequential, images: torch.Tensor) -> list[torch.Tensor]:
    """Return each block's first ReLU output, for the style loss. The last is the encoder's output."""
    style_layer_indices, features = _list_style_layer_indices(encoder), []
    for index, layer in enumerate(encoder):
        images = layer(images)
        if index in style_layer_indices:
            features.append(images)
    return features


def compute_channel_statistics(features: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
    """Return (images, 2, channels): each channel's mean and std over the positions where `mask` is 1."""
    if mask is None:
        mask = features.new_ones(1, 1, *features.shape[2:])
    count = mask.sum((2, 3))
    mean = (features * mask).sum((2, 3)) / count
    squares = ((features - mean[..., None, None]) * mask).square().sum((2, 3))
    # The published decoder was trained with the unbiased variance and this epsilon.
    return torch.stack([mean, (squares / (count - 1).clamp(min=1) + 1e-5).sqrt()], dim=1)


def apply_adain(
    features: torch.Tensor,
    content_statistics: torch.Tensor,
    style_statistics: torch.Tensor,
    alpha: float = 1.0,
) -> torch.Tensor:
    """Equations 8 and 14 of Huang & Belongie: renormalise the features to the style's statistics."""
    mean, std = content_statistics.lerp(style_statistics, alpha).unbind(1)
    scale = std / content_statistics[:, 1]
    shift = mean - scale * content_statistics[:, 0]
    return torch.addcmul(shift[..., None, None], features, scale[..., None, None])
