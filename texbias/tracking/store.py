"""The MLflow store: an experiment for each sweep, and a run for each key."""

import logging
import os
import re
import sqlite3
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from filelock import FileLock
from sqlalchemy import Engine, create_engine
from sqlalchemy.exc import DBAPIError

from texbias.errors import InputError, suggest_names
from texbias.io.files import sanitize_file_name, stage_atomic_write
from texbias.storage.result import Result
from texbias.tracking import sql_reads
from texbias.tracking.driver_lock import find_host_with_unshared_lock
from texbias.tracking.relink import relink_artifacts

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Experiment, Run

# Experiment tags.
AXES_TAG, DEMO_TAG, STIMULI_TAG = "texbias.axes", "texbias.demo", "texbias.stimuli"
PLANNED_RUNS_TAG = "texbias.planned_runs"  # by the latest command, until it succeeds
PENDING_RERUN_TAG = "texbias.pending_rerun"  # the start time of an unfinished `--rerun`

# A run's tag: it is in its sweep only as the parent of other runs, so analyses omit it.
PARENT_ONLY_TAG = "parent_only"

RESULT_FILE, DECISIONS_FILE = "result.json", "decisions.csv"

type LoggedRun = Run

# This logger prints a traceback for each database error that it also raises, as on a full disk.
logging.getLogger("mlflow.store.db.utils").setLevel(logging.CRITICAL)


def get_configured_uri() -> str | None:
    return os.environ.get("MLFLOW_TRACKING_URI") or None


def has_tracking_store(output_directory: Path) -> bool:
    return bool(get_configured_uri()) or (output_directory / "mlflow.db").exists()


def resolve_store_uri(output_directory: Path) -> str:
    if not has_tracking_store(output_directory):
        raise InputError(
            f"There are no results in {output_directory}. "
            "Run a sweep first, or pass the results directory with --out."
        )
    return get_configured_uri() or _build_sqlite_uri(output_directory / "mlflow.db")


def _build_sqlite_uri(path: Path) -> str:
    return f"sqlite:///{quote(str(path.resolve()))}"


def _disable_write_ahead_log(path: Path) -> None:
    """Another tool may have enabled WAL, which persists, and whose shared memory works on only one host."""
    # MLflow reports a damaged store. A store that is read-only or in use keeps its mode.
    with suppress(sqlite3.Error), closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA journal_mode=DELETE")


@contextmanager
def translate_store_errors() -> Iterator[None]:
    """Convert MLflow's errors to OSError, which the command line prints without a traceback."""
    try:
        yield
    except DBAPIError as error:  # from the bulk reads and writes
        raise OSError(f"MLflow's database failed: {error.orig}") from error
    except Exception as error:
        if not _is_mlflow_error(error):
            raise
        raise OSError(f"MLflow failed: {error}") from error


def _is_mlflow_error(error: Exception) -> bool:
    """Test by name, because a command that only reads a local store does not import MLflow."""
    return any(base.__name__ == "MlflowException" for base in type(error).__mro__)


def _create_client(uri: str) -> MlflowClient:
    from mlflow import MlflowClient

    return MlflowClient(uri)


@cache
def _create_empty_database() -> bytes:
    """MLflow's migrations take 2 s and hundreds of commits, which are slow on a network file system."""
    with tempfile.TemporaryDirectory() as directory:
        _create_client(_build_sqlite_uri(path := Path(directory, "mlflow.db")))
        return path.read_bytes()


class TrackingStore:
    def __init__(self, output_directory: Path, create: bool = False) -> None:
        self.output_directory = output_directory
        database_path = output_directory / "mlflow.db"
        self._require_shared_locks()
        if create:
            with FileLock(output_directory / "locks" / "store"):
                if not has_tracking_store(output_directory):
                    # Atomically, since MLflow cannot open a store whose initialization was interrupted.
                    with stage_atomic_write(database_path) as temporary_path:
                        temporary_path.write_bytes(_create_empty_database())
        self.uri = resolve_store_uri(output_directory)
        # None unless the store is a SQL database that this process opens itself.
        self.engine: Engine | None = None
        if self.uri == _build_sqlite_uri(database_path):
            _disable_write_ahead_log(database_path)
            engine = create_engine(self.uri, connect_args={"timeout": 20})
            experiments = []
            with suppress(DBAPIError):  # `client` then creates the missing schema, or names the damage
                experiments, self.engine = sql_reads.read_experiments(engine), engine
            if all(os.access(path, os.W_OK) for path in (output_directory, database_path)):
                sweeps = [experiment for experiment in experiments if STIMULI_TAG in experiment.tags]
                relink_artifacts(engine, output_directory, sweeps)
        if not self.engine:
            self.engine = getattr(self.client._tracking_client.store, "engine", None)

    @cached_property
    def client(self) -> MlflowClient:
        try:
            client = _create_client(self.uri)
            client.search_experiments(max_results=1)
        except Exception as error:  # the database drivers raise their own exception types
            database_path = self.output_directory / "mlflow.db"
            location = "that MLFLOW_TRACKING_URI names" if get_configured_uri() else database_path
            problem = f"Cannot open the MLflow store {location}: {str(error).splitlines()[0]}"
            if not get_configured_uri() and re.search("malformed|not a database", problem):
                problem += "\nMove it away, and repeat each sweep's command to rebuild it from the storage."
            raise InputError(problem) from None
        return client

    def connect(self) -> MlflowClient:
        """Import MLflow and open its client, which a local store otherwise defers until the first write."""
        return self.client

    def _require_shared_locks(self) -> None:
        """Without the writer's lock, even a reader corrupts SQLite: it rolls back the open transaction."""
        if not get_configured_uri() and (host := find_host_with_unshared_lock(self.output_directory)):
            raise InputError(
                f"A sweep on {host} is writing to {self.output_directory}, whose file system does not share "
                f"locks between hosts, so opening mlflow.db here could corrupt it. Run the command on {host} "
                "or after that sweep, or keep the runs on a server with MLFLOW_TRACKING_URI."
            )

    def list_experiments(self) -> list[Experiment]:
        if self.engine:
            experiments = sql_reads.read_experiments(self.engine)
        else:
            experiments = list(page := self.client.search_experiments())
            while page.token:
                experiments += (page := self.client.search_experiments(page_token=page.token))
        sweeps = (
            item for item in experiments if item.lifecycle_stage == "active" and STIMULI_TAG in item.tags
        )
        return sorted(sweeps, key=lambda experiment: experiment.name)

    def get_experiment(self, name: str) -> Experiment:
        sweeps = {experiment.name: experiment for experiment in self.list_experiments()}
        if name not in sweeps:
            suggestion = suggest_names(name, sweeps)
            raise InputError(f"There is no sweep {name!r} in {self.output_directory}.{suggestion}")
        return sweeps[name]

    def read_experiment(self, experiment_id: str) -> Experiment:
        if not self.engine:
            return self.client.get_experiment(experiment_id)
        return {item.experiment_id: item for item in sql_reads.read_experiments(self.engine)}[experiment_id]

    def _find_experiment(self, name: str) -> Experiment | None:
        if not (self.engine and self.engine.name == "sqlite"):  # another database may ignore the case
            return self.client.get_experiment_by_name(name)
        return {item.name: item for item in sql_reads.read_experiments(self.engine)}.get(name)

    def update_experiment_tags(self, experiment_id: str, tags: Mapping[str, str]) -> None:
        """Write only the tags that differ, so that a sweep with no work does not import MLflow."""
        current_tags = self.read_experiment(experiment_id).tags
        for name, value in tags.items():
            if current_tags.get(name) != value:
                self.client.set_experiment_tag(experiment_id, name, value)

    def find_compatible_experiment(
        self, name: str, stimuli_fingerprint: str, is_demo: bool
    ) -> Experiment | None:
        """Return the experiment `name` if it exists. Raises InputError if its runs are not comparable."""
        experiment = self._find_experiment(name)
        if experiment is None:
            return None
        if experiment.lifecycle_stage != "active":
            problem = "was deleted in MLflow, which keeps its name until `mlflow gc`"
        elif experiment.tags.get(DEMO_TAG, str(is_demo)) != str(is_demo):
            problem = "has runs on real data, and this is the demo" if is_demo else "has demo runs"
        elif experiment.tags.get(STIMULI_TAG, stimuli_fingerprint) != stimuli_fingerprint:
            problem = "was scored on other stimuli. A new sweep scores its stored weights without training"
        else:
            return experiment
        raise InputError(f"The sweep {name!r} {problem}. Choose another --name.")

    def ensure_experiment(self, name: str, stimuli_fingerprint: str, is_demo: bool, axes: str) -> str:
        """Create or update the sweep's experiment, and return its id."""
        self._require_shared_locks()  # again, for a driver that started concurrently with the caller
        tags = {STIMULI_TAG: stimuli_fingerprint, DEMO_TAG: str(is_demo), AXES_TAG: axes}
        tags["mlflow.experimentKind"] = "custom_model_development"  # so that its page opens on the runs
        if experiment := self.find_compatible_experiment(name, stimuli_fingerprint, is_demo):
            self.update_experiment_tags(experiment.experiment_id, tags)
            return experiment.experiment_id
        artifact_uri = None  # a tracking server chooses the location
        if not self.uri.startswith(("http", "databricks")):
            artifact_uri = (self.output_directory / "artifacts" / sanitize_file_name(name)).resolve().as_uri()
        try:
            return self.client.create_experiment(name, artifact_uri, tags)
        except Exception as error:
            if not (
                _is_mlflow_error(error)
                and self.find_compatible_experiment(name, stimuli_fingerprint, is_demo)
            ):
                raise
        # Another driver created it concurrently.
        return self.ensure_experiment(name, stimuli_fingerprint, is_demo, axes)

    def iterate_runs(self, experiment_ids: Sequence[str]) -> Iterator[Run]:
        """Yield the runs that have a key, oldest first."""
        return (run for run in self._iterate_all_runs(experiment_ids) if "key" in run.data.tags)

    def _iterate_all_runs(self, experiment_ids: Sequence[str]) -> Iterator[Run]:
        if self.engine:
            yield from sql_reads.read_runs(self.engine, experiment_ids)
            return
        token = None
        while experiment_ids:
            page = self.client.search_runs(
                list(experiment_ids), max_results=5000, order_by=["start_time ASC"], page_token=token
            )
            yield from page
            if not (token := page.token):
                return

    def update_run_tags(self, name: str, values: Mapping[str, str]) -> None:
        """Set the tag `name` to its value for each run id. An empty value deletes it."""
        if self.engine and values:
            from texbias.tracking import sql

            sql.update_run_tags(self.engine, name, values)
            return
        for run_id, value in values.items():
            if value:
                self.client.set_tag(run_id, name, value)
            else:
                self.client.delete_tag(run_id, name)

    def read_result(self, run_id: str) -> Result | None:
        """The result that a completed run logged, or None if it is missing or damaged."""
        from mlflow.exceptions import MlflowException

        with tempfile.TemporaryDirectory() as temporary_directory:
            try:
                path = Path(self.client.download_artifacts(run_id, RESULT_FILE, temporary_directory))
                return Result.from_json(path.read_bytes(), f"The {RESULT_FILE} of the run {run_id}")
            except MlflowException, OSError, ValueError:
                return None


def has_result(run: Run) -> bool:
    """Whether the run has its result: it finished, or diverged."""
    return run.info.status == "FINISHED"


def is_pruned(run: Run) -> bool:
    return run.info.status == "KILLED" and run.data.tags["status"] == "pruned"
