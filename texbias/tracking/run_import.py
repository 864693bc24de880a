"""Adds runs that were logged in another store to a new experiment."""

import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import Connection

from texbias.errors import InputError
from texbias.io.files import sanitize_file_name
from texbias.storage.result import MetricCurve
from texbias.tracking.deletion import delete_experiment
from texbias.tracking.store import TrackingStore

# A commit for each run would wait for the disk each time, and a single one would block readers for a minute.
_RUNS_PER_TRANSACTION = 500


@dataclass(frozen=True)
class RunSnapshot:
    name: str
    status: str  # MLflow's
    start_time: int
    end_time: int
    params: dict[str, str]
    tags: dict[str, str]
    metrics: dict[str, float]  # the latest values


@dataclass
class RunImporter:
    connection: Connection
    experiment_id: str
    artifact_root: Path
    run_count: int = 0

    def add_run(self, run_id: str, run: RunSnapshot, curve: MetricCurve) -> None:
        """The run's files belong in `artifact_root / run_id / "artifacts"`."""
        from mlflow.entities import Metric, RunInfo

        from texbias.tracking import sql

        uri = f"{self.artifact_root.as_uri()}/{run_id}/artifacts"
        info = RunInfo(
            run_id, self.experiment_id, "", run.status, run.start_time, run.end_time, "active", uri, run.name
        )
        metrics = [
            Metric(name, value, run.end_time, step)
            for step, point in curve or [(0, run.metrics)]
            for name, value in point.items()
        ]
        sql.insert_run(self.connection, info, run.params, run.tags, metrics)
        self.run_count += 1
        if self.run_count % _RUNS_PER_TRANSACTION == 0:
            self.connection.commit()


@contextmanager
def create_imported_sweep(store: TrackingStore, name: str, tags: Mapping[str, str]) -> Iterator[RunImporter]:
    """The experiment gets its `name` and `tags` last, so that an incomplete import is no sweep."""
    if not store.engine:
        raise InputError("A bundle cannot be imported into a tracking server. Unset MLFLOW_TRACKING_URI.")
    if store.client.get_experiment_by_name(name):
        raise InputError(f"{store.output_directory} already has a sweep {name!r}. Choose another --name.")
    artifact_root = (store.output_directory / "artifacts" / sanitize_file_name(name)).resolve()
    experiment_id = store.client.create_experiment(f"importing-{uuid.uuid4().hex}", artifact_root.as_uri())
    try:
        with store.engine.connect() as connection:
            yield RunImporter(connection, experiment_id, artifact_root)
            connection.commit()
        for tag, value in tags.items():
            store.client.set_experiment_tag(experiment_id, tag, value)
        store.client.rename_experiment(experiment_id, name)
    except BaseException:
        delete_experiment(store, experiment_id)
        raise
