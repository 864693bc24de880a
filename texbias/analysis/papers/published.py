"""Merges a sweep's means with the published values."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from texbias.analysis.formatting.export import save_table
from texbias.analysis.stats.cells import disambiguate_runs, find_varying_fields, get_group_keys, rank_values
from texbias.config.fields import is_field
from texbias.errors import InputError

# Maps field values to the paper's value of each metric: a fraction, or None if the paper gives none.
PublishedValues = Mapping[tuple[Any, ...], Sequence[float | None]]


def compute_recipe_means(
    runs: pd.DataFrame, fields: Sequence[str], metrics: Sequence[str], average_over: Sequence[str] = ()
) -> pd.DataFrame:
    """Return a row for each recipe, with each metric's mean and `_sd` over seeds and `average_over`.

    Any other field in which the runs differ also gets a column, so that it is never averaged over. `fields`
    may name columns that the caller has added.
    """
    name = runs.attrs.get("name", "the sweep")
    runs = disambiguate_runs(runs)
    if (runs := runs[runs.status == "finished"]).empty:
        raise InputError(f"No run of {name} has finished yet.")
    for column in (*fields, *metrics):
        if column not in runs:
            raise InputError(f"The runs of {name} have no {column}. Check the value of --sweep.")
    given_fields = [field for field in (*fields, *average_over) if is_field(field)]
    keys = [*fields, *find_varying_fields(runs, given_fields)]
    # Omit a field that `fields` determine, such as an architecture's learning rate.
    field_groups = runs.groupby([column.astype(str) for column in get_group_keys(runs, fields)])
    keys = [key for key in keys if key in fields or field_groups[key].nunique().max() > 1]
    runs = runs.sort_values(keys, key=rank_values)
    groups = runs.groupby(get_group_keys(runs, keys), sort=False, dropna=False)
    columns = {"runs": groups.size()}
    for metric in metrics:
        columns |= {metric: groups[metric].mean(), f"{metric}_sd": groups[metric].std()}
    return pd.DataFrame(columns).reset_index(drop=not keys)


def merge_published(
    table: pd.DataFrame, fields: Sequence[str], metrics: Sequence[str], published: PublishedValues, demo: bool
) -> pd.DataFrame:
    """Return `table` with `paper_METRIC` after each metric, and with the published rows that it lacks."""
    paper_columns = [f"paper_{metric}" for metric in metrics]
    paper = pd.DataFrame(
        [(*key, *values) for key, values in published.items()], columns=[*fields, *paper_columns]
    )
    paper = paper.astype(dict.fromkeys(fields, object) | dict.fromkeys(paper_columns, float))
    measured = table.astype(dict.fromkeys(fields, object)).merge(paper, how="left", on=list(fields))
    is_missing = ~pd.MultiIndex.from_frame(paper[fields]).isin(pd.MultiIndex.from_frame(measured[fields]))
    # `source` is saved with the table, so that a demo's numbers are not mistaken for a reproduction.
    merged = pd.concat(
        [measured.assign(source="demo" if demo else "sweep"), paper[is_missing].assign(source="paper")]
    )
    order = ["source"]
    for column in table:
        metric = column.removesuffix("_sd")
        is_last_of_metric = metric in metrics and (column != metric or f"{metric}_sd" not in table)
        order += [column, f"paper_{metric}"] if is_last_of_metric else [column]
    return merged[order].reset_index(drop=True)


def save_tables(table: pd.DataFrame, output_directory: Path, name: str) -> list[Path]:
    return [save_table(table, output_directory / "figures" / f"{name}.{suffix}") for suffix in ("csv", "tex")]
