"""The scores of networks on a benchmark other than the human one, with intervals and paired differences."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from texbias.analysis.result import AnalysisResult
from texbias.analysis.stats.image_bootstrap import iterate_paired_differences, join_intervals, sample_weights

if TYPE_CHECKING:
    from texbias.measures.image_sets import UnitBenchmark


@dataclass(frozen=True, repr=False)
class BenchmarkScores(AnalysisResult):
    description: str
    score_names: list[str]
    table: pd.DataFrame  # a row for each network
    differences: pd.DataFrame  # a row for each pair of networks
    human_scores: Mapping[str, float]

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        return {"models": self.table} | ({"differences": self.differences} if len(self.differences) else {})


def score_benchmark(
    benchmark: UnitBenchmark, decisions: Sequence[np.ndarray], columns: Sequence[Mapping[str, Any]]
) -> BenchmarkScores:
    """`columns` describes the network of each of `decisions`, and includes its name as `model`."""
    weights, labels = sample_weights(benchmark.strata, "units"), pd.DataFrame(columns)
    scores = [benchmark.compute_scores(observer_decisions, weights) for observer_decisions in decisions]
    statistics = {name: np.stack([observer_scores[name] for observer_scores in scores]) for name in scores[0]}
    pairs = [join_intervals(*pair) for pair in iterate_paired_differences(labels.model.tolist(), statistics)]
    return BenchmarkScores(
        benchmark.description,
        list(statistics),
        join_intervals(labels[["model"]], statistics).join(labels.drop(columns="model")),
        pd.concat(pairs, ignore_index=True) if pairs else pd.DataFrame(),
        benchmark.human_scores,
    )
