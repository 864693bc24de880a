"""Bootstrap intervals over the stimuli's exemplars and over seeds.

A statistic is an array with a row for each observer or recipe. Column 0 is its value on the data, and each
other column is its value on one resample. All rows share the resamples, so a difference of rows is paired.
"""

import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from texbias.errors import InputError
from texbias.measures.trials import (
    StimulusLabels,
    TrialMatrix,
    compute_corrected_bias,
    compute_hit_rates,
    compute_ratio,
)

RESAMPLE_COUNT = 1000


class ExemplarBootstrap:
    """Resamples shape exemplars and texture exemplars with replacement (Owen's pigeonhole bootstrap)."""

    def __init__(self, cues: StimulusLabels, resample_count: int = RESAMPLE_COUNT) -> None:
        self._weights = np.ones((len(cues.names), 1 + resample_count), dtype=np.float32)
        for stream, exemplars in enumerate((cues.shape_exemplars, cues.texture_exemplars)):
            names, indices = np.unique(exemplars, return_inverse=True)
            self._weights[:, 1:] *= _sample_counts(len(names), len(names), resample_count, [stream])[indices]

    def count_trials(self, trials: np.ndarray) -> np.ndarray:
        """Count the true trials of each row in each resample. Sums of integers are exact in float32."""
        has_equal_rows = (trials == trials[:1]).all()  # usually true of `is_scored`
        counts = (trials[:1] if has_equal_rows else trials).astype(np.float32) @ self._weights
        return np.broadcast_to(counts, (len(trials), counts.shape[1]))

    def compute_scores(self, trials: TrialMatrix) -> dict[str, np.ndarray]:
        counts = map(self.count_trials, (trials.shape_hits, trials.texture_hits, trials.is_scored))
        scores = compute_hit_rates(*counts)
        scores["corrected_bias"] = compute_corrected_bias(scores["shape_bias"], scores["shape_accuracy"])
        return scores

    def compute_error_consistency(self, trials: TrialMatrix, others: TrialMatrix) -> np.ndarray:
        """Return Cohen's κ of correctness (Geirhos et al. 2020), averaged over the observers in `others`.

        The correct class is the shape's. As published, stimuli whose two classes are equal are included.
        """
        others, total = others.reindex_stimuli(trials.cues), np.zeros(1)
        for is_known, is_correct in zip(others.is_known, others.is_shape_choice, strict=True):
            if not (is_common := trials.is_known & is_known).any():
                raise InputError("The people saw none of these stimuli, so their errors cannot be compared.")
            count = self.count_trials(is_common)
            rate, other_rate, joint_rate = (
                compute_ratio(self.count_trials(is_common & mask), count)
                for mask in (trials.is_shape_choice, is_correct, trials.is_shape_choice & is_correct)
            )
            expected_disagreement = rate + other_rate - 2 * rate * other_rate
            total = total + compute_ratio(2 * (joint_rate - rate * other_rate), expected_disagreement)
        return total / len(others)


def _sample_counts(
    item_count: int, draw_count: int, resample_count: int, stream: Sequence[int]
) -> np.ndarray:
    """Return how often each item is drawn, as (items, resamples)."""
    generator = np.random.default_rng([2019, *stream])
    return generator.multinomial(draw_count, np.full(item_count, 1 / item_count), resample_count).T


def resample_seeds(
    statistics: Mapping[str, np.ndarray], recipe_indices: Sequence[int], seeds: Sequence[int]
) -> dict[str, np.ndarray]:
    """Reduce a row for each run to a row for each recipe index, by the mean over resampled seeds.

    Recipes with the same seeds trained on the same batches, so they get the same draws.
    """
    runs_by_recipe = defaultdict(list)
    for run in np.lexsort((seeds, recipe_indices)).tolist():
        runs_by_recipe[recipe_indices[run]].append(run)
    recipes_by_seeds = defaultdict(list)
    for recipe, runs in runs_by_recipe.items():
        recipes_by_seeds[tuple(seeds[run] for run in runs)].append(recipe)

    column_count = next(iter(statistics.values())).shape[1]
    means = {name: np.empty((len(runs_by_recipe), column_count)) for name in statistics}
    for group_seeds, group in recipes_by_seeds.items():
        seed_count = len(group_seeds)
        weights = np.ones((seed_count, column_count))
        # Drawing all n seeds would understate the variance by (n - 1) / n, which is half with two seeds.
        draw_count = max(1, seed_count - 1)
        weights[:, 1:] = _sample_counts(seed_count, draw_count, column_count - 1, [2, *group_seeds])
        rows = np.array([runs_by_recipe[recipe] for recipe in group])
        for name, statistic in statistics.items():
            values = statistic[rows]
            is_nan = np.isnan(values)
            values[is_nan] = 0
            totals = (np.einsum("rsc,sc->rc", array, weights) for array in (values, ~is_nan))
            means[name][group] = compute_ratio(*totals)
    return means


def compute_intervals(statistics: Mapping[str, np.ndarray]) -> pd.DataFrame:
    """Return each statistic with the central 95% of its resamples, as NAME, NAME_low and NAME_high."""
    columns = {}
    for name, statistic in statistics.items():
        ordered = np.sort(statistic[:, 1:], axis=1)  # NaN sorts last; `nanquantile` is much slower
        last = np.maximum(np.count_nonzero(~np.isnan(ordered), axis=1) - 1, 0)
        rows, tail = np.arange(len(ordered)), np.floor(0.025 * last).astype(int)
        columns[name] = statistic[:, 0]
        columns[f"{name}_low"], columns[f"{name}_high"] = ordered[rows, tail], ordered[rows, last - tail]
    return pd.DataFrame(columns)


def compute_t_margin(
    standard_error: np.ndarray | float, degrees_of_freedom: np.ndarray | float
) -> np.ndarray:
    """Return the half-width of Student's 95% interval, or NaN with no degrees of freedom."""
    is_defined = np.greater(degrees_of_freedom, 0)
    return standard_error * stdtrit(np.where(is_defined, degrees_of_freedom, np.nan), 0.975)


def average_rows(statistic: np.ndarray) -> np.ndarray:
    """Return the mean of the rows as one row, ignoring NaN."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return np.nanmean(statistic, axis=0, keepdims=True)
