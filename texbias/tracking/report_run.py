"""Logging a sweep's report as a separate MLflow run in the sweep's experiment."""

import time
from collections.abc import Collection, Mapping
from pathlib import Path

from mlflow.entities import Metric

from texbias.tracking.store import TrackingStore

_REPORT_TAG, _FRONT_TAG = "report", "front"


def log_report(
    sweep: str, output_directory: str | Path, html: str, metrics: Mapping[str, float], front: Collection[str]
) -> str:
    """Replace the sweep's run called `report`, and tag the runs of the Pareto front. Returns the run's id.

    The run has no key, so the sweep's table omits it.
    """
    store = TrackingStore(Path(output_directory).expanduser())
    client, experiment_id = store.client, store.get_experiment(sweep).experiment_id

    def find_tagged_run_ids(tag: str) -> set[str]:
        runs = client.search_runs([experiment_id], f"tags.{tag} = 'true'", max_results=50_000)
        return {run.info.run_id for run in runs}

    old_report_ids = find_tagged_run_ids(_REPORT_TAG)
    run_id = client.create_run(experiment_id, tags={_REPORT_TAG: "true"}, run_name=_REPORT_TAG).info.run_id
    client.log_text(run_id, html, "report.html")
    timestamp = int(time.time() * 1000)
    client.log_batch(run_id, [Metric(name, value, timestamp, 0) for name, value in metrics.items()])
    client.set_terminated(run_id)
    for old_run_id in old_report_ids:
        client.delete_run(old_run_id)

    old_front = find_tagged_run_ids(_FRONT_TAG)
    for old_run_id in old_front - set(front):
        client.delete_tag(old_run_id, _FRONT_TAG)
    for new_run_id in set(front) - old_front:
        client.set_tag(new_run_id, _FRONT_TAG, "true")
    return run_id
