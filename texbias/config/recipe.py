"""Everything that determines one run's result, with its validation and its key."""

import copy
import dataclasses
import hashlib
import json
import math
from collections.abc import Mapping
from functools import cache
from typing import Any, Self

from texbias.config.components import Component, is_user_component
from texbias.config.fields import (
    BASIC_FIELDS,
    COMPONENT_FIELDS,
    DECAY_ALIASES,
    FIELDS,
    PARENT_PREFIX,
    UNSET_KEYWORDS,
    describe_exclusive_fields,
    get_exclusive_field,
    normalize_field_names,
    parse_field,
    strip_parent_prefix,
)
from texbias.config.named_presets import NAMED_PRESETS
from texbias.config.schema import SOFT_TARGET_FIELDS, RecipeFields
from texbias.config.values import Scalar, round_significant
from texbias.errors import InputError

# Raise this when a fix changes results, so that no run from before the fix counts as done.
PROTOCOL = 1

INHERITED_FIELDS = tuple(name for name, spec in FIELDS.items() if spec.is_inherited)

_DEFAULTS = {name: spec.default for name, spec in FIELDS.items()}
_get_component_by_name = cache(Component)  # a plan asks several times for each run
_NULLABLE_FIELDS = ("data", *DECAY_ALIASES)


@dataclasses.dataclass(frozen=True, init=False)
class Recipe(RecipeFields):
    """One training run. It takes these fields as keyword arguments.

    `init` may be a `Recipe`, or a mapping of the fields that a parent sets. A component may be a
    `Component`, or the function or class itself.
    """

    parent: tuple[tuple[str, Any], ...] = ()  # the fields that the parent sets
    arguments: tuple[tuple[str, Scalar], ...] = ()  # of its components, such as ("arch.width", 2)

    def __init__(self, *, parent: Any = (), arguments: Any = (), **fields: Any) -> None:
        vars(self).update(_DEFAULTS, parent=tuple(parent), arguments=tuple(arguments))
        self._assign(fields)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with `changes`. Names such as `init.lr` change the parent."""
        recipe = copy.copy(self)
        if self.epochs:
            vars(recipe)["steps"] = _DEFAULTS["steps"]
        recipe._assign(changes)
        return recipe

    def _assign(self, fields: Mapping[str, Any]) -> None:
        parent = {} if isinstance(fields.get("init"), Recipe | Mapping) else dict(self.parent)
        fields, arguments = flatten_fields(fields), dict(self.arguments)
        vars(self)["_explicit_fields"] = {*vars(self).get("_explicit_fields", ()), *fields}
        if "preset" in fields:
            self._apply_preset(parse_field("preset", fields["preset"]))
        for name in fields.keys() & COMPONENT_FIELDS if arguments else ():
            if is_user_component(getattr(self, name)) and fields[name] != getattr(self, name):
                arguments = {key: value for key, value in arguments.items() if not key.startswith(f"{name}.")}
        for name, value in fields.items():
            value = None if value is None and name in _NULLABLE_FIELDS else parse_field(name, value)
            excluded = get_exclusive_field(name)
            if name.startswith(PARENT_PREFIX):
                parent.pop((excluded or "").removeprefix(PARENT_PREFIX), None)
                parent[name.removeprefix(PARENT_PREFIX)] = value
            elif name in FIELDS:
                vars(self)[name] = value
                if excluded and excluded not in fields and (value is not None or name in DECAY_ALIASES):
                    vars(self)[excluded] = _DEFAULTS[excluded]
            else:
                arguments[name] = value
        vars(self).update(parent=tuple(parent.items()), arguments=tuple(sorted(arguments.items())))
        self._validate()

    def _apply_preset(self, preset: str) -> None:
        """Replace the defaults, or an earlier preset's values. A field that was ever given is kept."""
        explicit_fields = vars(self)["_explicit_fields"]
        values = _DEFAULTS | {name: parse_field(name, value) for name, value in NAMED_PRESETS[preset].items()}
        for name in FIELDS.keys() - explicit_fields - set(map(get_exclusive_field, explicit_fields)):
            vars(self)[name] = values[name]

    def _validate(self) -> None:
        """The objective validates the rest, in `Objective.validate_recipe`."""
        if self.weight_decay is not None and self.lr_wd is not None:
            raise InputError(describe_exclusive_fields("lr_wd"))
        if self.epochs is not None and self.steps != _DEFAULTS["steps"]:
            raise InputError(describe_exclusive_fields("epochs"))
        if self.batch_size % self.gpus:
            raise InputError(f"batch_size={self.batch_size} must be a multiple of gpus={self.gpus}.")
        if self.gpus > 1 and self.batch_size // self.gpus % self.effective_part_size:
            raise InputError(
                f"batch_size={self.batch_size} must be a multiple of gpus={self.gpus} times "
                f"part_size={self.part_size}."
            )
        if self.batch_size % self.effective_part_size:
            raise InputError(
                f"batch_size={self.batch_size} must be a multiple of part_size={self.part_size}."
            )
        trains = self.objective != _DEFAULTS["objective"] or self.readout != "none" or self.init == "parent"
        if self.steps == 0 and trains:
            raise InputError(
                "steps=0 scores a network as it is, so it takes no objective, readout or parent."
            )

    @property
    def effective_weight_decay(self) -> float:
        """The weight decay that the optimiser applies, in whichever form it was given."""
        if self.lr_wd is not None:
            return round_significant(self.lr_wd / self.lr)
        return 1e-4 if self.weight_decay is None else self.weight_decay

    @property
    def has_soft_targets(self) -> bool:
        return any(getattr(self, name) for name in SOFT_TARGET_FIELDS)

    @property
    def effective_part_size(self) -> int:
        """The number of images in one forward pass."""
        return min(self.part_size or self.batch_size, self.batch_size // self.gpus)

    @property
    def is_pretrained_evaluation(self) -> bool:
        """Whether the run only scores published weights, with their own head."""
        return self.steps == 0 and self.init != "none"

    @property
    def effective_arguments(self) -> tuple[tuple[str, Scalar], ...]:
        """The arguments that components are called with: `drop_path` is one of the architecture's."""
        return self.arguments + (() if self.drop_path is None else (("arch.drop_path", self.drop_path),))

    def get_component(self, field: str) -> Component:
        if not (arguments := self.effective_arguments):
            return _get_component_by_name(getattr(self, field))
        return Component.from_fields(field, getattr(self, field), arguments)

    def replace_arguments(self, arguments: Mapping[str, Scalar]) -> Self:
        """Return a copy that has exactly these arguments."""
        recipe = copy.copy(self)
        vars(recipe)["arguments"] = tuple(sorted(arguments.items()))
        return recipe

    def get_lineage(self) -> list["Recipe"]:
        """Return this recipe, its parent, that one's parent, and so on."""
        if self.init != "parent":
            return [self]
        inherited = {name: getattr(self, name) for name in INHERITED_FIELDS}
        inherited |= {name: value for name, value in self.arguments if is_inherited_field(name)}
        return [self, *Recipe(**inherited).replace(**dict(self.parent)).get_lineage()]

    def resolve_steps(self, image_count: int) -> Self:
        """Return a copy with the `steps` that `epochs` take on `image_count` training images."""
        if self.epochs is None:
            return self
        recipe = copy.copy(self)
        vars(recipe)["steps"] = math.ceil(
            round_significant(self.epochs * self.count_epoch_steps(image_count))
        )
        return recipe

    def count_epoch_steps(self, image_count: int) -> int:
        return math.ceil(image_count / self.batch_size)

    def to_params(self) -> dict[str, Any]:
        """Return the fields as they are logged: both forms of decay, and the parent's as `init.FIELD`."""
        params = {name: getattr(self, name) for name in FIELDS} | dict(self.arguments)
        params |= {name: keyword for name, keyword in UNSET_KEYWORDS.items() if params[name] is None}
        params |= {"part_size": self.effective_part_size} if self.gpus > 1 else {}
        params["weight_decay"] = decay = self.effective_weight_decay
        params["lr_wd"] = round_significant(self.lr * decay) if self.lr_wd is None else self.lr_wd
        for parent in self.get_lineage()[1:2]:
            derived = ("weight_decay" if parent.lr_wd is not None else "lr_wd", parent.epochs and "steps")
            params |= {PARENT_PREFIX + k: v for k, v in parent.to_params().items() if k not in derived}
        return params

    def compute_key(
        self,
        data_fingerprint: str,
        arch_fingerprint: str = "",
        init_fingerprint: str = "",
        split_by_task: bool = False,
        component_fingerprints: Mapping[str, str] | None = None,
        default_arguments: Mapping[str, Scalar] | None = None,
    ) -> str:
        """Hash what trains the run, with the content of data and weights in place of their names.

        A recipe in epochs needs `resolve_steps` first. With `split_by_task`, the dataset gives the texture
        task other training images than the rest, so `labeling` matters even to an objective without labels.
        `component_fingerprints` are those of the user's components other than `arch`.
        """
        params = self.to_params() | ({"init": init_fingerprint} if init_fingerprint else {})
        hashed = {
            name: params[name]
            for name, spec in FIELDS.items()
            if params[name] != DEFAULT_PARAMS[name] and (not spec.is_in_key or spec.is_in_key(self))
        }
        if split_by_task and self.labeling == "texture":
            hashed["labeling"] = self.labeling
        for name, value in self.arguments:
            is_in_key = FIELDS[name.partition(".")[0]].is_in_key
            # By `repr`, since True == 1.
            if (not is_in_key or is_in_key(self)) and repr(value) != repr(
                (default_arguments or {}).get(name, ...)
            ):
                hashed[name] = value
        hashed |= component_fingerprints or {}
        text = json.dumps([PROTOCOL, data_fingerprint, arch_fingerprint, hashed], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:20]


def get_parent_fields(parent: Recipe | Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields that a parent sets. A whole `Recipe` sets all of them, except those that are None."""
    if not isinstance(parent, Recipe):
        return {
            name: parse_field(PARENT_PREFIX + name, value) for name, value in flatten_fields(parent).items()
        }
    omitted = [name for name in _NULLABLE_FIELDS if getattr(parent, name) is None]
    omitted.append("steps" if parent.epochs else "epochs")
    fields = {name: getattr(parent, name) for name in FIELDS if name not in omitted} | dict(parent.arguments)
    return fields | {PARENT_PREFIX + name: value for name, value in parent.parent}


def flatten_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Expand `init={"lr": 1}` to `init="parent"` and `init.lr=1`, and a `Component` likewise."""
    flat: dict[str, Any] = {}
    for name, value in normalize_field_names(fields).items():
        nested: Mapping[str, Any] = {}
        if strip_parent_prefix(name) == "init" and isinstance(value, Recipe | Mapping):
            nested = get_parent_fields(value)
            value = "parent"
        elif strip_parent_prefix(name) in COMPONENT_FIELDS and value is not None:
            component = Component.parse(
                value if callable(value) or isinstance(value, Component) else str(value)
            )
            value, nested = component.name, dict(component.arguments)
        flat |= {name: value} | {f"{name}.{key}": each for key, each in nested.items()}
    return flat


def is_inherited_field(name: str) -> bool:
    return name.partition(".")[0] in INHERITED_FIELDS


def is_displayed_field(name: str, params: Mapping[str, Any]) -> bool:
    """Whether a recipe's description includes the field. Most appear only if not at their default."""
    unprefixed = name.removeprefix(PARENT_PREFIX)
    if name != unprefixed and is_inherited_field(unprefixed):
        return params[name] != params.get(unprefixed)
    return name in BASIC_FIELDS or params[name] != DEFAULT_PARAMS.get(strip_parent_prefix(name), ...)


Recipe.__doc__ = "\n".join([f"{Recipe.__doc__}", *(f"{name}: {spec.help}" for name, spec in FIELDS.items())])
DEFAULT_PARAMS = Recipe().to_params()
