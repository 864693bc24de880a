"""A mixed model of one metric: score = the cell's mean + the seed's effect + noise with the cell's variance.

`scores` has a row for each cell and a column for each seed, with NaN where there is no score.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

# The degrees of freedom with which the pooled variance enters each cell's variance (Smyth 2004).
_POOLED_DEGREES = 4
_ITERATION_COUNT = 5


@dataclass(frozen=True)
class MeanSamples:
    """Posterior samples of the cells' means. Both arrays are (samples, cells)."""

    means: np.ndarray
    noise: np.ndarray  # the standardized part of `means` that is independent between cells


def sample_cell_means(
    scores: np.ndarray, prior_deviation: float, sample_count: int, generator: np.random.Generator
) -> MeanSamples:
    """Fit the variances by expectation-maximization, and sample the means. Every row needs a score.

    `prior_deviation` is the noise between seeds that is assumed until cells have several. A posterior does
    not depend on the rule that allocated the seeds, so it needs no correction for that rule.
    """
    scores = scores[:, np.isfinite(scores).any(axis=0)]
    is_scored = np.isfinite(scores)
    counts, means = is_scored.sum(axis=1), np.nanmean(scores, axis=1)
    deviations, degrees = np.where(is_scored, scores - means.mean(), 0), counts - 1
    variances, seed_variance = np.full(len(scores), prior_deviation**2), prior_deviation**2 / 4
    for _ in range(_ITERATION_COUNT):
        # The cells' spread without the noise, at the upper end of its own uncertainty: an underestimate
        # would shrink a truly better cell towards the others.
        noise_variance = (variances / counts).mean()
        cell_variance = max(means.var() - noise_variance, 0) + noise_variance * 2 / np.sqrt(len(scores))
        # The cells' means are integrated out, which leaves a linear system in the seeds' effects.
        weights = is_scored / variances[:, None]
        precisions = weights.sum(axis=1) + 1 / cell_variance
        loadings, weighted = weights / precisions[:, None], weights * deviations
        covariance = np.linalg.inv(np.diag(weights.sum(axis=0) + 1 / seed_variance) - weights.T @ loadings)
        effects = covariance @ (weighted.sum(axis=0) - loadings.T @ weighted.sum(axis=1))
        # The uncertainty of the seeds' effects adds to the expected residual sum of squares.
        squares = counts * np.nanvar(scores - effects, axis=1) + is_scored @ covariance.diagonal()
        squares -= ((is_scored @ covariance) * is_scored).sum(axis=1) / counts
        pooled_variance = (prior_deviation**2 + squares.sum()) / (1 + degrees.sum())
        variances = (_POOLED_DEGREES * pooled_variance + squares) / (_POOLED_DEGREES + degrees)
        seed_variance = (pooled_variance / 4 + effects @ effects + covariance.trace()) / (1 + len(effects))
    sampled_effects = generator.multivariate_normal(effects, covariance, sample_count, method="cholesky")
    # Student's distribution. The cells share the samples of its denominator, which are slow to generate.
    distinct_degrees, indices = np.unique(_POOLED_DEGREES + degrees, return_inverse=True)
    scales = generator.chisquare(distinct_degrees, (sample_count, len(distinct_degrees))) / distinct_degrees
    noise = generator.standard_normal((sample_count, len(scores))) * (scales**-0.5)[:, indices]
    samples = (weighted.sum(axis=1) / precisions - sampled_effects @ loadings.T) + noise / np.sqrt(precisions)
    return MeanSamples(means.mean() + samples, noise / noise.std(axis=0))


def compute_adaptive_quantiles(degrees: np.ndarray, cell_count: int) -> np.ndarray:
    """Return the standard errors in half a 95% interval, if the scores decided the seed counts.

    Student's error rate is divided by √`cell_count`, the cells that competed for seeds, and at least by 2.
    This is a calibration and not a bound: `benchmarks/seeds.py` measures its coverage.
    """
    return stdtrit(degrees, 1 - 0.025 / max(2, np.sqrt(cell_count)))
