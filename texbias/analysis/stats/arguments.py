"""The columns of a run table that hold components' arguments, such as `arch.width`."""

import pandas as pd

from texbias.config.fields import is_argument_field
from texbias.config.values import format_value

# The value in a run that does not have the argument. "none" is the value of an argument set to None.
UNSET_ARGUMENT = "(unset)"


def get_component_field(argument_field: str) -> str:
    """Return `init.arch` for `init.arch.width`."""
    return argument_field.rpartition(".")[0]


def list_argument_fields(runs: pd.DataFrame) -> list[str]:
    return [name for name in runs if is_argument_field(name)]


def fill_missing_arguments(runs: pd.DataFrame) -> pd.DataFrame:
    """Replace each missing argument with `UNSET_ARGUMENT`, because pandas ignores NaN when it groups."""
    return runs.assign(**{name: _fill_column(runs[name]) for name in list_argument_fields(runs)})


def _fill_column(column: pd.Series) -> pd.Series:
    values = column.astype(object).where(column.notna(), UNSET_ARGUMENT).tolist()
    types = set(map(type, values))
    if float in types and all(value.is_integer() for value in values if isinstance(value, float)):
        # A missing value makes pandas store integers as floats.
        values = [int(value) if isinstance(value, float) else value for value in values]
    if bool in types and types & {int, float}:
        # True equals 1 in Python, so the two would be one group.
        values = [format_value(value) if isinstance(value, bool) else value for value in values]
    return pd.Series(values, column.index)


def is_determined_by(values: pd.Series, keys: pd.Series) -> bool:
    """Return whether rows with equal `keys` always have equal `values`."""
    return bool(values.groupby(keys.astype(str)).nunique().max() == 1)


def drop_unset_arguments(values: pd.Series) -> pd.Series:
    """Return the values that are set, with a numeric dtype if all of them are numbers."""
    return values[values != UNSET_ARGUMENT].infer_objects()
