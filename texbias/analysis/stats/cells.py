"""Selects runs, and averages those that differ only in their seed."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import pandas as pd

from texbias.analysis.stats.arguments import (
    fill_missing_arguments,
    get_component_field,
    is_determined_by,
    list_argument_fields,
)
from texbias.config.fields import (
    COMPONENT_FIELDS,
    DECAY_ALIASES,
    FIELDS,
    PARENT_PREFIX,
    UNSET_KEYWORDS,
    check_field_name,
    is_argument_field,
    is_field,
    normalize_field_name,
    parse_field,
    strip_parent_prefix,
)
from texbias.config.measures import SUPPRESSION_METRICS
from texbias.config.recipe import DEFAULT_PARAMS, is_inherited_field
from texbias.config.values import format_value
from texbias.errors import InputError, suggest_names
from texbias.measures.trials import compute_corrected_bias
from texbias.storage.result import BEST_METRICS, EVALUATION_METRICS

_OTHER_METRICS = ("corrected_bias", "train_loss", "images_per_second", "seconds")
_STANDARD_METRICS = tuple(
    dict.fromkeys([*EVALUATION_METRICS, *BEST_METRICS, *SUPPRESSION_METRICS, *_OTHER_METRICS])
)

# The four panels of Hermann & Kornblith's Figure 6.
MAIN_METRICS = ("val_accuracy", "shape_accuracy", "texture_accuracy", "shape_bias")

_OUTDATED_REASONS = {
    "data": "on an earlier version of the data",
    "arch": "of an earlier version of the network",
    "init": "from an earlier version of the initial weights",
    "parent": "from an earlier training of the parent",
    "rerun": "from before an unfinished --rerun",
    "plain": "with the other setting of --plain",
    "gradients": "with faulty gradients",
    "scoring": "with outdated scores",
}


def list_metric_names(runs: pd.DataFrame) -> list[str]:
    """Return the standard metrics, and every other metric that one of `runs` has."""
    excluded = {*_STANDARD_METRICS, "best_step", "training_images"}
    floats = [name for name in runs if not is_field(name) and pd.api.types.is_float_dtype(runs[name])]
    return [
        *_STANDARD_METRICS,
        *(name for name in floats if name not in excluded and runs[name].notna().any()),
    ]


def fill_missing_fields(runs: pd.DataFrame) -> pd.DataFrame:
    """Give a value to each field that a run lacks: the default, or `UNSET_ARGUMENT` for an argument."""
    # A table that an earlier version exported has no column for a newer field.
    defaults = {name: DEFAULT_PARAMS[name] for name in FIELDS if name not in runs}
    return fill_missing_arguments(runs.assign(**defaults))


def check_field_column(runs: pd.DataFrame, field: str) -> None:
    check_field_name(field)
    if field in runs:
        return
    if is_argument_field(field):
        raise InputError(
            f"No run has the argument {field}.{suggest_names(field, list_argument_fields(runs))}"
        )
    raise InputError(f"No run has a parent with the field {field}.")


def select_runs(runs: pd.DataFrame, where: Mapping[str, Any]) -> pd.DataFrame:
    """Return the runs in which each field of `where` has the given value, or one of the given values."""
    runs = fill_missing_fields(runs)
    for name, given in where.items():
        field = normalize_field_name(name)
        values = [
            parse_field(field, value) for value in (given if isinstance(given, list | tuple) else [given])
        ]
        if is_argument_field(field):
            check_field_column(runs, field)
            texts = ["none" if value is None else format_value(value) for value in values]
            runs = runs[runs[field].map(format_value).isin(texts)]
        else:
            values = [UNSET_KEYWORDS[strip_parent_prefix(field)] if v is None else v for v in values]
            runs = runs[runs[field].isin(values)] if field in runs else runs[:0]
        if runs.empty:
            raise InputError(f"No run has {field}={given}.")
    return runs


def parse_run_filter(text: str) -> dict[str, str]:
    """Parse `lr=0.1,crop=center` into the `where` of `select_runs`."""
    assignments = [part.partition("=") for part in text.split(",")]
    where = {normalize_field_name(field.strip()): value for field, equals, value in assignments if equals}
    if len(where) < len(assignments):
        raise InputError(f"{text!r} must give each field one value, as in lr=0.1,crop=center.")
    return where


def describe_outdated_runs(runs: pd.DataFrame) -> str:
    """Return a figure's note on the outdated runs that it omits. `disambiguate_runs` keeps it in `attrs`."""
    outdated = runs[runs.status == "outdated"]
    if outdated.empty or (outdated := outdated[~outdated.parent_only]).empty:
        return runs.attrs.get("outdated_note", "")
    parts = []
    for reason, count in outdated.outdated_by.value_counts().items():
        # Any other reason is the field of a component.
        description = _OUTDATED_REASONS.get(reason, f"with an earlier version of the {reason}")
        parts.append(f"{count:,} run{'s' * (count > 1)} {description}")
    return f"Current results only. Left out: {', '.join(parts)}"


def disambiguate_runs(runs: pd.DataFrame) -> pd.DataFrame:
    """Make each name of a dataset, a component or initial weights identify one content.

    A name that has several fingerprints gets the fingerprint as a suffix. Outdated runs, and runs that are
    in the sweep only as parents, are dropped.
    """
    outdated_note = describe_outdated_runs(runs)
    optional = runs.reindex(columns=["parent_only", "precision"])  # a user's own table may lack these
    runs = fill_missing_fields(runs[optional.parent_only.ne(True) & (runs.status != "outdated")])
    runs.attrs = runs.attrs | {"outdated_note": outdated_note}
    runs["init_key"] = _get_text_column(runs, "init_key")
    # A run without a result has no precision, and is counted with the most common one.
    runs["precision"] = optional.precision.astype(object).fillna(
        next(iter(optional.precision.mode()), "none")
    )
    # A directory and its pack are one dataset under two names.
    runs["data"] = runs.groupby("data_fingerprint").data.transform("first")

    # Each subset and each layout of a dataset has its own fingerprint.
    layout_fields = [name for name in list_argument_fields(runs) if get_component_field(name) == "layout"]
    subset_fields = ["data", "images_per_class", "split", "layout", *layout_fields]
    subset_keys = [runs.labeling == "imagenet", *(runs[name].astype(str) for name in subset_fields)]
    # The weights under one name can change, and so can a parent's data or code.
    parent_fields = [name for name in runs if name.startswith(PARENT_PREFIX)]
    init_fields = [*parent_fields, "init", "arch", "resolution", "data_fingerprint"]
    init_keys = [runs[name].astype(str) for name in init_fields]

    _append_fingerprints(runs, "init", runs.init_key.str.removeprefix("init-"), init_keys)
    _append_fingerprints(runs, "data", runs.data_fingerprint, subset_keys)
    for field in COMPONENT_FIELDS:
        _append_fingerprints(runs, field, _get_text_column(runs, f"{field}_fingerprint"), [runs[field]])
    return runs


def _get_text_column(runs: pd.DataFrame, name: str) -> pd.Series:
    return runs.reindex(columns=[name])[name].astype(object).fillna("").astype(str)


def _append_fingerprints(
    runs: pd.DataFrame, field: str, fingerprints: pd.Series, keys: list[pd.Series]
) -> None:
    """Append the fingerprint to `field` in each group of equal `keys` that has several fingerprints."""
    is_ambiguous = fingerprints.groupby(keys).transform("nunique") > 1
    if is_ambiguous.any():
        runs[field] = runs[field].where(~is_ambiguous, runs[field] + " (" + fingerprints.str[:6] + ")")


def find_varying_fields(runs: pd.DataFrame, shown: Sequence[str] = ()) -> list[str]:
    """Return the fields in which `runs` differ, with the sweep's axes first.

    `seed`, the fields in `shown` and the fields that the others determine are omitted.
    """
    runs = fill_missing_fields(runs)
    for field in shown:
        check_field_column(runs, field)
    axes = [
        [field for field in axis if field in runs] for axis in runs.attrs.get("axes", []) if axis[0] in runs
    ]
    runs.attrs = {}  # of the copy: pandas deep-copies them for each column that is read
    argument_fields = list_argument_fields(runs)
    parent_fields = [name for name in runs if name.startswith(PARENT_PREFIX)]
    candidates = list(dict.fromkeys([*(axis[0] for axis in axes), *list_run_fields(runs), "protocol"]))

    omitted = {"seed", *shown}
    if (runs.epochs != "none").all():
        omitted.add("steps")
    elif "steps" in shown:
        omitted.add("epochs")
    # With several `gpus`, a run logs each one's share of the batch as its default `part_size`.
    is_share = (runs.gpus > 1) & (runs.part_size == runs.batch_size // runs.gpus)
    if (is_share | (runs.part_size == "all")).all():
        omitted.add("part_size")
    omitted.update(_find_redundant_parent_fields(runs, parent_fields))
    # An argument that has one value for each component adds nothing to the component's name.
    omitted.update(f for f in argument_fields if is_determined_by(runs[f], runs[get_component_field(f)]))

    # Any two of lr, weight_decay and lr_wd determine the third.
    if set(DECAY_ALIASES) <= omitted:
        omitted.add("lr")
    elif omitted & set(DECAY_ALIASES):
        omitted |= set(DECAY_ALIASES)
    else:
        decay_fields = [field for field in reversed(candidates) if field in DECAY_ALIASES]
        omitted.add(max(decay_fields, key=lambda field: runs[field].nunique()))

    # An axis can set several fields together. Its first field is enough if it determines the others.
    for first, *linked_fields in axes:
        if first not in omitted or first in ("seed", *shown):
            omitted.update(field for field in linked_fields if is_determined_by(runs[field], runs[first]))
    fields = [field for field in candidates if field not in omitted and runs[field].nunique() > 1]

    # Precision is not in a run's key, so the seeds of one recipe can differ in it.
    if "precision" in runs and runs.precision.nunique() > 1:
        recipes = runs.groupby([column.astype(str) for column in get_group_keys(runs, [*shown, *fields])])
        if recipes.precision.nunique().max() > 1:
            fields.append("precision")
    return fields


def list_run_fields(runs: pd.DataFrame) -> list[str]:
    """Return the recipe's fields, each component followed by its arguments, and then the parents' fields."""
    arguments = list_argument_fields(runs)
    fields = []
    for field in FIELDS:
        fields += [field, *(name for name in arguments if get_component_field(name) == field)]
    return fields + [name for name in runs if name.startswith(PARENT_PREFIX)]


def _find_redundant_parent_fields(runs: pd.DataFrame, fields: list[str]) -> Iterator[str]:
    """Yield those that are inherited from the child, or are the same in all runs that have a parent."""

    @cache
    def select_children(init_field: str) -> pd.DataFrame:
        return runs[runs[init_field].astype(str).str.startswith("parent")]

    for field in fields:
        base_name, child_field = strip_parent_prefix(field), field.removeprefix(PARENT_PREFIX)
        children = select_children(field.removesuffix(base_name).removesuffix("."))
        is_inheritable = child_field in children and is_inherited_field(base_name)
        if children[field].nunique() < 2 or (
            is_inheritable and (children[field] == children[child_field]).all()
        ):
            yield field


def average_seeds(runs: pd.DataFrame, fields: Sequence[str]) -> pd.DataFrame:
    """Return, for each combination of `fields`, the run counts by status and the finished runs' means."""
    is_finished = runs.status == "finished"
    counts = {"finished": is_finished, "diverged": runs.status == "diverged"}
    metrics = list_metric_names(runs)
    columns = runs.reindex(columns=metrics).astype(float)
    columns["corrected_bias"] = compute_corrected_bias(columns.shape_bias, columns.shape_accuracy)
    columns = columns.where(is_finished, math.nan).assign(**counts, classes=runs.classes)
    groups = columns.groupby(get_group_keys(runs, fields), sort=False, dropna=False)
    cells = groups[list(counts)].sum().join(groups[[*metrics, "classes"]].mean())
    cells["unfinished"] = groups.size() - cells.finished - cells.diverged
    return cells.reset_index(drop=not fields)


def get_group_keys(table: pd.DataFrame, fields: Sequence[str]) -> list[pd.Series]:
    """Return the `groupby` keys for `fields`. With no fields, all rows are one group."""
    return [table[field] for field in fields] or [pd.Series(0, index=table.index)]


def get_cell_accuracy(cells: pd.DataFrame) -> pd.Series:
    """Return `val_accuracy`, or `task_accuracy` for a head that has no object classes."""
    return cells.val_accuracy.fillna(cells.task_accuracy)


def has_no_bias(cells: pd.DataFrame) -> pd.Series:
    return cells.stimuli_scored == 0


def compute_mask_thresholds(cells: pd.DataFrame, min_accuracy: float | None) -> list[float]:
    """Return the accuracy under which each cell is masked: `min_accuracy`, or its dataset's default."""
    if min_accuracy is not None:
        if not 0 <= min_accuracy <= 1:
            raise InputError(f"--min-accuracy must be a fraction from 0 to 1, not {min_accuracy:g}.")
        return [min_accuracy] * len(cells)
    # Accuracies are comparable only within a dataset, and cells without a shape bias are ignored.
    keys = get_group_keys(cells, ["data"] if "data" in cells else [])
    best_accuracies = cells.val_accuracy.mask(has_no_bias(cells)).groupby(keys).transform("max")
    class_counts = cells.classes.groupby(keys).transform("min")
    return list(map(compute_accuracy_threshold, best_accuracies, class_counts, strict=True))


def compute_accuracy_threshold(best_accuracy: float, class_count: float) -> float:
    """Return the accuracy under which shape bias is mostly chance hits.

    Hermann & Kornblith use 70%, which is 0.8 × 87.5%.
    """
    if best_accuracy >= 0.875:
        return 0.7
    return max(2 / class_count, 0.8 * best_accuracy if math.isfinite(best_accuracy) else 0)


def sort_unique(values: pd.Series) -> list[Any]:
    return sorted(values.unique().tolist(), key=lambda value: (isinstance(value, str), value))


def rank_values(values: pd.Series) -> pd.Series:
    """Return each value's index in the sorted distinct values."""
    return values.map({value: index for index, value in enumerate(sort_unique(values))})


def is_numeric_column(values: pd.Series) -> bool:
    return pd.api.types.is_numeric_dtype(values) and not pd.api.types.is_bool_dtype(values)


def is_logarithmic(values: pd.Series) -> bool:
    """Return whether `values` are positive and span a factor of ten, as learning rates do."""
    return is_numeric_column(values) and 0 < 10 * values.min() <= values.max()
