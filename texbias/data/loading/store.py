"""Decoded images of any size, concatenated in one uint8 tensor.

A sweep's driver writes pixel files without torch, so the functions that need it import it.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np

from texbias.io.digests import compute_file_digest, compute_file_digests
from texbias.io.files import stage_atomic_write
from texbias.io.threads import map_threaded

if TYPE_CHECKING:
    import torch

# Images stay on a GPU if they take less than this fraction of its memory. The model needs the rest.
_MAX_GPU_MEMORY_FRACTION = 0.3

# Copies to a GPU go through this much pinned memory, which torch rounds up to a power of two and keeps.
_CHUNK_BYTES = 250_000_000


class BatchLoader(Protocol):
    def iterate_batches(self, batches: Iterable[np.ndarray]) -> Generator[PackedImages, None, None]:
        """Yield the images for each index array. A batch is valid until the next one is requested."""


@dataclass(frozen=True)
class PackedImages:
    pixels: torch.Tensor
    offsets: np.ndarray  # where each image starts in `pixels`
    sizes: np.ndarray  # (images, 2): height and width

    @staticmethod
    def allocate(sizes: np.ndarray, pinned: bool = False) -> PackedImages:
        import torch

        if pinned:
            pixels = torch.empty(count_pixel_bytes(sizes), dtype=torch.uint8, pin_memory=True)
        else:  # NumPy requests huge pages, which cause far fewer page faults
            pixels = torch.from_numpy(np.empty(count_pixel_bytes(sizes), np.uint8))
        return PackedImages(pixels, compute_offsets(sizes), sizes)

    @staticmethod
    def from_arrays(arrays: Iterable[np.ndarray], pinned: bool = False) -> PackedImages:
        arrays = list(arrays)
        return PackedImages.read_parallel(np.asarray, arrays, _get_image_sizes(arrays), pinned)

    @staticmethod
    def read_parallel[T](
        read_image: Callable[[T], np.ndarray], items: Sequence[T], sizes: np.ndarray, pinned: bool = False
    ) -> PackedImages:
        """Pack `read_image(item)` for each item, using every core."""
        images = PackedImages.allocate(sizes, pinned)
        targets = images.get_array_views()
        list(map_threaded(lambda i: np.copyto(targets[i], read_image(items[i])), range(len(items))))
        return images

    def __len__(self) -> int:
        return len(self.offsets)

    def __getitem__(self, indices: np.ndarray | slice) -> PackedImages:
        return PackedImages(self.pixels, self.offsets[indices], self.sizes[indices])

    def __iter__(self) -> Iterator[torch.Tensor]:
        """Each image as a (height, width, 3) view."""
        for offset, (height, width) in zip(self.offsets.tolist(), self.sizes.tolist(), strict=True):
            yield self.pixels.as_strided((height, width, 3), (3 * width, 3, 1), offset)

    def get_array_views(self) -> list[np.ndarray]:
        """Each image as a (height, width, 3) NumPy view. The images must be on the host."""
        pixels, extents = self.pixels.numpy(), zip(self.offsets.tolist(), self.sizes.tolist(), strict=True)
        return [pixels[start : start + 3 * h * w].reshape(h, w, 3) for start, (h, w) in extents]

    def iterate_batches(self, batches: Iterable[np.ndarray]) -> Generator[PackedImages, None, None]:
        return (self[indices] for indices in batches)

    def to(self, device: torch.device) -> PackedImages:
        if self.pixels.device.type == device.type:
            return self
        return gather_images(self.get_array_views(), device)


def gather_images(arrays: Sequence[np.ndarray], device: torch.device) -> PackedImages:
    """Copy `arrays` to `device` in chunks, so that the host needs no second copy.

    The host packs a batch while the GPU runs the previous step, and synchronizes only afterwards.
    """
    import torch

    sizes = _get_image_sizes(arrays)
    offsets = compute_offsets(sizes)
    pixels = torch.empty(count_pixel_bytes(sizes), dtype=torch.uint8, device=device)
    _, chunk_starts = np.unique(offsets // _CHUNK_BYTES, return_index=True)
    for start, end in pairwise([*chunk_starts, len(arrays)]):
        chunk = PackedImages.from_arrays(arrays[start:end], pinned=device.type == "cuda").pixels
        pixels.narrow(0, int(offsets[start]), len(chunk)).copy_(chunk)
    return PackedImages(pixels, offsets, sizes)


@dataclass(frozen=True)
class PixelFile:
    """Raw images in a file. Workers memory-map it, so those on one machine share a single copy."""

    path: Path
    offsets: np.ndarray
    sizes: np.ndarray

    @staticmethod
    def load_or_write(path: Path, images: Iterable[np.ndarray]) -> PixelFile:
        """The file at `path`, which is written from `images` unless it is already there and intact."""
        index_path, checksum_path = path.with_suffix(".npy"), path.with_suffix(".checksum")
        if not PixelFile.is_intact(path):
            with (
                stage_atomic_write(index_path) as temporary_index_path,
                stage_atomic_write(path) as temporary_path,
                temporary_path.open("wb") as file,
            ):
                shapes = []
                for image in images:
                    file.write(image.data)
                    shapes.append(image.shape[:2])
                np.save(temporary_index_path, np.array(shapes, dtype=np.int64))
                # After a power failure, unsynced blocks can be zeros, with the size and mtime unchanged.
                file.flush()
                os.fsync(file.fileno())
            with stage_atomic_write(checksum_path) as temporary_path:
                temporary_path.write_bytes(_compute_checksum(path))
        sizes = np.load(index_path)
        return PixelFile(path.absolute(), compute_offsets(sizes), sizes)

    @staticmethod
    def is_intact(path: Path) -> bool:
        try:
            return path.with_suffix(".checksum").read_bytes() == _compute_checksum(path)
        except FileNotFoundError:
            return False

    def open(self, device: torch.device) -> PackedImages:
        import torch

        with warnings.catch_warnings(action="ignore"):  # torch warns that the map is read-only
            pixels = torch.from_numpy(np.memmap(self.path, np.uint8, mode="r"))
        images = PackedImages(pixels, self.offsets, self.sizes)
        if device.type != "cuda":
            return images
        max_bytes = _MAX_GPU_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[1]
        return images.to(device) if count_pixel_bytes(self.sizes) < max_bytes else images


def _compute_checksum(path: Path) -> bytes:
    """Checksum a pixel file and its index. The pixel file's digest is cached until the file changes."""
    (pixels_digest,) = compute_file_digests([str(path.absolute())], path.parent)
    return f"{pixels_digest} {compute_file_digest(path.with_suffix('.npy'))}".encode()


def count_pixel_bytes(sizes: np.ndarray) -> int:
    return int(3 * sizes.prod(axis=1).sum())


def _get_image_sizes(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.array([array.shape[:2] for array in arrays], dtype=np.int64)


def compute_offsets(sizes: np.ndarray) -> np.ndarray:
    lengths = 3 * sizes.prod(axis=1)
    return np.cumsum(lengths) - lengths
