"""Updating the absolute paths in an MLflow store after its results directory is moved or copied."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import sqlalchemy as sql

from texbias.tracking.sql_reads import read_artifact_uris

if TYPE_CHECKING:
    from mlflow.entities import Experiment


def relink_artifacts(engine: sql.Engine, output_directory: Path, sweeps: Iterable[Experiment]) -> None:
    """Writes nothing if the paths are current. Includes deleted runs, whose files `mlflow gc` removes."""
    new_root = output_directory.resolve()
    for sweep in sweeps:
        if not re.match("file:.*/artifacts/", sweep.artifact_location):
            continue
        artifact_root = (new_root / "artifacts" / Path(sweep.artifact_location).name).resolve().as_uri()
        # Check every run, since a driver in a container may have logged some under another path.
        uris = read_artifact_uris(engine, sweep.experiment_id)
        if sweep.artifact_location != artifact_root or any(
            uri != f"{artifact_root}/{run_id}/artifacts" for run_id, uri in uris.items()
        ):
            _relink_sweep(engine, int(sweep.experiment_id), artifact_root, new_root)


def _relink_sweep(engine: sql.Engine, experiment_id: int, artifact_root: str, new_root: Path) -> None:
    from mlflow.store.tracking.dbmodels.models import SqlExperiment, SqlRun, SqlTag
    from mlflow.utils.file_utils import local_file_uri_to_path
    from sqlalchemy.orm import Session, selectinload

    with Session(engine, autoflush=False) as session, session.begin():
        sweep: Any = session.query(SqlExperiment).filter_by(experiment_id=experiment_id).one()
        sweep.artifact_location = artifact_root
        stale_runs = session.query(SqlRun).filter(
            SqlRun.experiment_id == experiment_id,
            SqlRun.artifact_uri != f"{artifact_root}/" + SqlRun.run_uuid + "/artifacts",
        )
        for run in stale_runs.options(selectinload(SqlRun.tags.and_(SqlTag.key.in_(["weights", "driver"])))):
            old_root = Path(local_file_uri_to_path(run.artifact_uri)).parents[3]
            run.artifact_uri = f"{artifact_root}/{run.run_uuid}/artifacts"
            for tag in run.tags:
                tag.value = _relink_tag(tag.key, tag.value, old_root, new_root)


def _relink_tag(tag: str, value: str, old_root: Path, new_root: Path) -> str:
    if tag == "driver":  # its host, and its lock file
        return f"{value.partition(':')[0]}:{new_root / 'locks' / Path(value).name}"
    # Weights in another storage keep their path. The old path may have included a symlink.
    relative_path = Path("runs", *Path(value).parts[-2:])
    new_path = new_root / relative_path
    return str(new_path) if Path(value) == old_root / relative_path or new_path.exists() else value
