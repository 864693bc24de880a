"""Selects the networks that Figures 1 and 4 of "Shape prior is not all you need" compare."""

import itertools
from dataclasses import dataclass

import pandas as pd

from texbias.analysis.formatting.labels import format_recipe_label
from texbias.analysis.papers.schemes import sort_by_scheme
from texbias.analysis.stats.cells import disambiguate_runs, find_varying_fields, get_group_keys, rank_values
from texbias.config.schema import LABELING_SCHEMES


@dataclass(frozen=True)
class SchemeComparison:
    pairs: list[tuple[str, str]]
    run_keys: dict[str, str]  # by label
    recipe_description: str  # the field values that distinguish these runs from the sweep's others


def pair_schemes(runs: pd.DataFrame) -> SchemeComparison:
    """Pair every two schemes of one recipe and seed."""
    selected, description = _select_largest_group(runs[runs.readout == "none"], ["labeling"])
    keys = {f"{run['labeling']} scheme": run["key"] for run in selected.to_dict("records")}
    return SchemeComparison(list(itertools.combinations(keys, 2)), keys, description)


def pair_with_parents(runs: pd.DataFrame) -> SchemeComparison:
    """Pair each parent with each of its fine-tuned children, for one recipe and seed."""
    selected, description = _select_largest_group(runs[runs.init == "parent"], ["init.labeling", "labeling"])
    pairs, keys = [], dict[str, str]()
    for run in selected.to_dict("records"):
        parent_label = f"pretrained on {run['init.labeling']}"
        child_label = f"{parent_label}, fine-tuned on {run['labeling']}"
        pairs.append((parent_label, child_label))
        keys |= {parent_label: run["init_key"], child_label: run["key"]}
    return SchemeComparison(pairs, keys, description)


def _select_largest_group(runs: pd.DataFrame, compared_fields: list[str]) -> tuple[pd.DataFrame, str]:
    """Return the largest group of finished runs that differ only in `compared_fields`, and its label."""
    runs = disambiguate_runs(runs)
    runs = runs[(runs.status == "finished") & runs.labeling.isin(LABELING_SCHEMES) & runs.weights.notna()]
    if runs.empty:
        return runs, ""
    fields = [*find_varying_fields(runs, compared_fields), "seed"]
    runs = runs.sort_values(fields, key=rank_values)
    groups = runs.groupby(get_group_keys(runs, fields), sort=False, dropna=False)
    selected = sort_by_scheme(max((group for _, group in groups), key=len), compared_fields)
    return selected, format_recipe_label(selected.to_dict("records")[0], fields)
