"""The readout accuracy that a backbone's training adds, relative to an untrained backbone."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from texbias.analysis.papers.published import compute_recipe_means
from texbias.analysis.stats.arguments import UNSET_ARGUMENT
from texbias.analysis.stats.bootstrap import compute_t_margin
from texbias.analysis.stats.cells import disambiguate_runs
from texbias.config.fields import COMPONENT_FIELDS, is_field
from texbias.config.recipe import Recipe

_SCORES = ["task_accuracy", "untrained_accuracy", "added_accuracy"]


def compare_with_controls(runs: pd.DataFrame, fields: Sequence[str]) -> pd.DataFrame:
    """Return a row for each run that has a control, and each recipe's mean with a 95% interval over seeds.

    A run's control differs from it only in `init=none`. `fields` are passed to `compute_recipe_means`.
    """
    runs = disambiguate_runs(runs)
    runs = runs[(runs.status == "finished") & (runs.readout != "none")]
    control_keys = pd.Series(map(_compute_control_key, runs.to_dict("records")), runs.index, object)
    is_untrained = runs.init == "none"
    controls = dict(zip(control_keys[is_untrained], runs.task_accuracy[is_untrained], strict=True))
    pairs = runs[~is_untrained].assign(
        untrained_accuracy=[controls.get(key) for key in control_keys[~is_untrained]]
    )
    if (pairs := pairs[pairs.untrained_accuracy.notna()]).empty:
        return pd.DataFrame()
    pairs = pairs.assign(added_accuracy=pairs.task_accuracy - pairs.untrained_accuracy)

    means = compute_recipe_means(pairs, fields, _SCORES)
    keys = list(means.columns[: means.columns.get_loc("runs")])
    margin = compute_t_margin(means.added_accuracy_sd / means.runs**0.5, means.runs - 1)
    means = means[[*keys, *_SCORES]].assign(
        seed="mean",
        added_accuracy_low=means.added_accuracy - margin,
        added_accuracy_high=means.added_accuracy + margin,
    )
    order = means[keys].reset_index(names="order")
    rows = pd.concat([pairs.sort_values("seed")[[*keys, "seed", *_SCORES]], means]).merge(order, on=keys)
    return rows.sort_values("order", kind="stable").drop(columns="order").reset_index(drop=True)


def _compute_control_key(run: Mapping[Any, Any]) -> str:
    """Return the key without `init`. It omits inactive fields, in which a run and its control may differ."""
    omitted = ("init", "objective", "lr_wd", "epochs")
    names = [name for name in run if is_field(name) and name.partition(".")[0] not in omitted]
    fields = {name: run[name] for name in names if run[name] != UNSET_ARGUMENT}
    # A component's label is its name, followed by its fingerprint if that varies.
    labels = {name: fields[name] for name in COMPONENT_FIELDS if name in fields}
    recipe = Recipe(**fields | {name: label.partition(" (")[0] for name, label in labels.items()})
    return recipe.compute_key(run["data_fingerprint"], component_fingerprints=labels)
