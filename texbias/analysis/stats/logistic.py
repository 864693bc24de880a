"""Hermann & Kornblith's logistic model (C.2.3): a hit's log odds are effects plus a stimulus's intercept."""

import warnings

import numpy as np
import pandas as pd
from scipy.linalg import null_space
from scipy.sparse import csr_array
from statsmodels.base.model import LikelihoodModel

from texbias.analysis.stats.bootstrap import compute_t_margin
from texbias.measures.trials import StimulusLabels

LOG_ODDS_COLUMNS = [
    name + suffix for name in ("log_odds", "paper_log_odds") for suffix in ("", "_low", "_high")
]

# A larger standard error means that the estimate diverges, as it does for a value with no hits.
_MAX_STANDARD_ERROR = 20


class _ProfileLikelihood(LikelihoodModel):
    """The likelihood of the effects, maximized over the intercepts of the stimuli.

    It has the maximum and the Fisher information of a regression with a dummy for each stimulus, whose
    matrix would take 58 GB for 5,000 runs. `hits` and `trials` are (recipes, stimuli).
    """

    def __init__(self, design: np.ndarray, hits: np.ndarray, trials: np.ndarray) -> None:
        super().__init__(hits.sum(axis=1), design, hasconst=False)
        self._hits, self._trials, self._totals = hits, trials, hits.sum(axis=0)
        self._intercepts = np.log(self._totals / (trials.sum(axis=0) - self._totals))
        self._solved_params: np.ndarray | None = None

    def fit_intercepts(self, params: np.ndarray) -> _ProfileLikelihood:
        """Also set `hit_probability`, and each stimulus's `weighted_means` of the design."""
        if self._solved_params is not None and np.array_equal(params, self._solved_params):
            return self
        if self._solved_params is not None:
            self._intercepts -= self.weighted_means @ (params - self._solved_params)
        self._solved_params, inverse_odds = params.copy(), np.exp(-(self.exog @ params).clip(-50, 50))
        for _ in range(100):
            self.hit_probability = np.multiply.outer(inverse_odds, np.exp(-self._intercepts))
            np.reciprocal(np.add(self.hit_probability, 1, out=self.hit_probability), out=self.hit_probability)
            self._expected = self._trials * self.hit_probability
            self._variance = self._expected * (1 - self.hit_probability)
            self._weight = self._variance.sum(axis=0) + 1e-12
            step = (self._totals - self._expected.sum(axis=0)) / self._weight
            if np.abs(step).max() < 1e-7:
                break
            self._intercepts += step.clip(-1, 1)
        self.weighted_means: np.ndarray = self._variance.T @ self.exog / self._weight[:, None]
        return self

    def loglike(self, params: np.ndarray) -> float:
        logits = np.add.outer(self.exog @ params, self.fit_intercepts(params)._intercepts)
        miss_logits = np.vdot(self._trials - self._hits, logits)
        return float(np.vdot(self._trials, np.log(self.hit_probability)) - miss_logits)

    def score(self, params: np.ndarray) -> np.ndarray:
        return self.exog.T @ (self.endog - self.fit_intercepts(params)._expected.sum(axis=1))

    def hessian(self, params: np.ndarray) -> np.ndarray:
        row_variances = self.fit_intercepts(params)._variance.sum(axis=1)
        information = self.exog.T @ (self.exog * row_variances[:, None])
        return self.weighted_means.T @ (self.weighted_means * self._weight[:, None]) - information


def fit_log_odds(
    design: np.ndarray, hits: np.ndarray, trials: np.ndarray, cues: StimulusLabels
) -> pd.DataFrame:
    """Return a row for each column of `design`, (runs, effects). `hits` and `trials` are (runs, stimuli).

    `paper_log_odds` is the paper's estimate with its Wald interval, which assumes independent decisions.
    `log_odds` accounts for variance between runs and between exemplars, and for the bias that an intercept
    per stimulus causes. An effect that is confounded with others is NaN.
    """
    table = pd.DataFrame(np.nan, range(design.shape[1]), LOG_ODDS_COLUMNS)
    # As in the paper, drop each stimulus that every run or no run hits: its intercept would diverge.
    is_informative = hits.any(axis=0) & (trials & ~hits).any(axis=0)
    hits, trials = hits.compress(is_informative, axis=1), trials.compress(is_informative, axis=1)
    has_trials = trials.any(axis=1)
    if not has_trials.any():
        return table
    design, hits, trials = (
        design[has_trials] - design[has_trials].mean(axis=0),
        hits[has_trials],
        trials[has_trials],
    )

    # Fit in a basis of the design's row space, so that confounded effects do not affect the others.
    null_basis = null_space(design.T @ design, rcond=1e-10)
    basis = null_space(null_basis.T) if null_basis.size else np.eye(design.shape[1])
    if not basis.size:
        return table
    unique_rows, first_indices, group_indices = np.unique(
        design, axis=0, return_index=True, return_inverse=True
    )
    design, group_indices = design @ basis, group_indices.reshape(-1)
    model = _ProfileLikelihood(
        design[first_indices],
        *(_sum_by_group(array, group_indices, len(unique_rows)) for array in (hits, trials)),
    )
    with warnings.catch_warnings(action="ignore"):  # about estimates that diverge, which are dropped below
        try:
            fitted = model.fit(np.zeros(basis.shape[1]), "newton", 25, disp=False, tol=1e-6)
            inverse = basis @ fitted.cov_params()
        except np.linalg.LinAlgError, ValueError:  # every estimate diverges
            return table
    estimate, wald_variance = basis @ fitted.params, (inverse * basis).sum(axis=1)

    # Sandwich variances. Each part that exceeds the model's own is added to it.
    residuals = hits - trials * model.fit_intercepts(fitted.params).hit_probability[group_indices]
    run_scores = design * residuals.sum(axis=1)[:, None] - residuals @ model.weighted_means
    stimulus_scores = residuals.T @ design

    def compute_variance(scores: np.ndarray, clusters: np.ndarray | None = None) -> np.ndarray:
        if clusters is not None:
            scores = pd.DataFrame(scores).groupby(clusters[is_informative]).sum().to_numpy()
        return ((scores @ inverse.T) ** 2).sum(axis=0)

    degrees_of_freedom = len(design) - design.shape[1] - 1
    run_variance = compute_variance(run_scores) * len(design) / max(degrees_of_freedom, 1)
    exemplar_variance = sum(
        compute_variance(stimulus_scores, ids) for ids in (cues.shape_exemplars, cues.texture_exemplars)
    )
    exemplar_variance -= compute_variance(stimulus_scores)
    robust_variance = np.maximum(run_variance, wald_variance) + np.maximum(
        exemplar_variance - wald_variance, 0
    )

    # With m decisions on a stimulus, the estimate is too large by about m / (m - 1): twice, for two runs.
    corrected = estimate * (1 - 1 / trials.sum(axis=0).mean())
    margin, paper_margin = (
        compute_t_margin(np.sqrt(robust_variance), degrees_of_freedom),
        1.959964 * np.sqrt(wald_variance),
    )
    columns = [corrected, corrected - margin, corrected + margin]
    columns += [estimate, estimate - paper_margin, estimate + paper_margin]
    table[LOG_ODDS_COLUMNS] = np.stack(columns, 1)
    table.loc[(np.abs(null_basis) > 1e-6).any(axis=1) | ~(wald_variance < _MAX_STANDARD_ERROR**2)] = np.nan
    return table


def _sum_by_group(values: np.ndarray, groups: np.ndarray, group_count: int) -> np.ndarray:
    membership = csr_array(
        (np.ones(len(groups)), (groups, np.arange(len(groups)))), shape=(group_count, len(groups))
    )
    return membership @ values.astype(float)
