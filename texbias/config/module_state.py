"""Keeps the driver's imported modules consistent with their files, which are what workers import."""

import ast
import importlib
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType, ModuleType

from texbias.config.user_source import SourceFile
from texbias.config.values import Scalar
from texbias.errors import InputError

_START_TIME_NS = time.time_ns()
_change_times: dict[str, list[int]] = {}  # of each component's files, when it was last checked
_unloaded_modules: list[ModuleType] = []  # to which `__main__` may still refer


def reload_if_edited(component_name: str, files: list[SourceFile]) -> bool:
    """If any of `files` changed, import their modules again, update `__main__`, and return True."""
    previous_times = _change_times.get(component_name)
    times = _change_times[component_name] = [file.path.stat().st_ctime_ns for file in files]
    is_edited = times != previous_times if previous_times else max(times, default=0) > _START_TIME_NS
    if is_edited:
        importlib.invalidate_caches()
        _unloaded_modules.extend(
            sys.modules.pop(str(file.module)) for file in files if file.module in sys.modules
        )
    while _unloaded_modules:
        module = _unloaded_modules[-1]
        try:
            _rebind_main(module)
        except Exception as error:
            if module.__name__ in (file.module for file in files):
                raise InputError(
                    f"Cannot import {module.__name__}: {type(error).__name__}: {error}"
                ) from None
        _unloaded_modules.pop()
    return is_edited


def _rebind_main(old_module: ModuleType) -> None:
    """Otherwise a notebook's `from mine import build` would keep the function from before the edit."""
    namespace, new_module = vars(sys.modules["__main__"]), importlib.import_module(old_module.__name__)
    for name, value in list(namespace.items()):
        attribute = value.__name__ if isinstance(value, type | FunctionType) else ""
        if value is old_module:
            namespace[name] = new_module
        elif attribute and vars(old_module).get(attribute) is value:
            namespace[name] = vars(new_module).get(attribute, value)


def check_constants(files: list[SourceFile]) -> None:
    """Raise `InputError` if other code has changed a literal constant that one of `files` defines."""
    files = [file for file in files if file.module]
    nodes = [node for file in files for node in ast.walk(ast.parse(file.path.read_bytes()))]
    names = [node for node in nodes if isinstance(node, ast.Name | ast.Attribute)]
    store_counts = Counter(_get_identifier(node) for node in names if isinstance(node.ctx, ast.Store))
    indexed = {
        node.value for node in nodes if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load)
    }
    # Any use of a container other than indexing may mutate it.
    mutable_names = {_get_identifier(n) for n in names if isinstance(n.ctx, ast.Load) and n not in indexed}
    for file in files:
        namespace = getattr(sys.modules.get(str(file.module)), "__dict__", {})
        for name, expected in _iterate_literals(file.code):
            is_constant = isinstance(expected, Scalar | tuple) or name not in mutable_names
            if (
                _is_flat(expected)
                and is_constant
                and store_counts[name] == 1
                and repr(namespace.get(name, expected)) != repr(expected)
            ):
                raise InputError(
                    f"{file.module}.{name} was changed at run time, but workers import {file.path}, "
                    f"where it is {expected!r}. Make it a keyword argument of the component."
                )


def _is_flat(literal: object) -> bool:
    items = list(literal.values()) if isinstance(literal, dict) else literal
    return not isinstance(items, list | tuple) or all(isinstance(item, Scalar) for item in items)


def _get_identifier(node: ast.Name | ast.Attribute) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr


def _iterate_literals(code: str) -> Iterator[tuple[str, object]]:
    for statement in ast.parse(code).body:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(
                ast.Name(name), value=ast.expr() as value
            ):
                with suppress(ValueError, TypeError):  # not a literal
                    if not isinstance(literal := ast.literal_eval(value), set):  # whose order varies
                        yield name, literal
