"""Field names and their values: `lr`, a parent's `init.lr`, and a component's argument `arch.width`."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

from texbias.config import schema, values
from texbias.errors import InputError, suggest_names

FIELDS: dict[str, schema.FieldSpec] = {
    field.name: field.metadata["spec"] for field in dataclasses.fields(schema.RecipeFields)
}
BASIC_FIELDS = tuple(name for name, spec in FIELDS.items() if spec.is_basic)
COMPONENT_FIELDS = tuple(name for name, spec in FIELDS.items() if spec.is_component)
# Their code is in the key. Only the driver runs a layout, whose result is in the data fingerprint.
WORKER_COMPONENT_FIELDS = tuple(name for name in COMPONENT_FIELDS if name != "layout")
UNSET_KEYWORDS = {name: spec.unset_keyword for name, spec in FIELDS.items() if spec.unset_keyword}
_CANONICAL_NAMES = {alias: name for name, spec in FIELDS.items() for alias in spec.aliases}

PARENT_PREFIX = "init."

# Two forms of one quantity, which are both logged.
DECAY_ALIASES = {"weight_decay": "lr_wd", "lr_wd": "weight_decay"}


@cache
def strip_parent_prefix(name: str) -> str:
    """Remove the `init.` of each generation."""
    return re.sub(r"^(init\.)+", "", name)


@cache
def normalize_field_name(name: str) -> str:
    """Return the stored spelling: `init.optimiser.eps` for `init.optimizer.eps`."""
    unprefixed = strip_parent_prefix(name)
    field, dot, argument = unprefixed.partition(".")
    return name.removesuffix(unprefixed) + _CANONICAL_NAMES.get(field, field) + dot + argument


def normalize_field_names[T](fields: Mapping[str, T]) -> dict[str, T]:
    normalized = {}
    for name, value in fields.items():
        if (name := normalize_field_name(str(name))) in normalized:
            raise InputError(f"{name} is given twice, in two spellings.")
        normalized[name] = value
    return normalized


@cache
def is_argument_field(name: str) -> bool:
    field, _, argument = strip_parent_prefix(name).partition(".")
    return field in COMPONENT_FIELDS and argument.isidentifier()


@cache
def is_field(name: str) -> bool:
    return strip_parent_prefix(name) in FIELDS or is_argument_field(name)


def check_field_name(name: str) -> None:
    if not is_field(name := normalize_field_name(str(name))):
        prefix = name.removesuffix(strip_parent_prefix(name))
        raise InputError(
            f"Unknown field {name!r}.{suggest_names(name, [prefix + field for field in FIELDS])}"
        )


def parse_field(name: str, value: object) -> Any:
    """Return the validated value of a field, from text or from a Python value."""
    check_field_name(name)
    spec, text = FIELDS.get(strip_parent_prefix(normalize_field_name(name))), str(value).strip()
    try:
        if spec is None:
            return values.parse_argument(value)
        return (
            None if spec.unset_keyword and text.lower() in (spec.unset_keyword, "none") else spec.parse(text)
        )
    except ValueError as error:
        raise InputError(f"{name}={value} is not possible: {error}") from None


@cache
def get_exclusive_field(name: str) -> str | None:
    """Return the field that setting this one replaces."""
    spec = FIELDS.get(unprefixed := strip_parent_prefix(name))
    return name.removesuffix(unprefixed) + spec.excludes if spec and spec.excludes else None


def describe_exclusive_fields(name: str) -> str:
    pair = strip_parent_prefix(name), strip_parent_prefix(get_exclusive_field(name) or "")
    first, second = (field for field in FIELDS if field in pair)
    return f"{first} and {second} are mutually exclusive: give one, not both."


def to_list(names: Any) -> list[Any]:
    """Wrap a single value in a list. Text and paths are single values."""
    return list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
