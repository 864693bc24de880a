"""Compares the labeling schemes of "Shape prior is not all you need"."""

import itertools

import pandas as pd

from texbias.analysis.formatting.export import format_columns
from texbias.analysis.papers.published import compute_recipe_means
from texbias.config.schema import LABELING_SCHEMES
from texbias.errors import InputError

TASKS = ("shape", "texture", "granular")
FOOTNOTE = (
    "Mean ± SD over seeds. * A linear readout of frozen features made the prediction, or one factor of it."
)

# One table of all the metrics would be too wide for a page.
METRIC_GROUPS = {
    "tasks": [f"{task}_task_{score}" for task in TASKS for score in ("accuracy", "f1")],
    "bias": ["shape_bias", "shape_hits", "texture_hits", "stimuli_scored", "ood_auroc"],
    "dimensionality": [
        *map("_".join, itertools.product(("islam", "adaba"), TASKS[:2], ("units", "score"))),
        "adaba_shape_partners",
    ],
}
_READOUT_COLUMNS = ("shape_by_readout", "texture_by_readout")


def get_scheme_names(runs: pd.DataFrame) -> pd.Series:
    """Return each run's labeling, or `baseline` for a readout of a parent."""
    return runs.labeling.mask((runs.readout != "none") & runs.init.str.startswith("parent"), "baseline")


def sort_by_scheme(table: pd.DataFrame, columns: list[str]) -> pd.DataFrame:
    """Sort by `columns`, with the schemes in the paper's order and before any other value."""
    ranks = {name: str(index) for index, name in enumerate(LABELING_SCHEMES)}
    return table.sort_values(
        columns, key=lambda values: values.map(ranks).fillna("~" + values), kind="stable", ignore_index=True
    )


def build_scheme_table(runs: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each dataset and scheme, and for each value of any other field that varies."""
    is_finished = runs.status == "finished"
    is_scored = runs.shape_task_accuracy.notna()
    if is_finished.any() and not is_scored.any() and not runs.parent_only[is_finished].all():
        raise InputError(f"No run of {runs.attrs['name']} has a labeling scheme on data with styles.")
    is_frozen = runs.readout != "none"
    runs = runs.assign(
        scheme=get_scheme_names(runs),
        shape_by_readout=is_frozen | (runs.shape_task_readout == 1),
        texture_by_readout=is_frozen | (runs.texture_task_readout == 1),
    )[is_scored]
    # A head without object classes scores no stimuli, so its hits are undefined, not zero.
    is_undefined = ~(runs.stimuli_scored > 0)
    runs = runs.assign(**{name: runs[name].mask(is_undefined) for name in METRIC_GROUPS["bias"][:-1]})
    metrics = [
        name
        for group in METRIC_GROUPS.values()
        for name in group
        if name in runs and runs[name].notna().any()
    ]
    means = compute_recipe_means(runs, ["data", "scheme", *_READOUT_COLUMNS], metrics)
    table = sort_by_scheme(means, ["data", "scheme"])
    table.insert(0, "source", "demo" if runs.attrs["demo"] else "sweep")
    return table.drop(columns="stimuli_scored_sd", errors="ignore")


def format_scheme_tables(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Return a text table for each metric group, with an asterisk on each score of a readout."""
    keys = [name for name in table.loc[:, :"runs"] if name not in _READOUT_COLUMNS]
    shape, texture = (table[name] for name in _READOUT_COLUMNS)
    starred_rows = {"shape_task": shape, "texture_task": texture, "granular_task": shape | texture}
    # These come from the head, which is a readout only where both factors have one.
    starred_rows |= dict.fromkeys(("shape_bias", "ood_auroc"), shape & texture)
    tables = {}
    for group, metrics in METRIC_GROUPS.items():
        if columns := [name for name in table if name.removesuffix("_sd") in metrics]:
            text = tables[group] = pd.DataFrame(format_columns(table[[*keys, *columns]]))
            for name, (prefix, rows) in itertools.product(text.columns[len(keys) :], starred_rows.items()):
                if name.startswith(prefix):
                    text.loc[rows & (text[name] != "-"), name] += "*"
    return tables
