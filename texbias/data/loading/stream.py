"""Streaming a pack that is too large to keep in memory."""

import itertools
import os
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from queue import Empty
from typing import Any

import numpy as np
import torch

from texbias.data.loading.record_decoding import DeviceDecoder, decode_on_host
from texbias.data.loading.store import PackedImages
from texbias.data.sources.pack import PACK_COLUMNS, read_beton_table
from texbias.io.memory import get_memory_bytes

# The loader needs its order in advance. It gets this many batches at a time.
_BATCHES_PER_PASS = 2000

# How many batches the kernel reads ahead. The loader itself prefetches four.
_READAHEAD_BATCHES = 6

# How many compressed batches are decoded concurrently, ahead of the consumer.
_DECODED_BATCHES = 2

# The loader pins this many buffers. Each has room for a batch of the pack's largest image.
_BUFFER_COUNT = 5
# Limits on their total size. torch may double it by rounding, and each split and worker has its own set.
_MAX_BUFFER_FRACTION, _MAX_BUFFER_BYTES = 1 / 16, 2**31


@dataclass(frozen=True)
class PackStream:
    path: Path
    row_indices: np.ndarray  # each image's row in the pack
    sizes: np.ndarray
    extents: np.ndarray  # (images, 2): the offset and length of each image's record in the file
    is_compressed: bool

    def open(self, device: torch.device) -> "CompressedLoader | _RawLoader":
        return CompressedLoader(self) if self.is_compressed else _RawLoader(self)

    def request_readahead(self, batches: list[np.ndarray]) -> None:
        """Have the kernel prefetch these images. A reader faults in one at a time, with adjacent pages."""
        with self.path.open("rb") as file:
            for indices in batches:
                for start, length in self.extents[indices].tolist():
                    os.posix_fadvise(file.fileno(), start, length, os.POSIX_FADV_WILLNEED)


class CompressedLoader:
    """A `BatchLoader` that decodes from a memory map, where FFCV's loader would pad and copy each record."""

    def __init__(self, stream: PackStream) -> None:
        self.stream, self._content = stream, np.asarray(np.memmap(stream.path, np.uint8, mode="r"))
        self.device_decoder: DeviceDecoder | None = None  # a worker sets it, after checking it
        self.tags = {"decoder": "libjpeg"}  # logged with each run

    def get_records(self, indices: np.ndarray) -> list[np.ndarray]:
        return [self._content[start : start + size] for start, size in self.stream.extents[indices].tolist()]

    def iterate_batches(self, batches: Iterable[np.ndarray]) -> Generator[PackedImages, None, None]:
        decode = self.device_decoder.decode_records if self.device_decoder else decode_on_host
        futures, events = deque[Future[PackedImages]](), deque[torch.cuda.Event]()
        remaining, upcoming = itertools.tee(batches)
        self.stream.request_readahead(list(itertools.islice(upcoming, _READAHEAD_BATCHES)))

        def decode_batch(indices: np.ndarray, readahead_batches: list[np.ndarray]) -> PackedImages:
            self.stream.request_readahead(readahead_batches)
            return decode(self.get_records(indices), self.stream.sizes[indices])

        def submit_batches(count: int) -> None:
            for indices in itertools.islice(remaining, count):
                futures.append(pool.submit(decode_batch, indices, list(itertools.islice(upcoming, 1))))

        with ThreadPoolExecutor(_DECODED_BATCHES) as pool:
            submit_batches(_DECODED_BATCHES)
            while futures:
                images = futures.popleft().result()
                submit_batches(1)
                if images.pixels.is_cuda:
                    # The decoder's stream must not reuse this memory before the consumer's has read it. The
                    # host stays at most two steps ahead of the GPU, which bounds the memory that this holds.
                    images.pixels.record_stream(stream := torch.cuda.current_stream())
                    events.append(stream.record_event())
                    if len(events) > 1:
                        events.popleft().synchronize()
                yield images
                del images


class _RawLoader:
    """A `BatchLoader`. FFCV only fetches bytes in the requested order, since its crops ignore the seed."""

    def __init__(self, stream: PackStream) -> None:
        from ffcv.loader import Loader

        self._stream = stream
        table = read_beton_table(stream.path)
        buffer_bytes = min(_MAX_BUFFER_FRACTION * get_memory_bytes(), _MAX_BUFFER_BYTES) / _BUFFER_COUNT
        self._max_fetch_count = max(1, int(buffer_bytes / table["size"].max()))
        self._thread_count = torch.get_num_threads()
        self._loader = Loader(
            str(stream.path), 1, num_workers=1, drop_last=False, pipelines=dict.fromkeys(PACK_COLUMNS)
        )
        torch.set_num_threads(self._thread_count)

    def iterate_batches(self, batches: Iterable[np.ndarray]) -> Generator[PackedImages, None, None]:
        """Every batch but the last must have the same size."""
        remaining = iter(batches)
        while pass_batches := list(itertools.islice(remaining, _BATCHES_PER_PASS)):
            self._stream.request_readahead(pass_batches[:_READAHEAD_BATCHES])
            iterator = self._start_pass(pass_batches)
            try:
                records = (record for (padded,) in iterator for record in np.asarray(padded))
                for readahead_index, indices in enumerate(pass_batches, _READAHEAD_BATCHES):
                    self._stream.request_readahead(pass_batches[readahead_index : readahead_index + 1])
                    if len(pass_batches[0]) <= self._max_fetch_count:
                        yield self._wrap_batch(indices, np.asarray(next(iterator)[0]))
                    else:
                        yield self._assemble_batch(indices, records)
            finally:
                # An abandoned iterator keeps its thread, which runs until its queue is full.
                iterator.iter_ixes = iter(())
                while iterator.is_alive():
                    with suppress(Empty):
                        iterator.output_queue.get(timeout=0.01)

    def _start_pass(self, pass_batches: list[np.ndarray]) -> Any:
        order = self._stream.row_indices[np.concatenate(pass_batches)].astype(np.uint64)
        self._loader.batch_size = min(len(pass_batches[0]), self._max_fetch_count)
        self._loader.traversal_order.indices = self._loader.first_traversal_order = order
        iterator = iter(self._loader)
        torch.set_num_threads(self._thread_count)  # the loader changes it
        return iterator

    def _wrap_batch(self, indices: np.ndarray, padded: np.ndarray) -> PackedImages:
        """Wrap a batch that the loader fetched in one piece. The images stay in its buffer."""
        offsets = np.arange(len(indices)) * padded.shape[1]
        return PackedImages(torch.from_numpy(padded.reshape(-1)), offsets, self._stream.sizes[indices])

    def _assemble_batch(self, indices: np.ndarray, records: Iterator[np.ndarray]) -> PackedImages:
        """Build a batch from the next padded records. Each is copied before the loader reuses its buffer."""
        sizes, lengths = self._stream.sizes[indices], self._stream.extents[indices, 1].tolist()
        contents = (next(records)[:length] for length in lengths)
        images = PackedImages.allocate(sizes)
        for image, content in zip(images.get_array_views(), contents, strict=True):
            image[:] = content.reshape(image.shape)
        return images
