"""A trained network with its preprocessing and its output classes."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from texbias.data.loading.augment import IMAGENET_MEAN, IMAGENET_STD, Normaliser
from texbias.data.sources.synsets import (
    SUPERCLASS_BY_SYNSET,
    SUPERCLASSES,
    SYNSET_PATTERN,
    list_output_superclasses,
)
from texbias.errors import InputError
from texbias.models.memory_format import try_channels_last
from texbias.models.precision import use_float32


@dataclass(frozen=True)
class ValidationCrop:
    """The resize and crop that a library applies to validation images, in timm's parameters."""

    crop_pct: float
    interpolation: str
    crop_mode: str = "center"


@dataclass(frozen=True)
class TextEncoder:
    module: nn.Module
    tokenize: Callable[[list[str]], torch.Tensor]  # padded to the context length
    encode: Callable[[torch.Tensor], torch.Tensor]


class HeadedNetwork(nn.Module):
    """A network that returns features, followed by a head."""

    def __init__(self, backbone: nn.Module, head: nn.Module | None = None) -> None:
        super().__init__()
        self.backbone, self.head = backbone, head or nn.Identity()

    @staticmethod
    def with_linear_head(backbone: nn.Module, output_count: int, resolution: int) -> "HeadedNetwork":
        with torch.no_grad():
            feature_count = backbone.eval()(torch.zeros(1, 3, resolution, resolution)).shape[1]
        return HeadedNetwork(backbone, nn.Linear(feature_count, output_count)).train()

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.backbone(images))


@dataclass(frozen=True)
class Classifier:
    """`classes` is the class or synset of each output. It is optional for 1,000, 207 and 16 outputs."""

    model: nn.Module
    resolution: int = 224
    mean: Sequence[float] = IMAGENET_MEAN
    std: Sequence[float] = IMAGENET_STD
    classes: Sequence[str | None] | None = None
    center: bool = True  # whether validation images get the center crop. Stimuli never do
    # Replaces the center crop. A function maps a PIL image to a uint8 array at `resolution`.
    validation_crop: ValidationCrop | Callable[[Any], Any] | None = None
    details: Mapping[str, Any] = field(default_factory=dict)  # columns that describe an added readout
    text_encoder: TextEncoder | None = None  # of a CLIP model that has no zero-shot head yet

    @property
    def is_backbone(self) -> bool:
        """Whether the outputs are known not to be classes."""
        return self.classes is not None and not len(self.classes)

    @staticmethod
    def from_model(model: nn.Module) -> "Classifier":
        """Use the preprocessing that timm recorded on `model`, or else ImageNet's."""
        config = getattr(model, "pretrained_cfg", None)
        if not config:
            return Classifier(model)

        from timm.data import resolve_data_config

        config = resolve_data_config(model=model)
        crop = ValidationCrop(config["crop_pct"], config["interpolation"], config["crop_mode"])
        return Classifier(
            model, config["input_size"][-1], config["mean"], config["std"], validation_crop=crop
        )


class InferenceModel:
    """A classifier as a function from uint8 (images, height, width, 3) to float32 logits, in eval mode."""

    def __init__(self, classifier: Classifier) -> None:
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._normaliser = Normaliser(self.device, classifier.mean, classifier.std)
        # Copied, because the caller may still be training it.
        self.model = copy.deepcopy(classifier.model).to(self.device, torch.float32).eval()
        resolution = classifier.resolution
        is_channels_last = try_channels_last(self.model, resolution, self.device)
        self._memory_format = torch.channels_last if is_channels_last else torch.contiguous_format
        try:
            self.output_count = self(torch.zeros(2, resolution, resolution, 3, dtype=torch.uint8)).shape[1]
        except RuntimeError as error:
            raise InputError(f"The network fails on images of {resolution} px: {error}") from None

    def preprocess_images(self, pixels: torch.Tensor) -> torch.Tensor:
        return self._normaliser(pixels.to(self.device)).contiguous(memory_format=self._memory_format)

    def __call__(self, pixels: torch.Tensor) -> torch.Tensor:
        with torch.inference_mode(), use_float32():
            return validate_logits(self.model(self.preprocess_images(pixels)))


def validate_logits(logits: object) -> torch.Tensor:
    if not isinstance(logits, torch.Tensor) or logits.ndim != 2:
        actual = f"shape {tuple(logits.shape)}" if isinstance(logits, torch.Tensor) else type(logits).__name__
        raise InputError(
            f"The network must return one tensor of logits, of shape (images, outputs), not {actual}."
        )
    if not (logits < torch.inf).all():
        raise InputError("The network's outputs are not finite.")
    return logits


def infer_output_classes(labels: Sequence[str]) -> Sequence[str | None] | None:
    """Return `Classifier.classes` for the labels in a published configuration."""
    if all(label == f"LABEL_{index}" for index, label in enumerate(labels)):
        return None
    # ImageNet's 1,000 classes begin with these. Ports from TensorFlow have a background class first.
    first_labels = zip(labels[-1000:], ("tench", "goldfish"), strict=False)
    if len(labels) in (1000, 1001) and all(label.lower().startswith(name) for label, name in first_labels):
        return [None] * (len(labels) - 1000) + list_output_superclasses()
    # Among ImageNet-21k's words, "dog" is one output beside those of the breeds, and not their superclass.
    return labels if len(labels) < 1000 or SYNSET_PATTERN.fullmatch(labels[-1]) else ()


def resolve_output_classes(
    classes: Sequence[str | None] | None, output_count: int, required: bool = True
) -> list[str | None]:
    """Return the object class of each output, in lower case. A synset maps to its superclass, or None."""
    if classes is None:
        default_classes: dict[int, Sequence[str | None]] = {
            1000: list_output_superclasses(),
            len(SUPERCLASS_BY_SYNSET): sorted(SUPERCLASS_BY_SYNSET),
            16: list(SUPERCLASSES),
        }
        if output_count not in default_classes and required:
            raise InputError(
                f"The network has {output_count} outputs. Name the class of each with --classes."
            )
        classes = default_classes.get(output_count, [None] * output_count)
    if not len(classes):  # a self-supervised network, or a backbone
        return [None] * output_count
    if len(classes) != output_count:
        raise InputError(f"The network has {output_count} outputs, and {len(classes)} classes are named.")
    names = [name.strip().lower() if name else None for name in classes]
    return [
        SUPERCLASS_BY_SYNSET.get(name) if name and SYNSET_PATTERN.fullmatch(name) else name for name in names
    ]
