"""Components: architectures, augmentations, optimisers, objectives, measures and layouts."""

import ast
import functools
import hashlib
import importlib
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self

from texbias.config import objects
from texbias.config.module_state import check_constants, reload_if_edited
from texbias.config.user_source import add_working_directory_to_path, find_source_files, is_user_component
from texbias.config.values import Scalar, format_value, parse_argument
from texbias.errors import InputError

_SCALAR_TYPES = {scalar_type.__name__: scalar_type for scalar_type in (bool, int, float, str)}


@dataclass(frozen=True, init=False)
class Component:
    """`target` is a built-in name, "module:name", or the function or class itself."""

    name: str
    arguments: tuple[tuple[str, Scalar], ...]

    def __init__(self, target: Any, /, **arguments: Any) -> None:
        if isinstance(target, Component):
            target, arguments = target.name, dict(target.arguments) | arguments
        elif isinstance(target, functools.partial) and not target.args:
            target, arguments = target.func, target.keywords | arguments
        name = target if isinstance(target, str) else objects.register_object(target)
        for key, value in arguments.items():
            try:
                arguments[key] = parse_argument(value)
            except ValueError as error:
                raise InputError(f"The argument {key}={value} of {name} is not possible: {error}") from None
        vars(self).update(name=name, arguments=tuple(sorted(arguments.items())))

    @classmethod
    def parse(cls, text: Any) -> Self:
        """Parse `name` or `name(a=1,b=text)`. Anything but text is passed to the constructor."""
        if not isinstance(text, str) or "(" not in text:
            return cls(text.strip() if isinstance(text, str) else text)
        name, _, arguments = text.strip().partition("(")
        try:
            call = ast.parse(f"f({arguments}", mode="eval").body
            if not isinstance(call, ast.Call) or call.args or not isinstance(call.func, ast.Name):
                raise ValueError
            pairs = {
                str(each.arg): each.value.id
                if isinstance(each.value, ast.Name)
                else ast.literal_eval(each.value)
                for each in call.keywords
            }
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise InputError(f"{text!r} must be module:name, or module:name(size=3,mode='fast').") from None
        return cls(name.strip(), **pairs)

    @classmethod
    def from_fields(cls, field: str, name: str, arguments: Iterable[tuple[str, Any]]) -> Self:
        """Select `field`'s own from `arguments`, which are pairs such as ("arch.width", 2)."""
        prefix = f"{field}."
        return cls(
            name, **{key.removeprefix(prefix): value for key, value in arguments if key.startswith(prefix)}
        )

    def __str__(self) -> str:
        """Text for `parse`. It has no space, even in an argument, so a list of them can be split."""
        arguments = ",".join(f"{key}={value!r}" for key, value in self.arguments).replace(" ", r"\x20")
        return f"{self.name}({arguments})" if arguments else self.name

    @property
    def is_user_defined(self) -> bool:
        return is_user_component(self.name)

    @property
    def is_class(self) -> bool:
        return isinstance(import_component(self.name), type)

    def get_parameters(self) -> dict[str, inspect.Parameter]:
        return dict(_get_signature(import_component(self.name)).parameters)

    def bind(self, kind: str, *positional_names: str) -> Callable[..., Any]:
        """Import the component and apply its arguments. It must accept `positional_names` before them."""
        target = import_component(self.name)
        signature, arguments = _get_signature(target), dict(self.arguments)
        try:
            signature.bind(*positional_names, **arguments)
        except TypeError as error:
            expected = ", ".join([*positional_names, *(f"{key}={value!r}" for key, value in self.arguments)])
            raise InputError(
                f"The {kind} {self.name} must accept the call ({expected}), "
                f"and its signature is {signature}: {error}."
            ) from None
        for key, value in self.arguments:
            if parameter := signature.parameters.get(key):
                arguments[key] = self._convert_argument(kind, parameter, value)
        return functools.partial(target, **arguments)

    def _convert_argument(self, kind: str, parameter: inspect.Parameter, value: Scalar) -> Scalar:
        annotated_type = _SCALAR_TYPES.get(
            getattr(parameter.annotation, "__name__", str(parameter.annotation))
        )
        expected_type = annotated_type or type(parameter.default)
        if value is None:  # as in reduction=none
            takes_text = annotated_type is str or (
                expected_type is str and parameter.annotation is parameter.empty
            )
            return "none" if takes_text else None
        if expected_type is str:
            return format_value(value)
        if type(value) is int and (expected_type is float or (expected_type is bool and value in (0, 1))):
            return expected_type(value)
        if not isinstance(value, expected_type) and (
            annotated_type or (isinstance(value, str) and expected_type is bool)
        ):
            raise InputError(
                f"The {kind} {self.name} takes {parameter.name} as {expected_type.__name__}, "
                f"and got {value!r}."
            )
        return value


def _get_signature(target: Any) -> inspect.Signature:
    try:
        return inspect.signature(target)
    except (NameError, ValueError):  # an annotation names an undefined type, or the function is compiled
        return inspect.signature(lambda *arguments, **keywords: None)


def import_component(name: str) -> Any:
    module, _, attribute = name.partition(":")
    add_working_directory_to_path()
    try:
        target = (
            objects.get_object(name)
            if objects.is_object_name(name)
            else getattr(importlib.import_module(module), attribute)
        )
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"Cannot import {name}: {type(error).__name__}: {error}") from None
    if not callable(target):
        raise InputError(f"{name} must be a function or a class, and is of type {type(target).__name__}.")
    return target


def compute_code_fingerprint(name: str) -> str:
    """Hash the user's code that a component depends on. Built-in components have the fingerprint "".

    Comments, layout, paths, a sweep's axes and unused definitions in the component's own file do not affect
    it. For a component that depends on no other file, only the selected statements are hashed.
    """
    if not is_user_component(name):
        return ""
    import_component(name)  # the module may extend `sys.path`
    files, digest = find_source_files(name), hashlib.sha256()
    if objects.is_object_name(name):
        digest.update(objects.get_snapshot(name).digest.encode())
    for file in files:
        content = file.code.encode() if file.module else file.path.read_bytes()
        if content and file is not files[0]:
            digest.update(f"\0{file.relative_path.as_posix()}\0".encode())
        digest.update(content)
    return digest.hexdigest()[:16]


def unload_edited_modules(name: str) -> None:
    """Make the next use of a component see its current code, which a notebook may have changed."""
    if not is_user_component(name):
        return
    objects.discard_snapshot(name)
    if reload_if_edited(name, files := find_source_files(name)):
        objects.discard_snapshot(name)
        files = find_source_files(name)
    check_constants(files)
