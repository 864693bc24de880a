"""Models of the open_clip library: ARCH.TAG, hf-hub:REPOSITORY or local-dir:DIRECTORY."""

import logging
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from texbias.errors import InputError, suggest_names
from texbias.models.classifier import Classifier, HeadedNetwork, TextEncoder, ValidationCrop
from texbias.models.model_name import import_extra

_SOURCE_PREFIXES = ("hf-hub:", "local-dir:")
_CROP_MODES = {"shortest": "center", "squash": "squash", "longest": "border"}


def resolve_clip_name(name: str) -> str:
    """Return `name` with its source, or with an explicit tag, which may follow a dot, a slash or a colon."""
    open_clip = import_extra("open_clip")
    if name.startswith(_SOURCE_PREFIXES):
        return name
    if Path(name).expanduser().is_dir():
        return f"local-dir:{name}"
    arch, _, tag = re.sub("[/:]", ".", name, count=1).partition(".")
    if arch not in open_clip.list_models():
        if "/" in name:
            return f"hf-hub:{name}"
        raise InputError(f"open_clip has no model {arch!r}.{suggest_names(arch, open_clip.list_models())}")
    if not (tags := open_clip.list_pretrained_tags_by_model(arch)):
        raise InputError(f"open_clip has no pretrained weights for {arch}.")
    if tag and tag not in tags:
        raise InputError(f"open_clip:{arch} has no weights {tag!r}. Choose from: {', '.join(tags)}.")
    return f"{arch}.{tag or tags[0]}"


def read_config(name: str) -> dict[str, Any]:
    source, tag = _parse_name(name)
    open_clip = import_extra("open_clip")
    try:
        config = dict(open_clip.get_model_config(source))
    except Exception as error:  # a failed download or a damaged file raises many exception types
        raise InputError(f"Cannot read the configuration of open_clip:{name}: {error}") from None
    # OpenAI's weights need QuickGELU. open_clip only warns if the architecture's name lacks it.
    if tag and open_clip.get_pretrained_cfg(source, tag).get("quick_gelu"):
        config["quick_gelu"] = True
    return config


def build_clip_model(name: str, output_count: int, resolution: int) -> nn.Module:
    """Build the untrained image encoder, with a linear head."""
    options = {"load_weights": False, "pretrained_text": False, "force_image_size": resolution}
    return HeadedNetwork.with_linear_head(_create_model(name, **options).visual, output_count, resolution)


def load_clip_model(name: str) -> Classifier:
    """Return the image encoder as a backbone, and the text encoder that can give it a head."""
    source, tag = _parse_name(name)
    model = _create_model(name, pretrained=tag, require_pretrained=True).eval()
    config = import_extra("open_clip").get_model_preprocess_cfg(model)
    sides = {config["size"]} if isinstance(config["size"], int) else set(config["size"])
    if len(sides) != 1:
        raise InputError(f"open_clip:{name} takes images of size {config['size']}, which is not square.")

    def tokenize_texts(texts: list[str]) -> torch.Tensor:
        with _use_open_clip(name) as open_clip:
            return open_clip.get_tokenizer(source)(texts)

    return Classifier(
        HeadedNetwork(model.visual),
        sides.pop(),
        tuple(config["mean"]),
        tuple(config["std"]),
        classes=(),
        validation_crop=ValidationCrop(1, config["interpolation"], _CROP_MODES[config["resize_mode"]]),
        text_encoder=TextEncoder(model, tokenize_texts, partial(_encode_tokens, model)),
    )


def _encode_tokens(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    """Unlike its other classes, open_clip's `CLIP` accepts only tokens that fill its context."""
    length = tokens.shape[1]
    if type(model).__name__ != "CLIP" or model.attn_mask is None or length == model.context_length:
        return model.encode_text(tokens)
    truncated = {
        "positional_embedding": model.positional_embedding[:length],
        "attn_mask": model.attn_mask[:length, :length],
    }
    return torch.func.functional_call(model, truncated, (None, tokens))[1]


def _parse_name(name: str) -> tuple[str, str | None]:
    """Return open_clip's `model_name` and `pretrained`."""
    name = resolve_clip_name(name)
    if name.startswith("local-dir:"):
        return f"local-dir:{Path(name.removeprefix('local-dir:')).expanduser()}", None
    arch, _, tag = name.partition(".")
    return (name, None) if name.startswith("hf-hub:") else (arch, tag)


def _create_model(name: str, **options: Any) -> Any:
    with _use_open_clip(name) as open_clip:
        is_quick_gelu = read_config(name).get("quick_gelu", False)
        return open_clip.create_model(_parse_name(name)[0], force_quick_gelu=is_quick_gelu, **options)


@contextmanager
def _use_open_clip(name: str) -> Iterator[Any]:
    """Convert the library's errors, and silence its warning that a model is untrained."""
    config = read_config(name)
    with ExitStack() as stack:
        if re.search("hf_(model|tokenizer)_name", str(config)):
            # open_clip lets transformers ask on the terminal whether to run remote code. This declines.
            import_extra("transformers")
            loader = import_extra("transformers.dynamic_module_utils")
            stack.callback(setattr, loader, "TIME_OUT_REMOTE_CODE", loader.TIME_OUT_REMOTE_CODE)
            vars(loader)["TIME_OUT_REMOTE_CODE"] = 0
        logger = logging.getLogger("open_clip")
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        try:
            yield import_extra("open_clip")
        except Exception as error:
            cause = " ".join(str(error).split())
            if "trust_remote_code" in cause:
                cause = "It requires code from its repository, which texbias never runs."
            raise InputError(f"Cannot load open_clip:{name}: {cause}") from None
