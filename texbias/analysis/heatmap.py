"""The data of Hermann & Kornblith's Figure 6, for any two axes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from texbias.analysis.formatting.labels import is_fraction
from texbias.analysis.result import AnalysisResult
from texbias.analysis.stats.arguments import UNSET_ARGUMENT
from texbias.analysis.stats.cell_tests import compare_with_best, subtract_sides
from texbias.analysis.stats.cells import (
    MAIN_METRICS,
    average_seeds,
    compute_mask_thresholds,
    describe_outdated_runs,
    disambiguate_runs,
    find_varying_fields,
    get_cell_accuracy,
    get_group_keys,
    has_no_bias,
    list_metric_names,
    rank_values,
    select_runs,
    sort_unique,
)
from texbias.analysis.stats.variance import collect_samples
from texbias.config.fields import PARENT_PREFIX, is_field, normalize_field_name
from texbias.config.values import format_value
from texbias.errors import InputError, suggest_names
from texbias.tracking.results import SweepResults

FIGURE_6_METRICS = MAIN_METRICS
MAX_PANEL_ROWS, MAX_AXIS_VALUES = 24, 60

_COUNT_COLUMNS = ["finished", "diverged", "unfinished"]


@dataclass(frozen=True, repr=False)
class Heatmap(AnalysisResult):
    name: str
    demo: bool
    x: str
    y: str
    panel_fields: list[str]  # each combination of these fields is a row of panels
    metrics: list[str]
    seed_count: int  # the maximum over the cells
    # A row for each cell of each panel; `state` is shown, masked, diverged or missing. A metric has NAME_low,
    # NAME_high and NAME_tied: the cell is not distinguishable from the best, or the difference from 0.
    cells: pd.DataFrame
    outdated_note: str = ""
    has_stimulus_variance: bool = False
    difference_label: str = ""  # such as "crop: center minus random"
    colour_limits: tuple[float | None, float | None] = (None, None)

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        return {"cells": self.cells}

    @property
    def display_table(self) -> pd.DataFrame:
        estimates = [metric + suffix for metric in self.metrics for suffix in ("", "_low", "_high")]
        columns = [*self.panel_fields, self.y, self.x, "state", "finished", *estimates]
        return self.cells[list(dict.fromkeys(columns))]


def heatmap_cells(
    runs: pd.DataFrame | SweepResults,
    x: str | None = None,
    y: str | None = None,
    by: Sequence[str] = (),
    where: Mapping[str, Any] | None = None,
    metrics: Sequence[str] = FIGURE_6_METRICS,
    min_accuracy: float | None = None,
    difference: tuple[str, Any, Any] | None = None,
    vmin: float | None = None,
    vmax: float | None = None,
) -> Heatmap:
    """Average `metrics` over seeds on a grid of `x` and `y`, with 95% intervals.

    Each other field that varies gets rows of panels, whether or not it is in `by`. The intervals of a table
    are over seeds, and those of `read_results` over stimuli too. `difference=("crop", "center", "random")`
    gives center minus random. `vmin` and `vmax` limit the colours, in the unit of the metrics' columns.
    """
    runs, trials = (runs.runs, runs.trials) if isinstance(runs, SweepResults) else (runs, None)
    metrics = list(dict.fromkeys(metrics))
    _check_metrics(runs, metrics, vmin, vmax)
    if runs.empty:
        raise InputError("The sweep has no runs yet.")
    # `row` is a finished run's row index in `trials`.
    runs = select_runs(runs.assign(row=(runs.status == "finished").cumsum() - 1), where or {})
    x, y = (field and normalize_field_name(field) for field in (x, y))
    by = [normalize_field_name(field) for field in by]
    side_fields = [normalize_field_name(difference[0])] if difference else []
    if difference:
        runs = _select_sides(runs, side_fields[0], difference[1:])
    if (runs := disambiguate_runs(runs)).empty:
        raise InputError("The sweep has only parents and outdated runs so far.")
    given_fields = [field for field in (x, y, *by, *side_fields) if field]
    if len(set(given_fields)) < len(given_fields):
        raise InputError("-x, -y, --by and --difference must each name a different field.")
    x = x or _select_axis(runs, given_fields)
    y = y or _select_axis(runs, [*given_fields, x])
    panel_fields = [*by, *find_varying_fields(runs, [x, y, *by, *side_fields])]

    grid_fields = [*panel_fields, y, x]
    fields = [*grid_fields, *side_fields, *["side"] * bool(difference)]
    cells = _classify_cells(average_seeds(runs, fields), min_accuracy)
    is_finished = runs.status == "finished"
    cell_indices = runs.groupby(get_group_keys(runs, fields), sort=False, dropna=False).ngroup()[is_finished]
    trials = trials and trials[runs.row[is_finished].to_numpy()]
    samples = collect_samples(runs[is_finished], cell_indices, metrics, trials)
    if difference:
        absent_fields = [_list_absent_fields(runs[runs.side == side], grid_fields) for side in (0, 1)]
        cells = subtract_sides(cells, grid_fields, samples, absent_fields)
    else:
        cells = compare_with_best(cells, samples)
    cells = _add_missing_cells(cells, panel_fields, y, x)
    return Heatmap(
        name=runs.attrs.get("name", ""),
        demo=runs.attrs.get("demo", False),
        x=x,
        y=y,
        panel_fields=panel_fields,
        metrics=metrics,
        seed_count=int(cells[_COUNT_COLUMNS].sum(axis=1).max()),
        cells=cells,
        outdated_note=describe_outdated_runs(runs),
        has_stimulus_variance=any(sample.deviations.size for sample in samples.values()),
        difference_label="{}: {} minus {}".format(*map(format_value, difference)) if difference else "",
        colour_limits=(vmin, vmax),
    )


def _check_metrics(runs: pd.DataFrame, metrics: list[str], vmin: float | None, vmax: float | None) -> None:
    available_metrics = list_metric_names(runs)
    for metric in metrics:
        if metric not in available_metrics:
            raise InputError(f"Unknown metric {metric!r}.{suggest_names(metric, available_metrics)}")
    for option, limit in (("--vmin", vmin), ("--vmax", vmax)):
        if limit is not None and not math.isfinite(limit):
            raise InputError(f"{option} must be a finite number, not {limit:g}.")
        if limit is not None and abs(limit) > 1 and all(map(is_fraction, metrics)):
            raise InputError(f"{option} must be a fraction, such as 0.4 for 40%, not {limit:g}.")
    if vmin is not None and vmax is not None and vmin >= vmax:
        raise InputError(f"--vmin ({vmin:g}) must be less than --vmax ({vmax:g}).")


def _select_sides(runs: pd.DataFrame, field: str, values: Sequence[Any]) -> pd.DataFrame:
    """Return the runs that have one of the two `values`, with its index as `side`."""
    first, second = (select_runs(runs, {field: value}) for value in values)
    if field == "seed" or first.index.equals(second.index):
        raise InputError(
            "--difference needs two values of a field other than seed, as in crop=center,random."
        )
    return pd.concat([first.assign(side=0), second.assign(side=1)])


def _list_absent_fields(runs: pd.DataFrame, fields: list[str]) -> list[str]:
    """Return the arguments and the parents' fields among `fields` that none of `runs` has."""
    has_parents = runs.init.str.startswith("parent").any()
    return [
        field
        for field in fields
        if (runs[field] == UNSET_ARGUMENT).all() or (field.startswith(PARENT_PREFIX) and not has_parents)
    ]


def _classify_cells(cells: pd.DataFrame, min_accuracy: float | None) -> pd.DataFrame:
    cells["min_accuracy"] = compute_mask_thresholds(cells, min_accuracy)
    # The default mask hides a shape bias that is chance, so it does not apply to a cell without one.
    is_exempt = has_no_bias(cells) & (min_accuracy is None)
    states = {
        "shown": (get_cell_accuracy(cells) >= cells.min_accuracy) | is_exempt,
        "masked": cells.finished > 0,
        "diverged": cells.diverged > 0,
    }
    return cells.assign(state=np.select(list(states.values()), list(states), "missing"))


def _select_axis(runs: pd.DataFrame, used_fields: list[str]) -> str:
    varying_fields = [field for field in find_varying_fields(runs, used_fields) if is_field(field)]
    decay_field = "lr_wd" if runs.lr_wd.nunique() <= runs.weight_decay.nunique() else "weight_decay"
    # A field that another determines, as `preset` does `lr`, would leave most cells without a run.
    defaults = ["lr", decay_field, "crop", "arch", "steps", "labeling"]
    candidates = [*varying_fields, *sorted(defaults, key=lambda field: runs[field].nunique() > 1)]
    return next(field for field in candidates if field not in used_fields)


def _add_missing_cells(cells: pd.DataFrame, panel_fields: list[str], y: str, x: str) -> pd.DataFrame:
    panels = cells[panel_fields].drop_duplicates() if panel_fields else pd.DataFrame(index=[0])
    if len(panels) > MAX_PANEL_ROWS:
        raise InputError(
            f"The runs also differ in {', '.join(panel_fields)}, which makes {len(panels):,} rows of panels, "
            f"and the limit is {MAX_PANEL_ROWS}. Select fewer with --where, as in "
            f"--where {panel_fields[0]}={format_value(panels.iloc[0, 0])}."
        )
    grid = panels.sort_values(panel_fields, key=rank_values) if panel_fields else panels
    for axis in (y, x):
        values = sort_unique(cells[axis])
        if len(values) > MAX_AXIS_VALUES:
            raise InputError(
                f"{axis} has {len(values):,} values, and the axis limit is {MAX_AXIS_VALUES}. Use --where."
            )
        grid = grid.merge(pd.DataFrame({axis: pd.Series(values, dtype=cells[axis].dtype)}), how="cross")
    grid = grid.merge(cells, how="left", on=[*panel_fields, y, x])
    grid[_COUNT_COLUMNS] = grid[_COUNT_COLUMNS].fillna(0).astype(int)
    grid.insert(len(panel_fields) + 2, "state", grid.pop("state").fillna("missing"))
    return grid
