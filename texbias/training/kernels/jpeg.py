"""Selects the decoder of a compressed pack: nvJPEG if it agrees with libjpeg and is faster."""

import os
from collections import deque

import numpy as np
import torch

from texbias.data.loading.record_decoding import DeviceDecoder, decode_on_host
from texbias.data.loading.stream import CompressedLoader
from texbias.data.sampling.splits import sample_evenly
from texbias.training.kernels.selection import CandidateNames, KernelSelector, MismatchError, time_call

_SAMPLE_SIZE, _TIMED_BATCH_COUNT = 256, 4

# The mean absolute difference in 8-bit levels, over the sample and in its worst image. The decoders round
# differently, and interpolate subsampled chroma differently.
_MAX_MEAN_DIFFERENCE, _MAX_IMAGE_DIFFERENCE = 1.5, 8


def select_decoder(loader: CompressedLoader, selector: KernelSelector, device: torch.device) -> None:
    """Check and time both decoders on a sample of the pack, and set the decoder and tags of `loader`."""
    rows = sample_evenly(np.arange(len(loader.stream.sizes)), _SAMPLE_SIZE)
    decoder, differences = DeviceDecoder(device), dict[str, str]()

    def decode_batches() -> None:
        deque((batch.to(device) for batch in loader.iterate_batches([rows] * _TIMED_BATCH_COUNT)), maxlen=0)

    def measure_seconds(names: CandidateNames) -> float:
        if names:
            mean, worst_mean, maximum = measure_difference(loader, decoder, rows)
            differences["decoder_difference"] = f"mean {mean:.2f}, max {maximum:.0f} of 255 levels"
            if 2 * decoder.refused_count > len(rows):
                raise RuntimeError(f"It refused {decoder.refused_count} of {len(rows)} images.")
            if not (mean <= _MAX_MEAN_DIFFERENCE and worst_mean <= _MAX_IMAGE_DIFFERENCE):
                raise MismatchError(
                    f"It differs from libjpeg by {mean:.2f} levels, and by {worst_mean:.2f} in one image."
                )
        loader.device_decoder = decoder if names else None
        return time_call(decode_batches, device)

    sample = f"{loader.stream.extents[rows].tolist()} on {os.cpu_count()} cores"
    selection = selector.select(f"decode {sample}", {"nvjpeg": 0}, measure_seconds)
    loader.device_decoder = decoder if selection.names else None
    if selection.names:
        loader.tags = {"decoder": "nvjpeg", **differences}
    else:
        loader.tags["decoder_dropped"] = f"nvjpeg: {selection.rejection_reasons['nvjpeg']}"


def measure_difference(
    loader: CompressedLoader, decoder: DeviceDecoder, rows: np.ndarray
) -> tuple[float, float, float]:
    """Return the mean, the highest mean of an image and the maximum of the difference from the host."""
    records, sizes = loader.get_records(rows), loader.stream.sizes[rows]
    actual, expected = decoder.decode_records(records, sizes), decode_on_host(records, sizes)
    means, maxima = [], []
    for actual_image, expected_image in zip(actual, expected.to(actual.pixels.device), strict=True):
        difference = (actual_image.float() - expected_image).abs()
        means.append(difference.mean().item())
        maxima.append(difference.max().item())
    return float(np.average(means, weights=sizes.prod(axis=1))), max(means), max(maxima)
