"""Which names a measure's metrics may have."""

import posixpath
import re

from texbias.config.components import Component
from texbias.config.fields import is_field
from texbias.config.measures import BUILTIN_MEASURES
from texbias.config.values import format_value
from texbias.errors import InputError
from texbias.storage.result import METRIC_NAMES

_MAX_NAME_LENGTH = 250  # MLflow's limit

_RESERVED_PREFIXES = tuple(
    prefix for measure in BUILTIN_MEASURES.values() for prefix in measure.metric_prefixes
)

# The columns of the run, recipe and evaluation tables, other than recipe fields. A test compares them.
_BUILTIN_COLUMNS = {
    *METRIC_NAMES,
    *("status", "key", "run_id", "device", "precision", "weights", "error", "outdated_by", "parent_only"),
    *("runs_at_once", "rank_count"),
    *("classes", "protocol", "training_images", "mapping", "init_key", "init_weights"),
    *("sweep", "recipe", "row", "finished", "diverged", "masked", "min_accuracy", "state", "unfinished"),
    *("model", "val_images", "val_classes", "corrected_bias", "error_consistency"),
}


def is_builtin_column(name: str) -> bool:
    """Whether texbias's tables use `name` for something other than a measure's metric."""
    statistic = re.sub(r"_(low|high|sd)$", "", name)
    return statistic in _BUILTIN_COLUMNS or name.endswith("_fingerprint") or is_field(name)


def is_user_metric(column: str) -> bool:
    return not is_builtin_column(column) and not column.startswith(_RESERVED_PREFIXES)


def build_metric_name(key: object, measure: Component) -> str:
    """Return KEY[/ARGUMENT_VALUE…], the name of the metric that a user's `measure` returned under `key`."""
    if not isinstance(key, str):
        raise InputError(f"The measure {measure} returned the key {key!r}. Metric names must be strings.")
    suffixes = (_escape_text(f"{name}_{format_value(value)}") for name, value in measure.arguments)
    name = "/".join([key, *suffixes])
    if not re.fullmatch(r"[\w.\- :/]+", name) or not key:
        problem = "MLflow accepts only letters, digits, spaces and the characters _ - . : /"
    elif posixpath.normpath(name) != name or name == "." or name.startswith(("..", "/")):
        problem = "MLflow accepts only names that are normalised relative paths"
    elif len(name) > _MAX_NAME_LENGTH:
        problem = f"MLflow accepts at most {_MAX_NAME_LENGTH} characters"
    elif is_builtin_column(key):
        problem = "it is the name of a built-in column"
    elif key.startswith(_RESERVED_PREFIXES):
        problem = f"the prefixes {', '.join(_RESERVED_PREFIXES)} are reserved for the built-in measures"
    else:
        return name
    raise InputError(f"The measure {measure} returned the invalid metric name {name!r}: {problem}.")


def _escape_text(text: str) -> str:
    """Replace each character that a segment of a metric name cannot have with its code point."""
    return re.sub(r"[^\w.-]", lambda match: f"_x{ord(match[0]):02x}_", text)
