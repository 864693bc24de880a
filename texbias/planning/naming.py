"""Run names, which list a run's value on each axis."""

from texbias.config.fields import FIELDS, PARENT_PREFIX
from texbias.config.grid import Grid
from texbias.config.recipe import is_inherited_field
from texbias.config.values import format_value
from texbias.planning.jobs import Job

_ALWAYS_NAMED_FIELDS = tuple(name for name, spec in FIELDS.items() if spec.is_always_named)


def list_naming_fields(grid: Grid) -> list[str]:
    names, ranges = [], grid.ranges
    for name, values in grid.axes.items():
        if len(values) > 1 or name in _ALWAYS_NAMED_FIELDS or name in ranges:
            fields, distinct_count = [name], len({value[name] for value in values})
            # Add the other fields that distinguish values with an equal `name` field.
            for field in dict.fromkeys(field for value in values for field in value):
                count = len({tuple(map(value.get, (*fields, field))) for value in values})
                if count > distinct_count:
                    fields, distinct_count = [*fields, field], count
            names += fields
    return names


def format_run_name(job: Job, fields: list[str]) -> str:
    params = job.recipe.to_params()
    if not job.is_in_grid:
        inherited = [
            name for name in fields if is_inherited_field(name) and PARENT_PREFIX + name not in fields
        ]
        fields = inherited + [
            name.removeprefix(PARENT_PREFIX) for name in fields if name.startswith(PARENT_PREFIX)
        ]
    assignments = (f"{field}={format_value(params[field])}" for field in fields if field in params)
    name = " ".join(assignments) or job.recipe.arch
    return (name if job.is_in_grid else f"parent {name}")[:250]
