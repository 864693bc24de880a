"""The dataset of a user's layout that returns a `DatasetSource`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from texbias.config.components import compute_code_fingerprint
from texbias.data.sources.decode import limit_image_size
from texbias.data.sources.image_directory import DirectorySource
from texbias.data.sources.pack import PackSource
from texbias.data.sources.pools import CorruptedSource, CueConflictSource
from texbias.data.sources.source import DatasetSource, ImageListing, Split
from texbias.data.sources.synsets import contains_synset, map_object_classes
from texbias.data.sources.user_layout import UserLayout, format_repr
from texbias.io.digests import compute_digest

_REQUIRED_MEMBERS = ("object_class_map", "list_images", "get_digests", "read_image")


def implements_source(result: object) -> bool:
    """Whether `result` is meant as a `DatasetSource`, even if it is incomplete."""
    return any(hasattr(result, name) for name in _REQUIRED_MEMBERS)


def adapt_source(layout: UserLayout, source: Any) -> DatasetSource:
    """A built-in source with its default classes is returned as it is, so that it keeps its fingerprint."""
    if type(source) in (CueConflictSource, CorruptedSource):
        return source
    if type(source) in (DirectorySource, PackSource):
        class_map = source.object_class_map
        if class_map == map_object_classes(class_map, contains_synset(class_map)):
            return source
    return SourceAdapter(layout, source)


class SourceAdapter:
    """Validates what a user's source returns, and makes its digests identify the pixels and labels.

    Run keys and cached pixels depend on digests, but the source decodes and groups its images with its own
    code. So the digests are combined with the layout's code, its arguments and `object_class_map`.
    """

    has_versions = False

    def __init__(self, layout: UserLayout, source: Any) -> None:
        self._layout, self._source, self.path = layout, source, layout.path
        if missing := [name for name in _REQUIRED_MEMBERS if not hasattr(source, name)]:
            raise layout.create_error(
                f"returned a {type(source).__name__} without {missing[0]}. Expected a DatasetSource with "
                + ", ".join(_REQUIRED_MEMBERS)
            )
        class_map = source.object_class_map
        is_valid = isinstance(class_map, Mapping) and all(
            isinstance(name, str) and isinstance(object_class, str | None)
            for name, object_class in class_map.items()
        )
        self._require(is_valid, "object_class_map", class_map, "a dict from str to str or None")
        self.object_class_map: dict[str, str | None] = dict(sorted(class_map.items()))
        identity = compute_code_fingerprint(layout.component.name), layout.component.arguments
        self._salt = compute_digest(json.dumps([*identity, self.object_class_map]).encode())

    def require_subset(self, all_classes: bool, images_per_class: int | None) -> None:
        if hasattr(self._source, "require_subset"):
            self._call_method("require_subset", all_classes, images_per_class)

    def list_images(self, split: Split, classes: Sequence[str]) -> ImageListing:
        listing = self._call_method("list_images", split, classes)
        self._require(isinstance(listing, ImageListing), "list_images", listing, "an ImageListing")
        columns = {name: np.asarray(column) for name, column in vars(listing).items() if column is not None}
        shapes = {name: column.shape for name, column in columns.items()}
        is_valid = set(shapes.values()) == {(columns["image_ids"].size,)}
        self._require(is_valid, "list_images", shapes, "one-dimensional arrays of equal length")
        listing = replace(listing, **columns)
        unknown = set(listing.classes.tolist()) - self.object_class_map.keys()
        self._require(not unknown, "list_images", unknown, "only the classes of object_class_map")
        if listing.styles is not None and listing.exemplars is None:  # or the fingerprint omits the styles
            listing = replace(listing, exemplars=np.arange(len(listing)))
        return listing[np.isin(listing.classes, classes)]

    def get_digests(self, split: Split, image_ids: np.ndarray) -> np.ndarray:
        digests = np.asarray(self._call_method("get_digests", split, image_ids))
        is_valid = digests.shape == image_ids.shape and digests.dtype.kind in "iu"
        self._require(is_valid, "get_digests", digests, f"{len(image_ids):,} integers of 64 bits")
        return digests.astype(np.int64) ^ self._salt

    def read_image(self, split: Split, image_id: str | int) -> np.ndarray:
        pixels = np.asarray(self._call_method("read_image", split, image_id))
        is_valid = pixels.dtype == np.uint8 and pixels.shape[2:] == (3,) and pixels.size > 0
        self._require(is_valid, "read_image", (pixels.dtype.name, pixels.shape), "uint8 (height, width, 3)")
        return np.asarray(limit_image_size(Image.fromarray(pixels)))

    def _call_method(self, name: str, *arguments: object) -> Any:
        with self._layout.convert_exceptions():
            return getattr(self._source, name)(*arguments)

    def _require(self, is_valid: bool, member: str, actual: object, expected: str) -> None:
        if not is_valid:
            problem = f"returned a source whose {member} gives {format_repr(actual)}. Expected {expected}"
            raise self._layout.create_error(problem)
