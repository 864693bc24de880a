"""Components that a worker cannot import: objects from `__main__`, a notebook cell or inside a function.

They are named `__main__:NAME`, hashed by value, and sent to workers with cloudpickle.
"""

import pickle
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from texbias.config.object_hash import ObjectHasher, is_importable
from texbias.errors import InputError

_PREFIX = "__main__:"


@dataclass(frozen=True)
class ObjectSnapshot:
    """An object as it was when a sweep was planned."""

    digest: str
    references: tuple[str, ...]  # the importable things that it uses, as `module:name` or `module:`
    pickled: bytes


_objects: dict[str, Any] = {}  # those that `__main__` does not hold under their name
_snapshots: dict[str, ObjectSnapshot] = {}


def is_object_name(name: str) -> bool:
    return name.startswith(_PREFIX)


def register_object(target: Any) -> str:
    """Return the component name of a function, class or other callable."""
    if not callable(target):
        raise InputError(
            f"A component must be module:name, a function or a class, not {type(target).__name__}."
        )
    attribute = getattr(target, "__name__", type(target).__name__)
    module_name = getattr(target, "__module__", "")
    is_top_level = getattr(sys.modules.get(module_name), attribute, None) is target
    if is_top_level and is_importable(target):
        return f"{module_name}:{attribute}"
    # Two closures or lambdas can share a name.
    name = _PREFIX + (
        attribute if is_top_level else f"{attribute.strip('<>')}_{ObjectHasher(target).digest[:8]}"
    )
    if is_top_level and module_name == "__main__":
        _objects.pop(name, None)  # so that a notebook's later definition is used
    else:
        _objects[name] = target
    return name


def get_object(name: str) -> Any:
    target = _objects.get(name, getattr(sys.modules["__main__"], name.removeprefix(_PREFIX), None))
    if target is None:
        raise InputError(
            f"{name} is not defined in this process. Run the script or cell that defines it first, or move "
            "it to a module and give it as module:name."
        )
    return target


def get_snapshot(name: str) -> ObjectSnapshot:
    if name not in _snapshots:
        import cloudpickle

        target = get_object(name)
        try:
            pickled, hasher = cloudpickle.dumps(target), ObjectHasher(target)
        except Exception as error:  # each type has its own way to refuse
            raise InputError(f"Cannot send {name} to the workers: {type(error).__name__}: {error}") from None
        _snapshots[name] = ObjectSnapshot(hasher.digest, tuple(sorted(hasher.references)), pickled)
    return _snapshots[name]


def discard_snapshot(name: str) -> None:
    _snapshots.pop(name, None)


def serialize_objects(names: Iterable[str]) -> bytes:
    """Serialize those of these components that a worker cannot import, for `register_objects`."""
    return pickle.dumps({name: get_snapshot(name) for name in names if is_object_name(name)})


def register_objects(content: bytes) -> None:
    """In a worker, define the components that its own driver serialized."""
    for name, snapshot in pickle.loads(content).items():
        if _snapshots.get(name) != snapshot:  # otherwise this process is the driver
            _snapshots[name], _objects[name] = snapshot, pickle.loads(snapshot.pickled)
