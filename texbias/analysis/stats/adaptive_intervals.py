"""The intervals of recipes and of their differences, in a sweep that ran with `--seeds auto`.

A bootstrap over seeds assumes that their number was fixed, and omits their noise if a recipe has only one.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from texbias.analysis.stats.variance import MetricSamples, collect_samples, compute_margins
from texbias.measures.trials import TrialMatrix

_METRICS = ("val_accuracy", "shape_bias", "shape_accuracy", "texture_accuracy", "corrected_bias")


def estimate_recipes(table: pd.DataFrame, runs: pd.DataFrame, trials: TrialMatrix) -> pd.DataFrame:
    """Return `table`, which has a row for each value of `runs.recipe`, with the heatmap's intervals."""
    samples = collect_samples(runs, runs.recipe, filter(table.__contains__, _METRICS), trials)
    return _replace_estimates(table, {name: sample.estimate_cells() for name, sample in samples.items()}, 0)


def estimate_pairs(
    table: pd.DataFrame,
    runs: pd.DataFrame,
    trials: TrialMatrix,
    pairs: tuple[Sequence[int], Sequence[int]],
    mean_mask: np.ndarray | None,
) -> pd.DataFrame:
    """Return the table of `compute_paired_differences`, on the seeds that both recipes of a pair have."""
    estimates = {}
    for name, sample in collect_samples(runs, runs.recipe, _METRICS, trials).items():
        rows = [sample.estimate_differences(*pairs)]
        if mean_mask is not None:
            rows.append(sample.estimate_mean_difference(*np.array(pairs)[:, mean_mask]))
        estimates[name] = pd.concat(rows, ignore_index=True)
    return _replace_estimates(table, estimates, -1)


def estimate_rows(scores: np.ndarray, cell_count: int) -> pd.DataFrame:
    """Return `mean` and `margin`, over seeds only, for each row of `scores`, which is (cells, seeds)."""
    cells, seeds = np.nonzero(np.isfinite(scores))
    runs = pd.DataFrame({"cell": cells, "seed": seeds, "value": scores[cells, seeds]}).reset_index(
        names="row"
    )
    estimates = MetricSamples(runs, np.zeros((len(runs), 0)), 0, cell_count).estimate_cells()
    return estimates.assign(margin=compute_margins(estimates)).reindex(range(len(scores)))[["mean", "margin"]]


def _replace_estimates(table: pd.DataFrame, estimates: Mapping[str, pd.DataFrame], low: int) -> pd.DataFrame:
    table = table.copy()
    for name, estimate in estimates.items():
        table[name], margins = estimate["mean"], compute_margins(estimate)
        table[f"{name}_low"] = (table[name] - margins).clip(low, 1)
        table[f"{name}_high"] = (table[name] + margins).clip(low, 1)
    return table
