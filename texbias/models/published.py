"""Loads a run's initial weights from a library, a function or a checkpoint file."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import nn

from texbias.config.components import Component
from texbias.data.loading.augment import NAMED_STATISTICS, ChannelStatistics
from texbias.errors import InputError
from texbias.models.build import build_model, has_transform_input, list_torchvision_models
from texbias.models.checkpoint import match_checkpoint
from texbias.models.checkpoint_name import parse_checkpoint_name
from texbias.models.classifier import Classifier
from texbias.models.layers import FEATURES_LAYER, LayerReader, activations, is_leaf
from texbias.models.model_name import CONFIGURED_PREFIXES, find_library_name, is_function_name
from texbias.models.position_embedding import resample_position_embeddings
from texbias.models.pretrained import bind_model_function, load_pretrained, resolve_pretrained_name
from texbias.models.readout import load_backbone


@dataclass(frozen=True)
class ExternalWeights:
    name: str  # with the library's tag, or the file's entry
    state_dict: dict[str, torch.Tensor]
    statistics: ChannelStatistics | None  # None for a file, if timm's for its architecture are not ImageNet's
    ambiguity_message: str = ""  # if set, why normalise=auto cannot use `statistics`

    @property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr(self.statistics).encode())
        for name, tensor in sorted(self.state_dict.items()):
            if tensor.is_floating_point():
                digest.update(name.encode())
                digest.update(tensor.float().contiguous().numpy().data)
        return digest.hexdigest()[:16]


def load_external_weights(init: str, arch: str | Component, resolution: int) -> ExternalWeights:
    """`init` is `pretrained`, LIBRARY:NAME, a directory, a file or module:function."""
    name = Component(arch).name
    if init == "pretrained":
        library = "torchvision:" if name in list_torchvision_models() else "timm:"
        init = name if name.startswith(("timm:", *CONFIGURED_PREFIXES)) else library + name
    if find_library_name(init):
        init = resolve_pretrained_name(init)
        classifier = load_pretrained(init)
    elif parsed := parse_checkpoint_name(init):
        return _load_checkpoint_weights(str(parsed[0]), parsed[1], arch, resolution)
    elif is_function_name(init):
        model = bind_model_function(init)()
        classifier = model if isinstance(model, Classifier) else Classifier.from_model(model)
        classifier.model.to("cpu", torch.float32)
    else:
        raise InputError(
            f"init={init} is not a file. Expected none, parent, pretrained, timm:NAME, torchvision:NAME, "
            "hf:NAME, open_clip:NAME, module:function, a model's directory or the path of a checkpoint."
        )
    statistics = tuple(classifier.mean), tuple(classifier.std)
    # `build_model` leaves transform_input off. After ImageNet's normalisation it equals normalise=half.
    if vars(classifier.model).get("transform_input"):
        vars(classifier.model)["transform_input"], statistics = False, NAMED_STATISTICS["half"]
    state = _get_verified_state_dict(classifier, init, arch)
    state = resample_position_embeddings(build_model(arch, 1000, resolution), state)
    return ExternalWeights(init, state, statistics)


def _load_checkpoint_weights(
    path: str, entry: str, arch: str | Component, resolution: int
) -> ExternalWeights:
    checkpoint = match_checkpoint(path, entry, arch, resolution, resample=True)
    classifier, name = Classifier.from_model(checkpoint.model), Component(arch).name
    state, statistics = checkpoint.model.state_dict(), NAMED_STATISTICS["imagenet"]
    if name.startswith(("hf:", "open_clip:")) and not checkpoint.statistics:
        return ExternalWeights(
            checkpoint.name, state, None, "A checkpoint does not record its normalisation."
        )
    if (tuple(classifier.mean), tuple(classifier.std)) != statistics and not checkpoint.statistics:
        ambiguity = f"timm does not normalise {arch} with ImageNet's statistics."
        return ExternalWeights(checkpoint.name, state, None, ambiguity)
    ambiguity = (
        f"A checkpoint of {arch} does not record transform_input. It is on for torchvision's published "
        "weights and those fine-tuned from them, and then equals normalise=half."
    )
    statistics = checkpoint.statistics or statistics
    return ExternalWeights(checkpoint.name, state, statistics, ambiguity if has_transform_input(name) else "")


def _get_verified_state_dict(
    classifier: Classifier, init: str, arch: str | Component
) -> dict[str, torch.Tensor]:
    """Return the weights of `classifier` by the keys of `arch`, if that computes the same features."""
    resolution, source = classifier.resolution, classifier.model
    model = build_model(arch, 1000, resolution)
    image = torch.randn(1, 3, resolution, resolution, generator=torch.Generator().manual_seed(0))
    for get_state_dict in (source.state_dict, lambda: _rename_by_call_order(source, model, image)):
        with suppress(InputError):
            load_backbone(model, state_dict := get_state_dict(), resolution)
            actual, expected = (
                activations(network, image, [FEATURES_LAYER])[FEATURES_LAYER] for network in (model, source)
            )
            if actual.shape == expected.shape and torch.allclose(actual, expected, atol=1e-3, rtol=1e-3):
                return state_dict
    if not find_library_name(init):
        hint = "Set `arch` to the architecture of the network that it returns."
    elif init.startswith(CONFIGURED_PREFIXES):
        hint = f"Set arch={init}."
    else:
        init_arch = init.partition(".")[0].removeprefix("torchvision:")
        hint = "Use timm's version of it." if init_arch == Component(arch).name else f"Set arch={init_arch}."
    raise InputError(f"init={init} is not the network that arch={arch} builds. {hint}")


def _rename_by_call_order(
    source: nn.Module, target: nn.Module, image: torch.Tensor
) -> dict[str, torch.Tensor]:
    """Pair the layers of two libraries' versions of a network, such as a ResNet, whose keys differ."""

    def list_layer_states(model: nn.Module) -> list[tuple[str, dict[str, torch.Tensor]]]:
        reader = LayerReader(model, image)
        names = [name for name in reader.output_shapes if is_leaf(reader.modules[name])]
        return [(name, state) for name in names if (state := reader.modules[name].state_dict())]

    pairs = zip(list_layer_states(target), list_layer_states(source), strict=False)
    return {f"{name}.{key}": tensor for (name, _), (_, state) in pairs for key, tensor in state.items()}
