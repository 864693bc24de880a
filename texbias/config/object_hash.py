"""Hashes a Python object by value, for code that has no source file."""

import dis
import hashlib
import pickle
import sys
import types
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from texbias.config.module_search import is_user_module

_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")

# Entries of a class that Python derives, caches or uses only for documentation.
_IGNORED_CLASS_ENTRIES = {
    *("__dict__", "__weakref__", "__module__", "__doc__", "__firstlineno__", "__slotnames__", "_abc_impl"),
    *("__annotate_func__", "__annotations__", "__annotations_cache__", "__dataclass_fields__"),
    "__dataclass_params__",
}


def is_importable(target: Any) -> bool:
    """Whether another process can import this function or class by its name."""
    module_name = getattr(target, "__module__", None) or ""
    found: Any = sys.modules.get(module_name)
    if module_name == "__main__" or getattr(found, "__spec__", None) is None:
        return False
    for attribute in getattr(target, "__qualname__", "").split("."):
        found = getattr(found, attribute, None)
    return found is target


class ObjectHasher:
    """Hashes bytecode, defaults, closures and the current values of the globals that the code reads.

    Comments, line numbers and file names do not affect `digest`, so executing a cell again keeps it.
    Importable functions, classes and modules are hashed by name, and listed in `references`.
    """

    def __init__(self, target: Any) -> None:
        self.references: set[str] = set()
        self._ancestors: list[int] = []
        self._digests: dict[int, tuple[Any, str]] = {}  # holds each value, so that its id is not reused
        self.digest = self._hash(target)

    def _hash(self, value: Any) -> str:
        if type(value) in (type(None), bool, int, float, complex, str):
            return repr(value)
        if id(value) in self._ancestors:
            return f"ancestor {self._ancestors[::-1].index(id(value))}"
        if id(value) not in self._digests:
            self._ancestors.append(id(value))
            content = (
                value
                if isinstance(value, bytes)
                else repr(list(map(self._hash, self._split(value)))).encode()
            )
            self._digests[self._ancestors.pop()] = value, hashlib.sha256(content).hexdigest()
        return self._digests[id(value)][1]

    def _split(self, value: Any) -> list[Any]:
        """Return the values that determine `value`."""
        if isinstance(value, types.ModuleType):
            self.references.add(f"{value.__name__}:")
            return [value.__name__]
        if isinstance(value, type | types.FunctionType) and is_importable(value):
            self.references.add(f"{value.__module__}:{value.__qualname__.partition('.')[0]}")
            return [value.__module__, value.__qualname__]
        if isinstance(value, types.FunctionType):
            return self._split_function(value)
        if isinstance(value, types.CodeType):
            return [
                value.co_code,
                value.co_consts,
                value.co_names,
                value.co_varnames,
                value.co_exceptiontable,
            ]
        if isinstance(value, type):
            entries = {
                name: entry for name, entry in vars(value).items() if name not in _IGNORED_CLASS_ENTRIES
            }
            return [value.__name__, *([] if value.__module__ == "builtins" else [value.__bases__, entries])]
        if isinstance(value, staticmethod | classmethod):
            return [type(value).__name__, value.__func__]
        if isinstance(value, property):
            return [value.fget, value.fset]
        if type(value) in (set, frozenset):
            return ["set", *sorted(map(self._hash, value))]
        if type(value) in (list, tuple, dict, types.MappingProxyType):
            return [type(value).__name__, *(value.items() if hasattr(value, "items") else value)]
        if (torch := sys.modules.get("torch")) and isinstance(
            value, torch.Tensor
        ):  # its pickle has an address
            data = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
            return [str(value.dtype), tuple(value.shape), data]
        if wrapped := getattr(value, "__dict__", {}).get("__wrapped__"):  # as by functools.cache
            return [wrapped]
        return self._split_reduced(value)

    def _split_function(self, function: types.FunctionType) -> list[Any]:
        instructions = list(_iterate_instructions(function.__code__))
        names = sorted({each.argval for each in instructions if each.opname in _GLOBAL_LOADS} - {"__name__"})
        cells = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # not assigned yet
                cells.append(cell.cell_contents)
        used_globals = {name: function.__globals__[name] for name in names if name in function.__globals__}
        # The function may import modules itself, or reach submodules as attributes.
        modules = [each.argval for each in instructions if each.opname == "IMPORT_NAME" and each.argval]
        modules += [
            each.__name__ for each in (*cells, *used_globals.values()) if isinstance(each, types.ModuleType)
        ]
        attributes = {each.argval for each in instructions if each.opname in ("LOAD_ATTR", "IMPORT_FROM")}
        while modules:
            self.references.add(f"{(module := modules.pop())}:")
            if is_user_module(module):
                modules += filter(is_user_module, (f"{module}.{name}" for name in attributes))
        return [function.__code__, function.__defaults__, function.__kwdefaults__, cells, used_globals]

    def _split_reduced(self, value: Any) -> list[Any]:
        try:
            reduced = value.__reduce_ex__(4)
        except (TypeError, pickle.PicklingError):  # such as a lock or a stream, which holds no setting
            return [type(value).__name__]
        if isinstance(reduced, str):
            return [getattr(value, "__module__", None), reduced]
        return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _iterate_instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _iterate_instructions(constant)
