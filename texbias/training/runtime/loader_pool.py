"""Lets concurrent runs read one streamed dataset."""

from collections.abc import Callable, Generator, Iterable

import numpy as np

from texbias.data.loading.store import BatchLoader, PackedImages, PixelFile
from texbias.data.loading.stream import PackStream
from texbias.io.memory import get_memory_bytes
from texbias.training.runtime.slots import MAX_SLOT_COUNT

# An upper bound for the host memory of one run's loaders, in batches: 5 buffers for each of 2 splits.
_BUFFERED_BATCH_COUNT = 10
_MAX_MEMORY_FRACTION = 0.25


class LoaderPool:
    """A `BatchLoader` that gives each concurrent iteration its own loader."""

    def __init__(self, open_loader: Callable[[], BatchLoader]) -> None:
        self._open_loader, self._idle_loaders = open_loader, [open_loader()]

    def iterate_batches(self, batches: Iterable[np.ndarray]) -> Generator[PackedImages, None, None]:
        loader = self._idle_loaders.pop() if self._idle_loaders else self._open_loader()
        try:
            yield from loader.iterate_batches(batches)
        finally:
            self._idle_loaders.append(loader)


def open_shared_loader(images: PixelFile | PackStream, open_loader: Callable[[], BatchLoader]) -> BatchLoader:
    """FFCV's loader, which reads a raw pack, serves one iteration at a time. The others serve any number."""
    is_raw_stream = isinstance(images, PackStream) and not images.is_compressed
    return LoaderPool(open_loader) if is_raw_stream else open_loader()


def get_max_slot_count(images: PixelFile | PackStream, batch_size: int) -> int:
    """Return how many concurrent runs the host has the loaders' memory for."""
    if isinstance(images, PixelFile):
        return MAX_SLOT_COUNT
    image_bytes = 3 * images.sizes.prod(axis=1)
    # FFCV pads each record to the largest, and torch rounds pinned memory up to a power of two.
    buffer_bytes = batch_size * (image_bytes.mean() if images.is_compressed else 2 * image_bytes.max())
    fitting_count = int(_MAX_MEMORY_FRACTION * get_memory_bytes() / (_BUFFERED_BATCH_COUNT * buffer_bytes))
    return min(max(1, fitting_count), MAX_SLOT_COUNT)
