"""The tables of the human benchmark: overall, by dataset, by condition, and paired differences."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from texbias.analysis.result import AnalysisResult
from texbias.analysis.stats.bootstrap import RESAMPLE_COUNT, ExemplarBootstrap
from texbias.analysis.stats.image_bootstrap import (
    center_resamples,
    iterate_paired_differences,
    join_intervals,
    sample_weights,
)
from texbias.data.sources.benchmark_decisions import ObserverTrials, PeopleTrials
from texbias.data.sources.human_benchmark import CATEGORIES, DATASETS
from texbias.data.sources.stimulus_names import parse_stimulus_name
from texbias.measures.human_scores import (
    SCORE_NAMES,
    Scores,
    TrialCounter,
    average_conditions,
    describe_partial_coverage,
    score_conditions,
)
from texbias.measures.trials import StimulusLabels, compute_ratio

PEOPLE_NAME, OVERALL_NAME = "people", "overall"

_NONLINEAR_SCORES = ("accuracy_difference", "error_consistency")


@dataclass(frozen=True)
class ScoredModel:
    name: str
    trials: ObserverTrials
    class_count: int = len(CATEGORIES)
    columns: Mapping[str, Any] = field(default_factory=dict)  # added to its row of the main table


@dataclass(frozen=True, repr=False)
class DistortionCurves(AnalysisResult):
    """Draws accuracy against the distortion level. Its data is a table of `HumanBenchmarkResult`."""

    conditions: pd.DataFrame

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        return {"conditions": self.conditions}


@dataclass(frozen=True, repr=False)
class HumanBenchmarkResult(AnalysisResult):
    """Draws the ranking."""

    models: Sequence[ScoredModel]
    table: pd.DataFrame  # the people and the ranked models, for each set of datasets that a model has
    datasets: pd.DataFrame
    conditions: pd.DataFrame
    differences: pd.DataFrame  # each pair of models, overall and by dataset

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        tables = {"models": self.table, "datasets": self.datasets, "conditions": self.conditions}
        return tables | ({"differences": self.differences} if len(self.differences) else {})

    @property
    def curves(self) -> DistortionCurves:
        return DistortionCurves(self.conditions)


def score_human_benchmark(
    models: Sequence[ScoredModel], people: Mapping[str, PeopleTrials]
) -> HumanBenchmarkResult:
    """Each model's trials must be on datasets of `people`, and must have passed `check_trials`."""
    # Each score is (people and models, datasets, resamples), and is NaN for a dataset that a model lacks.
    shape = 1 + len(models), len(people), 1 + RESAMPLE_COUNT
    scores = {name: np.full(shape, np.nan) for name in SCORE_NAMES}
    names, dataset_tables, condition_tables = [PEOPLE_NAME, *(model.name for model in models)], [], []
    for column, (dataset, trials) in enumerate(people.items()):
        indices = [index for index, model in enumerate(models) if dataset in model.trials]
        is_correct = [models[index].trials[dataset].is_correct for index in indices]
        rows, by_condition = (
            [0, *(1 + index for index in indices)],
            _score_dataset(dataset, is_correct, trials),
        )
        labels = pd.DataFrame({"model": [names[row] for row in rows], "dataset": dataset})
        means = average_conditions(dataset, by_condition, trials)
        dataset_tables.append(_create_table(labels, means))
        condition_tables += [_create_condition_table(labels, *item, trials) for item in by_condition.items()]
        for name in SCORE_NAMES:
            scores[name][rows, column] = means[name]
    return HumanBenchmarkResult(
        models,
        _create_ranking(models, scores, people),
        pd.concat(dataset_tables, ignore_index=True),
        pd.concat(condition_tables, ignore_index=True),
        _create_differences(names[1:], {name: score[1:] for name, score in scores.items()}, list(people)),
    )


def _score_dataset(dataset: str, is_correct: list[np.ndarray], people: PeopleTrials) -> dict[str, Scores]:
    """Return the scores by condition, with the people in row 0."""

    @cache
    def create_counter(condition: str) -> TrialCounter:
        image_ids = people.reference.image_ids[people.reference.conditions == condition].tolist()
        if dataset == "cue-conflict" and all(map(parse_stimulus_name, image_ids)):  # they share exemplars
            return ExemplarBootstrap(StimulusLabels.from_names(image_ids)).count_trials
        weights = sample_weights(np.zeros(len(image_ids)), f"{dataset}/{condition}")
        return lambda mask: mask @ weights

    groups = [None, np.stack(is_correct)] if is_correct else [None]
    parts = [
        score_conditions(group, people, DATASETS[dataset].conditions, create_counter) for group in groups
    ]
    scores = {
        condition: {name: np.concatenate([part[condition][name] for part in parts]) for name in SCORE_NAMES}
        for condition in parts[0]
    }
    for dataset_scores in scores.values():
        dataset_scores |= {name: center_resamples(dataset_scores[name]) for name in _NONLINEAR_SCORES}
    return scores


def _create_table(labels: pd.DataFrame, scores: Scores) -> pd.DataFrame:
    """Centered resamples can leave a score's range, so they are clipped."""
    return join_intervals(
        labels,
        {name: score.clip(-1 if name == "error_consistency" else 0, 1) for name, score in scores.items()},
    )


def _create_condition_table(
    labels: pd.DataFrame, condition: str, scores: Scores, people: PeopleTrials
) -> pd.DataFrame:
    is_scored = condition in DATASETS[labels.dataset.iloc[0]].scored_conditions
    accuracies = people.is_correct[:, people.reference.conditions == condition].mean(axis=1)
    table = _create_table(labels.assign(condition=condition, scored=is_scored), scores)
    return table.assign(people_min_accuracy=accuracies.min(), people_max_accuracy=accuracies.max())


def _create_ranking(
    models: Sequence[ScoredModel], scores: Scores, people: Mapping[str, PeopleTrials]
) -> pd.DataFrame:
    """Means over different datasets are not comparable, so each set of datasets has its own ranking."""
    groups: dict[tuple[str, ...], list[int]] = {} if models else {tuple(people): []}
    for index, model in enumerate(models):
        groups.setdefault(tuple(name for name in people if name in model.trials), []).append(index)
    tables = []
    for datasets, indices in sorted(groups.items(), key=lambda group: -len(group[0])):
        members = [ScoredModel(PEOPLE_NAME, {}), *(models[index] for index in indices)]
        cells = np.ix_([0, *(1 + index for index in indices)], list(map(list(people).index, datasets)))
        labels = pd.DataFrame({"model": [member.name for member in members]})
        table = _create_table(labels, {name: score[cells].mean(axis=1) for name, score in scores.items()})
        # As in the toolbox, by the mean of the three ranks of similarity to people.
        similarity = table[list(SCORE_NAMES[1:])].iloc[1:] * [-1, 1, 1]
        table.insert(0, "rank", similarity.rank(ascending=False).mean(axis=1).rank(method="min"))
        group_people = {name: people[name] for name in datasets}
        table["dataset_count"] = len(datasets)
        table["partial"] = [describe_partial_coverage(group_people, member.class_count) for member in members]
        table = table.join(pd.DataFrame([member.columns for member in members]))
        tables.append(table.sort_values("rank", na_position="first", kind="stable"))
    return pd.concat(tables, ignore_index=True)


def _create_differences(names: list[str], scores: Scores, datasets: list[str]) -> pd.DataFrame:
    """A pair's overall difference is the mean over the datasets that both models have."""
    tables = []
    for labels, differences in iterate_paired_differences(names, scores):
        is_shared = ~np.isnan(differences["ood_accuracy"][..., 0])
        counts = is_shared.sum(axis=1, keepdims=True)
        statistics = {
            name: np.hstack([compute_ratio(np.nansum(values, axis=1), counts)[:, None], values])
            for name, values in differences.items()
        }
        labels = labels.merge(pd.DataFrame({"dataset": [OVERALL_NAME, *datasets]}), how="cross")
        labels["dataset_count"] = np.hstack([counts, is_shared]).ravel()
        table = join_intervals(
            labels, {name: statistic.reshape(len(labels), -1) for name, statistic in statistics.items()}
        )
        tables.append(table[table.dataset_count > 0])
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()
