"""The host's batch throughput for images that exceed GPU memory, against FFCV's own loader."""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch

from benchmarks.rows import BenchmarkRow, make_row
from texbias.data.loading import augment
from texbias.data.loading.beton import write_beton_file
from texbias.data.loading.pack_writer import create_compressed_record, write_pack
from texbias.data.loading.record_decoding import DeviceDecoder
from texbias.data.loading.staging import stage_subset
from texbias.data.loading.store import PackedImages, PixelFile
from texbias.data.loading.stream import CompressedLoader, PackStream
from texbias.data.sampling.subset import select_subset
from texbias.data.sources.decode import decode_image
from texbias.data.sources.image_directory import DirectorySource
from texbias.data.sources.image_files import iterate_image_files
from texbias.data.sources.pack import PackSource, has_ffcv
from texbias.io.digests import compute_file_digest
from texbias.training.kernels.jpeg import measure_difference
from texbias.training.runtime.backend import Backend

_CPU, _BATCH_SIZE, _RESOLUTION = torch.device("cpu"), 256, 224

# Untimed batches: a loader compiles, and touches each of its buffers for the first time.
_WARM_UP_STEPS = 6

_WORKER_COUNT = min(12, os.cpu_count() or 1)


def run_benchmark(photos: str, images: int) -> Iterator[BenchmarkRow]:
    """The rows of the GPU decoder need a GPU, and the others need FFCV."""
    if not (torch.cuda.is_available() or has_ffcv()):
        raise SystemExit("This benchmark requires FFCV or a GPU.")
    Backend(_CPU)  # configures the allocator as in a worker
    torch.set_num_threads(1)
    if torch.cuda.is_available():
        yield from compare_decoders(photos, torch.device("cuda"))
    if has_ffcv():
        yield from _compare_with_ffcv(photos, images)


def compare_decoders(photos: str, device: torch.device, steps: int = 30) -> Iterator[BenchmarkRow]:
    """Time a compressed pack's records until they are pixels on `device`. The peer decodes on the host."""
    files = list(iterate_image_files(Path(photos).absolute()))[:1000]
    arrays = list(map(decode_image, files))
    records = [
        create_compressed_record(Path(file).read_bytes(), array)
        for file, array in zip(files, arrays, strict=True)
    ]
    lengths, rows = np.array(list(map(len, records))), np.arange(len(records))
    extents = np.stack([np.cumsum(lengths) - lengths, lengths], axis=1)
    sizes = np.array([array.shape[:2] for array in arrays])
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "records")).write_bytes(b"".join(records))
        loader, decoder = (
            CompressedLoader(PackStream(path, rows, sizes, extents, True)),
            DeviceDecoder(device),
        )
        differences = measure_difference(loader, decoder, rows)
        statistics = ("mean", "highest mean of an image", "maximum")
        for statistic, difference in zip(statistics, differences, strict=True):
            yield make_row(f"nvJPEG's absolute difference from libjpeg: {statistic}", "levels", difference)
        yield make_row(f"Refused by nvJPEG, of {len(rows)}", "images", decoder.refused_count)
        all_cores = sorted(os.sched_getaffinity(0))
        for cores in dict.fromkeys([tuple(all_cores[:4]), tuple(all_cores)]):
            os.sched_setaffinity(0, cores)  # threads that start later inherit it
            rates = []
            for loader.device_decoder in (decoder, None):
                order = augment.iterate_batch_indices(0, len(rows), _BATCH_SIZE, _WARM_UP_STEPS + steps + 4)
                with closing(loader.iterate_batches(order)) as batches:
                    rates.append(
                        _measure_throughput((each.to(device) for each in batches), path, "memory", steps)
                    )
            yield make_row(f"nvJPEG against libjpeg on {len(cores)} cores", "images/s", *rates)


def _compare_with_ffcv(photos: str, images: int) -> list[BenchmarkRow]:
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        source = DirectorySource(_copy_photos(photos, images, Path(directory, "photos")))
        subset = select_subset(source, False, None)
        in_memory = stage_subset(subset, Path(directory)).images["train"]
        assert isinstance(in_memory, PixelFile)
        for kind, mode in (("raw", "raw"), ("JPEG", "jpg")):
            with tempfile.TemporaryDirectory() as pack_directory:
                pack, beton = Path(pack_directory, "pack"), Path(pack_directory, "peer.beton")
                write_pack(subset, pack, None, compressed=kind == "JPEG")
                _write_beton(in_memory.open(_CPU), beton, mode)
                pack_subset = select_subset(PackSource(pack), False, None)
                streamed = stage_subset(pack_subset, Path(pack_directory), stream=True).images["train"]
                for location in ("disk", "memory"):
                    # From disk, read a third of an epoch, so that the page cache gets few hits.
                    steps = images // _BATCH_SIZE // 3 if location == "disk" else 60
                    # No variable holds the peer's iterator: its threads must stop before texbias is timed.
                    peer_rate = _measure_throughput(
                        _iterate_peer_batches(beton, images), beton, location, steps
                    )
                    rate = _measure_throughput(_iterate_batches(streamed), streamed.path, location, steps)
                    name = f"A {kind} pack, streamed from {location}"
                    rows.append(make_row(name, "images/s", rate, peer_rate))
                if kind == "raw":
                    rate = _measure_throughput(_iterate_batches(in_memory), in_memory.path, "memory", steps)
                    rows.append(make_row("Images that the host holds", "images/s", rate, peer_rate))
    return rows


def _copy_photos(photos: str, count: int, directory: Path) -> Path:
    files = list(iterate_image_files(Path(photos).absolute()))
    for split, size in (("train", count), ("val", 2)):
        for index, file in enumerate(islice(cycle(files), size)):
            copy = directory / split / f"class{index % 2}" / f"{index}.jpg"
            copy.parent.mkdir(parents=True, exist_ok=True)
            # Append unique bytes, because identical files would be adjacent in a pack.
            copy.write_bytes(Path(file).read_bytes() + f"{split}{index}".encode())
    return directory


def _write_beton(images: PackedImages, file: Path, mode: str) -> None:
    from ffcv.fields import IntField, RGBImageField

    samples = [(image, index % 16) for index, image in enumerate(images.get_array_views())]
    fields = {"image": RGBImageField(mode), "label": IntField()}
    write_beton_file(file, fields, samples, num_workers=_WORKER_COUNT)


def _iterate_batches(staged: PixelFile | PackStream) -> Iterator[object]:
    torch.set_num_threads(1)
    order = augment.iterate_batch_indices(0, len(staged.sizes), _BATCH_SIZE, 1000)
    for step, images in enumerate(staged.open(_CPU).iterate_batches(order)):
        crops = augment.sample_training_crops(images.sizes, "random", _RESOLUTION, True, 0, step)
        yield PackedImages.from_arrays(augment.extract_crop_boxes(images, crops)[0])


def _iterate_peer_batches(file: Path, count: int) -> Iterator[object]:
    from ffcv.fields.decoders import RandomResizedCropRGBImageDecoder
    from ffcv.loader import Loader

    order = np.concatenate(list(augment.iterate_batch_indices(0, count, _BATCH_SIZE, 1000)))
    pipelines = {"image": [RandomResizedCropRGBImageDecoder((_RESOLUTION, _RESOLUTION))], "label": None}
    yield from Loader(str(file), _BATCH_SIZE, _WORKER_COUNT, indices=order, pipelines=pipelines)


def _measure_throughput(batches: Iterator[object], file: Path, location: str, steps: int) -> float:
    if location == "disk":
        os.sync()
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    else:
        compute_file_digest(file)  # fills the page cache
    times = [time.perf_counter() for _ in islice(batches, _WARM_UP_STEPS + steps)]
    return steps * _BATCH_SIZE / (times[-1] - times[_WARM_UP_STEPS - 1])
