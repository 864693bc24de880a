"""Idempotent writes of one run to MLflow, which is imported only when there is something to write."""

import re
import tempfile
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from texbias.io.spreadsheet import format_csv_rows
from texbias.storage.result import MetricCurve, Result
from texbias.tracking.store import DECISIONS_FILE, RESULT_FILE, TrackingStore, has_result

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run, RunInfo

_MLFLOW_STATUS = {
    "finished": "FINISHED",
    "diverged": "FINISHED",
    "failed": "FAILED",
    "pruned": "KILLED",
    "interrupted": "KILLED",
}


@dataclass(frozen=True)
class RunMetadata:
    key: str
    name: str
    params: Mapping[str, Any]
    tags: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class RunOutcome:
    status: str
    tags: Mapping[str, str] = field(default_factory=dict)
    result: Result | None = None
    traceback: str = ""

    def build_tags(self) -> dict[str, str]:
        tags = dict(self.result.environment) if self.result else {}
        if self.traceback:
            tags |= {"error": extract_error_line(self.traceback), "traceback": self.traceback[-5000:]}
        return {**tags, **self.tags, "status": self.status}


@dataclass
class RunRecord:
    """One attempt at a run: its latest state, and how much of that has been written."""

    metadata: RunMetadata
    curve: MetricCurve = field(default_factory=list)
    outcome: RunOutcome | None = None
    run_info: RunInfo | None = None
    written_point_count: int = 0


class RunWriter:
    """Keeps one run for each key.

    MLflow cannot delete a metric, so a new attempt replaces the old run. A completed run (one that
    `has_result`) is deleted only once its replacement has completed too.
    """

    def __init__(
        self, store: TrackingStore, experiment_id: str, driver: str, stimuli: Sequence[tuple[str, ...]]
    ) -> None:
        self._store = store
        self._experiment_id, self._driver = experiment_id, driver
        self._artifact_root = store.read_experiment(experiment_id).artifact_location
        self._csv_row_prefixes = [format_csv_rows([stimulus]).removesuffix("\n") for stimulus in stimuli]
        self._completed_run_ids: dict[str, str] = {}  # run ids by key
        self._incomplete_run_ids: dict[str, str] = {}
        self._dirty_keys: set[str] = set()  # keys whose last write may have been partial

    @property
    def _client(self) -> MlflowClient:
        return self._store.client

    def reconcile_runs(self, runs: Iterable[Run]) -> None:
        """Index `runs` by key, delete duplicates and mark RUNNING runs as interrupted."""
        runs_by_key = defaultdict(list)
        for run in runs:
            runs_by_key[run.data.tags["key"]].append(run)
        for key, key_runs in runs_by_key.items():
            *duplicates, retained = sorted(key_runs, key=has_result)
            for run in duplicates:
                self._delete_run(run.info.run_id)
            if retained.info.status == "RUNNING":
                self._client.set_tag(retained.info.run_id, "status", "interrupted")
                self._client.set_terminated(retained.info.run_id, "KILLED")
            run_ids = self._completed_run_ids if has_result(retained) else self._incomplete_run_ids
            run_ids[key] = retained.info.run_id

    def _delete_run(self, run_id: str) -> None:
        if self._client.get_run(run_id).info.status == "RUNNING":
            self._client.set_terminated(run_id, "KILLED")
        self._client.delete_run(run_id)

    def write(self, record: RunRecord, curve: MetricCurve, outcome: RunOutcome | None) -> None:
        key = record.metadata.key
        if key in self._dirty_keys:
            record.run_info, record.written_point_count = None, 0
            self._completed_run_ids.pop(key, None)
            self._incomplete_run_ids.pop(key, None)
            query = f"tags.`key` = '{key}'"
            runs = self._client.search_runs([self._experiment_id], query, order_by=["start_time ASC"])
            self.reconcile_runs(runs)
        self._dirty_keys.add(key)
        self._write_update(record, curve, outcome)
        self._dirty_keys.remove(key)

    def _write_update(self, record: RunRecord, curve: MetricCurve, outcome: RunOutcome | None) -> None:
        from mlflow.entities import Metric, Param, RunInfo, RunTag

        from texbias.tracking import sql

        metadata, now = record.metadata, int(time.time() * 1000)
        points = curve[record.written_point_count :]
        metrics = [Metric(name, value, now, step) for step, point in points for name, value in point.items()]
        params, tags = {}, outcome.build_tags() if outcome else {}
        if record.run_info is None:
            if metadata.key in self._incomplete_run_ids:
                self._delete_run(self._incomplete_run_ids.pop(metadata.key))
            params = {name: str(value) for name, value in metadata.params.items()}
            tags = {"key": metadata.key, "status": "running", "driver": self._driver, **metadata.tags, **tags}
            if outcome and metrics and self._store.engine:
                run_id, status = uuid.uuid4().hex, _MLFLOW_STATUS[outcome.status]
                uri = self._get_artifact_uri(run_id)
                run = RunInfo(run_id, self._experiment_id, "", status, now, now, "active", uri, metadata.name)
                self._write_artifacts(run_id, outcome)
                with self._store.engine.begin() as connection:
                    sql.insert_run(connection, run, params, tags, metrics)
                self._replace_previous_run(metadata.key, run_id, outcome)
                return
            created_run = self._client.create_run(self._experiment_id, tags=tags, run_name=metadata.name)
            record.run_info, tags = created_run.info, {}
            self._incomplete_run_ids[metadata.key] = record.run_info.run_id
        run_id = record.run_info.run_id
        self._client.log_batch(
            run_id, metrics, [Param(*p) for p in params.items()], [RunTag(*t) for t in tags.items()]
        )
        record.written_point_count = len(curve)
        if outcome:
            self._write_artifacts(run_id, outcome)
            # Last, since readers take a FINISHED run to be complete.
            self._client.set_terminated(run_id, _MLFLOW_STATUS[outcome.status])
            self._replace_previous_run(metadata.key, run_id, outcome)

    def _replace_previous_run(self, key: str, run_id: str, outcome: RunOutcome) -> None:
        self._incomplete_run_ids[key] = run_id
        if _MLFLOW_STATUS[outcome.status] == "FINISHED":
            if key in self._completed_run_ids:
                self._delete_run(self._completed_run_ids[key])
            self._completed_run_ids[key] = self._incomplete_run_ids.pop(key)

    def _get_artifact_uri(self, run_id: str) -> str:
        """Not read from the store, which a reader that mounts it at another path may have relinked."""
        from mlflow.utils.uri import append_to_uri_path

        return append_to_uri_path(self._artifact_root, run_id, "artifacts")

    def _write_artifacts(self, run_id: str, outcome: RunOutcome) -> None:
        from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

        files = {"traceback.txt": outcome.traceback} if outcome.traceback else {}
        if result := outcome.result:
            files[RESULT_FILE] = result.to_json()
            if result.decisions:
                files[DECISIONS_FILE] = self._format_decisions(result.decisions)
        with tempfile.TemporaryDirectory() as directory:
            for name, text in files.items():
                Path(directory, name).write_text(text, encoding="utf-8")
            repository = get_artifact_repository(self._get_artifact_uri(run_id), self._store.uri)
            repository.log_artifacts(directory)

    def _format_decisions(self, decisions: Sequence[str]) -> str:
        suffixes = {decision: format_csv_rows([("", decision)]) for decision in set(decisions)}
        pairs = zip(self._csv_row_prefixes, decisions, strict=True)
        rows = (prefix + suffixes[decision] for prefix, decision in pairs)
        return "stimulus,shape,texture,decision\n" + "".join(rows)


def extract_error_line(traceback: str) -> str:
    """The line of a traceback that names the last exception."""
    lines = traceback.strip().splitlines() or [""]
    matches = (line for line in reversed(lines) if re.match(r"[\w.]+(Error|Exception)\b", line))
    return next(matches, lines[0])[:500]
