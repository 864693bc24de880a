"""Staging a subset's images for workers: each is decoded and validated once, and then cached."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from texbias.data.loading.pack_writer import write_pack
from texbias.data.loading.store import PixelFile
from texbias.data.sampling.labels import Labels
from texbias.data.sampling.subset import Subset
from texbias.data.sources.decode import estimate_bytes
from texbias.data.sources.pack import PackSource, has_ffcv, require_ffcv
from texbias.data.sources.shard_source import get_read_order
from texbias.data.sources.source import Split
from texbias.errors import InputError
from texbias.io.allocation import limit_to_granted_memory
from texbias.io.digests import compute_fingerprint
from texbias.io.files import populate_directory_once, require_disk_space
from texbias.io.memory import get_memory_bytes
from texbias.io.threads import map_threaded

if TYPE_CHECKING:
    from texbias.data.loading.stream import PackStream

_MAX_CLUSTER_RESIDENT_BYTES = 24e9


@dataclass(frozen=True)
class StagedDataset:
    """The locations of a subset's pixels, and its labels, as sent to workers."""

    fingerprint: str
    images: "dict[Split, PixelFile | PackStream]"
    labels: Labels

    @property
    def classes(self) -> dict[Split, np.ndarray]:
        return self.labels.classes

    @property
    def object_class_map(self) -> dict[str, str | None]:
        return self.labels.object_class_map


def requires_streaming(subset: Subset, on_cluster: bool) -> bool:
    """Whether the decoded images exceed the memory limit, which on a cluster cannot be the head's."""
    memory_bytes = (
        limit_to_granted_memory(2 * _MAX_CLUSTER_RESIDENT_BYTES) if on_cluster else get_memory_bytes()
    )
    return has_ffcv() and subset.decoded_bytes > memory_bytes / 2


def stage_subset(subset: Subset, cache: Path, stream: bool = False) -> StagedDataset:
    source = subset.source
    ids_by_split = {split: subset.listings[split].image_ids for split in subset.distinct_splits}
    if stream and not isinstance(source, PackSource):
        require_ffcv()
        source = _open_cached_pack(subset, cache / f"{subset.fingerprint}.pack", cache)
        ids_by_split = {
            split: _find_pack_rows(source, split, subset.digests[split]) for split in ids_by_split
        }

    images: dict[Split, PixelFile | PackStream] = {}
    for split, image_ids in ids_by_split.items():
        if isinstance(source, PackSource) and stream:
            images[split] = _create_stream(source, split, image_ids)
        elif isinstance(source, PackSource) and not source.is_compressed:
            offsets, sizes = source.tables[split]["ptr"][image_ids], source.get_image_sizes(split, image_ids)
            images[split] = PixelFile(source.beton_paths[split], offsets, sizes)
        else:
            read_image, order = partial(source.read_image, split), get_read_order(source, image_ids)
            file = decode_to_cache(read_image, image_ids[order], subset.digests[split][order], cache)
            inverse_order = np.argsort(order)
            images[split] = PixelFile(file.path, file.offsets[inverse_order], file.sizes[inverse_order])
    images.setdefault("val", images["train"])
    return StagedDataset(subset.fingerprint, images, subset.labels)


def _create_stream(pack: PackSource, split: Split, rows: np.ndarray) -> "PackStream":
    from texbias.data.loading.stream import PackStream  # imports torch

    extents = np.stack([pack.tables[split][column][rows] for column in ("ptr", "size")], axis=1)
    sizes = pack.get_image_sizes(split, rows)
    return PackStream(pack.beton_paths[split], rows, sizes, extents, pack.is_compressed)


def _find_pack_rows(pack: PackSource, split: Split, digests: np.ndarray) -> np.ndarray:
    """The order of a pack's rows depends on the layout that it was written from."""
    order = np.argsort(pack.tables[split]["digest"])
    return order[np.searchsorted(pack.tables[split]["digest"], digests, sorter=order)]


def _open_cached_pack(subset: Subset, path: Path, cache: Path) -> PackSource:
    if path.exists():
        try:
            return PackSource(path, cache)
        except InputError:  # damaged, so rebuild it
            shutil.rmtree(path)
    populate_directory_once(path, partial(write_pack, subset, path, images_per_class=None, compressed=None))
    return PackSource(path, cache)


def decode_to_cache(
    read_image: Callable[[str], np.ndarray], image_ids: np.ndarray, digests: np.ndarray, cache: Path
) -> PixelFile:
    path = cache / f"{compute_fingerprint(digests)}.pixels"
    if not PixelFile.is_intact(path):
        path.unlink(missing_ok=True)
        require_disk_space(path, estimate_bytes(read_image, image_ids.tolist()), "Decoding the images")
    return PixelFile.load_or_write(path, map_threaded(read_image, image_ids.tolist()))
