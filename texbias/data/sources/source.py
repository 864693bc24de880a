"""The interface that every dataset layout implements."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np

from texbias.io.digests import compute_digest

Split = Literal["train", "val"]
SPLITS: tuple[Split, ...] = ("train", "val")


@dataclass(frozen=True)
class ImageListing:
    """The metadata of a split's images. Each array has one entry per image."""

    image_ids: np.ndarray  # the source's identifier, such as a path or a row index of a pack
    classes: np.ndarray  # the class name
    ranks: np.ndarray  # the order in which a subset selects images: for a file, a hash of its stem
    styles: np.ndarray | None = None  # the style name
    exemplars: np.ndarray | None = None  # integers that are equal for the copies of one content image
    style_exemplars: np.ndarray | None = None  # the same for style images

    def __getitem__(self, indices: np.ndarray) -> "ImageListing":
        columns: list[Any] = [None if column is None else column[indices] for column in vars(self).values()]
        return ImageListing(*columns)

    def __len__(self) -> int:
        return len(self.image_ids)


def compute_file_ranks(files: Iterable[str]) -> np.ndarray:
    stems = (file.rpartition(os.sep)[2].rpartition(".")[0] for file in files)
    return np.array([compute_digest(os.fsencode(stem)) for stem in stems], dtype=np.int64)


class DatasetSource(Protocol):
    path: Path

    # The object class of each class of either split. For a synset it is the superclass, or None if there is
    # none. Any other class is its own object class.
    object_class_map: dict[str, str | None]

    # Whether `select_subset` selects different classes for each split, as it does from ImageNet-C.
    has_versions: bool

    def require_subset(self, all_classes: bool, images_per_class: int | None) -> None:
        """Raise `InputError` if this source contains only a part of the subset."""

    def list_images(self, split: Split, classes: Sequence[str]) -> ImageListing: ...

    def get_digests(self, split: Split, image_ids: np.ndarray) -> np.ndarray:
        """Return an int64 digest of each image's original file."""

    def read_image(self, split: Split, image_id: str | int) -> np.ndarray:
        """Return the image as uint8 (height, width, 3)."""
