"""Generating, opening and staging datasets in several layouts, each at two sizes, in CPU seconds."""

import itertools
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.rows import BenchmarkRow, make_row
from texbias.data.loading.staging import stage_subset
from texbias.data.sampling.splits import select_split_indices
from texbias.data.sampling.subset import select_subset
from texbias.data.sources.layouts import open_source
from texbias.data.sources.synsets import SUPERCLASS_BY_SYNSET
from texbias.io.markers import STYLIZED_MARKER
from texbias.synthetic.corruptions import generate_corruptions
from texbias.synthetic.navon import generate_navon


def run_benchmark(data: str) -> list[BenchmarkRow]:
    rows = []

    def time_call[T](name: str, function: Callable[[], T]) -> T:
        start_time = time.process_time()
        result = function()
        rows.append(make_row(name, "CPU s", time.process_time() - start_time))
        return result

    def time_loading(name: str, path: Path) -> None:
        for attempt in ("first", "again"):
            subset = time_call(
                f"{name}: open, {attempt}", lambda: select_subset(open_source(path, cache), False, None)
            )
        time_call(f"{name}: stage", lambda: stage_subset(subset, cache))
        time_call(f"{name}: pick rows", lambda: select_split_indices(subset.labels, "texture", 0, 0.05, 0.1))

    with tempfile.TemporaryDirectory() as temporary_directory:
        root, cache = Path(temporary_directory), Path(temporary_directory, "cache")
        for resolution in (64, 224):
            name, path = f"Navon, {resolution} px", root / f"navon{resolution}"
            time_call(f"{name}: generate", partial(generate_navon, path, resolution))
            time_loading(name, path)
        generate_corruptions(data, root / "compiled", 3, 1, resolution=32, worker_count=1)
        for count in (1, 10):
            corrupt = partial(
                generate_corruptions, data, root / f"corrupted{count}", 3, count, worker_count=1
            )
            time_call(f"corrupt {3 * count} images at 224 px", corrupt)
        for count in (5, 50):
            combinations = itertools.product(range(19), range(1, 6), range(19))
            directories = (f"noise{kind}/{severity}/n{label:08}" for kind, severity, label in combinations)
            _write_noise_images(root / f"c{count}", directories, count)
            time_loading(f"ImageNet-C, {1805 * count:,} images of 32 px", root / f"c{count}")
        for count in (100, 1000):
            groups = itertools.product(("train", "val"), range(10), ("natural", "stylized"))
            directories = (f"{split}/{label}/{style}" for split, label, style in groups)
            _write_noise_images(root / f"s{count}", directories, count)
            (root / f"s{count}" / STYLIZED_MARKER.filename).write_text('{"format": 1, "complete": true}')
            time_loading(f"stylized, {40 * count:,} images of 32 px", root / f"s{count}")
    return [*rows, *time_archive_layouts()]


def time_archive_layouts(image_counts: Sequence[int] = (500, 5000)) -> Iterator[BenchmarkRow]:
    """Time each layout of the same noise images of 32 px, with a tenth as many for validation."""
    from tests.data import archives

    synsets = sorted(SUPERCLASS_BY_SYNSET)[::21]
    writers: dict[str, Callable[[Path, Path], Path]] = {
        "directories": lambda source, _: source,
        "val.txt": archives.write_flat_validation,
        "ImageNet's tars": archives.write_imagenet_tars,
        "WebDataset": partial(archives.write_webdataset, shard_length=1000),
        "Parquet": partial(archives.write_parquet, group_length=100),
        "Parquet, one row group": partial(archives.write_parquet, shard_count=1, group_length=10**6),
        "FFCV": partial(archives.write_betons, mode="jpg"),
    }
    for count in image_counts:
        with tempfile.TemporaryDirectory() as temporary_directory:
            source = Path(temporary_directory, "source")
            _write_noise_images(
                source, [f"{s}/{name}" for s in ("train", "val") for name in synsets], count // 10
            )
            for file in list(source.glob("train/*/*")):
                file.rename(file.with_name(f"{file.parent.name}_{file.name}"))
            for number, file in enumerate(sorted(source.glob("val/*/*"))):
                if number % 10:
                    file.unlink()
                else:
                    file.rename(file.with_name(f"ILSVRC2012_val_{number // 10 + 1:08}.JPEG"))
            for index, (name, write) in enumerate(writers.items()):
                path = write(source, source.with_name(f"layout{index}"))
                (path / "classes.txt").write_text("\n".join(synsets))
                cache, times = source.with_name(f"cache{index}"), [time.process_time()]
                for _ in range(2):
                    subset = select_subset(open_source(path, cache), False, None)
                    times.append(time.process_time())
                stage_subset(subset, cache)
                durations = np.diff([*times, time.process_time()])
                for step, seconds in zip(("open, first", "open, again", "stage"), durations, strict=True):
                    yield make_row(f"{name}, {count:,} images: {step}", "CPU s", seconds)


def _write_noise_images(root: Path, directories: Iterable[str], count: int) -> None:
    random = np.random.default_rng(0)
    for directory in directories:
        (root / directory).mkdir(parents=True)
        for index in range(count):
            pixels = random.integers(256, size=(32, 32, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(root / directory / f"{index}.JPEG")
