"""Loading an encoder and its decoder, from the published checkpoints or from one of `train-decoder`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from texbias.errors import InputError
from texbias.models.torch_file import load_torch_file
from texbias.stylize.networks import build_decoder, build_encoder, get_block_channels, list_convolutions

FORMAT_VERSION = 1

# The indices of the 3 × 3 convolutions up to relu4_1 in vgg_normalised.pth, and of those in decoder.pth.
_PUBLISHED_ENCODER = ((2, 5), (9, 12), (16, 19, 22, 25), (29,))
_PUBLISHED_DECODER = ((1,), (5, 8, 11, 14), (18, 21), (25, 28))


@dataclass(frozen=True)
class AdainNetworks:
    encoder: nn.Sequential
    decoder: nn.Sequential
    training_image_size: int  # the maximum of an image's shorter side during decoder training

    def move_to_device(self) -> torch.device:
        """Move both networks to the GPU, if there is one."""
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        for network in (self.encoder.requires_grad_(False), self.decoder):
            network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return device

    def to_checkpoint(self) -> dict[str, Any]:
        """Return everything that `restore_adain_networks` needs."""
        networks = {"encoder": self.encoder, "decoder": self.decoder}
        return {"texbias_decoder": FORMAT_VERSION, "size": self.training_image_size} | {
            name: {"blocks": get_block_channels(network), "state": network.state_dict()}
            for name, network in networks.items()
        }


def load_adain_networks(decoder: Path | None, encoder: Path | None = None) -> AdainNetworks:
    if decoder is None:
        raise InputError(
            "Style transfer needs weights. Either give the published ones of naoto0804/pytorch-AdaIN, as "
            "`--encoder vgg_normalised.pth --decoder decoder.pth`, or train a decoder with "
            "`texbias train-decoder SOURCE --styles DIR -o FILE` and give `--decoder FILE`."
        )
    checkpoint = read_weights_file(decoder)
    if "texbias_decoder" in checkpoint:
        if encoder:
            raise InputError(f"{decoder} contains the encoder that it was trained with. Omit --encoder.")
        if "optimiser" in checkpoint:
            raise InputError(f"{decoder} is partially trained. Repeat its `texbias train-decoder` command.")
        return restore_adain_networks(checkpoint, decoder)
    if encoder is None:
        raise InputError(f"{decoder} does not contain its encoder. Add --encoder vgg_normalised.pth.")
    vgg = load_published_encoder(encoder)
    try:
        blocks = _read_block_channels(checkpoint, _PUBLISHED_DECODER)
        network = build_decoder(get_block_channels(vgg)[-1][-1], blocks)
        network.load_state_dict(checkpoint)
    except (KeyError, TypeError, RuntimeError):
        raise InputError(f"{decoder} is not an AdaIN decoder for {encoder}, such as decoder.pth.") from None
    return AdainNetworks(vgg, network, 512)


def restore_adain_networks(checkpoint: dict[str, Any], path: Path) -> AdainNetworks:
    if checkpoint["texbias_decoder"] > FORMAT_VERSION:
        raise InputError(f"The decoder {path} has format {checkpoint['texbias_decoder']}: upgrade texbias.")
    encoder = build_encoder(checkpoint["encoder"]["blocks"])
    decoder = build_decoder(get_block_channels(encoder)[-1][-1], checkpoint["decoder"]["blocks"])
    encoder.load_state_dict(checkpoint["encoder"]["state"])
    decoder.load_state_dict(checkpoint["decoder"]["state"])
    return AdainNetworks(encoder, decoder, checkpoint["size"])


def read_weights_file(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"The weights file {path} does not exist.")
    try:
        with path.open("rb") as file:
            return dict(load_torch_file(file))
    except Exception:  # pickle, zip and torch each have their own errors
        raise InputError(
            f"Cannot read {path} as PyTorch weights: it is damaged, or contains Python objects, which could "
            "run code and are not loaded. Lua's .t7 files are not supported."
        ) from None


def load_published_encoder(path: Path) -> nn.Sequential:
    checkpoint = read_weights_file(path)
    try:
        encoder = build_encoder(_read_block_channels(checkpoint, _PUBLISHED_ENCODER))
        # The file continues to relu5_4.
        encoder.load_state_dict({key: checkpoint[key] for key in encoder.state_dict()})
    except (KeyError, TypeError, RuntimeError):
        raise InputError(f"{path} is not an AdaIN encoder, such as vgg_normalised.pth.") from None
    return encoder


def _read_block_channels(state: dict[str, Any], layer_indices: Sequence[Sequence[int]]) -> list[list[int]]:
    return [[len(state[f"{index}.weight"]) for index in block] for block in layer_indices]


def load_pretrained_encoder(name: str) -> nn.Sequential:
    """Load `timm:NAME` or `torchvision:NAME`, which must be a VGG without batch normalisation."""
    from texbias.models.pretrained import load_pretrained

    if "vgg" not in name or "_bn" in name or "repvgg" in name:
        raise InputError(f"The encoder must be a VGG without batch normalisation, and {name} is not.")
    classifier = load_pretrained(name)
    return convert_vgg_encoder(classifier.model.get_submodule("features"), classifier.mean, classifier.std)


@torch.no_grad()
def convert_vgg_encoder(features: nn.Module, mean: Sequence[float], std: Sequence[float]) -> nn.Sequential:
    vgg = nn.Sequential(*features.children())
    *first_blocks, last_block = get_block_channels(vgg)[:4]
    encoder = build_encoder([*first_blocks, last_block[:1]])
    shift, scale = torch.tensor(mean), 1 / torch.tensor(std)
    input_layer, *convolutions = list_convolutions(encoder)
    input_layer.load_state_dict({"weight": torch.diag(scale)[..., None, None], "bias": -shift * scale})
    for target, source in zip(convolutions, list_convolutions(vgg), strict=False):
        target.load_state_dict(source.state_dict())
    return encoder


@torch.no_grad()
def normalise_activations(encoder: nn.Sequential, images: torch.Tensor) -> None:
    """Scale each channel to a mean square of 1, so that no layer or channel dominates the loss.

    The next layer undoes the scale, and ReLU and pooling commute with it, so the features are equivalent.
    """
    scale = images.new_ones(3)
    images = encoder[0](images)
    for layer in list(encoder)[1:]:
        if isinstance(layer, nn.Conv2d) and layer.bias is not None:
            layer.weight *= scale[:, None, None]
            scale = layer(images).relu().square().mean((0, 2, 3)).sqrt()
            scale = scale.clamp(min=0.1 * float(scale.mean()) + 1e-8)  # some are rarely active in a sample
            layer.weight /= scale[:, None, None, None]
            layer.bias /= scale
        images = layer(images)
