"""Each intervention's change against the baseline, with its cost and the published values."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from texbias.analysis.differences import compute_paired_differences
from texbias.analysis.formatting.labels import format_recipe_label
from texbias.analysis.recipes import GroupedRecipes, group_recipes
from texbias.analysis.result import AnalysisResult
from texbias.analysis.stats.cells import find_varying_fields
from texbias.config.values import format_value
from texbias.errors import InputError
from texbias.tracking.results import SweepResults

BASELINE, METRICS = "baseline", ("shape_bias", "task_accuracy")

NOTES = """Brackets are 95% intervals. task_accuracy is top-1. Hours are per seed, parents included.
The paper_ columns are ResNet-50 on ImageNet, each with its paper's own recipe and with the mean mapping.
Their changes are against torchvision's ResNet-50. Sources are in docs/experiments.md."""

_RADII = {
    "l2": {0.1: (27.8, 74.8), 0.5: (40.9, 73.2), 1: (48.5, 70.4), 3: (64.8, 62.8), 5: (69.5, 56.1)},
    "linf": {0.5: (36.8, 73.7), 1: (45.2, 72.0), 2: (54.1, 69.1), 4: (62.3, 63.9), 8: (71.95, 54.5)},
}

# An intervention's name, the fields that it must have, and its shape bias and top-1 accuracy in percent.
# From Gavrikov & Keuper (2024), except the stylized ones (Geirhos et al. 2019) and SimCLR's, which is
# counted from the decisions in github.com/bethgelab/model-vs-human. Only confirmed values belong here.
PUBLISHED: list[tuple[str, dict[str, Any], tuple[float, float]]] = [
    (BASELINE, {}, _PUBLISHED_BASELINE := (21.46, 76.1)),
    ("augmix", {"augment": "augmix", "magnitude": "auto"}, (29.5, 77.5)),
    ("stylized_half", {"stylized_fraction": 0.5}, (34.65, 74.6)),
    ("stylized_only", {"stylized_fraction": 1}, (81.37, 60.2)),
    ("simclr", {"init.objective": "simclr"}, (38.8, math.nan)),
    ("dino", {"init.objective": "dino"}, (18.0, 75.3)),
    *(
        ("debiased", {"objective.alpha": 0.5, "objective.shape_weight": weight}, scores)
        for weight, scores in {0.8: (25.5, 76.9), 1: (27.9, 76.2), 0: (19.6, 75.3)}.items()
    ),
    *(
        (f"adversarial_{norm}", {"objective.norm": norm, "objective.epsilon": "auto"}, _RADII[norm][radius])
        for norm, radius in (("l2", 3), ("linf", 4))
    ),
    *(
        ("adversarial_l2", {"objective.norm": "l2", "objective.epsilon": radius, "resolution": 224}, scores)
        for radius, scores in _RADII["l2"].items()
    ),
    *(
        ("adversarial_linf", {"objective.norm": "linf", "objective.epsilon": f"{radius}/255"}, scores)
        for radius, scores in _RADII["linf"].items()
    ),
]


@dataclass(frozen=True, repr=False)
class InterventionEffects(AnalysisResult):
    name: str
    demo: bool
    changes: pd.DataFrame  # a row for each recipe
    scores: pd.DataFrame  # the same rows
    hours_column: str  # of `changes`: gpu_hours, cpu_hours, or device_hours for a mixture
    outdated_note: str

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        return {"changes": self.changes, "scores": self.scores}


def compare_interventions(results: SweepResults, runs_with_parents: pd.DataFrame) -> InterventionEffects:
    """Compare each recipe of a `Comparison` with its baseline. `runs_with_parents` is from `read_runs`."""
    recipes = group_recipes(results)
    settings = recipes.runs.drop_duplicates("recipe").set_index("recipe")
    if not (is_baseline := settings.intervention == BASELINE).any():
        raise InputError(f"No run of {recipes.name} with intervention={BASELINE} has finished.")
    # The intervals of `GroupedRecipes` are for `val_accuracy`.
    top1_recipes = replace(
        recipes,
        runs=recipes.runs.assign(val_accuracy=recipes.runs.task_accuracy),
        cells=recipes.cells.assign(val_accuracy=recipes.cells.task_accuracy),
    )
    scores = _select_estimates(top1_recipes.table, ("shape_bias", "shape_accuracy", "texture_accuracy"))
    baselines = settings[is_baseline]
    # `texbias stylize` may have copied only a part of the baseline's dataset.
    has_other_images = ~(
        settings.data.isin(baselines.data) | settings.training_images.isin(baselines.training_images)
    )
    changes = _compute_changes(top1_recipes, settings[~is_baseline & ~has_other_images], baselines)
    published = pd.DataFrame(map(_find_published, settings.to_dict("records")), settings.index, METRICS) / 100
    published_changes = (published - pd.Series(_PUBLISHED_BASELINE, METRICS) / 100)[~is_baseline]

    on_cpu = recipes.runs.device.str.startswith("CPU")
    hours_column = "cpu_hours" if on_cpu.all() else "device_hours" if on_cpu.any() else "gpu_hours"
    hours = recipes.runs.key.map(_compute_hours(runs_with_parents)).groupby(recipes.runs.recipe).mean()

    cells, labels = recipes.cells, _format_labels(settings)
    labels[has_other_images] += " (unpaired: other training images)"
    counts = pd.DataFrame({"recipe": labels, "finished": cells.finished, "diverged": cells.diverged})
    # Under twice the chance level, most shape and texture hits are guesses.
    counts["near_chance"] = cells.val_accuracy < 2 / cells.classes
    tables = (
        counts[["recipe"]].join([changes.add_prefix("change_"), hours.rename(hours_column)]),
        counts.join([scores, published.add_prefix("paper_")]),
    )
    order = pd.DataFrame({"is_other": ~is_baseline, "name": settings.intervention})
    order = order.sort_values(["is_other", "name"], kind="stable").index
    unfinished = _list_unfinished(recipes)
    changes, scores = (
        pd.concat(
            [table.loc[order], unfinished[unfinished.columns.intersection(table.columns)]], ignore_index=True
        )
        for table in (tables[0].join(published_changes.add_prefix("paper_change_")), tables[1])
    )
    return InterventionEffects(
        recipes.name, recipes.demo, changes, scores, hours_column, recipes.outdated_note
    )


def _select_estimates(table: pd.DataFrame, metrics: tuple[str, ...]) -> pd.DataFrame:
    """Return `metrics` and the accuracy, which is top-1, with their bounds."""
    columns = [name + bound for name in (*metrics, "val_accuracy") for bound in ("", "_low", "_high")]
    return table.reindex(columns=columns).rename(columns=lambda name: name.replace("val_", "task_"))


def _compute_changes(recipes: GroupedRecipes, others: pd.DataFrame, baselines: pd.DataFrame) -> pd.DataFrame:
    """Pair each of `others` with the baseline that agrees with it wherever the baselines differ."""
    fields = find_varying_fields(baselines)
    baseline_by_values = {tuple(map(str, row[fields])): index for index, row in baselines.iterrows()}
    values = {index: tuple(map(str, row[fields])) for index, row in others.iterrows()}
    pairs = {
        index: baseline_by_values[setting]
        for index, setting in values.items()
        if setting in baseline_by_values
    }
    differences = (
        compute_paired_differences(recipes, list(pairs), list(pairs.values())) if pairs else pd.DataFrame()
    )
    return _select_estimates(differences, ("shape_bias",)).set_axis(list(pairs))


def _find_published(run: Mapping[str, Any]) -> tuple[float, float]:
    for name, fields, scores in PUBLISHED:
        has_fields = all(
            format_value(run.get(field)) == format_value(value) for field, value in fields.items()
        )
        if name == run["intervention"] and has_fields:
            return scores
    return math.nan, math.nan


def _compute_hours(runs: pd.DataFrame) -> dict[str, float]:
    """Return by key the device hours of each run and its ancestors. Concurrent runs share their device's."""
    counts = runs.reindex(columns=["rank_count", "runs_at_once"]).astype(float).fillna(1)
    shares = counts.rank_count / counts.runs_at_once
    own_hours = dict(zip(runs.key, runs.seconds * shares / 3600, strict=True))
    children = runs[runs.init == "parent"]
    parent_keys = dict(zip(children.key, children.init_key, strict=True))

    def sum_hours(key: str) -> float:
        return own_hours.get(key, math.nan) + (sum_hours(parent_keys[key]) if key in parent_keys else 0)

    return {key: sum_hours(key) for key in own_hours}


def _format_labels(settings: pd.DataFrame) -> pd.Series:
    """Return each recipe's name, with the fields that distinguish it from others of that name."""
    labels = {}
    for name, group in settings.groupby("intervention"):
        fields = find_varying_fields(group)
        for index, row in group.iterrows():
            labels[index] = f"{name} ({format_recipe_label(row, fields)})" if fields else name
    return pd.Series(labels).sort_index()


def _list_unfinished(recipes: GroupedRecipes) -> pd.DataFrame:
    """Return a row for each intervention without a finished run, so that a divergence is not hidden."""
    runs = recipes.all_runs[~recipes.all_runs.intervention.isin(recipes.runs.intervention)]
    diverged = (runs.status == "diverged").groupby(runs.intervention).sum()
    table = pd.DataFrame({"recipe": diverged.index, "finished": 0, "diverged": diverged.to_numpy()})
    return table.assign(near_chance=False)
