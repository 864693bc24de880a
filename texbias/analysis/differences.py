"""Paired differences between recipes, on the same stimuli and the same resamples."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from texbias.analysis.recipes import GroupedRecipes
from texbias.analysis.stats.adaptive_intervals import estimate_pairs
from texbias.analysis.stats.arguments import UNSET_ARGUMENT
from texbias.analysis.stats.bootstrap import average_rows, compute_intervals, compute_t_margin
from texbias.analysis.stats.cells import find_varying_fields, get_group_keys, select_runs
from texbias.config.fields import is_argument_field, normalize_field_name
from texbias.errors import InputError


def compare_recipes(
    recipes: GroupedRecipes, first: Mapping[str, Any], second: Mapping[str, Any]
) -> pd.DataFrame:
    """Return `first` minus `second` for each pair of recipes whose other fields are equal.

    `compare_recipes(recipes, {"crop": "center"}, {"crop": "random"})` gives a row for each learning rate,
    and a last row with the mean of the unmasked pairs.
    """
    pairs, first_indices, second_indices = _pair_recipes(recipes, first, second)
    is_masked = recipes.cells.masked.to_numpy()
    is_masked = is_masked[first_indices] | is_masked[second_indices]
    mean_mask = ~is_masked if (~is_masked).sum() > 1 else None
    table = pairs.astype(object).assign(pairs=1, masked=is_masked)
    if mean_mask is not None:
        table.loc[len(table)] = ["mean"] * len(pairs.columns) + [mean_mask.sum(), False]
    return pd.concat(
        [table, compute_paired_differences(recipes, first_indices, second_indices, mean_mask)], axis=1
    )


def _pair_recipes(
    recipes: GroupedRecipes, first: Mapping[str, Any], second: Mapping[str, Any]
) -> tuple[pd.DataFrame, list[int], list[int]]:
    """Return the other fields of each pair, and the indices of its first and of its second recipe."""
    first_fields, second_fields = (set(map(normalize_field_name, where)) for where in (first, second))
    common_fields, unmatched_fields = first_fields & second_fields, first_fields ^ second_fields
    # One side's component can have an argument that the other's lacks.
    if not common_fields or "seed" in common_fields or not all(map(is_argument_field, unmatched_fields)):
        raise InputError("Set the same fields, other than seed, on both sides: crop=center crop=random.")
    left, right = (select_runs(recipes.runs, where).drop_duplicates("recipe") for where in (first, second))
    if set(left.recipe) & set(right.recipe):
        raise InputError("The two sides select the same runs.")

    both = pd.concat([left, right], ignore_index=True)
    fields = ["sweep"] * ("sweep" in recipes.fields) + find_varying_fields(both, sorted(common_fields))
    # A recipe without an argument is paired with each value of it, as a baseline is with each strength.
    left_only, right_only = (
        [field for field in fields if is_argument_field(field) and (other[field] == UNSET_ARGUMENT).all()]
        for other in (right, left)
    )
    paired_fields = [field for field in fields if field not in left_only + right_only]
    both["pair"] = both.groupby(get_group_keys(both, paired_fields), sort=False, dropna=False).ngroup()
    left, right = both.iloc[: len(left)], both.iloc[len(left) :]
    if left.duplicated(["pair", *left_only]).any() or right.duplicated(["pair", *right_only]).any():
        raise InputError("Give each field one value on each side.")
    right = right[["pair", "recipe", *right_only]]
    pairs = left.drop(columns=right_only).merge(right, on="pair", suffixes=("", "_second"))
    if pairs.empty:
        raise InputError(
            f"No two recipes differ only in these fields. Also set {', '.join(fields)} on each side."
        )
    return pairs[fields], pairs.recipe.tolist(), pairs.recipe_second.tolist()


def compute_paired_differences(
    recipes: GroupedRecipes,
    first_indices: Sequence[int],
    second_indices: Sequence[int],
    mean_mask: np.ndarray | None = None,
) -> pd.DataFrame:
    """Return a row for each pair of recipe indices, and one for the mean of the pairs in `mean_mask`."""
    trials, runs = recipes.trials, recipes.runs
    is_common = trials.is_known[runs.recipe.isin([*first_indices, *second_indices]).to_numpy()].all(axis=0)
    trials = dataclasses.replace(trials, is_known=trials.is_known & is_common)
    first, second = (
        recipes.compute_statistics(indices, trials) for indices in (first_indices, second_indices)
    )
    scores = {name: first[name] - second[name] for name in first}

    accuracy_by_seed = runs.groupby(["recipe", "seed"]).val_accuracy.mean().unstack()
    sides = [accuracy_by_seed.loc[list(indices)].to_numpy() for indices in (first_indices, second_indices)]
    accuracies = list(map(_compute_accuracy_difference, *sides, strict=True))
    if mean_mask is not None:
        scores = {
            name: np.concatenate([rows, average_rows(rows[mean_mask])]) for name, rows in scores.items()
        }
        # A seed's mean is defined only if every recipe has that seed.
        means = [side[mean_mask].mean(axis=0) for side in sides]
        has_all_seeds = all(
            (np.isnan(side[mean_mask]) == np.isnan(mean)).all()
            for side, mean in zip(sides, means, strict=True)
        )
        margin = _compute_accuracy_difference(*means)[1] if has_all_seeds else np.nan
        accuracies.append((np.mean(np.array(accuracies)[mean_mask, 0]), margin))
    differences, margins = np.array(accuracies).T
    columns = {
        "val_accuracy": differences,
        "val_accuracy_low": differences - margins,
        "val_accuracy_high": differences + margins,
    }
    table = pd.concat([pd.DataFrame(columns), compute_intervals(scores)], axis=1)
    if recipes.has_adaptive_seeds:
        return estimate_pairs(table, runs, trials, (first_indices, second_indices), mean_mask)
    return table


def _compute_accuracy_difference(first: np.ndarray, second: np.ndarray) -> tuple[float, float]:
    """Return the mean difference and its margin: paired if the seeds match, and otherwise Welch's."""
    is_paired = (np.isnan(first) == np.isnan(second)).all()
    samples = [sample[~np.isnan(sample)] for sample in ([first - second] if is_paired else [first, -second])]
    difference = float(sum(sample.mean() for sample in samples))
    if min(map(len, samples)) < 2:
        return difference, np.nan
    variances = np.array([sample.var(ddof=1) / len(sample) for sample in samples])
    if not variances.any():
        return difference, 0.0
    degrees_of_freedom = variances.sum() ** 2 / (variances**2 / [len(sample) - 1 for sample in samples]).sum()
    return difference, float(compute_t_margin(np.sqrt(variances.sum()), degrees_of_freedom))
