"""Means and paired differences of cells, with their variance split into a seed part and a stimulus part.

Unlike a percentile interval, a standard error supports a test that is corrected for many cells, and predicts
what more seeds would give.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from texbias.analysis.stats.bootstrap import ExemplarBootstrap
from texbias.analysis.stats.seed_model import compute_adaptive_quantiles
from texbias.measures.trials import TrialMatrix
from texbias.tracking.seed_tags import ADAPTIVE_CELLS_ATTRIBUTE

SIGNIFICANCE_LEVEL = 0.05

# A variance needs fewer resamples than a percentile does.
_RESAMPLE_COUNT = 300
# The weight of the sweep's pooled variance against a cell's own, as a number of seeds.
_MAX_POOLED_WEIGHT = 8
# Cells differ in their variance, so the pooled one is less certain than its number of runs suggests.
_MAX_POOLED_DEGREES_OF_FREEDOM = 20
_STIMULUS_METRICS = {"shape_bias", "shape_accuracy", "texture_accuracy", "corrected_bias"}


@dataclass(frozen=True)
class MetricSamples:
    """One metric of finished runs. Each estimate is a row with these columns:

    `mean`; `seeds`, their number; `seed_variance`, of one seed's value, or NaN if no cell has two seeds;
    `stimulus_variance`, which more seeds do not reduce; `standard_error`; and `degrees_of_freedom`.
    """

    runs: pd.DataFrame  # `cell`, `seed`, `value`, and the `row` in `deviations`
    deviations: np.ndarray  # (runs, resamples): the change of the value when the exemplars are resampled
    exemplar_count: int
    adaptive_cell_count: int = 0  # of `--seeds auto`, which gives each estimate a `min_margin`

    def estimate_cells(self) -> pd.DataFrame:
        """Return the mean of each cell, indexed by cell."""
        runs = self.runs
        return self._estimate(
            runs.cell, runs.value, self.deviations[runs.row], *self._pool_variance(removes_seed_effect=False)
        )

    def estimate_differences(self, first_cells: Sequence[int], second_cells: Sequence[int]) -> pd.DataFrame:
        """Return first minus second for each pair of cells, on the seeds that both have."""
        pairs = self._match_seeds(first_cells, second_cells)
        variance, degrees_of_freedom = self._pool_variance(removes_seed_effect=True)
        deviations = self.deviations[pairs.row] - self.deviations[pairs.second_row]
        estimates = self._estimate(pairs.pair, pairs.difference, deviations, 2 * variance, degrees_of_freedom)
        # A pair's stimulus part is a small difference of two noisy variances, so it can be near 0 by chance.
        is_replicated = estimates.seeds > 1
        estimates["stimulus_variance"] = estimates.stimulus_variance.clip(
            estimates.stimulus_variance[is_replicated].median()
        )
        return self._add_errors(estimates, degrees_of_freedom).reindex(range(len(first_cells)))

    def estimate_mean_difference(
        self, first_cells: Sequence[int], second_cells: Sequence[int]
    ) -> pd.DataFrame:
        """Return the mean of the pairs' differences as one row, or no row if no pair has a common seed.

        Each seed must average the same `pairs`, so it uses those that have the most frequent set of seeds.
        """
        pairs = self._match_seeds(first_cells, second_cells)
        if pairs.empty:
            return pd.DataFrame()
        seeds = pairs.groupby("pair").seed.agg(frozenset).value_counts().index[0]
        pairs = pairs[pairs.seed.isin(seeds)]
        pairs = pairs[pairs.groupby("pair").seed.transform("size") == len(seeds)]
        deviations = self.deviations[pairs.row] - self.deviations[pairs.second_row]
        means = pd.DataFrame(deviations).groupby(pairs.seed.to_numpy()).mean().to_numpy()
        differences, pair_count = pairs.groupby("seed").difference.mean(), pairs.pair.nunique()
        variance, degrees_of_freedom = self._pool_variance(removes_seed_effect=True)
        groups = pd.Series(0, differences.index)
        estimate = self._estimate(groups, differences, means, 2 * variance / pair_count, degrees_of_freedom)
        return estimate.assign(pairs=pair_count)

    def project_estimate(self, estimate: pd.Series, seed_counts: np.ndarray) -> pd.DataFrame:
        """Return a row with the errors of a difference for each count, if every cell had that many seeds."""
        variances = estimate[["seed_variance", "stimulus_variance"]].to_dict()
        table = pd.DataFrame({"seeds": seed_counts, **variances})
        return self._add_errors(table, (self.runs.cell.nunique() - 1) * (seed_counts - 1))

    def _match_seeds(self, first_cells: Sequence[int], second_cells: Sequence[int]) -> pd.DataFrame:
        runs = self.runs.drop_duplicates(["cell", "seed"])
        cells = {"cell": first_cells, "second_cell": second_cells}
        pairs = pd.DataFrame(cells, dtype=int).reset_index(names="pair").merge(runs, on="cell")
        pairs = pairs.merge(runs.add_prefix("second_").rename(columns={"second_seed": "seed"}))
        return pairs.assign(difference=pairs.value - pairs.second_value)

    def _pool_variance(self, removes_seed_effect: bool) -> tuple[float, int]:
        """Return the variance between a cell's seeds, over all cells, and its degrees of freedom."""
        runs = self.runs[self.runs.groupby("cell").value.transform("size") > 1]
        residuals = runs.value - runs.groupby("cell").value.transform("mean")
        degrees_of_freedom = len(runs) - runs.cell.nunique()
        # Cells that share a seed see the same batches, and that effect cancels in a paired difference.
        if removes_seed_effect and degrees_of_freedom >= runs.seed.nunique() > 0:
            residuals -= residuals.groupby(runs.seed).transform("mean")
            degrees_of_freedom -= runs.seed.nunique() - 1
        return (residuals**2).sum() / degrees_of_freedom if len(runs) else np.nan, degrees_of_freedom

    def _estimate(
        self,
        groups: pd.Series,
        values: pd.Series,
        deviations: np.ndarray,
        pooled_variance: float,
        pooled_degrees_of_freedom: int,
    ) -> pd.DataFrame:
        table = values.groupby(groups).agg(mean="mean", seeds="size", own_variance="var")
        own_variance, seeds = table.pop("own_variance").fillna(0), table.seeds
        # Two seeds can agree by chance, so a small variance is raised towards the pooled one. A large one is
        # kept, since an unstable recipe is noisier than the others.
        weight = min(pooled_degrees_of_freedom, _MAX_POOLED_WEIGHT)
        moderated = (weight * pooled_variance + (seeds - 1) * own_variance) / (weight + seeds - 1)
        table["seed_variance"] = np.maximum(moderated, own_variance)
        table["stimulus_variance"] = _compute_stimulus_variance(
            groups.to_numpy(), deviations, seeds.to_numpy()
        )
        return self._add_errors(table, pooled_degrees_of_freedom)

    def _add_errors(self, table: pd.DataFrame, pooled_degrees_of_freedom: int | np.ndarray) -> pd.DataFrame:
        seeds, stimulus_variance = table.seeds, table.stimulus_variance
        seed_part = (table.seed_variance / seeds).fillna(0)
        variance = seed_part + stimulus_variance
        seed_degrees_of_freedom = np.clip(pooled_degrees_of_freedom, 1, _MAX_POOLED_DEGREES_OF_FREEDOM)
        # Satterthwaite's approximation.
        degrees_of_freedom = variance**2 / (
            seed_part**2 / seed_degrees_of_freedom + stimulus_variance**2 / max(1, self.exemplar_count - 1)
        )
        if cell_count := self.adaptive_cell_count:
            degrees = np.minimum(_MAX_POOLED_WEIGHT + seeds.to_numpy() - 1, pooled_degrees_of_freedom).clip(1)
            quantiles = compute_adaptive_quantiles(degrees, cell_count)
            stimulus_part = stdtrit(max(1, self.exemplar_count - 1), 0.975) ** 2 * stimulus_variance
            table["min_margin"] = np.sqrt(quantiles**2 * seed_part + stimulus_part)
        return table.assign(
            standard_error=np.sqrt(variance).where(
                table.seed_variance.notna() | bool(self.deviations.shape[1])
            ),
            degrees_of_freedom=degrees_of_freedom.fillna(1),
        )


def _compute_stimulus_variance(groups: np.ndarray, deviations: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """Return the covariance between different seeds' deviations, or with one seed their variance.

    A run's own noise in its decisions is in the seed part, and does not covary with another run's.
    """
    if not deviations.size:
        return np.zeros(len(seeds))
    ordered, starts = deviations[np.argsort(groups, kind="stable")], np.cumsum(seeds) - seeds
    squares = np.add.reduceat(ordered.var(axis=1, dtype=float), starts)
    squared_sums = np.add.reduceat(ordered, starts).var(axis=1, dtype=float)
    covariance = (squared_sums - squares) / np.maximum(1, seeds * (seeds - 1))
    return np.where(seeds > 1, covariance.clip(0), squares)


def collect_samples(
    runs: pd.DataFrame, cells: pd.Series, metrics: Iterable[str], trials: TrialMatrix | None
) -> dict[str, MetricSamples]:
    """`cells` and `trials` have a row for each of the finished `runs`. `trials` adds the stimulus part."""
    metrics, scores, exemplar_count = list(metrics), {}, 0
    if trials and trials.is_scored.any() and _STIMULUS_METRICS & set(metrics):
        scores = ExemplarBootstrap(trials.cues, _RESAMPLE_COUNT).compute_scores(trials)
        exemplar_count = min(len(set(trials.cues.shape_exemplars)), len(set(trials.cues.texture_exemplars)))
    samples, cell_count = {}, runs.attrs.get(ADAPTIVE_CELLS_ATTRIBUTE, 0)
    for metric in metrics:
        values = runs.reindex(columns=[metric])[metric].to_numpy(dtype=float)
        statistic = scores.get(metric, values[:, None])
        deviations = np.nan_to_num((statistic[:, 1:] - statistic[:, :1]).astype(np.float32), copy=False)
        table = pd.DataFrame(
            {"cell": cells.to_numpy(), "seed": runs.seed.to_numpy(), "value": statistic[:, 0]}
        )
        table = table.reset_index(names="row")
        samples[metric] = MetricSamples(
            table[np.isfinite(table.value)], deviations, exemplar_count, cell_count
        )
    return samples


def compute_margins(estimates: pd.DataFrame, tail_count: int = 2) -> pd.Series:
    """Return the half-widths whose `tail_count` tails hold SIGNIFICANCE_LEVEL in total (Bonferroni)."""
    quantiles = stdtrit(estimates.degrees_of_freedom, 1 - SIGNIFICANCE_LEVEL / max(1, tail_count))
    return (estimates.standard_error * quantiles).clip(estimates.get("min_margin"))
