"""Published models and the user's own, each with the preprocessing that it was trained with."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from torch import nn

from texbias.config.components import Component, unload_edited_modules
from texbias.errors import InputError, suggest_names
from texbias.models.build import expand_timm_source, list_torchvision_models
from texbias.models.classifier import Classifier, ValidationCrop, infer_output_classes
from texbias.models.clip import load_clip_model, resolve_clip_name
from texbias.models.hugging_face import load_transformers_model, read_config
from texbias.models.model_name import find_library_name


def resolve_pretrained_name(name: str) -> str:
    """Return `name` with an explicit weights tag, since a library's next release may change the default."""
    library, _, model = (find_library_name(name) or "").partition(":")
    resolvers = {
        "timm": _resolve_timm_name,
        "torchvision": _resolve_torchvision_name,
        "hf": _resolve_transformers_name,
        "open_clip": resolve_clip_name,
    }
    if library not in resolvers:
        raise InputError(
            f"Cannot evaluate {name!r}. Give timm:NAME, torchvision:NAME, hf:NAME or open_clip:NAME."
        )
    return f"{library}:{resolvers[library](model)}"


def load_pretrained(name: str) -> Classifier:
    """Load LIBRARY:NAME or a directory. A CLIP model is a backbone with a `text_encoder`."""
    library, _, model = resolve_pretrained_name(name).partition(":")
    loaders: dict[str, Callable[[str], Classifier]] = {
        "timm": _load_timm_model,
        "torchvision": _load_torchvision_model,
        "hf": load_transformers_model,
        "open_clip": load_clip_model,
    }
    try:
        return loaders[library](model)
    except InputError:
        raise
    except Exception as error:  # each library has its own errors for a failed download
        raise InputError(f"Cannot load the weights of {name}: {' '.join(str(error).split())}") from None


def bind_model_function(name: str) -> Callable[[], nn.Module | Classifier]:
    """Import module:function now, and return a function that calls it and validates its result."""
    component = Component.parse(name)
    unload_edited_modules(component.name)
    function = component.bind("model function")

    def create_model() -> nn.Module | Classifier:
        try:
            model = function()
        except Exception as error:
            raise InputError(f"The model function {name} raised {type(error).__name__}: {error}") from error
        if not isinstance(model, nn.Module | Classifier):
            raise InputError(
                f"The model function {name} must return a torch.nn.Module or a Classifier, "
                f"and returned a {type(model).__name__}."
            )
        return model

    return create_model


def _resolve_transformers_name(name: str) -> str:
    read_config(name)  # raises for an unknown name
    return name


def _resolve_timm_name(name: str) -> str:
    import timm

    if name.startswith(("hf-hub:", "hf_hub:", "local-dir:")):
        return name.replace("hf_hub:", "hf-hub:", 1)
    known_names = timm.list_pretrained()
    if name not in known_names and name not in {known_name.partition(".")[0] for known_name in known_names}:
        if Path(name).expanduser().is_dir():
            return f"local-dir:{name}"
        raise InputError(f"timm has no pretrained model {name!r}.{suggest_names(name, known_names)}")
    config = timm.models.get_pretrained_cfg(name)
    return f"{config.architecture}.{config.tag}" if config and config.tag else name


def _load_timm_model(name: str) -> Classifier:
    import timm

    model = timm.create_model(expand_timm_source(name), pretrained=True)
    config = vars(model)["pretrained_cfg"]
    if labels := config.get("label_names"):
        classes = infer_output_classes(labels) if isinstance(labels, list) else ()
    else:  # the user's own head may have one of the other standard sizes
        is_own_head = name.startswith(("hf-hub:", "local-dir:")) and config["num_classes"] in (16, 207)
        classes = None if config["num_classes"] == 1000 or is_own_head else ()
    return replace(Classifier.from_model(model), classes=classes)


def _resolve_torchvision_name(name: str) -> str:
    import torchvision

    arch, _, tag = name.partition(".")
    if arch not in list_torchvision_models():
        suggestion = suggest_names(arch, list_torchvision_models())
        raise InputError(f"torchvision has no classifier {arch!r}.{suggestion}")
    choices = torchvision.models.get_model_weights(arch).__members__
    weights = choices.get(tag.upper() or "DEFAULT")
    if weights is None:
        raise InputError(f"torchvision:{arch} has no weights {tag!r}. Choose from: {', '.join(choices)}.")
    return f"{arch}.{weights.name}"


def _load_torchvision_model(name: str) -> Classifier:
    import torchvision

    arch, _, tag = name.partition(".")
    weights = torchvision.models.get_model_weights(arch)[tag]
    transform, model = weights.transforms(), torchvision.models.get_model(arch, weights=weights)
    # timm resizes to floor(crop_size / crop_pct). The half pixel prevents an off-by-one from rounding.
    resolution = transform.crop_size[0]
    crop = ValidationCrop(resolution / (transform.resize_size[0] + 0.5), transform.interpolation.value)
    return Classifier(model, resolution, transform.mean, transform.std, validation_crop=crop)
