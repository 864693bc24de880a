"""The trade-off between accuracy and shape bias: the Pareto front, and the recipe selected from it."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from texbias.analysis.differences import compute_paired_differences
from texbias.analysis.formatting.labels import format_estimate
from texbias.analysis.recipes import GroupedRecipes
from texbias.analysis.result import AnalysisResult
from texbias.analysis.stats.arguments import drop_unset_arguments
from texbias.analysis.stats.cells import is_numeric_column, list_run_fields
from texbias.config.fields import normalize_field_name
from texbias.errors import InputError, suggest_names

MAX_COLOURS = 24


@dataclass(frozen=True)
class RecipeSelection:
    """The most accurate recipe on one dataset, and the most shape-biased one within the tolerance."""

    data: str
    most_accurate_index: int
    recipe_index: int
    difference: dict[str, float]  # selected minus most accurate, paired; empty if they are the same recipe


@dataclass(frozen=True, repr=False)
class Tradeoff(AnalysisResult):
    recipes: GroupedRecipes
    table: pd.DataFrame  # a row for each recipe, with the boolean columns `front` and `pick`
    selections: list[RecipeSelection]
    within: float
    colour: str | None

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        return {"recipes": self.table}

    @property
    def front_table(self) -> pd.DataFrame:
        """The recipes on the Pareto front, in descending order of accuracy."""
        front = self.table[self.table.front].sort_values("val_accuracy", ascending=False)
        return front.drop(columns=["masked", "front"])

    @property
    def tolerance_label(self) -> str:
        return f"within {100 * self.within:g} point{'' if self.within == 0.01 else 's'} of the best accuracy"

    def describe_selections(self) -> list[str]:
        sentences = []
        for selection in self.selections:
            row = self.table.loc[selection.recipe_index]
            label = self.recipes.format_label(selection.recipe_index)
            dataset = f" on {selection.data}" if len(self.selections) > 1 else ""
            sentences.append(
                f"The most shape-biased recipe {self.tolerance_label}{dataset} is {label}: "
                f"shape bias {_format_percent_estimate(row, 'shape_bias')}% from {row.shape_hits:.0f} shape "
                f"and {row.texture_hits:.0f} texture hits a run, accuracy {row.val_accuracy:.1%}."
            )
            if not selection.difference:
                sentences.append("It is also the most accurate.")
                continue
            differences = ", ".join(
                f"{name.replace('_', ' ')} {_format_percent_estimate(selection.difference, name)}"
                for name in ("shape_bias", "shape_accuracy", "texture_accuracy", "val_accuracy")
            )
            label = self.recipes.format_label(selection.most_accurate_index)
            sentences.append(
                f"Its difference from the most accurate ({label}), in points: {differences}. "
                "Selecting the best of many recipes overestimates its scores: confirm it with new seeds."
            )
        return sentences or ["No recipe with a shape bias is over the accuracy threshold."]


def _format_percent_estimate(row: Mapping[str, float], name: str) -> str:
    return format_estimate(row[name], row[f"{name}_low"], row[f"{name}_high"], percent=True)


def tradeoff(recipes: GroupedRecipes, colour: str | None = None, within: float = 0.01) -> Tradeoff:
    """Find the Pareto front of each dataset, since accuracies on different datasets are not comparable."""
    if not 0 <= within < 1:
        raise InputError(f"--within must be a fraction, such as 0.01 for one point, not {within:g}.")
    table, selections = recipes.table.assign(front=False, pick=False), []
    colour = _select_colour_field(recipes, colour)
    if colour and colour not in table:
        # For example, the form of weight decay that is not an axis.
        table.insert(len(recipes.fields), colour, recipes.runs.groupby("recipe")[colour].first())
    unmasked = table[~table.masked & table.shape_bias.notna()]
    for data, rows in unmasked.groupby(recipes.cells.data):
        front = rows[find_pareto_front(rows.val_accuracy.to_numpy(), rows.shape_bias.to_numpy())]
        candidates = front[front.val_accuracy >= front.val_accuracy.max() - within - 1e-12]
        most_accurate, selected = int(front.val_accuracy.idxmax()), int(candidates.shape_bias.idxmax())
        table.loc[front.index, "front"] = table.loc[selected, "pick"] = True
        difference = {}
        if selected != most_accurate:
            difference = compute_paired_differences(recipes, [selected], [most_accurate]).iloc[0].to_dict()
        selections.append(RecipeSelection(data, most_accurate, selected, difference))
    return Tradeoff(recipes, table, selections, within, colour)


def find_pareto_front(accuracy: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """Return the mask of the points that no other point dominates."""
    # Rounding makes means equal that differ only in their order of summation.
    points, indices = np.unique(-np.stack([accuracy, bias], axis=1).round(12), axis=0, return_inverse=True)
    running_best = np.minimum.accumulate(np.append(np.inf, points[:-1, 1]))
    return (points[:, 1] < running_best)[indices.reshape(-1)]


def _select_colour_field(recipes: GroupedRecipes, field: str | None) -> str | None:
    def is_colourable(name: str) -> bool:
        values = drop_unset_arguments(recipes.runs[name])
        return is_numeric_column(values) or values.nunique() <= MAX_COLOURS

    if field is None:
        return next((name for name in recipes.fields if name != "data" and is_colourable(name)), None)
    field = normalize_field_name(field)
    names = dict.fromkeys(["sweep", *recipes.fields, *list_run_fields(recipes.runs)])
    valid_fields = [name for name in names if name != "seed"]
    if field not in valid_fields:
        raise InputError(f"Cannot colour recipes by {field!r}.{suggest_names(field, valid_fields)}")
    if not is_colourable(field):
        raise InputError(f"{field} has more than {MAX_COLOURS} values to colour. Select fewer with --where.")
    return field
