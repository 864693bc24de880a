"""A sweep's results as a table on the console."""

from collections.abc import Collection

import pandas as pd

from texbias.analysis.stats.cells import (
    average_seeds,
    describe_outdated_runs,
    disambiguate_runs,
    find_varying_fields,
    get_cell_accuracy,
    list_metric_names,
    sort_unique,
)
from texbias.cli.views.console import console, format_count, format_percent, print_table
from texbias.config.values import format_value
from texbias.measures.metric_names import is_user_metric

_MAX_ROWS, _MAX_USER_METRICS = 40, 4
_METRIC_HEADERS = {
    "val_accuracy": "accuracy",
    "shape_accuracy": "shape acc.",
    "texture_accuracy": "texture acc.",
    "shape_bias": "shape bias",
}


def format_status_line(runs: pd.DataFrame) -> str:
    counts = ", ".join(f"{count:,} {status}" for status, count in runs.status.value_counts().items())
    demo = " (demo on generated images)" if runs.attrs["demo"] else ""
    return f"{runs.attrs['name']}{demo}: {format_count(len(runs), 'run')}" + (f", {counts}" if counts else "")


def print_summary(runs: pd.DataFrame, shows_recipes: bool = True) -> None:
    console.print(format_status_line(runs), style="bold")
    if shows_recipes:
        print_recipe_table(runs)
    if note := describe_outdated_runs(runs):
        console.print(f"{note}.")
    for error, count in runs.error[runs.status == "failed"].value_counts().head(10).items():
        console.print(f"{format_count(count, 'run')} failed with {error}")


def print_recipe_table(
    runs: pd.DataFrame, keys: Collection[str] | None = None, search_metric: str = "shape_bias"
) -> None:
    """Print a row for each recipe, or only for those of `keys`, with every field that varies in the sweep."""
    if runs.empty or keys == [] or (runs := disambiguate_runs(runs)).empty:
        return
    fields = find_varying_fields(runs) or ["lr"]
    cells = average_seeds(runs if keys is None else runs[runs.key.isin(keys)], fields)
    if len(cells) > _MAX_ROWS:
        console.print(
            f"The {_MAX_ROWS} most accurate of {len(cells):,} recipes; `texbias export` gives every run."
        )
        cells = cells.loc[get_cell_accuracy(cells).sort_values(ascending=False).index[:_MAX_ROWS]]
    else:
        cells = cells.sort_values(fields, key=lambda column: column.map(sort_unique(column).index))
    # A head without object classes has a task_accuracy and no val_accuracy.
    needs_task_accuracy = (cells.val_accuracy.isna() & cells.task_accuracy.notna()).any()
    rows, headers = [], ({"task_accuracy": "task acc."} if needs_task_accuracy else {}) | _METRIC_HEADERS
    user_metrics = list(filter(is_user_metric, list_metric_names(runs)))[:_MAX_USER_METRICS]
    user_metrics += [search_metric] * (search_metric not in headers)
    for cell in cells.to_dict("records"):
        scores = [format_percent(cell[name]) for name in headers]
        scores += ["-" if pd.isna(cell.get(name)) else f"{cell[name]:.4g}" for name in user_metrics]
        hits = f"{cell['shape_hits']:.0f}:{cell['texture_hits']:.0f}" if cell["stimuli_scored"] > 0 else "-"
        notes = [f"{cell[state]} {state}" for state in ("diverged", "unfinished") if cell[state]]
        notes += ["accuracy of a readout"] * (cell.get("shape_task_readout") == 1)
        values = [format_value(cell[field]) for field in fields]
        rows.append([*values, str(cell["finished"]), *scores, hits, ", ".join(notes)])
    print_table([*fields, "seeds", *headers.values(), *user_metrics, "hits", ""], rows)
