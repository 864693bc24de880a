"""A base recipe and its axes."""

import copy
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from texbias.config.components import is_user_component
from texbias.config.fields import (
    COMPONENT_FIELDS,
    FIELDS,
    PARENT_PREFIX,
    check_field_name,
    describe_exclusive_fields,
    get_exclusive_field,
    is_argument_field,
    normalize_field_name,
    normalize_field_names,
    parse_field,
    strip_parent_prefix,
    to_list,
)
from texbias.config.measures import parse_measure
from texbias.config.named_presets import NAMED_PRESETS
from texbias.config.recipe import Recipe, flatten_fields
from texbias.config.values import format_value
from texbias.errors import InputError

# The `figure` of a comparison of interventions, which the command draws itself.
COMPARISON_SCRIPT = "analysis/interventions.py"

MAX_RUNS = 100_000

# The demo's recipe, for the fields that have neither an axis nor a `demo` value.
_DEMO_FIELDS = {"arch": "small_cnn", "resolution": 32, "batch_size": 32, "steps": 250}
_MAX_DEMO_TRIALS, _MAX_DEMO_CONFIRMATIONS = 32, 16

# One value of an axis: the fields that it sets. Usually that is only the axis's own.
AxisValue = dict[str, Any]


@dataclass(frozen=True)
class Range:
    """A continuous axis, written LOW..HIGH as text. Rates and decays are searched on a log scale."""

    low: float
    high: float

    def __str__(self) -> str:
        return f"{format_value(self.low)}..{format_value(self.high)}"


class Grid:
    """The Cartesian product of the axes' values, applied to `base`.

    With a `Range` among the axes it is a search: `trials` runs that look for the best trade-off between
    accuracy and shape bias, among recipes that reach `min_accuracy`.

    With `seeds="auto"`, up to `budget` runs go to the cells whose seeds can change the Pareto front.

    A value may be a mapping that sets several fields, as in `"arch": [{"arch": "alexnet", "lr": 0.01}]`.
    `demo` holds the values and axes that replace these when there is no data.

    Runs on the `optional` datasets are omitted unless those are given. `measures` are computed for every
    finished run, as with `--measure`. With `ood`, the demo also has out-of-distribution images. `figure` is
    the script that plots the experiment, instead of a heatmap.
    """

    def __init__(
        self,
        base: Recipe | None = None,
        axes: Mapping[str, Any] | None = None,
        demo: Mapping[str, Any] | None = None,
        trials: int = 100,
        min_accuracy: float = 0.7,
        optional: Sequence[str] = (),
        measures: Any = (),
        ood: bool = False,
        figure: str | None = None,
        seeds: str = "fixed",
        budget: int | None = None,
    ) -> None:
        self.optional, self.ood, self.figure = to_list(optional), ood, figure
        self.measures = [parse_measure(spec) for spec in to_list(measures)]
        self.trials, self.min_accuracy = trials, min_accuracy
        self.seeds, self.budget = seeds, budget
        self.base = base or Recipe()
        self.axes = _parse_axes(axes or {})
        self.demo = _parse_axes(demo or {})

    def apply_overrides(self, changes: Mapping[str, Any]) -> Self:
        """Return a copy in which each named field takes only the given value or values, as with `--set`."""
        axes, overrides = dict(self.axes), _parse_axes(changes)
        for name in overrides.keys() & COMPONENT_FIELDS:
            # Built-in values take none of the arguments that the user's component was swept over.
            has_user_override = any(is_user_component(value[name]) for value in overrides[name])
            if self._list_user_values(name) and not has_user_override:
                axes = {axis: values for axis, values in axes.items() if not axis.startswith(f"{name}.")}
        for name, values in overrides.items():
            axes = _override_axis(axes, name, values)
        grid = copy.copy(self)
        grid.axes = _parse_axes(axes, is_parsed=True)
        return grid

    def to_demo(self) -> Self:
        """Return a copy with the demo's value in each field that has no axis, in parents too."""
        demo = copy.copy(self)
        axis_fields = _collect_fields(itertools.chain(*self.axes.values()))
        fields = [*dict(self.base.arguments), *axis_fields]
        keeps_arch = is_user_component(self.base.arch) or any(name.startswith("arch.") for name in fields)
        demo.base = self.base.replace(**_DEMO_FIELDS | ({"arch": self.base.arch} if keeps_arch else {}))
        if not keeps_arch and "arch" not in {*axis_fields, *self.demo}:
            demo.base = demo.base.replace(drop_path="auto")  # the demo's network has no stochastic depth
        if self.has_parents:
            # A parent inherits the architecture and the data, unless it sets them explicitly.
            explicit_fields = {name for name, _ in self.base.parent}
            explicit_fields |= {field.removeprefix(PARENT_PREFIX) for field in self.parent_fields}
            explicit_fields -= axis_fields
            for field, value in (_DEMO_FIELDS | {"data": "demo"}).items():
                parent_field = PARENT_PREFIX + field
                is_axis = parent_field in self.axes or get_exclusive_field(parent_field) in self.axes
                if not is_axis and (field in ("steps", "batch_size") or field in explicit_fields):
                    demo = demo.apply_overrides({parent_field: value})
        demo = demo.apply_overrides({"data": "demo"}).apply_overrides(self.demo)
        demo.trials = min(self.trials, _MAX_DEMO_TRIALS)
        if demo.ranges and isinstance(self.budget, int):
            demo.budget = min(self.budget, _MAX_DEMO_CONFIRMATIONS)
        return demo

    @property
    def has_parents(self) -> bool:
        """Whether `base` has a parent, or an axis sets `init` and so could add one."""
        return self.base.init == "parent" or any("init" in fields for fields in self.list_axis_fields())

    @property
    def parent_fields(self) -> list[str]:
        fields = _collect_fields(itertools.chain(*self.axes.values()))
        return sorted(field for field in fields if field.startswith(PARENT_PREFIX))

    @property
    def ranges(self) -> dict[str, Range]:
        return {
            name: first[name] for name, (first, *_) in self.axes.items() if isinstance(first[name], Range)
        }

    def list_user_components(self) -> list[str]:
        """Return the names of the user's components in any recipe, parents included."""
        return sorted({name for field in COMPONENT_FIELDS for name in self._list_user_values(field)})

    def _list_user_values(self, field: str) -> list[str]:
        assignments = [(field, getattr(self.base, field)), *self.base.parent]
        assignments += [item for value in itertools.chain(*self.axes.values()) for item in value.items()]
        values = (value for name, value in assignments if strip_parent_prefix(name) == field)
        return list(filter(is_user_component, values))

    def list_axis_fields(self) -> list[list[str]]:
        """For each axis, its own field and then the others that its values or their presets set."""
        all_fields = _collect_fields(itertools.chain(*self.axes.values()))
        return [
            [
                name,
                *sorted((_collect_fields(values) - {name}) | (_collect_preset_fields(values) - all_fields)),
            ]
            for name, values in self.axes.items()
        ]

    def list_recipes(self) -> list[Recipe]:
        """Return every combination, with each range at its lower bound."""
        run_count = math.prod(map(len, self.axes.values()))
        if run_count > MAX_RUNS:
            parts = " × ".join(
                f"{len(values):,} {name}" for name, values in self.axes.items() if len(values) > 1
            )
            raise InputError(f"This grid has {run_count:,} runs ({parts}). The limit is {MAX_RUNS:,}.")
        lower_bounds = {name: [{name: values.low}] for name, values in self.ranges.items()}
        combinations = itertools.product(*(self.axes | lower_bounds).values())
        return list(dict.fromkeys(self.base.replace(**_merge_axis_values(values)) for values in combinations))


def get_range_scale(field: str) -> str | None:
    """Return "log" or "linear", or None for a field that cannot be searched."""
    if field in FIELDS:
        return FIELDS[field].range_scale
    # A search cannot add datasets or parents to its plan.
    return None if field.startswith((PARENT_PREFIX, "layout.")) else "linear"


def parse_assignments(assignments: Sequence[str]) -> dict[str, list[str]]:
    """Parse `KEY=V[,V…]` strings into the mapping that `Grid.apply_overrides` takes."""
    changes: dict[str, list[str]] = {}
    for assignment in assignments:
        name, equals, values = assignment.partition("=")
        name = normalize_field_name(name.strip())
        if not equals:
            raise InputError(f"{assignment!r} must be KEY=VALUE, or KEY=VALUE,VALUE for several.")
        if name in changes:
            raise InputError(f"{name} is given twice. Give its values together, as {name}=A,B.")
        changes[name] = re.split(r",(?![^(]*\))", values)  # not inside module:name(a=1,b=2)
    return changes


def _override_axis(
    axes: Mapping[str, list[AxisValue]], name: str, overrides: list[AxisValue]
) -> dict[str, list[AxisValue]]:
    """Replace the axis `name`, and remove the fields that `overrides` set from the other axes."""
    # An override that repeats an existing value keeps the other fields of that value.
    existing = defaultdict(list)
    for value in axes.get(name, []):
        existing[value[name]].append(value)
    merged: list[AxisValue] = []
    for value in overrides:
        merged += (len(value) == 1 and existing[value[name]]) or [value]
    owned_fields = _get_owned_fields(overrides)
    overridden_fields = {*owned_fields, *map(get_exclusive_field, owned_fields)}
    updated = {}
    for axis, values in axes.items():
        if axis in (name, get_exclusive_field(name)):
            updated[name] = merged
        elif axis not in overridden_fields:
            removed = overridden_fields & _get_owned_fields(values)
            updated[axis] = [
                {field: value[field] for field in value if field not in removed} for value in values
            ]
    return updated | {name: merged}


def _get_owned_fields(values: list[AxisValue]) -> set[str]:
    """Return the fields that an axis with these `values` sets, and that no other axis may set.

    If only some values have a parent, `init` is excluded: another axis may set it for the remaining values.
    """
    has_optional_parent = {value.get("init") for value in values} == {None, "parent"}
    return _collect_fields(values) - ({"init"} if has_optional_parent else set())


def _merge_axis_values(values: Sequence[AxisValue]) -> AxisValue:
    """Merge one value of each axis. `init=parent` takes precedence over any other `init`."""
    ordered = sorted(values, key=lambda value: value.get("init") == "parent")
    return dict(item for value in ordered for item in value.items())


def _parse_axes(axes: Mapping[str, Any], is_parsed: bool = False) -> dict[str, list[AxisValue]]:
    """With `is_parsed`, only remove duplicate values and check the axes against each other."""
    parsed_axes: dict[str, list[AxisValue]] = {}
    axis_by_field: dict[str, str] = {}
    for name, spec in normalize_field_names(axes).items():
        parsed_axes[name] = _parse_axis(name, spec, is_parsed)
        for field in _get_owned_fields(parsed_axes[name]):
            if axis_by_field.get(get_exclusive_field(field) or "", name) != name:
                raise InputError(describe_exclusive_fields(field))
            if axis_by_field.setdefault(field, name) != name:
                raise InputError(f"The axes {axis_by_field[field]} and {name} both set {field}.")
    return parsed_axes


def _parse_axis(name: str, spec: Any, is_parsed: bool) -> list[AxisValue]:
    """Return the distinct values of `spec`, which is one value or an iterable of values."""
    check_field_name(name)
    is_iterable = isinstance(spec, Iterable) and not isinstance(spec, str | Mapping)
    raw_values = list(itertools.islice(spec, MAX_RUNS + 1)) if is_iterable else [spec]
    if not 0 < len(raw_values) <= MAX_RUNS:
        raise InputError(f"The axis {name} must have from 1 to {MAX_RUNS:,} values.")
    parsed_values = raw_values if is_parsed else [_parse_axis_value(name, value) for value in raw_values]
    values = list({frozenset(value.items()): value for value in parsed_values}.values())
    field_values = [field_value for value in values for field_value in value.values()]
    if len(field_values) > 1 and any(isinstance(value, Range) for value in field_values):
        raise InputError(f"A range must be the only value of its axis, but {name} has other values.")
    return values


def _parse_axis_value(name: str, value: object) -> AxisValue:
    fields = dict(value) if isinstance(value, Mapping) else {name: value}
    if strip_parent_prefix(name) == "init" and name not in fields:  # the fields of a parent
        fields = {name: fields}
    fields = flatten_fields(fields)
    if name not in fields:
        raise InputError(f"Each value of the axis {name} must set {name}, and {value} does not.")
    return {field: _parse_value_or_range(field, raw_value) for field, raw_value in fields.items()}


def _parse_value_or_range(field: str, value: object) -> Any:
    low, dots, high = str(value).partition("..")
    if dots and is_argument_field(field):  # text such as ../file is not a range
        dots *= all(type(parse_field(field, end or "none")) in (int, float) for end in (low, high))
    if not dots or strip_parent_prefix(field) in ("data", "arch", "init"):
        return parse_field(field, value)
    if not (scale := get_range_scale(field)):
        fields = ", ".join(filter(get_range_scale, FIELDS))
        raise InputError(
            f"{field} cannot be a range. Ranges are supported for {fields}, "
            "and the arguments of a run's components other than its layout."
        )
    bounds = Range(parse_field(field, low), parse_field(field, high))
    if bounds.low >= bounds.high:
        raise InputError(f"The range {field}={value} must go upwards: LOW..HIGH requires LOW < HIGH.")
    if bounds.low == 0 and scale == "log":
        raise InputError(f"The range {field}={value} is on a log scale, so its lower bound must be above 0.")
    return bounds


def _collect_preset_fields(values: Iterable[AxisValue]) -> set[str]:
    fields = {
        name.removesuffix("preset") + field
        for value in values
        for name in value
        if strip_parent_prefix(name) == "preset"
        for field in NAMED_PRESETS[value[name]]
    }
    return fields | set(filter(None, map(get_exclusive_field, fields)))


def _collect_fields(values: Iterable[AxisValue]) -> set[str]:
    return {field for value in values for field in value}
