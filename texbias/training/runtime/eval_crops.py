"""The images that a run is scored on, as fixed crops on the device."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from texbias.data.loading.augment import get_eval_batch_size
from texbias.data.loading.store import PixelFile
from texbias.data.loading.stream import PackStream
from texbias.io.threads import map_threaded
from texbias.measures.crops import crop_batch
from texbias.training.runtime.loader_pool import open_shared_loader

# Crops up to this size are computed once and cached on the device.
_MAX_CACHED_BYTES = 2e9


class EvaluationCrops:
    """A re-iterable sequence of uint8 batches of evaluation crops."""

    def __init__(
        self,
        images: PixelFile | PackStream,
        resolution: int,
        center: bool,
        device: torch.device,
        rows: np.ndarray | None = None,
        use_cache: bool = True,
    ) -> None:
        self._feed = open_shared_loader(images, partial(images.open, torch.device("cpu")))
        self._resolution, self._center, self._device = resolution, center, device
        rows = np.arange(len(images.sizes)) if rows is None else rows
        size = get_eval_batch_size(resolution, device)
        self._batch_rows = np.split(rows, range(size, len(rows), size))
        self._uses_cache = use_cache and 3 * len(rows) * resolution**2 < _MAX_CACHED_BYTES
        self._cached_batches: list[torch.Tensor] = []
        self._pending_batches = self._iterate_crops()

    def _iterate_crops(self) -> Iterator[torch.Tensor]:
        crop = partial(crop_batch, resolution=self._resolution, center=self._center)
        for batch in self._feed.iterate_batches(self._batch_rows):
            # On the host, as in `texbias eval`: a GPU rounds differently, which changes some decisions.
            images = [batch[index : index + 1] for index in range(len(batch))]
            yield torch.cat(list(map_threaded(crop, images))).to(self._device)

    def __iter__(self) -> Iterator[torch.Tensor]:
        if not self._uses_cache:
            yield from self._iterate_crops()
            return
        for index in range(len(self._batch_rows)):  # concurrent slots fill the same cache
            if index == len(self._cached_batches):
                self._cached_batches.append(next(self._pending_batches))
            yield self._cached_batches[index]
        next(self._pending_batches, None)  # exhausts the generator, which closes a stream
