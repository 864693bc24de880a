"""Calls a user's layout function, and validates the rows that it returns."""

import os
import reprlib
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from texbias.config.components import Component, unload_edited_modules
from texbias.errors import InputError

AUTO_LAYOUT = Component("auto")  # detects a built-in layout

format_repr = reprlib.Repr(maxstring=200, maxother=100).repr


class UserLayout:
    """A layout applied to `path`. `kind` is its name in error messages, such as "stimulus layout"."""

    def __init__(self, component: Component, kind: str, path: Path) -> None:
        self.component, self._kind, self.path = component, kind, path
        if not component.is_user_defined:
            raise self.create_error("is unknown. Expected module:name, or auto without arguments")
        if not path.exists():
            raise self.create_error(f"cannot read {path}, which does not exist")
        self._root = str((path if path.is_dir() else path.parent).absolute())

    def create_error(self, problem: str) -> InputError:
        return InputError(f"The {self._kind} {self.component} {problem}.")

    @contextmanager
    def convert_exceptions(self) -> Iterator[None]:
        """Raise an exception from the user's code as an `InputError` with the line that caused it."""
        try:
            yield
        except (Exception, SystemExit) as error:
            package_directory = f"{Path(__file__).parents[2]}{os.sep}"
            frames = traceback.extract_tb(error.__traceback__)
            frame = next(
                (frame for frame in frames if not frame.filename.startswith(package_directory)), None
            )
            location = f" at {Path(frame.filename).name}, line {frame.lineno}" if frame else ""
            cause = str(error).removesuffix(".") or "no message"
            raise self.create_error(f"raised {type(error).__name__}{location}: {cause}") from None

    def call_function(self) -> Any:
        unload_edited_modules(self.component.name)
        function = self.component.bind(self._kind, "path")
        with self.convert_exceptions():
            return function(self.path.absolute())

    def read_rows(self, result: object, *formats: tuple[str, ...]) -> list[Sequence[Any]]:
        """Return the rows of `result`. All must have the columns of the same one of `formats`."""
        expected = " or ".join(f"({', '.join(columns)})" for columns in formats)
        if not isinstance(result, Iterable) or isinstance(result, str | bytes | Mapping):
            raise self.create_error(
                f"returned {format_repr(result)}. Expected an iterable of {expected} rows"
            )
        with self.convert_exceptions():
            rows = list(result)
        if not rows:
            raise self.create_error(f"returned no rows for {self.path}. Expected {expected} rows")
        lengths = set(map(len, formats))
        for row in rows:
            is_sequence = isinstance(row, tuple | list) or (isinstance(row, np.ndarray) and row.ndim == 1)
            if not is_sequence or len(row) not in lengths:
                raise self.create_row_error(row, f"Expected {expected}")
            if len(row) != len(rows[0]):
                raise self.create_row_error(row, f"Expected {len(rows[0])} values, as in the first row")
        return rows

    def create_row_error(self, row: object, problem: str) -> InputError:
        return self.create_error(f"returned the row {format_repr(row)}. {problem}")

    def resolve_file(self, row: Sequence[Any], must_exist: bool = True) -> str:
        """Return the absolute path of the file in the first column of `row`."""
        if not isinstance(row[0], str | os.PathLike):
            raise self.create_row_error(row, "Expected a path as its first value")
        # `os.path` is several times faster than `Path`, and ImageNet has over a million rows.
        file = os.path.join(self._root, os.fsdecode(row[0]))  # noqa: PTH118
        # `normpath` does not follow symbolic links, so it would change the meaning of "..".
        file = os.path.realpath(file) if f"{os.sep}..{os.sep}" in file else os.path.normpath(file)
        if must_exist and not os.path.isfile(file):  # noqa: PTH113
            raise self.create_row_error(row, f"Expected a file at {file}")
        return file

    def parse_label(self, row: Sequence[Any], index: int, column: str) -> str:
        """Return `row[index]` as text. Integers are accepted, but not the NaN or None of an empty cell."""
        value = row[index]
        if isinstance(value, str | int | np.integer) and (text := str(value).strip()) and text.isprintable():
            return text
        raise self.create_row_error(row, f"Expected a non-empty, printable string or an integer as {column}")
