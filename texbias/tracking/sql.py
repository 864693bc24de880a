"""Bulk writes of runs to a SQL store. MLflow's client, with a transaction per call, is slower."""

import math
import sys
from collections.abc import Mapping, Sequence
from itertools import batched
from typing import Any

import sqlalchemy as sql
from mlflow.entities import Metric, RunInfo
from mlflow.store.tracking.dbmodels.models import SqlLatestMetric, SqlMetric, SqlParam, SqlRun, SqlTag
from mlflow.utils.validation import MAX_TAG_VAL_LENGTH


def insert_run(
    connection: sql.Connection,
    info: RunInfo,
    params: Mapping[str, str],
    tags: Mapping[str, str],
    metrics: Sequence[Metric],
) -> None:
    """Insert a terminated run. The client would take six transactions. `metrics` must be in step order."""
    run = {"run_uuid": info.run_id}
    points = []
    for metric in metrics:
        # MLflow's columns hold neither NaN nor infinity.
        is_nan = math.isnan(metric.value)
        value = 0 if is_nan else min(max(metric.value, -sys.float_info.max), sys.float_info.max)
        point = {"key": metric.key, "value": value, "is_nan": is_nan}
        points.append(run | point | {"step": metric.step, "timestamp": metric.timestamp})
    run_columns = {
        "name": info.run_name,
        "experiment_id": int(info.experiment_id),
        "artifact_uri": info.artifact_uri,
        "status": info.status,
        "start_time": info.start_time,
        "end_time": info.end_time,
        "user_id": "unknown",
        "source_type": "UNKNOWN",
        **dict.fromkeys(("source_name", "entry_point_name", "source_version"), ""),
    }
    tags = {**tags, "mlflow.runName": info.run_name}
    rows: dict[Any, list[dict[str, Any]]] = {
        SqlRun: [run | run_columns],
        SqlParam: [run | {"key": key, "value": value} for key, value in params.items()],
        SqlTag: [run | {"key": key, "value": value[:MAX_TAG_VAL_LENGTH]} for key, value in tags.items()],
        SqlMetric: points,
        SqlLatestMetric: list({point["key"]: point for point in points}.values()),
    }
    for model, values in rows.items():
        if values:
            connection.execute(model.__table__.insert(), values)


def delete_runs(engine: sql.Engine, run_ids: Sequence[str]) -> None:
    """Remove the runs and every row that refers to them, in one transaction."""
    runs: Any = SqlRun.__table__
    keys = [key for table in runs.metadata.sorted_tables for key in table.foreign_keys]
    columns = [*(key.parent for key in keys if key.references(runs)), runs.c.run_uuid]
    with engine.begin() as connection:
        for chunk in batched(run_ids, 500, strict=False):
            for column in columns:
                connection.execute(column.table.delete().where(column.in_(chunk)))


def update_run_tags(engine: sql.Engine, name: str, values: Mapping[str, str]) -> None:
    """Set the tag `name` for each run id in one transaction. An empty value deletes it."""
    rows = [{"run_uuid": run_id, "key": name, "value": value} for run_id, value in values.items()]
    table: Any = SqlTag.__table__
    with engine.begin() as connection:
        is_old = (table.c.run_uuid == sql.bindparam("run_id")) & (table.c.key == name)
        connection.execute(table.delete().where(is_old), [{"run_id": run_id} for run_id in values])
        if new_rows := [row for row in rows if row["value"]]:
            connection.execute(table.insert(), new_rows)
