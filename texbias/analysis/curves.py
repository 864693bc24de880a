"""Accuracy and shape bias over training (Hermann & Kornblith, Figure A.2)."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from texbias.analysis.recipes import GroupedRecipes, select_featured_recipes
from texbias.analysis.result import AnalysisResult

MAX_RECIPES = 7


@dataclass(frozen=True, repr=False)
class TrainingCurves(AnalysisResult):
    recipes: GroupedRecipes
    table: pd.DataFrame  # a row for each recipe and evaluation: the mean, minimum and maximum over seeds
    metrics: Sequence[str]

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        return {"curves": self.table}


def aggregate_curves(recipes: GroupedRecipes, metrics: Sequence[str] = ()) -> TrainingCurves:
    parts, metrics = [], metrics or recipes.main_metrics
    for recipe_index, label in select_featured_recipes(recipes, MAX_RECIPES).items():
        rows = recipes.runs.index[recipes.runs.recipe == recipe_index]
        points = [{"step": step, **point} for row in rows for step, point in recipes.read_curve(row)]
        steps = pd.DataFrame(points, columns=["step", *metrics, "shape_hits", "texture_hits"]).groupby("step")
        part = steps.size().rename("seeds").to_frame()
        for metric in metrics:
            part[[metric, f"{metric}_low", f"{metric}_high"]] = steps[metric].agg(["mean", "min", "max"])
        part = part.join(steps[["shape_hits", "texture_hits"]].mean()).reset_index()
        part.insert(0, "recipe", label)
        parts.append(part)
    return TrainingCurves(recipes, pd.concat(parts, ignore_index=True), metrics)
