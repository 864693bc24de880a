"""Whole commands that have almost no work. The peer is stock Ray Tune with Ray's MLflow callback."""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.rows import BenchmarkRow, make_row, time_command
from benchmarks.stock_tune import BATCH_SIZE, RESOLUTION
from texbias.synthetic.demo import load_demo_data

_STEP_COUNT = 2
_ROW_NAMES = ("Two tiny runs", "The same command again, with nothing to do")


def run_benchmark(repeats: int) -> Iterator[BenchmarkRow]:
    """Each figure is a median, and the two implementations alternate."""
    fields = {"lr": "0.01,0.03", "lr_wd": 1e-4, "seed": 0, "steps": _STEP_COUNT}
    demo_command = [sys.executable, "-m", "texbias", "run", "lr_wd", "--max-gpus=0", *_format_fields(fields)]
    peer_fields = _format_fields({"arch": "small_cnn", "resolution": RESOLUTION, "batch_size": BATCH_SIZE})
    demo_times, times, peer_times = [], [], []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as root:
            demo_times.append(time_command(*demo_command, "--out", Path(root, "demo"))[0])
            output_directory, peer_directory = Path(root, "texbias"), Path(root, "peer")
            source, stimuli = load_demo_data(output_directory / "cache")  # neither side's time includes this
            command = [*demo_command, *peer_fields, "--out", output_directory]
            peer_directory.mkdir()
            peer_command = [sys.executable, "-m", "benchmarks.stock_tune", source.path, stimuli, _STEP_COUNT]
            times.append([time_command(*command)[0] for _ in _ROW_NAMES])
            peer_times.append(
                [time_command(*peer_command, peer_directory, fields["lr"])[0] for _ in _ROW_NAMES]
            )
    for index, name in enumerate(_ROW_NAMES):
        yield make_row(
            name, "s", *(median(repeat_times[index] for repeat_times in rows) for rows in (times, peer_times))
        )
    yield make_row("Two tiny runs of the demo, which also generates its images", "s", median(demo_times))


def _format_fields(fields: dict[str, object]) -> list[str]:
    return [f"--set={name}={value}" for name, value in fields.items()]
