"""The effect of each axis on accuracy and shape bias, with its interval."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from texbias.analysis.formatting.labels import format_value_labels
from texbias.analysis.recipes import GroupedRecipes
from texbias.analysis.result import AnalysisResult
from texbias.analysis.stats.arguments import (
    UNSET_ARGUMENT,
    drop_unset_arguments,
    get_component_field,
    is_determined_by,
)
from texbias.analysis.stats.cells import MAIN_METRICS, is_logarithmic, is_numeric_column, sort_unique
from texbias.analysis.stats.importances import MAX_LEVELS, compute_importances
from texbias.analysis.stats.logistic import fit_log_odds
from texbias.config.fields import is_argument_field
from texbias.errors import InputError

MAX_TERMS = 100


@dataclass(frozen=True, repr=False)
class AxisEffects(AnalysisResult):
    recipes: GroupedRecipes
    log_odds: pd.DataFrame  # a row for each metric and term
    importances: pd.DataFrame  # a row for each metric and field

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        return {"log_odds": self.log_odds, "importances": self.importances}


def estimate_effects(recipes: GroupedRecipes) -> AxisEffects:
    """Estimate effects on the accuracies from all finished runs, and on shape bias from the unmasked ones."""
    runs, fields, trials = recipes.runs, recipes.fields, recipes.trials
    if not fields:
        raise InputError("The finished runs differ only in their seed, so no axis can have an effect.")
    is_unmasked = ~recipes.cells.masked.to_numpy()[runs.recipe]
    outcomes = {
        "shape_accuracy": (trials.shape_hits, trials.is_scored),
        "texture_accuracy": (trials.texture_hits, trials.is_scored),
        "shape_bias": (trials.shape_hits, trials.shape_hits | trials.texture_hits),
    }
    fits, importances = [], []
    for metric in MAIN_METRICS:
        rows = is_unmasked if metric == "shape_bias" else np.ones(len(runs), dtype=bool)
        metadata = {"metric": metric, "runs": int(rows.sum())}
        importances.append(compute_importances(runs[rows], fields, metric).reset_index().assign(**metadata))
        terms = {
            (field, name): column for field in fields for name, column in _build_terms(runs, field, rows)
        }
        if len(terms) > MAX_TERMS:
            raise InputError(
                f"The axes have {len(terms):,} values to compare, and the limit is {MAX_TERMS}. Use --where."
            )
        if metric in outcomes and terms:
            hits, is_counted = outcomes[metric]
            fit = fit_log_odds(np.stack(list(terms.values()), 1), hits[rows], is_counted[rows], trials.cues)
            fits.append(pd.DataFrame(list(terms), columns=["field", "term"]).join(fit).assign(**metadata))
    tables = (pd.concat(parts, ignore_index=True) for parts in (fits, importances))
    return AxisEffects(recipes, *(table[["metric", *table.columns.drop("metric")]] for table in tables))


def _build_terms(runs: pd.DataFrame, field: str, rows: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name and the design-matrix column of each term of `field`, for the runs in the mask `rows`.

    Each value is contrasted with the first. A numeric field with many values has a slope instead.
    """
    is_set = (runs[field] != UNSET_ARGUMENT).to_numpy()
    if not (rows & is_set).any():
        return
    values = drop_unset_arguments(runs[field])
    levels, selected_levels = sort_unique(values), sort_unique(values[rows[is_set]])
    labels = dict(zip(levels, format_value_labels(levels), strict=True))
    reference = selected_levels[0]
    # An unset argument counts as the reference value, so the component's own term is its effect there.
    selected = runs[field].where(is_set, reference)[rows]
    if not is_numeric_column(values) or len(levels) <= MAX_LEVELS:
        for level in selected_levels[1:]:
            yield f"{labels[level]} vs {labels[reference]}", (selected == level).to_numpy(dtype=float)
    elif is_logarithmic(values):
        yield "tenfold", np.log10(selected.to_numpy(dtype=float))
    else:
        low, high = format_value_labels([levels[0], levels[-1]])
        yield f"{low} to {high}, linear", selected.to_numpy(dtype=float) / (levels[-1] - levels[0])

    if is_argument_field(field):
        is_unset = pd.Series(~is_set, runs.index)[rows]
        # If the component determines it, this term would be collinear with the component's.
        if not is_determined_by(is_unset, runs[get_component_field(field)][rows]):
            yield f"{UNSET_ARGUMENT} vs {labels[reference]}", is_unset.to_numpy(dtype=float)
