"""Reads and writes parts of a batch, in the ways that are fast on both a CPU and a GPU."""

from collections.abc import Iterator

from torch import Tensor

from texbias.data.loading.augment import get_eval_batch_size


def iterate_chunks(images: Tensor, stop: int | None = None, start: int = 0) -> Iterator[slice]:
    """Split `start:stop` into slices of as many of `images` as fit a CPU's cache, or fill a GPU."""
    stop = len(images) if stop is None else stop
    chunk_size = get_eval_batch_size(images.shape[2], images.device)
    return (slice(index, min(index + chunk_size, stop)) for index in range(start, stop, chunk_size))


def write_images(images: Tensor, indices: Tensor, values: Tensor) -> None:
    """`images[indices] = values`. On a CPU, NumPy copies whole images, and torch single elements."""
    if images.is_cpu:
        images.numpy()[indices.numpy()] = values.numpy()
    else:
        images.index_copy_(0, indices, values)


def truncate_to_levels(pixels: Tensor) -> Tensor:
    """Convert floats in 0..255 to uint8. A CPU vectorises the conversion only by way of int16."""
    return (pixels.short() if pixels.is_cpu else pixels).byte()
