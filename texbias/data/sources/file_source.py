"""The base class of the dataset sources that store each image in a file."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from texbias.data.sources.decode import decode_image
from texbias.data.sources.source import ImageListing, Split, compute_file_ranks
from texbias.io.digests import compute_file_digests


class FileSource(ABC):
    """A `DatasetSource` whose image ids are absolute paths."""

    object_class_map: dict[str, str | None]
    has_versions = False

    def __init__(self, path: Path, cache: Path | None) -> None:
        self.path, self._cache_directory = path, cache

    def require_subset(self, all_classes: bool, images_per_class: int | None) -> None:  # noqa: B027
        """The files are the complete dataset, so every subset is available."""

    @abstractmethod
    def list_images(self, split: Split, classes: Sequence[str]) -> ImageListing: ...

    def get_digests(self, split: Split, image_ids: np.ndarray) -> np.ndarray:
        return compute_file_digests(image_ids.tolist(), self._cache_directory)

    def read_image(self, split: Split, image_id: str | int) -> np.ndarray:
        return decode_image(str(image_id))

    def read_file(self, split: Split, image_id: str | int) -> bytes:
        return Path(str(image_id)).read_bytes()


def create_file_listing(files_by_class: Mapping[str, Sequence[str]]) -> ImageListing:
    files = [file for class_files in files_by_class.values() for file in class_files]
    classes = [name for name, class_files in files_by_class.items() for _ in class_files]
    return ImageListing(
        np.array(files, dtype=object), np.array(classes, dtype=str), compute_file_ranks(files)
    )
