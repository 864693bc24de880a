"""Serialization of tensor files, and detection of damage to them."""

import io
import zipfile
from collections.abc import Container
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from texbias.errors import InputError
from texbias.io.paths import StoragePath

FileStatus = Literal["intact", "missing", "damaged"]

# An empty marker file records a failed `read_verified_bytes`, because planning does not read whole files.
DAMAGE_MARKER_SUFFIX = ".damaged"


class DamagedFileError(InputError):
    def __init__(self, path: StoragePath) -> None:
        super().__init__(path)
        self.path = path

    def __str__(self) -> str:
        return f"{self.path} is damaged. Repeat its sweep's command to replace it."


class _ArrayFile:
    """A write-only `BytesIO` that releases the GIL while it copies, so that another thread can train."""

    def __init__(self) -> None:
        import numpy as np

        self.array, self.size = np.empty(0, np.uint8), 0

    def write(self, data: bytes) -> None:
        import numpy as np

        start, self.size = self.size, self.size + len(data)
        if self.size > len(self.array):
            written, self.array = self.array[:start], np.empty(2 * self.size, np.uint8)
            self.array[:start] = written
        self.array[start : self.size] = np.frombuffer(data, np.uint8)

    def flush(self) -> None:
        """`torch.save` requires this method."""


def serialize_to_buffer(value: object) -> memoryview:
    import torch

    file: Any = _ArrayFile()
    torch.save(value, file)
    return file.array[: file.size].data


def serialize_tensors(value: object) -> bytes:
    return bytes(serialize_to_buffer(value))


def deserialize_tensors(content: bytes) -> Any:
    import torch

    return torch.load(io.BytesIO(content), weights_only=True)


def is_intact_archive(content: bytes) -> bool:
    """`torch.save` writes a ZIP archive, whose checksums `torch.load` does not verify."""
    try:
        return zipfile.ZipFile(io.BytesIO(content)).testzip() is None
    except Exception:  # a damaged header raises many types
        return False


def read_verified_bytes(path: StoragePath) -> bytes:
    """Return the content of `path`. If it is damaged, write a marker for `get_file_status` and raise."""
    if not is_intact_archive(content := path.read_bytes()):
        with suppress(OSError):  # the storage may be read-only
            get_damage_marker(path).write_bytes(b"")
        raise DamagedFileError(path)
    return content


def get_damage_marker(path: StoragePath) -> StoragePath:
    return path.with_name(path.name + DAMAGE_MARKER_SUFFIX)


def get_file_status(path: StoragePath, listing: Container[str] | None = None) -> FileStatus:
    """Read only the end of a local file, which detects truncation and zero-filling.

    In an object store, only check for existence. A `listing` of the object paths avoids those requests.
    """
    if not isinstance(path, Path):
        if listing is None:
            listing = {file.path for file in (path, get_damage_marker(path)) if file.exists()}  # type: ignore[union-attr]
        if path.path not in listing:
            return "missing"
        return "damaged" if path.path + DAMAGE_MARKER_SUFFIX in listing else "intact"
    if not path.exists() or is_latest_weights_link(path):
        return "missing"
    return "intact" if zipfile.is_zipfile(path) and not get_damage_marker(path).exists() else "damaged"


def is_latest_weights_link(path: StoragePath) -> bool:
    """Whether `path` is the symlink to a key's latest weights. Before 0.4.0, it was a regular file."""
    return isinstance(path, Path) and path.is_symlink() and path.readlink().name.startswith("weights-")
