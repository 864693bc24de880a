"""Builds untrained networks by name. torchvision and timm are imported lazily, as each takes seconds."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from texbias.config.components import Component, compute_code_fingerprint
from texbias.errors import InputError, suggest_names
from texbias.models import clip, hugging_face
from texbias.models.architectures.alexnet import build_alexnet_narrow, build_small_alexnet
from texbias.models.architectures.attention import build_resnet50_attention, build_small_attention
from texbias.models.architectures.bagnet import build_bagnet17, build_small_bagnet
from texbias.models.architectures.cornet import CORnetR, build_cornet_s, build_cornet_z
from texbias.models.architectures.small_cnn import build_small_cnn
from texbias.models.model_name import CONFIGURED_PREFIXES

BUILTIN_ARCHITECTURES: dict[str, Callable[..., nn.Module]] = {
    "alexnet_narrow": build_alexnet_narrow,
    "bagnet17": build_bagnet17,
    "cornet_r": CORnetR,
    "cornet_s": build_cornet_s,
    "cornet_z": build_cornet_z,
    "resnet50_attention": build_resnet50_attention,
    "small_alexnet": build_small_alexnet,
    "small_attention": build_small_attention,
    "small_bagnet": build_small_bagnet,
    "small_cnn": build_small_cnn,
}


def build_model(arch: str | Component, output_count: int, resolution: int) -> nn.Module:
    """Build a network, initialised from torch's global generator. torchvision has precedence over timm."""
    component = Component(arch)
    name, arguments = component.name, dict[str, Any](component.arguments)
    if "drop_path" in arguments and not component.is_user_defined:
        rate = arguments.pop("drop_path")
        return _build_with_drop_path(name, arguments, rate, output_count, resolution)
    if name in BUILTIN_ARCHITECTURES:
        return BUILTIN_ARCHITECTURES[name](output_count, **arguments)
    if component.is_user_defined:
        if not isinstance(model := component.bind("architecture", "output_count")(output_count), nn.Module):
            raise InputError(
                f"The architecture {name} must return a torch.nn.Module, "
                f"and returned a {type(model).__name__}."
            )
        return model
    if name.startswith(CONFIGURED_PREFIXES):
        return _build_configured_model(name, output_count, resolution, arguments)
    if name in list_torchvision_models():
        return _build_torchvision_model(name, output_count, resolution, arguments)

    import timm

    timm_name = name.removeprefix("timm:")
    if not timm.is_model(timm_name):
        known_names = [*BUILTIN_ARCHITECTURES, *dict.fromkeys(list_torchvision_models() + timm.list_models())]
        raise InputError(f"Unknown architecture {name!r}.{suggest_names(timm_name, known_names)}")
    if "." in timm_name:
        raise InputError(
            f"arch={name} names pretrained weights, but `arch` takes an architecture. "
            f"Set arch={name.partition('.')[0]}."
        )
    config = timm.models.get_pretrained_cfg(timm_name)
    if config and config.fixed_input_size:
        arguments["img_size"] = resolution
    return timm.create_model(
        timm_name, pretrained=False, checkpoint_path=None, num_classes=output_count, **arguments
    )


def _build_configured_model(
    name: str, output_count: int, resolution: int, arguments: dict[str, Any]
) -> nn.Module:
    library, _, source = name.partition(":")
    if library == "hf":
        return hugging_face.build_transformers_model(source, output_count, resolution, **arguments)
    if library == "open_clip":
        return clip.build_clip_model(source, output_count, resolution, **arguments)

    import timm

    if _read_timm_config(source)[0].get("fixed_input_size"):
        arguments["img_size"] = resolution
    return timm.create_model(expand_timm_source(source), num_classes=output_count, **arguments)


def expand_timm_source(source: str) -> str:
    directory = source.removeprefix("local-dir:")
    return source if directory == source else f"local-dir:{Path(directory).expanduser()}"


def _read_timm_config(source: str) -> tuple[dict[str, Any], str, dict[str, Any]]:
    """Return the pretrained configuration, the architecture and its arguments."""
    from timm.models import _hub

    kind, _, location = expand_timm_source(source).partition(":")
    try:
        return (_hub.load_model_config_from_hf if kind == "hf-hub" else _hub.load_model_config_from_path)(
            location
        )
    except Exception as error:  # a failed download or a damaged file raises many exception types
        raise InputError(f"Cannot read the configuration of timm:{source}: {error}") from None


def compute_source_fingerprint(name: str) -> str:
    """Hash the configuration file that defines an architecture, or else the user's code of a component."""
    if not name.startswith(CONFIGURED_PREFIXES):
        return compute_code_fingerprint(name)
    library, _, source = name.partition(":")
    config: object
    if library == "hf":
        config = hugging_face.read_config_file(source)
    else:
        config = clip.read_config(source) if library == "open_clip" else _read_timm_config(source)[1:]
    return hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()[:16]


def _build_with_drop_path(
    name: str, arguments: dict[str, Any], rate: float, output_count: int, resolution: int
) -> nn.Module:
    """`rate` is the probability for the last block. It rises linearly from 0 for the first."""
    import timm
    from torchvision.ops import StochasticDepth

    if conflicts := arguments.keys() & {"drop_path_rate", "stochastic_depth_prob"}:
        raise InputError(f"Set drop_path or arch.{min(conflicts)}, not both.")
    is_timm = name not in BUILTIN_ARCHITECTURES and name not in list_torchvision_models()
    try:
        options = {"drop_path_rate": float(rate)} if is_timm else {}
        model = build_model(Component(name, **arguments, **options), output_count, resolution)
    except TypeError as error:
        if "'drop_path_rate'" not in str(error):
            raise
        model = build_model(Component(name, **arguments), output_count, resolution)
    # Several of torchvision's builders take no rate, so their layers are rescaled.
    layers = [module for module in model.modules() if isinstance(module, StochasticDepth) and module.p]
    default_rate = max((layer.p for layer in layers), default=0)
    for layer in layers:
        layer.p = rate * layer.p / default_rate
    if rate and not layers and not any("DropPath" in type(module).__name__ for module in model.modules()):
        hint = f" Try arch=timm:{name}." if not is_timm and timm.is_model(name) else ""
        raise InputError(f"drop_path={rate} requires stochastic depth, which arch={name} lacks.{hint}")
    return model


def list_torchvision_models() -> list[str]:
    import torchvision

    return torchvision.models.list_models(torchvision.models)


def has_transform_input(arch: str) -> bool:
    """Whether `arch` has torchvision's flag `transform_input`, which no state dict records."""
    return arch in ("googlenet", "inception_v3")


def _build_torchvision_model(
    name: str, output_count: int, resolution: int, arguments: dict[str, Any]
) -> nn.Module:
    import torchvision

    options: dict[str, object] = {}
    if has_transform_input(name):
        options = {"aux_logits": False, "init_weights": True}
    elif name.startswith("vit_"):
        options = {"image_size": resolution}
    return torchvision.models.get_model(name, weights=None, num_classes=output_count, **options, **arguments)
