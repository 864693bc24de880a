"""The data and the epochs that the shape task and the texture task need (Hermann & Kornblith, Figure 3)."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from texbias.analysis.papers.peaks import get_steps_per_epoch
from texbias.analysis.papers.published import compute_recipe_means
from texbias.analysis.result import AnalysisResult
from texbias.analysis.stats.cells import describe_outdated_runs, disambiguate_runs, select_runs
from texbias.storage.result import MetricCurve

TASKS = ["shape", "texture"]
_FIELDS = ["arch", "data", "train_fraction", "labeling"]


@dataclass(frozen=True, repr=False)
class LearningResult(AnalysisResult):
    name: str
    demo: bool
    panel_fields: list[str]  # the fields that distinguish the figure's columns
    efficiency: pd.DataFrame  # a row for each panel, fraction and task: the best accuracy over training
    dynamics: pd.DataFrame  # a row for each panel, task and evaluation, at the panel's largest fraction
    outdated_note: str = ""

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        tables = {"efficiency": self.efficiency, "dynamics": self.dynamics}
        source = "demo" if self.demo else "sweep"
        return {name: table.assign(source=source)[["source", *table]] for name, table in tables.items()}


def analyse_learning(
    runs: pd.DataFrame, read_curves: Callable[[pd.DataFrame], list[MetricCurve]]
) -> LearningResult:
    """Compute means and standard deviations over splits and seeds.

    `read_curves` returns the evaluations of the given rows of `runs`. It is called only for the drawn rows.
    """
    runs = select_runs(runs, {"labeling": TASKS})
    runs = runs.assign(chance_accuracy=1 / runs.classes)
    metrics = ["best_task_accuracy", "chance_accuracy"]
    efficiency = compute_recipe_means(runs, _FIELDS, metrics, average_over=["split"])
    keys = efficiency.columns[: efficiency.columns.get_loc("runs")].tolist()
    panel_fields = [key for key in keys if key not in ("train_fraction", "labeling")]

    is_largest = efficiency.train_fraction == efficiency.groupby(panel_fields).train_fraction.transform("max")
    named_runs = disambiguate_runs(runs)
    curve_runs = named_runs[named_runs.status == "finished"].merge(efficiency.loc[is_largest, keys], on=keys)
    curve_runs.attrs = runs.attrs
    curve_runs["accuracy"] = [
        pd.Series({step / steps: point["task_accuracy"] for step, point in curve})
        for curve, steps in zip(read_curves(curve_runs), get_steps_per_epoch(curve_runs), strict=True)
    ]
    parts = [
        _average_splits(rows.accuracy.tolist()).assign(**dict(zip(keys, values, strict=True)))
        for values, rows in curve_runs.groupby(keys)
    ]
    dynamics = pd.concat(parts, ignore_index=True)
    return LearningResult(
        runs.attrs["name"],
        runs.attrs["demo"],
        panel_fields,
        efficiency.drop(columns="chance_accuracy_sd"),
        dynamics[[*keys, *dynamics.columns.drop(keys)]],
        describe_outdated_runs(runs),
    )


def _average_splits(curves: list[pd.Series]) -> pd.DataFrame:
    """Average the curves by epoch, not by step, because the splits differ in size.

    Each curve is interpolated to the epochs of the first.
    """
    epochs = curves[0].index
    values = pd.DataFrame(
        [np.interp(epochs, curve.index, curve, left=np.nan, right=np.nan) for curve in curves]
    )
    return pd.DataFrame(
        {
            "epoch": epochs,
            "runs": values.count(),
            "task_accuracy": values.mean(),
            "task_accuracy_sd": values.std(),
        }
    )
