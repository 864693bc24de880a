"""Writing packs."""

import io
import json
import multiprocessing
import sys
from contextlib import redirect_stderr
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from texbias.config.fields import parse_field
from texbias.data.loading.beton import write_beton_file
from texbias.data.sampling.subset import Subset, select_subset, select_validation, uses_all_classes
from texbias.data.sources.decode import estimate_bytes
from texbias.data.sources.file_source import FileSource
from texbias.data.sources.layouts import open_source
from texbias.data.sources.pack import (
    MANIFEST_FILENAME,
    PACK_COLUMNS,
    PACK_FORMAT_VERSION,
    UNKNOWN_ID,
    PackSource,
    compute_manifest_checksum,
    read_beton_table,
    require_ffcv,
)
from texbias.data.sources.pools import PooledSource
from texbias.data.sources.shard_source import ShardSource, describe_image, get_read_order
from texbias.data.sources.source import Split
from texbias.errors import InputError
from texbias.io.digests import compute_file_digest
from texbias.io.files import require_disk_space, require_empty_directory, stage_atomic_write

# By default, a larger pack is compressed.
_MAX_RAW_BYTES = 64e9

# No stored image is larger than FFCV's smallest page, which keeps the padding of small packs down.
_PAGE_BYTES = 1 << 21
_MAX_ORIGINAL_FILE_BYTES = 1 << 20


def pack_dataset(
    source: str | Path,
    output: str | Path,
    labeling: str = "superclass",
    images_per_class: int | str | None = 1000,
    compressed: bool | None = None,
) -> Subset:
    """Pack the images of the directory `source` that `labeling` and `images_per_class` select."""
    source, output = Path(source).expanduser(), Path(output).expanduser()
    include_all_classes = uses_all_classes(parse_field("labeling", labeling))
    max_per_class = parse_field("images_per_class", images_per_class)
    if not source.exists():
        raise InputError(f"There is no directory {source}.")
    require_empty_directory(output)
    dataset = open_source(source)
    if isinstance(dataset, PackSource):
        raise InputError(f"{source} is already a pack. Pass the directory that it was created from.")
    if isinstance(dataset, PooledSource):
        raise InputError(
            f"{source} cannot be packed: cue-conflict stimuli, Navon figures and ImageNet-C have no fixed "
            "validation images. Pass the directory itself to --data. A sweep decodes only the classes that "
            "its splits use, and streams them if they do not fit in memory."
        )
    require_ffcv()
    subset = select_subset(dataset, include_all_classes, max_per_class)
    # `eval --data` also scores the validation classes that training lacks.
    listing, digests = select_validation(dataset, include_all_classes)
    subset = replace(subset, listings={**subset.listings, "val": listing})
    subset = replace(subset, digests={**subset.digests, "val": digests})
    write_pack(subset, output.resolve(), max_per_class, compressed)
    return subset


def write_pack(subset: Subset, path: Path, images_per_class: int | None, compressed: bool | None) -> None:
    from ffcv.fields import BytesField, IntField

    if compressed is None:
        compressed = subset.decoded_bytes > _MAX_RAW_BYTES
    split_styles = (subset.labels.styles or {}).values()
    styles = sorted({name for names in split_styles for name in np.unique(names).tolist()})
    samples = {split: _SplitSamples(subset, split, compressed, styles) for split in subset.distinct_splits}
    # FFCV's writer hangs on a full disk. Pages are up to a third empty.
    require_disk_space(path, 1.5 * sum(samples[split].estimate_bytes() for split in samples), "The pack")
    listings = subset.listings.values()
    packed_classes = {name for listing in listings for name in np.unique(listing.classes).tolist()}
    files = {}
    with stage_atomic_write(path) as temporary_path:
        temporary_path.mkdir()
        for split in samples:
            file = temporary_path / f"{split}.beton"
            fields = {"image": BytesField()} | {name: IntField() for name in PACK_COLUMNS}
            # FFCV always draws a progress bar, which only a terminal can show.
            with redirect_stderr(sys.stderr if sys.stderr.isatty() else io.StringIO()):
                write_beton_file(file, fields, samples[split], page_size=_PAGE_BYTES)
            samples[split].raise_if_failed(read_beton_table(file)["height"])
            files[split] = {"size": file.stat().st_size, "digest": compute_file_digest(file)}
        all_classes = set(subset.source.object_class_map)
        manifest = {
            "format": PACK_FORMAT_VERSION if styles else 1,
            "compressed": compressed,
            "classes": list(subset.source.object_class_map.items()),
            "every_class": subset.includes_all_classes or packed_classes == all_classes,
            "images_per_class": None if subset.is_complete else images_per_class,
            "files": files,
        } | ({"styles": styles} if styles else {})
        checksum = compute_manifest_checksum(manifest)
        (temporary_path / MANIFEST_FILENAME).write_text(json.dumps(manifest | {"checksum": checksum}))


def create_compressed_record(content: bytes, pixels: np.ndarray) -> bytes:
    """Return the original file's `content`, or `pixels` losslessly if they were downscaled or have no file.

    Encoding as JPEG again would alter texture. A downscaled photo is a third smaller as a PNG than as a PPM,
    but then takes five times as long to decode as a JPEG, which would limit a stream's throughput.
    """
    image = Image.fromarray(pixels)
    if 0 < len(content) <= _MAX_ORIGINAL_FILE_BYTES and Image.open(io.BytesIO(content)).size == image.size:
        return content
    image.save(buffer := io.BytesIO(), "PPM" if content else "PNG", compress_level=1)
    return buffer.getvalue()


class _SplitSamples:
    """One split as an indexed dataset for FFCV's writer.

    An exception would hang the writer, so a failure is recorded as a sentinel height.
    """

    _FAILED, _SKIPPED = -1, 0

    def __init__(self, subset: Subset, split: Split, compressed: bool, styles: list[str]) -> None:
        self._source, self._split, self._compressed = subset.source, split, compressed
        order = get_read_order(subset.source, subset.listings[split].image_ids)
        self._listing, self._digests = subset.listings[split][order], subset.digests[split][order]
        self._class_indices = {name: i for i, name in enumerate(subset.source.object_class_map)}
        listing, unknown = self._listing, np.full(len(self._listing), UNKNOWN_ID)
        self._styles = unknown if listing.styles is None else np.searchsorted(styles, listing.styles)
        self._exemplars = unknown if listing.exemplars is None else listing.exemplars
        self._failure_event = multiprocessing.get_context("fork").Event()

    def __len__(self) -> int:
        return len(self._listing)

    def __getitem__(self, row: int) -> tuple[np.ndarray | int, ...]:
        content, height, width = np.zeros(1, np.uint8), self._SKIPPED, 0
        if not self._failure_event.is_set():
            try:
                content, height, width = self._encode_image(row)
            except Exception:
                self._failure_event.set()
                height = self._FAILED
        class_index = self._class_indices[self._listing.classes[row]]
        labels = class_index, self._styles[row], self._exemplars[row]
        return content, height, width, *labels, self._listing.ranks[row], self._digests[row]

    def _encode_image(self, row: int) -> tuple[np.ndarray, int, int]:
        image_id = self._listing.image_ids[row]
        pixels = self._source.read_image(self._split, image_id)
        height, width, _ = pixels.shape
        if not self._compressed:
            return pixels.reshape(-1), height, width
        source = self._source
        content = (
            source.read_file(self._split, image_id) if isinstance(source, FileSource | ShardSource) else b""
        )
        return np.frombuffer(create_compressed_record(content, pixels), np.uint8), height, width

    def estimate_bytes(self) -> float:
        return estimate_bytes(lambda row: self._encode_image(row)[0], range(len(self)))

    def raise_if_failed(self, heights: np.ndarray) -> None:
        for row in np.flatnonzero(heights == self._FAILED):
            self._encode_image(int(row))  # raises the worker's exception again, unless it was transient
            name = describe_image(self._source, self._split, self._listing.image_ids[row])
            raise InputError(f"Reading {name} failed with a transient error. Try again.")
