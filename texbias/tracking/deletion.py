"""Removes runs and sweeps: permanently from a SQL store, and on a server as far as its API allows."""

import uuid
from collections.abc import Sequence

from texbias.tracking.sql_reads import read_artifact_uris
from texbias.tracking.store import TrackingStore


def delete_runs(store: TrackingStore, run_ids: Sequence[str]) -> None:
    if store.engine:
        from texbias.tracking import sql

        sql.delete_runs(store.engine, run_ids)
        return
    for run_id in run_ids:
        store.client.delete_run(run_id)


def delete_experiment(store: TrackingStore, experiment_id: str) -> None:
    """The experiment keeps a unique name until `mlflow gc`, so that a new sweep can have its own."""
    if store.engine:
        delete_runs(store, list(read_artifact_uris(store.engine, experiment_id)))
    store.client.rename_experiment(experiment_id, f"deleted-{uuid.uuid4().hex}")
    store.client.delete_experiment(experiment_id)
