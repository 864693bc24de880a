"""Scores models and people in one table, each on the stimuli whose classes it has."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from texbias.analysis.people import build_observer_trials
from texbias.analysis.result import AnalysisResult
from texbias.analysis.stats.bootstrap import ExemplarBootstrap, compute_intervals
from texbias.data.sources.observers import Observer
from texbias.measures.registry import is_measure_metric

_COUNT_COLUMNS = ("shape_hits", "texture_hits", "stimuli_scored")


@dataclass(frozen=True, repr=False)
class EvaluationResult(AnalysisResult):
    observers: list[Observer]
    table: pd.DataFrame  # a row for each observer
    human_consistency: float | None  # the mean error consistency over all pairs of people

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        return {"models": self.table}

    @property
    def decision_table(self) -> pd.DataFrame:
        """The rows and columns that come from decisions."""
        if "shape_hits" not in self.table:
            return pd.DataFrame()
        columns = [name for name in self.table if not is_measure_metric(name)]
        rows = self.table.loc[self.table.shape_hits.notna(), columns]
        return rows.astype(dict.fromkeys(_COUNT_COLUMNS, int))

    @property
    def measure_table(self) -> pd.DataFrame:
        """The measures' metrics, with a row for each metric and a column for each model."""
        columns = [name for name in self.table if is_measure_metric(name)]
        return self.table.set_index("model")[columns].dropna(how="all").T

    def to_records(self) -> list[dict[str, Any]]:
        """Return the rows for JSON, with None in place of NaN."""
        table = self.table.astype({name: "Int64" for name in _COUNT_COLUMNS if name in self.table})
        return table.astype(object).where(self.table.notna(), None).to_dict("records")


def score_observers(
    observers: Sequence[Observer], extra_columns: Sequence[Mapping[str, Any]], people: Sequence[Observer] = ()
) -> EvaluationResult:
    """Score each observer, and add its `extra_columns`. `people` defaults to the human `observers`."""
    people = people or [observer for observer in observers if observer.is_human]
    names = [observer.name for observer in observers]
    rows = []
    for observer, extra in zip(observers, extra_columns, strict=True):
        if not observer.decisions:  # a network with none of the stimuli's classes
            rows.append({"model": observer.name, **extra})
            continue
        trials = build_observer_trials([observer])
        bootstrap = ExemplarBootstrap(trials.cues)
        scores = bootstrap.compute_scores(trials)
        if others := _exclude_observer(observer, people):
            other_trials = build_observer_trials(others)
            scores["error_consistency"] = bootstrap.compute_error_consistency(trials, other_trials)
        counts = dict(
            zip(_COUNT_COLUMNS, (trials.shape_hits, trials.texture_hits, trials.is_scored), strict=True)
        )
        session = f", session {observer.session}" if names.count(observer.name) > 1 else ""
        rows.append(
            {"model": observer.name + session, "mapping": None}
            | {name: int(mask.sum()) for name, mask in counts.items()}
            | compute_intervals(scores).iloc[0].to_dict()
            | dict(extra)
        )
    table = pd.DataFrame(rows)
    # A row with decisions sets the column order, and the measures' metrics come last.
    columns = max(rows, key=lambda row: "shape_hits" in row) | dict.fromkeys(table)
    table = table[sorted(columns, key=is_measure_metric)]
    return EvaluationResult(
        [observer for observer in observers if observer.decisions], table, _compute_mean_consistency(people)
    )


def _exclude_observer(observer: Observer, people: Sequence[Observer]) -> list[Observer]:
    return [person for person in people if person.name != observer.name]


def _compute_mean_consistency(people: Sequence[Observer]) -> float | None:
    total, pair_count = 0.0, 0
    for person in people:
        if others := _exclude_observer(person, people):
            trials, other_trials = build_observer_trials([person]), build_observer_trials(others)
            mean = ExemplarBootstrap(trials.cues, 0).compute_error_consistency(trials, other_trials)
            total += len(others) * float(mean[0, 0])
            pair_count += len(others)
    return total / pair_count if pair_count else None
