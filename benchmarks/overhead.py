"""The overhead of Tune and MLflow for each run. The peer is Ray's MLflowLoggerCallback with reused actors."""

import json
import sys
import tempfile

from benchmarks.rows import BenchmarkRow, make_row, time_command

_PEER_RUN_COUNT = 40


def _run_idle_sweep(implementation: str, run_count: int, directory: str) -> dict[str, float]:
    _, stdout = time_command(sys.executable, "-m", "benchmarks.idle", implementation, run_count, directory)
    return json.loads(stdout.splitlines()[-1])


def run_benchmark(runs: list[int]) -> list[BenchmarkRow]:
    """Rates count from the first run's start to the last one's end in MLflow."""
    with tempfile.TemporaryDirectory() as directory:
        peer_rate = _PEER_RUN_COUNT / _run_idle_sweep("peer", _PEER_RUN_COUNT, directory)["seconds"]
    rows = []
    for count in runs:
        with tempfile.TemporaryDirectory() as directory:
            metrics, name = _run_idle_sweep("texbias", count, directory), f"{count:,} runs"
            worker_count, min_percent = metrics["worker_count"], 100 * metrics["min_worker_fraction"]
            rate = count / metrics["seconds"]
            rows += [
                make_row(f"{name}: through Tune into MLflow", "runs/s", rate, peer_rate),
                make_row(f"{name}: the driver's peak memory", "MB", metrics["megabytes"]),
                make_row(f"{name}: share of the least used of {worker_count} workers", "%", min_percent),
            ]
            grid = ["lr=0.1", "lr_wd=1e-4", "steps=10", f"seed={','.join(map(str, range(count)))}"]
            commands = {
                "planning": ["run", "lr_wd", "--dry-run", *(f"--set={assignment}" for assignment in grid)],
                "status": ["status", "lr_wd-demo"],
                "export": ["export", "lr_wd-demo"],
            }
            for label, arguments in commands.items():
                seconds, _ = time_command(sys.executable, "-m", "texbias", *arguments, "--out", directory)
                rows.append(make_row(f"{name}: {label}", "s", seconds))
    return rows
