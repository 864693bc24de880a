"""A sweep's runs as a table, with a row for each key."""

import json
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from texbias.config.fields import (
    DECAY_ALIASES,
    FIELDS,
    PARENT_PREFIX,
    UNSET_KEYWORDS,
    WORKER_COMPONENT_FIELDS,
    is_argument_field,
    is_field,
    parse_field,
    strip_parent_prefix,
)
from texbias.config.recipe import DEFAULT_PARAMS
from texbias.config.values import round_significant
from texbias.io.paths import resolve_output_directory
from texbias.storage.result import METRIC_NAMES
from texbias.tracking.driver_lock import is_driver_alive
from texbias.tracking.lease import get_lease_holder
from texbias.tracking.measure_versions import find_outdated_metrics
from texbias.tracking.outdated import find_outdated_runs
from texbias.tracking.seed_tags import ADAPTIVE_CELLS_ATTRIBUTE, get_adaptive_cell_count
from texbias.tracking.store import (
    AXES_TAG,
    DEMO_TAG,
    PARENT_ONLY_TAG,
    TrackingStore,
    has_result,
    is_pruned,
    translate_store_errors,
)

if TYPE_CHECKING:
    from mlflow.entities import Experiment, Run

_TEXT_PARAMS = (
    "data_fingerprint",
    *(f"{field}_fingerprint" for field in WORKER_COMPONENT_FIELDS),
    "stimuli_fingerprint",
    "mapping",
    "init_key",
    "init_weights",
)
_NUMBER_PARAMS = ("classes", "protocol", "training_images")
_METRICS = tuple(name for name in METRIC_NAMES if name != "learning_rate")
_TAGS = ("device", "precision", "weights", "error", "outdated_by", "runs_at_once", "rank_count")

SWEEP_COLUMN = "sweep"  # added by `read_results`

# A table also has a column for each component argument, each field of a parent, and each metric of a measure.
RUN_TABLE_COLUMNS = (
    "status",
    *FIELDS,
    *_METRICS,
    *_NUMBER_PARAMS,
    *_TEXT_PARAMS,
    *_TAGS,
    PARENT_ONLY_TAG,
    "key",
    "run_id",
)


@translate_store_errors()
def read_runs(name: str, out: str | Path | None = None) -> pd.DataFrame:
    """Read a sweep's runs from the directory `out`, which defaults to TEXBIAS_OUT or else `results`.

    The table's `attrs` hold the sweep's `name`, whether it is a `demo`, and its `axes`.
    """
    store = TrackingStore(resolve_output_directory(out))
    return read_sweep_table(store, store.get_experiment(name))


@translate_store_errors()
def read_sweeps(out: str | Path | None = None) -> list[pd.DataFrame]:
    store = TrackingStore(resolve_output_directory(out))
    return [read_sweep_table(store, experiment) for experiment in store.list_experiments()]


def read_sweep_table(store: TrackingStore, experiment: Experiment) -> pd.DataFrame:
    table = build_run_table(store.iterate_runs([experiment.experiment_id]), experiment)
    table.attrs = {
        "name": experiment.name,
        "demo": experiment.tags[DEMO_TAG] == "True",
        "axes": json.loads(experiment.tags[AXES_TAG]),
    }
    if cell_count := get_adaptive_cell_count(experiment.tags):
        table.attrs[ADAPTIVE_CELLS_ATTRIBUTE] = cell_count
    return table


def build_run_table(runs: Iterable[Run], experiment: Experiment) -> pd.DataFrame:
    outdated = find_outdated_runs(runs := list(runs))
    outdated_metrics, lease_holder = (
        find_outdated_metrics(runs, experiment.tags),
        get_lease_holder(experiment),
    )

    @cache
    def is_alive(driver: str) -> bool:
        holds_lock = is_driver_alive(driver)
        return driver == lease_holder if holds_lock is None else holds_lock

    def get_precedence(run: Run) -> int:
        """While a key is trained again, its completed run takes precedence, unless it is outdated."""
        return has_result(run) * (-1 if run.info.run_id in outdated else 1)

    rows: dict[str, dict[str, Any]] = {}
    field_names, metric_names = dict[str, Any](), set[str]()
    for run in sorted(runs, key=get_precedence):
        params, tags = run.data.params, run.data.tags
        if not params:  # its driver was killed while creating the run
            continue
        outdated_by = outdated.get(run.info.run_id)
        # Any other run's latest scores are from the middle of training, and are not results.
        logged_metrics = run.data.metrics if has_result(run) and not outdated_by else {}
        metrics = {_get_metric_column(name): value for name, value in logged_metrics.items()}
        metrics |= dict.fromkeys(metrics.keys() & outdated_metrics.get(run.info.run_id, ()), math.nan)
        fields = _parse_fields(params)
        field_names.update(fields)
        metric_names.update(metrics)
        rows[tags["key"]] = {
            **metrics,
            **fields,
            **{name: tags[name] for name in _TAGS if name in tags},
            **{name: params.get(name, "") for name in _TEXT_PARAMS},
            **{name: int(params[name]) for name in _NUMBER_PARAMS if name in params},
            PARENT_ONLY_TAG: PARENT_ONLY_TAG in tags,
            "status": "outdated" if outdated_by else _get_status(run, is_alive),
            "outdated_by": outdated_by or math.nan,
            "key": tags["key"],
            "run_id": run.info.run_id,
        }
    del runs  # frees 3 kB for each run before the table is allocated
    return _create_table(list(rows.values()), field_names, sorted(metric_names - set(METRIC_NAMES)))


def is_parent_field(name: str) -> bool:
    """Whether `name` is a parent's field other than an argument. A run without that parent has "none"."""
    return name.startswith(PARENT_PREFIX) and strip_parent_prefix(name) in FIELDS


def _create_table(
    rows: list[dict[str, Any]], field_names: Collection[str], measure_columns: list[str]
) -> pd.DataFrame:
    parent_defaults = dict.fromkeys(filter(is_parent_field, field_names), "none")
    argument_columns = sorted(filter(is_argument_field, field_names))
    columns = [*RUN_TABLE_COLUMNS, *argument_columns, *parent_defaults, *measure_columns]
    defaults = dict.fromkeys(columns, math.nan) | DEFAULT_PARAMS | parent_defaults
    # A tuple has a sixth of the size of a dictionary with every column.
    get_values = itemgetter(*columns)
    table = pd.DataFrame([get_values(defaults | row) for row in rows], columns=columns)
    for name in argument_columns:
        # A missing value makes pandas store integers as floats, which would round a long one such as a seed.
        values = [row.get(name, math.nan) for row in rows]
        if any(isinstance(value, int) and value != round_significant(value) for value in values):
            table[name] = pd.Series(values, dtype=object)
    dtypes = dict.fromkeys([*_METRICS, *measure_columns], float) | {PARENT_ONLY_TAG: bool}
    # The copy consolidates the blocks that `astype` split: pandas warns at each later step if there are 100.
    return table.astype(dtypes).copy()


def _get_status(run: Run, is_alive: Callable[[str], bool]) -> str:
    if has_result(run) or is_pruned(run):
        return run.data.tags["status"]
    if run.info.status == "FAILED":
        return "failed"
    return "running" if run.info.status == "RUNNING" and is_alive(run.data.tags["driver"]) else "interrupted"


@cache
def _get_metric_column(name: str) -> str:
    """Prefix a metric whose name is another column's, as MLflow's `search_runs` does."""
    is_taken = is_field(name) or name in (*RUN_TABLE_COLUMNS, SWEEP_COLUMN)
    return f"metrics.{name}" if is_taken and name not in METRIC_NAMES else name


def _parse_fields(params: Mapping[str, str]) -> dict[str, Any]:
    """The logged fields of a run and its ancestors. An ancestor's other fields have their defaults."""
    fields = {name: _parse_param(name, text) for name, text in params.items() if is_field(name)}
    prefix = PARENT_PREFIX
    while f"{prefix}arch" in fields:
        for name, spec in FIELDS.items():
            if not spec.excludes:  # a parent logs only the one that it set of two exclusive fields
                fields.setdefault(prefix + name, DEFAULT_PARAMS[name])
        prefix += PARENT_PREFIX
    return fields


@cache
def _parse_param(name: str, text: str) -> Any:
    field = strip_parent_prefix(name)
    if field in DECAY_ALIASES:  # the derived form can be outside the range that `parse_field` accepts
        return float(text)
    value = parse_field(name, text)
    # An argument that is None must differ from a missing one.
    return UNSET_KEYWORDS.get(field, "none") if value is None else value
