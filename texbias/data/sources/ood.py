"""Out-of-distribution images, which need no labels."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from texbias.data.sources.decode import decode_image
from texbias.data.sources.image_files import iterate_image_files
from texbias.data.sources.layouts import has_splits, open_source
from texbias.data.sources.pack import is_pack
from texbias.data.sources.shard_files import find_shard_files
from texbias.errors import InputError
from texbias.io.digests import compute_file_digests


@dataclass(frozen=True)
class OODDataset:
    """The images are sorted by digest."""

    read_image: Callable[[str], np.ndarray]
    image_ids: np.ndarray
    digests: np.ndarray


def load_ood_dataset(path: Path, cache: Path | None = None) -> OODDataset:
    """Return the validation images of a dataset, or all images of any other directory."""
    if not path.is_dir():
        raise InputError(f"The out-of-distribution path {path} is not a directory.")
    read_image: Callable[[str], np.ndarray] = decode_image
    has_images = any(iterate_image_files(path, strict=False))
    if is_pack(path) or has_splits(path) or (not has_images and find_shard_files(path)):
        source = open_source(path, cache, validation_only=True)
        read_image = partial(source.read_image, "val")
        image_ids = source.list_images("val", list(source.object_class_map)).image_ids
        digests = source.get_digests("val", image_ids)
    else:
        image_ids = np.array(list(iterate_image_files(path.absolute())), dtype=object)
        digests = compute_file_digests(image_ids.tolist(), cache)
    if not len(image_ids):
        raise InputError(f"The out-of-distribution directory {path} has no images.")
    order = np.argsort(digests)
    return OODDataset(read_image, image_ids[order], digests[order])
