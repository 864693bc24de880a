"""Image models of the transformers library. A repository's own code is never run."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from texbias.errors import InputError
from texbias.models.classifier import Classifier, HeadedNetwork, TextEncoder, infer_output_classes
from texbias.models.model_name import import_extra


class TransformersNetwork(nn.Module):
    """Returns a classifier's logits, or a backbone's pooled features."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.is_bgr, self.projection = False, nn.Identity()
        if _has_text_encoder(network):
            network, self.projection = (
                network.vision_model,
                getattr(network, "visual_projection", nn.Identity()),
            )
        self.network, self._parameter_names = network, set(inspect.signature(network.forward).parameters)
        self._has_class_token = any(name.endswith("cls_token") for name, _ in network.named_parameters())

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        options: dict[str, Any] = {}
        if "interpolate_pos_encoding" in self._parameter_names:
            options["interpolate_pos_encoding"] = True
        if "noise" in self._parameter_names:  # an MAE sorts its patches by this, and by default shuffles them
            patch_count = (images.shape[-1] // self.network.config.patch_size) ** 2
            options["noise"] = torch.arange(patch_count, device=images.device).expand(len(images), -1)
        outputs = self.network(pixel_values=images.flip(1) if self.is_bgr else images, **options)
        if "logits" in outputs:
            return outputs.logits
        if "pooler_output" in outputs:
            return self.projection(outputs.pooler_output.flatten(1))
        hidden = outputs.last_hidden_state
        if hidden.ndim == 4:
            return hidden.mean((2, 3))
        return hidden[:, 0] if self._has_class_token else hidden.mean(1)


def read_config(name: str, **arguments: Any) -> Any:
    with _use_transformers(name) as transformers:
        config = transformers.AutoConfig.from_pretrained(_expand_path(name), trust_remote_code=False)
    for key, value in arguments.items():
        if not hasattr(config, key):
            raise TypeError(f"{type(config).__name__} got an unexpected keyword argument {key!r}")
        setattr(config, key, value)
    if hasattr(config, "mask_ratio"):  # an MAE would see a random quarter of the patches
        config.mask_ratio = 0.0
    return config


def read_config_file(name: str) -> dict[str, Any]:
    """Return the content of config.json, which unlike `read_config` is the same for every release."""
    with _use_transformers(name) as transformers:
        content = transformers.PreTrainedConfig.get_config_dict(_expand_path(name))[0]
    return {key: value for key, value in content.items() if not key.startswith(("_", "transformers_"))}


def build_transformers_model(name: str, output_count: int, resolution: int, **arguments: Any) -> nn.Module:
    """Build the untrained network of a repository's configuration. A backbone gets a linear head."""
    config = read_config(name, **arguments)
    if is_classifier := _is_classifier(config):
        config.num_labels = output_count
    with _use_transformers(name):
        model_class, options = _get_model_class(config)
        network = TransformersNetwork(model_class(config, **options).float())
    return network if is_classifier else HeadedNetwork.with_linear_head(network, output_count, resolution)


def load_transformers_model(name: str) -> Classifier:
    config, source = read_config(name), _expand_path(name)
    with _use_transformers(name) as transformers:
        model_class, options = _get_model_class(config)
        processor = transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
        model, report = model_class.from_pretrained(
            source, config=config, dtype=torch.float32, output_loading_info=True, **options
        )
    # transformers would leave these at their random initial values.
    if missing := sorted(key for key in report["missing_keys"] if not key.endswith("num_batches_tracked")):
        raise InputError(
            f"hf:{name} has no weights for {len(missing)} keys of its network, such as {missing[0]}."
        )
    network = TransformersNetwork(model).eval()
    classifier = _create_classifier(name, network, processor)
    if _is_classifier(config):
        labels = [label for _, label in sorted(config.id2label.items())]
        return replace(classifier, classes=infer_output_classes(labels))
    text_encoder = _create_text_encoder(name, model) if _has_text_encoder(model) else None
    return replace(classifier, model=HeadedNetwork(network), classes=(), text_encoder=text_encoder)


def _expand_path(name: str) -> str:
    return str(Path(name).expanduser()) if name.startswith("~") else name


def _is_classifier(config: Any) -> bool:
    return any("ForImageClassification" in name for name in config.architectures or ())


def _has_text_encoder(model: Any) -> bool:
    return all(hasattr(model, name) for name in ("get_text_features", "text_model", "vision_model"))


def _get_model_class(config: Any) -> tuple[Any, dict[str, bool]]:
    """Return a class of transformers itself, and the arguments that omit a backbone's untrained pooler."""
    transformers = import_extra("transformers")
    if _is_classifier(config) and hasattr(transformers, config.architectures[0]):
        return getattr(transformers, config.architectures[0]), {}
    if _is_classifier(config):
        return transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING[type(config)], {}
    model_class = transformers.MODEL_MAPPING[type(config)]
    if "pixel_values" not in inspect.signature(model_class.forward).parameters:
        raise ValueError(f"{model_class.__name__} is not an image model.")
    has_pooler = "add_pooling_layer" in inspect.signature(model_class.__init__).parameters
    return model_class, {"add_pooling_layer": False} if has_pooler else {}


def _create_classifier(name: str, network: TransformersNetwork, processor: Any) -> Classifier:
    """Measure the input size, channel order and normalisation, as processors declare them in many ways."""
    images = [Image.new("RGB", (96, 64), colour) for colour in ("black", "white", "red")]
    black, white, red = processor(images, return_tensors="pt")["pixel_values"].double()
    if black.shape != (3, resolution := black.shape[-1], resolution):
        raise InputError(
            f"hf:{name} takes inputs of shape {tuple(black.shape)}, which is not a square image."
        )
    network.is_bgr = bool((red - black)[2, resolution // 2, resolution // 2])
    std = 1 / (white - black)[:, resolution // 2, resolution // 2]
    measured = torch.stack([-black[:, resolution // 2, resolution // 2] * std, std])
    measured = measured.flip(1) if network.is_bgr else measured
    statistics: list[Any] = measured.round(decimals=5).tolist()
    declared = [getattr(processor, key, None) for key in ("image_mean", "image_std")]
    if all(isinstance(values, list | tuple) and len(values) == 3 for values in declared):
        is_equal = torch.allclose(measured, torch.tensor(declared).double(), atol=1e-5)
        statistics = declared if is_equal else statistics
    mean, std = map(tuple, statistics)
    crop = partial(_crop_with_processor, processor, mean, std, network.is_bgr)
    return Classifier(network, resolution, mean, std, validation_crop=crop)


def _crop_with_processor(
    processor: Any, mean: Sequence[float], std: Sequence[float], is_bgr: bool, image: Image.Image
) -> np.ndarray:
    """Return the uint8 RGB pixels of the processor's output. Its `size` has no uniform meaning."""
    inputs = processor(image, return_tensors="pt")["pixel_values"][0].permute(1, 2, 0)
    pixels = (inputs.flip(2) if is_bgr else inputs) * torch.tensor(std) + torch.tensor(mean)
    return (255 * pixels).round().clamp(0, 255).to(torch.uint8).numpy()


def _create_text_encoder(name: str, model: Any) -> TextEncoder:
    def tokenize_texts(texts: list[str]) -> torch.Tensor:
        with _use_transformers(name) as transformers:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                _expand_path(name), trust_remote_code=False
            )
            length = model.config.text_config.max_position_embeddings
            options = {"padding": "max_length", "max_length": length, "truncation": True}
            return tokenizer(texts, return_tensors="pt", **options)["input_ids"]

    return TextEncoder(model, tokenize_texts, lambda tokens: model.get_text_features(tokens).pooler_output)


@contextmanager
def _use_transformers(name: str) -> Iterator[Any]:
    """Silence the library's reports and progress bars, and convert its errors."""
    transformers = import_extra("transformers")
    logging = transformers.utils.logging
    verbosity, has_progress_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    except Exception as error:  # a failed download or a damaged file raises many exception types
        cause = " ".join(str(error).split())
        if "trust_remote_code" in cause:
            cause = "It requires code from its repository, which texbias never runs."
        raise InputError(f"Cannot load hf:{name}: {cause}") from None
    finally:
        logging.set_verbosity(verbosity)
        if has_progress_bars:
            logging.enable_progress_bar()
