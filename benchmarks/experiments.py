"""Each experiment's demo, and the same with ten times the seeds: whole commands, from empty directories."""

import sys
import tempfile

from benchmarks.rows import BenchmarkRow, make_row, time_command
from texbias.config.definitions import load_sweep
from texbias.tracking.table import read_runs

SWEEP_NAMES = (
    "crop",
    "augmentation",
    "architectures",
    "objectives",
    "learning",
    "probes",
    "labeling",
    "transfer",
    "interventions",
    "cumulative",
)


def run_benchmark(only: list[str] | None, scales: list[int]) -> list[BenchmarkRow]:
    rows = []
    for name in only or SWEEP_NAMES:
        seed_count = len(load_sweep(name)[0].to_demo().axes.get("seed", [0]))
        for scale in scales:
            with tempfile.TemporaryDirectory() as directory:
                assignment = "seed=" + ",".join(map(str, range(scale * seed_count)))
                command = ["run", name, "--set", assignment, "--out", directory, "--max-gpus", 0]
                seconds, _ = time_command(sys.executable, "-m", "texbias", *command)
                runs = read_runs(f"{name}-demo", directory)
            label = f"{name} × {scale}, {len(runs)} runs"
            rows += [
                make_row(label, "s", seconds),
                make_row(f"{label}: in training and evaluation", "core-s", runs.seconds.sum()),
            ]
    return rows
