"""The epoch at which each score peaks (Hermann & Kornblith 7.1)."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from texbias.analysis.recipes import GroupedRecipes


def get_steps_per_epoch(runs: pd.DataFrame) -> pd.Series:
    """Return the steps per epoch, or NaN for a run that did not log `training_images`."""
    return np.ceil(runs.training_images.astype(float) / runs.batch_size)


def add_peak_epochs(recipes: GroupedRecipes, metrics: Sequence[str]) -> pd.DataFrame:
    """Return the finished runs with `METRIC_peak_epoch`, the epoch of each metric's first maximum."""
    steps = []
    for row in recipes.runs.index:
        curve = pd.DataFrame.from_dict(dict(recipes.read_curve(row)), orient="index").reindex(columns=metrics)
        steps.append(curve.dropna(axis=1, how="all").idxmax().reindex(metrics))
    peak_steps = pd.DataFrame(steps, recipes.runs.index, dtype=float)
    epochs = peak_steps.div(get_steps_per_epoch(recipes.runs), axis=0)
    return recipes.runs.assign(**epochs.add_suffix("_peak_epoch"))
