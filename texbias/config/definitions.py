"""Loading a sweep from a built-in name, a Python file or a YAML file."""

import pkgutil
import runpy
import sys
from pathlib import Path
from typing import Any

import texbias_sweeps
import yaml

from texbias.config.fields import check_field_name, strip_parent_prefix
from texbias.config.grid import Grid
from texbias.config.recipe import Recipe
from texbias.errors import InputError, suggest_names
from texbias.io.yaml_file import load_yaml

_SECTIONS = ("base", "axes", "demo")


def load_sweep(target: str) -> tuple[Grid, Path]:
    """Return the sweep and the path of its file."""
    path = Path(target).expanduser()
    if not path.is_file():
        sweep_names = [module.name for module in pkgutil.iter_modules(texbias_sweeps.__path__)]
        if target not in sweep_names:
            raise InputError(
                f"{target} is neither a sweep file nor a built-in sweep.{suggest_names(target, sweep_names)}"
            )
        path = Path(texbias_sweeps.__path__[0], f"{target}.py")
    return (_load_python_sweep(path) if path.suffix == ".py" else _load_yaml_sweep(path)), path


def _load_python_sweep(path: Path) -> Grid:
    sys.path.insert(0, str(path.resolve().parent))  # as `python FILE` would
    grids = [value for value in runpy.run_path(str(path)).values() if isinstance(value, Grid)]
    if len(grids) != 1:
        raise InputError(f"{path} must declare one Sweep at its top level, but has {len(grids)}.")
    return grids[0]


class _StringLoader(yaml.CBaseLoader):
    """Leaves every scalar as a string for its field to parse. In YAML 1.1, 1e-3 is a string and 010 is 8."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen_keys = set()
        for key, _ in node.value:
            if str(key.value) in seen_keys:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen_keys.add(str(key.value))
        return super().construct_mapping(node, deep)


def _load_yaml_sweep(path: Path) -> Grid:
    sections = load_yaml(path, _StringLoader)
    try:
        if not isinstance(sections, dict):
            raise InputError(f"expected a mapping with any of the sections {', '.join(_SECTIONS)}.")
        for name, section in sections.items():
            if name not in _SECTIONS:
                raise InputError(f"unknown section {name!r}.{suggest_names(name, _SECTIONS)}")
            if section and not isinstance(section, dict):
                raise InputError(f"{name} must be a mapping, with `field: value` on each line.")
        base, axes, demo = (sections.get(name) or {} for name in _SECTIONS)
        for field, value in base.items():
            check_field_name(field)
            is_parent = strip_parent_prefix(field) == "init" and isinstance(value, dict)
            if not isinstance(value, str) and not is_parent:
                raise InputError(f"base gives {field} several values. Move it to axes.")
        return Grid(Recipe(**base), axes, demo)
    except InputError as error:
        raise InputError(f"{path}: {' '.join(str(error).split())}") from None
