"""Evaluation crops at a network's resolution."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from texbias.data.loading.augment import compute_fixed_crops, get_eval_batch_size, resample_crops
from texbias.data.loading.store import PackedImages
from texbias.io.threads import map_threaded
from texbias.models.classifier import Classifier


@dataclass(frozen=True)
class CropBatches:
    """Batches of whole, resized images. Each iteration reads them again."""

    read_image: Callable[[Any], np.ndarray]
    items: Sequence[Any]
    resolution: int
    device: torch.device

    def __iter__(self) -> Iterator[torch.Tensor]:
        batch_size = get_eval_batch_size(self.resolution, self.device)
        for images in itertools.batched(map_threaded(self.read_image, self.items), batch_size):
            yield crop_batch(PackedImages.from_arrays(images), self.resolution, center=False).to(self.device)


def crop_batch(batch: PackedImages, resolution: int, center: bool) -> torch.Tensor:
    return resample_crops(batch, compute_fixed_crops(batch.sizes, resolution, center), resolution)


def crop_validation_image(classifier: Classifier, image: np.ndarray) -> np.ndarray:
    """Return `image` at the classifier's resolution, resized and cropped as its weights were validated."""
    size, config = classifier.resolution, classifier.validation_crop
    if config is None:
        batch = PackedImages(
            torch.tensor(image).flatten(), np.zeros(1, np.int64), np.array([image.shape[:2]])
        )
        return crop_batch(batch, size, classifier.center)[0].numpy()
    if callable(config):
        return config(Image.fromarray(image))

    from timm.data import create_transform

    transform = create_transform(size, mean=tuple(classifier.mean), normalize=False, **asdict(config))
    return transform(Image.fromarray(image)).permute(1, 2, 0).numpy()
