"""How long a warm worker's device is idle between consecutive runs of a real sweep.

The weights are initialised and saved as usual. In place of each step the training thread waits, as it does
for a GPU, so the benchmark needs none. The peer saves and initialises between the runs, on the same machine.
"""

import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch

from benchmarks.noise import make_noise_dataset
from benchmarks.rows import BenchmarkRow, make_row
from texbias import Recipe, Sweep
from texbias.config.options import Options
from texbias.planning.jobs import Job
from texbias.planning.plan import SweepPlan
from texbias.storage.result import EVALUATION_METRICS, Result
from texbias.storage.run_storage import RunStorage
from texbias.sweep.callbacks import SweepCallback
from texbias.sweep.driver import drive_sweep
from texbias.sweep.run import prepare_plan
from texbias.training.loop import TrainingRun
from texbias.training.runtime.worker import Worker

_STEP_COUNT, _STEP_SECONDS = 150, 0.1
_FIELDS: dict[str, Any] = {"resolution": 64, "batch_size": 2, "steps": _STEP_COUNT}
_SEEDS, _LEARNING_RATES = [0, 1, 2], [0.1, 0.2]


class WaitingRun(TrainingRun):
    """Records when it began and ended, and by how much other threads delayed its steps."""

    def train(self, prune_threshold: float = 0) -> Iterator[bool]:
        start_time, start_cpu_time = time.time(), time.thread_time()
        while self.step < self.recipe.steps:
            self.step += 1
            time.sleep(_STEP_SECONDS)
            yield False
        self.curve.append((self.step, dict.fromkeys((*EVALUATION_METRICS, "images_per_second"), 0.5)))
        times = start_time, time.time(), start_cpu_time, time.thread_time()
        self._environment["times"] = " ".join(map(str, times))


class _TimedRun(NamedTuple):
    seed: int
    start_time: float
    end_time: float
    start_cpu_time: float  # of the training thread
    end_cpu_time: float


class _Timeline(SweepCallback):
    def __init__(self) -> None:
        self.runs: list[_TimedRun] = []

    def on_plan_ready(self, plan: SweepPlan) -> None:
        plan.devices = replace(plan.devices, count=1)

    def on_run_end(self, job: Job, result: Result | None) -> None:
        assert result
        self.runs.append(_TimedRun(job.recipe.seed, *map(float, result.environment["times"].split())))


def run_benchmark(archs: list[str]) -> Iterator[BenchmarkRow]:
    torch.set_num_threads(1)  # as in a worker
    for arch in archs:
        with tempfile.TemporaryDirectory() as directory:
            runs = _run_sweep(arch, Path(directory))
            peer_seconds = _measure_sequential_switches(Recipe(arch=arch, **_FIELDS), Path(directory))
        for has_same_seed, kind in ((True, "the same"), (False, "a new")):
            pairs = [(a, b) for a, b in pairwise(runs) if (a.seed == b.seed) == has_same_seed]
            label = f"{arch}: idle before a run with {kind} seed"
            idle_seconds = median(b.start_time - a.end_time for a, b in pairs)
            yield make_row(label, "s", idle_seconds, peer_seconds[has_same_seed])
            cpu_seconds = median(b.start_cpu_time - a.end_cpu_time for a, b in pairs)
            yield make_row(f"{label}, in CPU time", "s", cpu_seconds)
        delays = (run.end_time - run.start_time - _STEP_COUNT * _STEP_SECONDS for run in runs)
        yield make_row(f"{arch}: total delay of a run's steps", "s", median(delays))


def _run_sweep(arch: str, directory: Path) -> list[_TimedRun]:
    """Return the runs of a sweep with one worker, in order."""
    fields = {"arch": arch, **_FIELDS}  # as overrides, which take precedence over the demo's
    sweep = Sweep(Recipe(), {"lr": _LEARNING_RATES, "seed": _SEEDS})
    options = Options(out=directory, set=fields)
    drive_sweep(prepare_plan(sweep, "switch", options), timeline := _Timeline(), WaitingRun)
    return sorted(timeline.runs, key=lambda run: run.start_time)


def _measure_sequential_switches(recipe: Recipe, directory: Path) -> dict[bool, float]:
    """Return the median seconds to save a run and start the next, by whether they have the same seed."""
    data, stimuli = make_noise_dataset((64, 64), directory)
    worker = Worker(stimuli, "cuda" if torch.cuda.is_available() else "cpu")
    storage, slot = RunStorage(directory / "peer", ""), worker.get_slots(recipe, data, planned_steps=0)[0]
    run, seconds = TrainingRun(recipe, data, worker, slot), defaultdict(list)
    for seed in (0, 1, 1, 2):
        start_time, has_same_seed = time.perf_counter(), seed == run.recipe.seed
        storage.save_training("key", run.get_result(), run.copy_weights())
        run = TrainingRun(recipe.replace(seed=seed), data, worker, slot)
        seconds[has_same_seed].append(time.perf_counter() - start_time)
    return {has_same_seed: median(values) for has_same_seed, values in seconds.items()}
