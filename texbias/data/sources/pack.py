"""Reads packs: directories with a manifest and one FFCV file per split. See docs/data.md."""

import importlib.util
import io
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from texbias.data.sources.decode import decode_image
from texbias.data.sources.source import SPLITS, ImageListing, Split
from texbias.errors import InputError
from texbias.io.digests import compute_digest, compute_file_digests

# Format 2 adds styles. A pack without them is written as format 1, which every release reads.
PACK_FORMAT_VERSION = 2
MANIFEST_FILENAME = "pack.json"
PACK_COLUMNS = ("height", "width", "class", "style", "exemplar", "rank", "digest")
UNKNOWN_ID = -1


def has_ffcv() -> bool:
    return importlib.util.find_spec("ffcv") is not None


def require_ffcv() -> None:
    try:
        import ffcv  # noqa: F401
    except ImportError as error:
        raise InputError(
            f"Packs require FFCV, which cannot be imported ({error}). Run `make ffcv` in the checkout, or "
            "install its system libraries and texbias's `ffcv` extra as docs/data.md describes."
        ) from None


def is_pack(path: Path) -> bool:
    return (path / MANIFEST_FILENAME).exists()


def read_beton_table(beton: Path) -> dict[str, np.ndarray]:
    """Return an FFCV file's columns by name. `ptr` and `size` are each image's byte offset and length."""
    from ffcv.reader import Reader

    reader = Reader(str(beton))
    fields = zip(reader.field_names, reader.metadata.dtype.names, strict=True)
    table = {name: reader.metadata[field] for name, field in fields}
    image = table.pop("image")
    return table | {part: image[part].astype(np.int64) for part in ("ptr", "size")}


def compute_manifest_checksum(manifest: dict[str, Any]) -> int:
    content = {key: value for key, value in manifest.items() if key != "checksum"}
    return compute_digest(json.dumps(content, sort_keys=True).encode())


class PackSource:
    """A `DatasetSource` that verifies its files first, because FFCV crashes on corruption or ignores it."""

    has_versions = False

    def __init__(self, path: Path, cache: Path | None = None) -> None:
        self.path = path
        self._manifest = self._read_manifest()
        self.beton_paths = {
            split: path.absolute() / f"{split}.beton" for split in SPLITS if split in self._manifest["files"]
        }
        for split, file in self.beton_paths.items():
            expected = self._manifest["files"][split]
            if not file.is_file():
                raise self._create_damage_error(f"{file.name} is missing")
            if (size := file.stat().st_size) != expected["size"]:
                raise self._create_damage_error(f"{file.name} has {size:,} of {expected['size']:,} bytes")
            if compute_file_digests([str(file)], cache)[0] != expected["digest"]:
                raise self._create_damage_error(f"{file.name} does not match its checksum")
        require_ffcv()
        self.is_compressed: bool = self._manifest["compressed"]
        self.object_class_map: dict[str, str | None] = dict(self._manifest["classes"])
        self.tables = {split: read_beton_table(file) for split, file in self.beton_paths.items()}
        self._memmaps = {
            split: np.memmap(file, np.uint8, mode="r") for split, file in self.beton_paths.items()
        }

    def _create_damage_error(self, cause: str) -> InputError:
        return InputError(f"The pack {self.path} is damaged: {cause}. Copy it or write it again.")

    def _read_manifest(self) -> dict[str, Any]:
        try:
            manifest = json.loads((self.path / MANIFEST_FILENAME).read_bytes())
            if manifest["format"] > PACK_FORMAT_VERSION:
                raise InputError(f"The pack {self.path} has format {manifest['format']}: upgrade texbias.")
            is_intact = manifest["checksum"] == compute_manifest_checksum(manifest)
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            is_intact = False
        if not is_intact:
            raise self._create_damage_error(f"{MANIFEST_FILENAME} is missing or modified")
        return manifest

    def require_subset(self, all_classes: bool, images_per_class: int | None) -> None:
        if "val" not in self.beton_paths:
            raise InputError(f"{self.path} only caches the pixels of a dataset. Pass that dataset instead.")
        if all_classes and not self._manifest["every_class"]:
            raise InputError(
                f"The pack {self.path} has only the superclasses' synsets, but labeling=imagenet trains on "
                "all synsets. Write one with `texbias pack --labeling imagenet`."
            )
        limit = self._manifest["images_per_class"]
        if limit and (images_per_class is None or images_per_class > limit):
            raise InputError(
                f"The pack {self.path} was cut to {limit:,} images per class. Set images_per_class={limit}, "
                f"or write one with `texbias pack --images-per-class {images_per_class or 'all'}`."
            )

    def list_images(self, split: Split, classes: Sequence[str]) -> ImageListing:
        table = self.tables[split]
        class_names = np.array(list(self.object_class_map))[table["class"]]
        listing = ImageListing(np.arange(len(class_names)), class_names, table["rank"])
        if "styles" in self._manifest:
            styles = np.array(self._manifest["styles"])[table["style"]]
            exemplars = table["exemplar"] if (table["exemplar"] != UNKNOWN_ID).all() else None
            listing = replace(listing, styles=styles, exemplars=exemplars)
        return listing[np.isin(class_names, classes)]

    def get_digests(self, split: Split, image_ids: np.ndarray) -> np.ndarray:
        return self.tables[split]["digest"][image_ids]

    def get_image_sizes(self, split: Split, image_ids: np.ndarray) -> np.ndarray:
        return np.stack([self.tables[split][column][image_ids] for column in ("height", "width")], axis=1)

    def read_image(self, split: Split, image_id: str | int) -> np.ndarray:
        offset, size, height, width = (
            self.tables[split][column][int(image_id)] for column in ("ptr", "size", "height", "width")
        )
        content = self._memmaps[split][offset : offset + size]
        if self.is_compressed:
            return decode_image(io.BytesIO(content.tobytes()))
        return content.reshape(height, width, 3)
