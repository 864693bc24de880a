"""The user's components that a sweep and its options name. Listing them imports no torch."""

from texbias.config.components import Component
from texbias.config.fields import to_list
from texbias.config.grid import Grid
from texbias.config.measures import list_user_measure_names, parse_measure
from texbias.config.options import Options


def list_component_names(grid: Grid, options: Options) -> list[str]:
    """Return the names of the user's components in the recipes, the measures and the stimulus layout."""
    measure_specs = [*grid.measures, *map(parse_measure, to_list(options.measures))]
    names = {*grid.list_user_components(), *list_user_measure_names(measure_specs)}
    if options.stimulus_layout and (layout := Component.parse(options.stimulus_layout)).is_user_defined:
        names.add(layout.name)
    return sorted(names)
