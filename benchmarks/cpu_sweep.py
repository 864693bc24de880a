"""A 12-run Tiny ImageNet sweep on the CPU cores: the whole command, from an empty results directory."""

import sys
import tempfile

from benchmarks.rows import BenchmarkRow, make_row, time_command
from benchmarks.stock_tune import AXES, BATCH_SIZE, RESOLUTION
from texbias.tracking.table import read_runs


def run_benchmark(data: str, stimuli: str, steps: int) -> list[BenchmarkRow]:
    fields = {
        "arch": "small_cnn",
        "resolution": RESOLUTION,
        "batch_size": BATCH_SIZE,
        "steps": steps,
        "seed": 0,
    }
    fields |= {name: ",".join(map(str, values)) for name, values in AXES.items()}
    with tempfile.TemporaryDirectory() as directory:
        options = ["--data", data, "--stimuli", stimuli, "--out", directory, "--max-gpus", 0]
        options += [f"--set={name}={value}" for name, value in fields.items()]
        seconds, _ = time_command(sys.executable, "-m", "texbias", "run", "lr_wd", *options)
        best_accuracy = read_runs("lr_wd", directory).val_accuracy.max()
    with tempfile.TemporaryDirectory() as directory:
        peer_seconds, stdout = time_command(
            sys.executable, "-m", "benchmarks.stock_tune", data, stimuli, steps, directory
        )
    accuracy_row = make_row("Best validation accuracy, to show that both train", "%", 100 * best_accuracy)
    return [
        make_row(f"12 runs of {steps} steps, small_cnn at {RESOLUTION} px", "s", seconds, peer_seconds),
        accuracy_row | {"peer": 100 * float(stdout.split()[-1])},
    ]
