"""Groups a sweep's finished runs into recipes: sets of runs that differ only in their seed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from texbias.analysis.formatting.labels import format_recipe_label
from texbias.analysis.result import AnalysisResult
from texbias.analysis.stats.adaptive_intervals import estimate_recipes
from texbias.analysis.stats.arguments import fill_missing_arguments
from texbias.analysis.stats.bootstrap import (
    ExemplarBootstrap,
    compute_intervals,
    compute_t_margin,
    resample_seeds,
)
from texbias.analysis.stats.cells import (
    MAIN_METRICS,
    average_seeds,
    compute_mask_thresholds,
    describe_outdated_runs,
    disambiguate_runs,
    find_varying_fields,
    get_cell_accuracy,
    get_group_keys,
    rank_values,
    select_runs,
)
from texbias.config.fields import is_field
from texbias.config.measures import SUPPRESSION_METRICS
from texbias.errors import InputError
from texbias.measures.trials import TrialMatrix
from texbias.storage.result import MetricCurve
from texbias.tracking.results import SweepResults
from texbias.tracking.seed_tags import ADAPTIVE_CELLS_ATTRIBUTE

NO_BIAS_MESSAGE = "These runs have no shape bias: no stimulus sets two of their classes in conflict."


@dataclass(frozen=True, repr=False)
class GroupedRecipes(AnalysisResult):
    name: str
    demo: bool
    fields: list[str]  # the fields in which the recipes differ
    cells: pd.DataFrame  # row N is recipe N: its fields, `data`, mean metrics and `masked`
    all_runs: pd.DataFrame  # runs of any status
    runs: pd.DataFrame  # the finished runs, with the index of their `recipe`
    trials: TrialMatrix  # a row for each row of `runs`
    read_curve: Callable[[int], MetricCurve]  # takes a row index of `runs`
    human_trials: TrialMatrix | None
    outdated_note: str = ""

    @property
    def has_bias(self) -> bool:
        return bool(self.trials.is_scored.any())

    @property
    def main_metrics(self) -> list[str]:
        """The metrics to draw: Figure 6's, or else the accuracies that the runs have, or else the loss."""
        if self.has_bias:
            return list(MAIN_METRICS)
        accuracies = self.cells.reindex(columns=["val_accuracy", "task_accuracy"]).dropna(axis=1, how="all")
        return list(accuracies) or ["train_loss"]

    @cached_property
    def bootstrap(self) -> ExemplarBootstrap:
        return ExemplarBootstrap(self.trials.cues)

    def compute_statistics(
        self, recipe_indices: Sequence[int], trials: TrialMatrix | None = None
    ) -> dict[str, np.ndarray]:
        """Return the resampled scores, with a row for each of `recipe_indices`."""
        trials = (trials or self.trials)[self.runs.recipe.isin(recipe_indices).to_numpy()]
        scores = self.bootstrap.compute_scores(trials)
        if self.human_trials:
            scores["error_consistency"] = self.bootstrap.compute_error_consistency(trials, self.human_trials)
        return self.average_over_seeds(scores, recipe_indices)

    def average_over_seeds(
        self, scores: Mapping[str, np.ndarray], recipe_indices: Sequence[int]
    ) -> dict[str, np.ndarray]:
        """Reduce a row for each run of these recipes to a row for each of `recipe_indices`."""
        runs = self.runs[self.runs.recipe.isin(recipe_indices)]
        means = resample_seeds(scores, rank_values(runs.recipe).tolist(), runs.seed.tolist())
        rows = rank_values(pd.Series(recipe_indices)).to_numpy()
        return {name: statistic[rows] for name, statistic in means.items()}

    @property
    def has_adaptive_seeds(self) -> bool:
        return bool(self.runs.attrs.get(ADAPTIVE_CELLS_ATTRIBUTE))

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each recipe, with 95% intervals. The interval of `val_accuracy` is over seeds only."""
        table = self._compute_bootstrap_table()
        return estimate_recipes(table, self.runs, self.trials) if self.has_adaptive_seeds else table

    def _compute_bootstrap_table(self) -> pd.DataFrame:
        cells, accuracies = self.cells, self.runs.groupby("recipe").val_accuracy
        margin = compute_t_margin(accuracies.sem().to_numpy(), accuracies.size().to_numpy() - 1)
        table = cells[[*self.fields, "finished", "diverged", "masked", "val_accuracy"]].assign(
            val_accuracy_low=(cells.val_accuracy - margin).clip(0, 1),
            val_accuracy_high=(cells.val_accuracy + margin).clip(0, 1),
        )
        if not self.has_bias:
            return table.assign(masked=False).join(cells[[m for m in self.main_metrics if m not in table]])
        intervals = compute_intervals(self.compute_statistics(cells.index.tolist()))
        suppression_metrics = [name for name in SUPPRESSION_METRICS if cells[name].notna().any()]
        means = cells[["shape_hits", "texture_hits", "stimuli_scored", *suppression_metrics]]
        return pd.concat([table, intervals, means], axis=1)

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        return {"recipes": self.table}

    def format_label(self, recipe_index: int) -> str:
        return format_recipe_label(self.cells.loc[[recipe_index]].to_dict("records")[0], self.fields)

    @property
    def mask_note(self) -> str:
        datasets = self.cells.drop_duplicates("data")
        thresholds = ", ".join(
            f"{threshold:.1%}" + (f" on {data}" if len(datasets) > 1 else "")
            for data, threshold in zip(datasets.data, datasets.min_accuracy, strict=True)
        )
        return (
            f"{self.cells.masked.sum():,} of {len(self.cells):,} recipes masked: accuracy under {thresholds}"
        )


def group_recipes(
    results: SweepResults,
    where: Mapping[str, Any] | None = None,
    min_accuracy: float | None = None,
    people: TrialMatrix | None = None,
    needs_bias: bool = True,
) -> GroupedRecipes:
    """Return the input of every analysis except the heatmap. `people` adds error consistency to the scores.

    Runs without a shape bias raise `InputError`, unless `needs_bias` is False.
    """
    # `row` is a finished run's row index in `results.trials`.
    all_runs = results.runs.assign(row=(results.runs.status == "finished").cumsum() - 1)
    all_runs = disambiguate_runs(select_runs(all_runs, where or {}))
    finished = all_runs[all_runs.status == "finished"]
    if finished.empty:
        raise InputError("None of the selected runs has finished.")
    fields = ["sweep"] * (finished.sweep.nunique() > 1) + find_varying_fields(finished)

    # A field in which only unfinished runs differ must not add them to another recipe's count.
    other_fields = find_varying_fields(all_runs, [field for field in fields if is_field(field)])
    group_fields = list(dict.fromkeys([*fields, "data", *other_fields]))
    ordered = all_runs.sort_values([*group_fields, "seed"], key=rank_values)
    cells = average_seeds(ordered, group_fields)
    ordered["recipe"] = ordered.groupby(
        get_group_keys(ordered, group_fields), sort=False, dropna=False
    ).ngroup()
    # Filled again, since an argument that only unfinished runs lack is numeric without them.
    runs = fill_missing_arguments(ordered[ordered.status == "finished"].reset_index(drop=True))
    cells = fill_missing_arguments(cells[cells.finished > 0].reset_index(drop=True))
    runs["recipe"] = rank_values(runs.recipe)
    cells["min_accuracy"] = compute_mask_thresholds(cells, min_accuracy)
    cells["masked"] = ~(cells.val_accuracy >= cells.min_accuracy)

    trials = results.trials[runs.row.to_numpy()]
    if needs_bias and not trials.is_scored.any():
        raise InputError(NO_BIAS_MESSAGE)
    return GroupedRecipes(
        name=results.runs.attrs["name"],
        demo=results.runs.attrs["demo"],
        fields=fields,
        cells=cells,
        all_runs=ordered.drop(columns=["row", "recipe"]),
        runs=runs,
        trials=trials.select_stimuli(trials.is_known.sum(axis=0) > 0),
        read_curve=lambda index: results.read_curve(runs.row[index]),
        human_trials=people,
        outdated_note=describe_outdated_runs(all_runs),
    )


def select_featured_recipes(recipes: GroupedRecipes, max_count: int) -> dict[int, str]:
    """Return labels by recipe index: of all recipes, or of the extremes if there are over `max_count`."""
    cells = recipes.cells
    if len(cells) <= max_count:
        return {index: recipes.format_label(index) for index in cells.index}
    accuracies = cells.val_accuracy if recipes.has_bias else get_cell_accuracy(cells)
    if accuracies.isna().all():
        raise InputError(
            f"The runs have no accuracy to rank recipes by. Select up to {max_count} with --where."
        )
    extremes = {"most accurate": accuracies.idxmax()}
    if not recipes.has_bias:
        extremes["least accurate"] = accuracies.idxmin()
    if not (biases := cells.shape_bias[~cells.masked].dropna()).empty:
        extremes["most shape-biased"] = biases.idxmax()
        extremes["least shape-biased"] = biases.idxmin()
    roles = pd.Series(list(extremes), list(extremes.values())).groupby(level=0, sort=False).agg(" and ".join)
    return {index: f"{recipes.format_label(index)} ({role})" for index, role in roles.items()}
