"""The output directory of a command that generates images, and can resume after an interruption."""

import json
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from PIL import Image

from texbias.errors import InputError
from texbias.io.files import list_visible_entries, stage_atomic_write
from texbias.io.markers import MARKER_FORMAT_VERSION, MarkerFile


def require_same_settings(path: Path, stored: Mapping[str, object], current: Mapping[str, object]) -> None:
    changes = "; ".join(
        f"{name} was {stored.get(name)}, not {value}"
        for name, value in current.items()
        if stored.get(name) != value
    )
    if changes:
        raise InputError(
            f"{path} was generated with other settings: {changes}. Remove it, or choose another output."
        )


class OutputDirectory:
    """Files are written atomically, so a resumed command can skip every file that exists."""

    def __init__(
        self, root: Path, marker: MarkerFile, settings: dict[str, Any], input_directories: list[Path]
    ) -> None:
        self.root, self._marker_path, self._settings = root, root / marker.filename, settings
        self._command, self._temporary_directory = marker.command, root / ".partial-images"
        for directory in input_directories:
            if root.resolve().is_relative_to(directory.resolve()):
                raise InputError(f"The output {root} is inside the input {directory}. Choose another path.")
        self.is_complete = self._validate_existing_output()

    def _validate_existing_output(self) -> bool:
        """Raise InputError unless `root` is empty or has these settings. Return whether it is complete."""
        if not self._marker_path.is_file():
            if self.root.exists() and (not self.root.is_dir() or list_visible_entries(self.root)):
                raise InputError(
                    f"{self.root} already exists, and has no {self._marker_path.name}. "
                    "Choose a new or empty directory."
                )
            return False
        try:
            content = json.loads(self._marker_path.read_bytes())
            stored, complete = {**content["settings"], "format": content["format"]}, content["complete"]
        except (ValueError, KeyError, TypeError):
            raise InputError(
                f"{self._marker_path} is damaged, or was not written by texbias. Choose another output."
            ) from None
        require_same_settings(self.root, stored, {**self._settings, "format": MARKER_FORMAT_VERSION})
        return complete is True

    def has_file(self, file: str) -> bool:
        return (self.root / file).is_file()

    @contextmanager
    def lock_for_writing(self) -> Iterator[None]:
        """The marker file records the directory as incomplete until the block succeeds."""
        try:
            lock = FileLock(self.root / ".lock").acquire(timeout=0)
        except Timeout:
            raise InputError(f"Another `{self._command}` is writing to {self.root}.") from None
        with lock:
            self._validate_existing_output()  # another process may have written to it since `__init__`
            self._write_marker(complete=False)
            for stale_directory in self.root.glob(".partial-*"):
                shutil.rmtree(stale_directory)
            self._temporary_directory.mkdir()
            yield
            self._temporary_directory.rmdir()
            self._write_marker(complete=True)

    def _write_marker(self, complete: bool) -> None:
        with stage_atomic_write(self._marker_path) as temporary_path:
            content = {"format": MARKER_FORMAT_VERSION, "complete": complete, "settings": self._settings}
            temporary_path.write_text(json.dumps(content, indent=2) + "\n")

    def write_file(self, file: str, content: np.ndarray | bytes | str) -> None:
        """Write an array as a PNG, or bytes as they are. A string is the path of a file to copy."""
        # `stage_atomic_write` could leave temporary files in any of thousands of subdirectories.
        temporary_path, path = self._temporary_directory / uuid.uuid4().hex, self.root / file
        if isinstance(content, str):
            shutil.copyfile(content, temporary_path)
        elif isinstance(content, bytes):
            temporary_path.write_bytes(content)
        else:
            Image.fromarray(content).save(temporary_path, "PNG", compress_level=1)
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.replace(path)
