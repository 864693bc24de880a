"""A benchmark's images, which are decoded once into a cache that all networks and processes read."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from texbias.data.loading.augment import get_eval_batch_size
from texbias.data.loading.staging import decode_to_cache
from texbias.data.loading.store import PackedImages, PixelFile
from texbias.data.sources.synsets import list_output_superclasses
from texbias.errors import InputError
from texbias.io.digests import compute_digest
from texbias.measures.crops import crop_batch

# Every benchmark defines its images at this size. They are then resized to a network's resolution.
IMAGE_SIZE = 224
_IMAGE_BYTES = 3 * IMAGE_SIZE**2

type OutputClasses = Sequence[str | None]


@dataclass(frozen=True)
class ImageSet:
    """`read_item` returns `images_per_item` images of `IMAGE_SIZE`, concatenated along the first axis."""

    read_item: Callable[[Any], np.ndarray]
    items: np.ndarray
    item_digests: np.ndarray
    protocol: str  # identifies `read_item`. A change of its pixels requires another value
    images_per_item: int = 1

    def __len__(self) -> int:
        return len(self.items) * self.images_per_item

    @property
    def digests(self) -> np.ndarray:
        return np.append(self.item_digests, compute_digest(self.protocol.encode()))

    def stage(self, cache: Path) -> PixelFile:
        return decode_to_cache(self.read_item, self.items, self.digests, cache)


@dataclass(frozen=True)
class Benchmark:
    image_sets: dict[str, ImageSet]
    # Raises InputError if a network with these outputs cannot be scored.
    check_classes: Callable[[OutputClasses], object]
    # decide(logits, output_classes) returns a row for each image, which is stored. It must be picklable.
    decide: Callable[..., np.ndarray]


@dataclass(frozen=True)
class UnitBenchmark(Benchmark):
    """A benchmark of one image set, whose scores are functions of means over units: images, or pairs."""

    description: str
    strata: np.ndarray  # the stratum of each unit, within which the bootstrap resamples
    # Maps one network's decisions, and weights of shape (units, resamples), to scores of shape (resamples,).
    compute_scores: Callable[[np.ndarray, np.ndarray], dict[str, np.ndarray]]
    human_scores: dict[str, float]  # as published


def require_imagenet_classes(output_classes: OutputClasses) -> None:
    if list(output_classes) != list_output_superclasses():
        raise InputError("This benchmark requires ImageNet's 1,000 outputs, in their standard order.")


def resize_image(image: np.ndarray) -> np.ndarray:
    return np.asarray(Image.fromarray(image).resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BILINEAR))


def iterate_batches(path: Path, rows: range, resolution: int, device: torch.device) -> Iterator[torch.Tensor]:
    """Yield uint8 batches of the consecutive `rows` of the file that `ImageSet.stage` wrote."""
    batch_size = get_eval_batch_size(resolution, device)
    for start in rows[::batch_size]:
        count = min(batch_size, rows.stop - start)
        pixels = torch.from_numpy(
            np.fromfile(path, np.uint8, count * _IMAGE_BYTES, offset=start * _IMAGE_BYTES)
        )
        if resolution == IMAGE_SIZE:
            yield pixels.view(count, IMAGE_SIZE, IMAGE_SIZE, 3).to(device)
        else:
            images = PackedImages(pixels, _IMAGE_BYTES * np.arange(count), np.full((count, 2), IMAGE_SIZE))
            yield crop_batch(images, resolution, center=False).to(device)
