"""Sweeps whose runs do no work, each with 10 reports of 6 metrics.

python -m benchmarks.idle texbias|peer RUN_COUNT OUTPUT_DIRECTORY
"""

import importlib
import os
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import texbias.tracking  # noqa: F401 - disables MLflow's telemetry for the peer too
from texbias.execution.local_ray import start_local_ray
from texbias.planning.devices import Devices
from texbias.storage.result import EVALUATION_METRICS

METRICS = dict.fromkeys(EVALUATION_METRICS[:5], 0.5) | {"train_loss": 0.5}


def create_idle_run(*arguments: Any) -> Any:
    return importlib.import_module("benchmarks.idle_run").IdleRun(*arguments)


def run_texbias(run_count: int, output_directory: Path) -> dict[str, float]:
    from texbias.config.definitions import load_sweep
    from texbias.config.options import Options
    from texbias.sweep.callbacks import SweepCallback
    from texbias.sweep.driver import drive_sweep
    from texbias.sweep.run import prepare_plan

    class StartTimer(SweepCallback):
        start_time = 0.0

        def on_run_progress(self, *_: object, **__: object) -> None:
            self.start_time = self.start_time or time.time()

    overrides, timer = {"lr": 0.1, "lr_wd": 1e-4, "steps": 10, "seed": list(range(run_count))}, StartTimer()
    options = Options(out=output_directory, set=overrides, weights=False, max_gpus=0)
    outcome = drive_sweep(prepare_plan(load_sweep("lr_wd")[0], "lr_wd", options), timer, create_idle_run)
    assert outcome.runs is not None and (outcome.runs.status == "finished").sum() == run_count
    run_counts = Counter(outcome.runs.precision)
    return {
        "seconds": _get_last_end_time(output_directory, "lr_wd-demo") - timer.start_time,
        "min_worker_fraction": min(run_counts.values()) / run_count,
        "worker_count": len(run_counts),
    }


def run_peer(run_count: int, output_directory: Path) -> dict[str, float]:
    from ray import tune
    from ray.air.integrations.mlflow import MLflowLoggerCallback

    from texbias.tracking.store import TrackingStore

    def train_idle(config: dict[str, Any]) -> None:
        for _ in range(10):
            tune.report(METRICS)

    store = TrackingStore(output_directory, create=True)
    callback = MLflowLoggerCallback(store.uri, experiment_name="peer")
    with start_local_ray(Devices("cpu", os.cpu_count() or 1)):
        space = {"lr": 0.1, "seed": tune.grid_search(list(range(run_count)))}
        tune.run(
            train_idle,
            config=space,
            callbacks=[callback],
            reuse_actors=True,
            storage_path=str(output_directory),
            verbose=0,
        )
    (first_run,) = store.client.search_runs(
        [_get_experiment_id(output_directory, "peer")], max_results=1, order_by=["start_time ASC"]
    )
    return {"seconds": _get_last_end_time(output_directory, "peer") - first_run.info.start_time / 1000}


def _get_experiment_id(output_directory: Path, name: str) -> str:
    from texbias.tracking.store import TrackingStore

    experiment = TrackingStore(output_directory).client.get_experiment_by_name(name)
    assert experiment
    return experiment.experiment_id


def _get_last_end_time(output_directory: Path, name: str) -> float:
    from texbias.tracking.store import TrackingStore

    (last_run,) = TrackingStore(output_directory).client.search_runs(
        [_get_experiment_id(output_directory, name)], max_results=1, order_by=["end_time DESC"]
    )
    return last_run.info.end_time / 1000


if __name__ == "__main__":
    import json

    from benchmarks import idle  # under its own name, which the workers can import

    metrics = getattr(idle, f"run_{sys.argv[1]}")(int(sys.argv[2]), Path(sys.argv[3]))
    peak_kibibytes = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    print(json.dumps(metrics | {"megabytes": peak_kibibytes * 1024 / 1e6}))
