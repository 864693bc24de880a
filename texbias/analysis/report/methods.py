"""Describes how a sweep's networks were trained, as sentences for a paper's methods section."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from texbias.analysis.stats.arguments import (
    UNSET_ARGUMENT,
    drop_unset_arguments,
    fill_missing_arguments,
)
from texbias.analysis.stats.cells import list_run_fields, sort_unique
from texbias.config.fields import PARENT_PREFIX
from texbias.config.recipe import is_displayed_field
from texbias.config.values import format_value

_OPTIMISERS = {
    "sgd": "SGD with momentum {momentum}",
    "nesterov": "SGD with Nesterov momentum {momentum}",
    "adam": "Adam (betas {momentum} and {beta2})",
    "adamw": "AdamW (betas {momentum} and {beta2})",
    "lamb": "LAMB (betas {momentum} and {beta2})",
    "lars": "LARS with momentum {momentum}",
    "muon": "Muon with momentum {momentum}",
}
_COUPLED_OPTIMISERS = ["sgd", "nesterov", "adam", "lars"]
_SCHEDULES = {
    "cosine": "cosine decay",
    "step": "a tenfold drop at {milestones} of the steps",
    "exponential": "decay by a factor of {lr_decay} each epoch",
    "constant": "a constant rate",
}
_DECAYED_PARAMETERS = {False: "all but the normalisation layers", True: "all parameters"}
_CHECKPOINTS = {"last": "the end of training", "best": "the checkpoint with the best accuracy"}

# The fields that the sentences describe. Any other field that a run sets is listed after them.
_DESCRIBED_FIELDS = {
    *("data", "arch", "labeling", "images_per_class", "resolution", "crop", "flip", "batch_size", "steps"),
    *("lr", "weight_decay", "lr_wd", "momentum", "warmup", "seed"),
    *("optimiser", "schedule", "milestones", "lr_decay", "decay_norms", "keep"),
}
_MAX_LISTED_VALUES = 12


def describe_values(column: pd.Series) -> str:
    texts = [format_value(value) for value in sort_unique(drop_unset_arguments(column.dropna()))]
    if len(texts) > _MAX_LISTED_VALUES:
        texts = [f"{len(texts):,} values from {texts[0]} to {texts[-1]}"]
    if (column == UNSET_ARGUMENT).any():
        texts.append("unset")
    return " or ".join(filter(None, [", ".join(texts[:-1]), *texts[-1:]]))


def find_notable_fields(runs: pd.DataFrame) -> list[str]:
    """Return the fields that a description of `runs` must name, with arguments and the parents' fields."""
    runs = fill_missing_arguments(runs)
    fields = list_run_fields(runs)
    # These fields are always displayed, and in a search they would make every run distinct.
    ignored = ["lr", "lr_wd", "weight_decay", "momentum", "warmup", "seed"]
    recipes = runs.loc[runs[fields].drop(columns=ignored).drop_duplicates().index, fields].to_dict("records")

    def is_notable(field: str, params: Mapping[str, object]) -> bool:
        if field.startswith(PARENT_PREFIX) and params["init"] != "parent":
            return False
        return params[field] != UNSET_ARGUMENT and is_displayed_field(field, params)

    return [field for field in fields if any(is_notable(field, params) for params in recipes)]


def describe_training(runs: pd.DataFrame, notable_fields: list[str]) -> str:
    runs = fill_missing_arguments(runs)
    untrained, trained = runs[runs.steps == 0], runs[runs.steps > 0]
    sentences = [] if untrained.empty else [_describe_untrained_runs(untrained, notable_fields)]
    if trained.empty:
        return " ".join([*sentences, "Scores are of those weights"])

    def describe(field: str) -> str:
        return describe_values(trained[field])

    warmup = f"a linear warm-up over {describe('warmup')} of the steps and then " * bool(trained.warmup.any())
    sentences += [
        f"We trained {describe('arch')} on {describe('data')} "
        f"(scored on {describe('classes')} object classes, "
        f"images per class: {describe('images_per_class')}, labeling: {describe('labeling')}) "
        f"at {describe('resolution')} px for {describe('steps')} steps "
        f"at batch size {describe('batch_size')} (crop: {describe('crop')}; flip: {describe('flip')}).",
        f"We used {_describe_choices(trained, 'optimiser', _OPTIMISERS)} and "
        + ("coupled " if trained.optimiser.isin(_COUPLED_OPTIMISERS).all() else "")
        + f"weight decay on {_describe_choices(trained, 'decay_norms', _DECAYED_PARAMETERS)} "
        f"(learning rate: {describe('lr')}; learning rate × weight decay: {describe('lr_wd')}), "
        f"with {warmup}{_describe_choices(trained, 'schedule', _SCHEDULES)}.",
    ]
    if settings := _list_settings(
        trained, [name for name in notable_fields if name not in _DESCRIBED_FIELDS]
    ):
        sentences.append(f"Further settings were {'; '.join(settings)}.")
    return " ".join([*sentences, f"Scores are from {_describe_choices(trained, 'keep', _CHECKPOINTS)}"])


def _describe_untrained_runs(runs: pd.DataFrame, notable_fields: list[str]) -> str:
    weights = f"weights: {describe_values(runs.init.replace('none', 'random'))}"
    arguments = _list_settings(runs, [name for name in notable_fields if name.startswith("arch.")])
    return (
        f"We scored {describe_values(runs.arch)} at {describe_values(runs.resolution)} px without training "
        f"({'; '.join([weights, *arguments])}), validating on {describe_values(runs.data)}."
    )


def _list_settings(runs: pd.DataFrame, fields: list[str]) -> list[str]:
    children = runs[runs.init.str.startswith("parent")]
    columns = {field: (children if field.startswith(PARENT_PREFIX) else runs)[field] for field in fields}
    return [f"{field}: {describe_values(c)}" for field, c in columns.items() if (c != UNSET_ARGUMENT).any()]


def _describe_choices(runs: pd.DataFrame, field: str, templates: Mapping[Any, str]) -> str:
    """Join the phrases for the values of `field`. A value without a template is a user's component."""
    phrases = []
    for value, rows in runs.groupby(field):
        names = ("momentum", "beta2", "milestones", "lr_decay")
        settings = {name: describe_values(rows[name]) for name in names}
        phrases.append(templates[value].format(**settings) if value in templates else f"the {field} {value}")
    return " or ".join(phrases)
