"""The four scores of the human benchmark (Geirhos et al. 2021). Importing this module imports no torch.

A score has a row for each observer, and a column for each resample of the images.
"""

from collections.abc import Callable, Collection, Mapping

import numpy as np

from texbias.data.sources.benchmark_decisions import PeopleTrials
from texbias.data.sources.human_benchmark import CATEGORIES, DATASETS
from texbias.measures.trials import compute_ratio

SCORE_NAMES = ("ood_accuracy", "accuracy_difference", "observed_consistency", "error_consistency")

type Scores = dict[str, np.ndarray]

# Maps a mask of shape (rows, images) to the number of true values, of shape (rows, resamples).
type TrialCounter = Callable[[np.ndarray], np.ndarray]


def count_without_resampling(mask: np.ndarray) -> np.ndarray:
    return mask.sum(axis=1, keepdims=True)


def score_condition(is_correct: np.ndarray | None, people: np.ndarray, count_trials: TrialCounter) -> Scores:
    """Compare each row of `is_correct` with each row of `people`, and average over the people.

    If `is_correct` is None, return one row: the mean over all pairs of distinct people.
    """
    observers = people if is_correct is None else is_correct
    total = count_trials(np.ones_like(people[:1]))
    accuracy, human_accuracy = (compute_ratio(count_trials(mask), total) for mask in (observers, people))
    agrees = (observers[:, None] == people).reshape(-1, people.shape[1])
    observed = compute_ratio(count_trials(agrees), total).reshape(len(observers), len(people), -1)
    p, q = accuracy[:, None], human_accuracy[None]
    expected = p * q + (1 - p) * (1 - q)
    kappa = np.where(observed == 1, 1, compute_ratio(observed - expected, 1 - expected))
    pair_scores = (p - q) ** 2, observed, kappa
    if is_correct is None:
        is_distinct = ~np.eye(len(people), dtype=bool)
        sums = [accuracy.sum(axis=0), *(score[is_distinct].sum(axis=0) for score in pair_scores)]
        counts = [len(people), *[is_distinct.sum()] * len(pair_scores)]
        means = [compute_ratio(each, count)[None] for each, count in zip(sums, counts, strict=True)]
    else:
        means = [accuracy, *(score.mean(axis=1) for score in pair_scores)]
    return dict(zip(SCORE_NAMES, means, strict=True))


def score_conditions(
    is_correct: np.ndarray | None,
    people: PeopleTrials,
    conditions: Collection[str],
    create_counter: Callable[[str], TrialCounter] = lambda _: count_without_resampling,
) -> dict[str, Scores]:
    """Return the scores by condition. `is_correct` is as in `score_condition`, for the whole dataset."""
    masks = {condition: people.reference.conditions == condition for condition in conditions}
    return {
        condition: score_condition(
            None if is_correct is None else is_correct[:, mask],
            people.is_correct[:, mask],
            create_counter(condition),
        )
        for condition, mask in masks.items()
        if mask.any()
    }


def average_conditions(dataset: str, scores: Mapping[str, Scores], people: PeopleTrials) -> Scores:
    """Accuracy pools the scored trials, and the other scores weight the scored conditions equally."""
    conditions = DATASETS[dataset].scored_conditions
    image_counts = [np.count_nonzero(people.reference.conditions == condition) for condition in conditions]
    return {
        name: np.average(
            [scores[condition][name] for condition in conditions],
            axis=0,
            weights=image_counts if name == "ood_accuracy" else None,
        )
        for name in SCORE_NAMES
    }


def describe_partial_coverage(people: Mapping[str, PeopleTrials], class_count: int = len(CATEGORIES)) -> str:
    """Return why a mean over the datasets of `people` is not the benchmark's score, or else ""."""
    reasons = [f"{len(people)} of {len(DATASETS)} datasets"] * (len(people) < len(DATASETS))
    reasons += [f"{class_count} of {len(CATEGORIES)} classes"] * (class_count < len(CATEGORIES))
    if any(trials.fingerprint != DATASETS[name].people_fingerprint for name, trials in people.items()):
        reasons.append("not the published people")
    return ", ".join(reasons)
