"""A run's network with its preprocessing, for interactive use."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from texbias.data.loading.augment import Normaliser, get_eval_batch_size
from texbias.data.loading.store import PackedImages
from texbias.data.sources.decode import limit_image_size
from texbias.errors import InputError
from texbias.measures.crops import crop_batch
from texbias.models.classifier import Classifier
from texbias.models.precision import use_float32

# One image or several, of any sizes. An array or a tensor has uint8 pixels of shape (height, width, 3).
type Images = Image.Image | np.ndarray | Tensor | Iterable[Image.Image | np.ndarray | Tensor]


@dataclass(frozen=True, repr=False)
class TrainedModel:
    """Calling it maps images to logits of shape (images, outputs).

    `center` selects the center crop, or else the whole image, as for the stimuli. The default is the crop of
    the run's validation images.
    """

    name: str
    classifier: Classifier
    class_names: Sequence[str]  # of each output. Empty if the outputs are not classes

    @property
    def model(self) -> nn.Module:
        return self.classifier.model

    @property
    def resolution(self) -> int:
        return self.classifier.resolution

    @property
    def mean(self) -> Sequence[float]:
        return self.classifier.mean

    @property
    def std(self) -> Sequence[float]:
        return self.classifier.std

    def __repr__(self) -> str:
        return f"TrainedModel({self.name!r}, resolution={self.resolution}, {len(self.class_names)} classes)"

    def preprocess(self, images: Images, center: bool | None = None) -> Tensor:
        """Resize, crop and normalise `images` into the input of `model`, on its device."""
        batch, device = PackedImages.from_arrays(_list_pixel_arrays(images)), self._get_device()
        pixels = crop_batch(batch, self.resolution, self.classifier.center if center is None else center)
        return Normaliser(device, self.mean, self.std)(pixels.to(device)).contiguous()

    def __call__(self, images: Images, center: bool | None = None) -> Tensor:
        batches = self.preprocess(images, center).split(
            get_eval_batch_size(self.resolution, self._get_device())
        )
        with torch.no_grad(), use_float32():
            return torch.cat([self.model(batch) for batch in batches])

    def predict(self, images: Images, center: bool | None = None) -> list[str]:
        """Return the class name of each image's largest logit."""
        if not self.class_names:
            raise InputError(f"The outputs of {self.name} are not classes. Call it to get the logits.")
        return [self.class_names[index] for index in self(images, center).argmax(1).tolist()]

    def _get_device(self) -> torch.device:
        return next(self.model.parameters(), torch.zeros(0)).device


def _list_pixel_arrays(images: Images) -> list[np.ndarray]:
    is_single = images.ndim != 4 if isinstance(images, np.ndarray | Tensor) else isinstance(images, str)
    arrays = list(map(_to_pixel_array, [images] if is_single or not isinstance(images, Iterable) else images))
    if not arrays:
        raise InputError("`images` is empty.")
    return arrays


def _to_pixel_array(image: object) -> np.ndarray:
    expected = "An image must be a PIL image, or uint8 pixels of shape (height, width, 3)"
    if isinstance(image, np.ndarray | Tensor):
        if image.dtype not in (np.uint8, torch.uint8) or image.shape[2:] != (3,) or 0 in image.shape:
            raise InputError(f"{expected}, not {image.dtype} of shape {tuple(image.shape)}.")
        image = Image.fromarray(image.cpu().numpy() if isinstance(image, Tensor) else image)
    if not isinstance(image, Image.Image):
        raise InputError(f"{expected}, not {type(image).__name__}.")
    return np.asarray(limit_image_size(image.convert("RGB")))
