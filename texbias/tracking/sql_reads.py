"""Bulk reads from a SQL store. They do not import MLflow, which takes longer than reading 10,000 runs.

They return plain objects with the attributes of MLflow's entities.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, cast

import sqlalchemy as sql

if TYPE_CHECKING:
    from mlflow.entities import Experiment, Run

_RUN_COLUMNS = {
    "run_id": "run_uuid",
    "run_name": "name",
    **{name: name for name in ("status", "start_time", "end_time", "artifact_uri")},
}


def _fetch_rows(connection: sql.Connection, query: sql.Select[Any]) -> Iterator[Any]:
    """Yield the driver's own tuples, which are faster than SQLAlchemy's rows."""
    with connection.execute(query) as result:
        yield from cast(Iterable[Any], result.cursor)


def _declare_table(name: str, *columns: str) -> sql.TableClause:
    return sql.table(name, *map(sql.column, columns))


def read_experiments(engine: sql.Engine) -> list[Experiment]:
    """Return every experiment, deleted ones included."""
    table = _declare_table("experiments", "experiment_id", "name", "artifact_location", "lifecycle_stage")
    tag_table, experiments = _declare_table("experiment_tags", "experiment_id", "key", "value"), {}
    with engine.connect() as connection:
        for row in connection.execute(table.select()).mappings():
            attributes = {**row, "experiment_id": str(row["experiment_id"]), "tags": {}}
            experiments[row["experiment_id"]] = SimpleNamespace(**attributes)
        for experiment_id, key, value in connection.execute(tag_table.select()):
            if experiment_id in experiments:
                experiments[experiment_id].tags[key] = value
    return cast("list[Experiment]", list(experiments.values()))


def read_runs(engine: sql.Engine, experiment_ids: Sequence[str]) -> list[Run]:
    """The equivalent of `search_runs` for these experiments, oldest first."""
    table = _declare_table("runs", *_RUN_COLUMNS.values(), "experiment_id", "lifecycle_stage")
    is_active = table.c.lifecycle_stage == "active"
    is_selected = is_active & table.c.experiment_id.in_(list(map(int, experiment_ids)))
    runs = {}
    intern = dict[Any, Any]().setdefault  # one object per distinct value, to save memory
    with engine.connect() as connection:
        # Read the runs first, so that every run that is read as finished has all its values.
        query = table.select().where(is_selected).order_by(table.c.start_time)
        for *row, experiment_id, _ in _fetch_rows(connection, query):
            info = SimpleNamespace(zip(_RUN_COLUMNS, row, strict=True), experiment_id=str(experiment_id))
            runs[info.run_id] = SimpleNamespace(
                info=info, data=SimpleNamespace(params={}, tags={}, metrics={})
            )
        for table_name, attribute in (("params", "params"), ("tags", "tags"), ("latest_metrics", "metrics")):
            values = {run_id: getattr(run.data, attribute) for run_id, run in runs.items()}
            columns = _declare_table(table_name, "run_uuid", "key", "value", "is_nan").c
            value_column: Any = columns.value
            if attribute == "metrics":
                value_column = sql.case((columns.is_nan, None), else_=columns.value)
            run_ids = sql.select(table.c.run_uuid).where(is_selected)
            query = sql.select(columns.run_uuid, columns.key, value_column).where(
                columns.run_uuid.in_(run_ids)
            )
            for run_id, key, value in _fetch_rows(connection, query):
                if run_id in values:
                    values[run_id][intern(key, key)] = math.nan if value is None else intern(value, value)
    return cast("list[Run]", list(runs.values()))


def read_artifact_uris(engine: sql.Engine, experiment_id: str) -> dict[str, str]:
    """Return the URI by run id, deleted runs included."""
    table = _declare_table("runs", "run_uuid", "artifact_uri", "experiment_id")
    query = sql.select(table.c.run_uuid, table.c.artifact_uri).where(
        table.c.experiment_id == int(experiment_id)
    )
    with engine.connect() as connection:
        return dict(_fetch_rows(connection, query))
