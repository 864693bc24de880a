"""Each sweep's progress, training time and disk use."""

from collections import Counter
from dataclasses import dataclass

from texbias.io.paths import StoragePath
from texbias.maintenance.disk_usage import count_artifact_bytes, list_storage_sizes
from texbias.storage.result import get_device_share, is_from_gpu
from texbias.tracking.outdated import find_outdated_runs
from texbias.tracking.store import PLANNED_RUNS_TAG, LoggedRun, TrackingStore, has_result, is_pruned


@dataclass(frozen=True)
class SweepUsage:
    name: str
    ended_count: int  # current runs that finished, diverged or were pruned
    run_count: int  # with those that the latest command planned, and never started
    failed_count: int
    gpu_hours: float
    cpu_hours: float
    byte_count: int  # of its artifacts, weights, results and checkpoints
    shared_byte_count: int  # the part that other sweeps use too


def list_sweep_usage(store: TrackingStore, storage_root: StoragePath) -> list[SweepUsage]:
    experiments = store.list_experiments()
    sweep_runs = [list(store.iterate_runs([experiment.experiment_id])) for experiment in experiments]
    sweep_keys = [
        {key for run in runs for key in (run.data.tags["key"], run.data.params.get("init_key", ""))}
        for runs in sweep_runs
    ]
    user_counts = Counter(key for keys in sweep_keys for key in keys)
    key_bytes = Counter({key: sum(files.values()) for key, files in list_storage_sizes(storage_root).items()})
    usage = []
    for experiment, runs, keys in zip(experiments, sweep_runs, sweep_keys, strict=True):
        outdated = find_outdated_runs(runs)
        current_runs = [run for run in runs if run.info.run_id not in outdated]
        ended_keys = {run.data.tags["key"] for run in current_runs if has_result(run) or is_pruned(run)}
        started_count = len({run.data.tags["key"] for run in current_runs})
        artifact_bytes = sum(count_artifact_bytes(run.info.artifact_uri) for run in runs)
        usage.append(
            SweepUsage(
                name=experiment.name,
                ended_count=len(ended_keys),
                run_count=max(started_count, int(experiment.tags.get(PLANNED_RUNS_TAG, 0))),
                failed_count=sum(run.info.status == "FAILED" for run in current_runs),
                gpu_hours=sum(_get_hours(run) for run in runs if is_from_gpu(run.data.tags)),
                cpu_hours=sum(_get_hours(run) for run in runs if not is_from_gpu(run.data.tags)),
                byte_count=sum(key_bytes[key] for key in keys) + artifact_bytes,
                shared_byte_count=sum(key_bytes[key] for key in keys if user_counts[key] > 1),
            )
        )
    return usage


def _get_hours(run: LoggedRun) -> float:
    return run.data.metrics.get("seconds", 0) * get_device_share(run.data.tags) / 3600
