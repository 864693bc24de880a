"""Estimates which cells answer a sweep's question, and selects the cells whose next seeds can change that.

`scores` is (2, cells, seeds): accuracy and shape bias, with NaN where a run has no score or does not exist.
"""

from dataclasses import dataclass

import numpy as np

from texbias.analysis.stats.cells import compute_accuracy_threshold
from texbias.analysis.stats.seed_model import sample_cell_means

SCORE_NAMES = ("val_accuracy", "shape_bias")

_PRIOR_DEVIATIONS = (0.01, 0.03)
_SAMPLE_COUNT = 1000
_MIN_ROUND_SIZE, _MAX_SEEDS_PER_ROUND = 8, 3
_SETTLED_PROBABILITY = 0.99
# A round is not filled with runs whose gain is only the sampling error of `influences`.
_MIN_RELATIVE_GAIN = 0.1


@dataclass(frozen=True)
class SeedQuestion:
    """Which cells are on the Pareto front, or have the metric `goal` within `tolerance` of the best?"""

    goal: str  # "front", or one of `SCORE_NAMES`
    tolerance: float
    min_accuracy: float | None  # None for the default mask
    datasets: np.ndarray  # each cell's. Each dataset has its own answer
    class_counts: np.ndarray

    def select_cells(self, accuracy: np.ndarray, bias: np.ndarray) -> np.ndarray:
        """Return the mask of the answer's cells. All are (samples, cells), and an absent score is -inf."""
        is_selected = np.zeros(accuracy.shape, dtype=bool)
        for dataset in np.unique(self.datasets):
            cells = np.flatnonzero(self.datasets == dataset)
            threshold = self.min_accuracy
            if threshold is None and self.goal != "val_accuracy":
                best_accuracy = np.median(accuracy[:, cells].max(axis=1))
                threshold = compute_accuracy_threshold(best_accuracy, self.class_counts[cells].min())
            values = (accuracy if self.goal == "val_accuracy" else bias)[:, cells]
            values = np.where(accuracy[:, cells] >= (threshold or -np.inf), values, -np.inf)
            if self.goal == "front":
                is_selected[:, cells] = _find_fronts(accuracy[:, cells], values)
            else:
                is_selected[:, cells] = values > values.max(axis=1, keepdims=True) - self.tolerance
        return is_selected


def _find_fronts(accuracy: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """Return the non-dominated points of each row. The values are continuous, so there are no ties."""
    order = np.argsort(-accuracy, axis=1)
    best = np.maximum.accumulate(np.take_along_axis(bias, order, axis=1), axis=1)
    is_on_front = np.empty(order.shape, dtype=bool)
    np.put_along_axis(is_on_front, order, best > np.insert(best[:, :-1], 0, -np.inf, axis=1), axis=1)
    return is_on_front


@dataclass(frozen=True)
class SeedAnswer:
    probabilities: np.ndarray  # that each cell is in the answer
    influences: np.ndarray  # the variance of the answer that each cell's own uncertainty explains
    seed_counts: np.ndarray  # of the runs that have the goal's scores

    @property
    def is_selected(self) -> np.ndarray:
        return self.probabilities > 0.5

    @property
    def is_uncertain(self) -> np.ndarray:
        return np.maximum(self.probabilities, 1 - self.probabilities) < _SETTLED_PROBABILITY


def estimate_answer(question: SeedQuestion, scores: np.ndarray) -> SeedAnswer:
    """A function of its arguments alone, so that a resumed sweep repeats its allocation."""
    generator = np.random.default_rng(2019)
    is_scored = np.isfinite(scores[0] if question.goal == "val_accuracy" else scores.sum(axis=0))
    has_scores = is_scored.any(axis=1)
    means = np.full((2, _SAMPLE_COUNT, len(has_scores)), -np.inf)
    noise = np.zeros(means.shape)
    for index in range(has_scores.any() * (1 if question.goal == "val_accuracy" else 2)):
        samples = sample_cell_means(
            scores[index, has_scores], _PRIOR_DEVIATIONS[index], _SAMPLE_COUNT, generator
        )
        means[index][:, has_scores], noise[index][:, has_scores] = samples.means, samples.noise
    is_selected = question.select_cells(*means)
    probabilities = is_selected.mean(axis=0)
    # Regress every cell's membership on each cell's noise: the best cell decides the others' membership too.
    residuals = (is_selected - probabilities)[:, (probabilities > 0) & (probabilities < 1)]
    influences = ((residuals.T @ noise / _SAMPLE_COUNT) ** 2).sum(axis=(0, 1))
    sampling_error = noise.any(axis=1).sum(axis=0) * residuals.var(axis=0).sum() / _SAMPLE_COUNT
    return SeedAnswer(probabilities, np.maximum(influences - sampling_error, 0), is_scored.sum(axis=1))


def select_next_cells(
    question: SeedQuestion, scores: np.ndarray, run_counts: np.ndarray, is_available: np.ndarray
) -> list[int]:
    """Return the next round: a cell's index for each further seed, most informative first.

    `run_counts` includes the runs without scores. The round is empty once the answer is settled. It does not
    depend on the budget, so a larger budget continues the same allocation.
    """
    answer = estimate_answer(question, scores)
    counts, is_open = answer.seed_counts, is_available & (answer.seed_counts > 0)
    # One run may have diverged by chance, and one seed does not confirm a selected cell.
    is_required = is_available & (run_counts == 1) & ((counts == 0) | answer.is_selected)
    required_cells = np.flatnonzero(is_required).tolist()
    has_noise_estimate = (counts[is_open] - 1).sum() >= min(_MIN_ROUND_SIZE, 2 * is_open.sum())
    if has_noise_estimate and not (answer.is_uncertain & is_open).any():
        return required_cells

    # The fraction of a cell's variance that each further run removes, if it finishes as often as the others.
    totals = np.maximum(counts, 1)[:, None] + np.arange(_MAX_SEEDS_PER_ROUND)
    fractions = (counts * counts / run_counts)[:, None] / (totals * (totals + 1))
    influences = answer.influences if has_noise_estimate else answer.influences + 1e-6
    gains = (influences * is_open)[:, None] * fractions
    gains[gains < _MIN_RELATIVE_GAIN * gains.max()] = 0
    gains[is_required, 0] = 0
    # Rounding keeps the order independent of the last bits, which differ between machines.
    order = np.argsort(-gains.astype(np.float32), axis=None, kind="stable")[: np.count_nonzero(gains)]
    round_size = max(_MIN_ROUND_SIZE, int(run_counts.sum()) // 8)
    return required_cells + (order[: max(0, round_size - len(required_cells))] // gains.shape[1]).tolist()
