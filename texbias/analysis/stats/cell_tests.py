"""The intervals of a heatmap's cells, and the paired tests that mark them."""

from collections.abc import Mapping

import pandas as pd

from texbias.analysis.formatting.labels import is_fraction
from texbias.analysis.stats.cells import get_group_keys
from texbias.analysis.stats.variance import MetricSamples, compute_margins

# A difference has the later of its two cells' states.
_STATES = ["shown", "masked", "diverged", "missing"]


def is_minimised(metric: str) -> bool:
    return metric.endswith(("loss", "seconds")) or metric.partition("/")[0].endswith("accuracy_difference")


def compare_with_best(cells: pd.DataFrame, samples: Mapping[str, MetricSamples]) -> pd.DataFrame:
    """Add each metric's interval, and whether the cell is tied with the best shown cell of its dataset.

    The test is one-sided and corrected for the number of cells, so the true best is tied in 95% of sweeps.
    """
    columns = {}
    for metric, sample in samples.items():
        margins = compute_margins(sample.estimate_cells()).reindex(cells.index)
        limits = (0, 1) if is_fraction(metric) else ()
        columns[f"{metric}_low"] = (cells[metric] - margins).clip(*limits)
        columns[f"{metric}_high"] = (cells[metric] + margins).clip(*limits)

        shown = cells[(cells.state == "shown") & cells[metric].notna()]
        sign = -1 if is_minimised(metric) else 1
        datasets = (sign * shown[metric]).groupby(get_group_keys(shown, ["data"] if "data" in cells else []))
        best_cells = datasets.transform("idxmax").tolist()
        differences = sample.estimate_differences(best_cells, shown.index.tolist())
        is_worse = sign * differences["mean"] > compute_margins(differences, len(shown) - datasets.ngroups)
        # Without an interval, there is no test.
        is_tied = pd.Series(~is_worse.to_numpy(), shown.index, dtype="boolean")
        columns[f"{metric}_tied"] = is_tied.reindex(cells.index).where(margins.notna())
    return cells.assign(**columns)


def subtract_sides(
    cells: pd.DataFrame,
    grid_fields: list[str],
    samples: Mapping[str, MetricSamples],
    absent_fields: list[list[str]],
) -> pd.DataFrame:
    """Return `side` 0 minus `side` 1 for each value of `grid_fields`, and whether it is tied with zero.

    A side's cells are repeated for each value that the other side has in that side's `absent_fields`.
    """
    sides = [cells[cells.side == side].reset_index(names="cell") for side in (0, 1)]
    for side, fields in enumerate(absent_fields):
        if fields:
            values = sides[1 - side][fields].drop_duplicates()
            sides[side] = sides[side].drop(columns=fields).merge(values, how="cross")
    first, second = sides
    pairs = first.merge(second, how="outer", on=grid_fields, suffixes=("", "_second"))

    def get_sides(column: str) -> pd.DataFrame:
        return pairs[[column, f"{column}_second"]]

    states = get_sides("state").fillna("missing").map(_STATES.index).max(axis=1)
    table = pairs[grid_fields].assign(state=states.map(_STATES.__getitem__))
    for column in ("diverged", "unfinished", "min_accuracy"):
        table[column] = get_sides(column).max(axis=1)
    table["finished"] = 0
    for metric, sample in samples.items():
        differences = sample.estimate_differences(*get_sides("cell").fillna(-1).to_numpy(dtype=int).T)
        means, margins = differences["mean"], compute_margins(differences)
        corrected_margins = compute_margins(differences, 2 * int((table.state == "shown").sum()))
        table[metric], table[f"{metric}_low"], table[f"{metric}_high"] = (
            means,
            means - margins,
            means + margins,
        )
        is_tested = margins.notna() & (table.state == "shown")
        table[f"{metric}_tied"] = (means.abs() <= corrected_margins).astype("boolean").where(is_tested)
        table["finished"] = table.finished.clip(differences.seeds.fillna(0))
    return table.assign(state=table.state.mask((table.finished == 0) & (table.state == "shown"), "missing"))
