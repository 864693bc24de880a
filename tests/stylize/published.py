"""Random networks in the layout of naoto0804/pytorch-AdaIN's files, and a reference AdaIN."""

import numpy as np
import torch
from torch import nn


def _build_network(initial_layers, channels, layer_spec, resampling_layer, width_divisor):
    layers = list(initial_layers)
    for entry in layer_spec.split():
        if entry == "|":
            layers.append(resampling_layer)
            continue
        out_channels = 3 if entry == "3" else int(entry) // width_divisor
        convolution = nn.Conv2d(channels, out_channels, 3)
        nn.init.kaiming_normal_(convolution.weight)
        layers += [nn.ReflectionPad2d(1), convolution, nn.ReLU()]
        channels = out_channels
    return nn.Sequential(*layers)


def write_adain_weights(directory, width_divisor=16):
    """Return the files and their networks. `width_divisor=1` gives the published sizes."""
    torch.manual_seed(0)
    vgg19 = "64 64 | 128 128 | 256 256 256 256 | 512 512 512 512 | 512 512 512 512"
    vgg = _build_network([nn.Conv2d(3, 3, 1)], 3, vgg19, nn.MaxPool2d(2, ceil_mode=True), width_divisor)
    layer_spec = "256 | 256 256 256 128 | 128 64 | 64 3"
    upsampling = nn.UpsamplingNearest2d(scale_factor=2)
    decoder = _build_network([], 512 // width_divisor, layer_spec, upsampling, width_divisor)[:-1]
    with torch.no_grad():  # so that the output is neither flat nor clipped
        sample = decoder(vgg[:31](torch.rand(2, 3, 32, 32)))
        scale = 0.2 / sample.std((0, 2, 3))
        decoder[-1].weight *= scale[:, None, None, None]
        decoder[-1].bias.copy_(0.5 + scale * (decoder[-1].bias - sample.mean((0, 2, 3))))
    files = directory / "decoder.pth", directory / "vgg_normalised.pth"
    for network, file in zip((decoder, vgg), files, strict=True):
        torch.save(network.state_dict(), file, _use_new_zipfile_serialization=False)
    return files, (vgg[:31], decoder)


@torch.no_grad()
def apply_reference_adain(encoder, decoder, content, style, alpha=1.0):
    content_features, style_features = (
        encoder(torch.tensor(image).permute(2, 0, 1)[None].contiguous() / 255) for image in (content, style)
    )
    mean, variance = style_features.mean((2, 3), keepdim=True), style_features.var((2, 3), keepdim=True)
    content_std = (content_features.var((2, 3), keepdim=True) + 1e-5).sqrt()
    whitened = (content_features - content_features.mean((2, 3), keepdim=True)) / content_std
    decoded = decoder(alpha * (whitened * (variance + 1e-5).sqrt() + mean) + (1 - alpha) * content_features)
    return np.round(255 * decoded[0].clamp(0, 1).permute(1, 2, 0).numpy()).astype(np.uint8)


def read_file_tree(root):
    return {
        path.relative_to(root).as_posix(): path.is_file() and path.read_bytes() for path in root.rglob("*")
    }
