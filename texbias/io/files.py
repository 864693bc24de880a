"""Atomic writes, disk space checks and file names."""

import errno
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from texbias.errors import InputError

_METADATA_DIRECTORIES = ("__MACOSX", "@eaDir")


@contextmanager
def stage_atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and rename it to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as temporary_directory:
        temporary_path = Path(temporary_directory, path.name)
        yield temporary_path
        temporary_path.replace(path)


def populate_directory_once(directory: Path, populate: Callable[[], object]) -> Path:
    """If `directory` is empty, call `populate` under a file lock. `populate` must write atomically."""
    from filelock import FileLock

    if not any(directory.glob("*")):
        with FileLock(lock_path := directory.with_name(f".{directory.name}.lock")):
            try:
                if not any(directory.glob("*")):
                    populate()
            finally:
                lock_path.unlink(missing_ok=True)
    return directory


def format_bytes(size: float) -> str:
    if 0 < size < 1e6:
        return f"{size / 1e3:.0f} kB"
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


def require_disk_space(path: Path, size: float, operation: str) -> None:
    resolved = path.resolve()  # it may be a mount point, or a link to one
    existing_path = next(parent for parent in (resolved, *resolved.parents) if parent.exists())
    free_bytes = shutil.disk_usage(existing_path).free
    if size > free_bytes:
        raise InputError(
            f"{operation} needs about {format_bytes(size)} at {path}, and {format_bytes(free_bytes)} is free."
        )


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def require_empty_directory(directory: Path) -> None:
    if directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise InputError(f"{directory} already exists. Remove it, or choose another path.")


def sanitize_file_name(text: str) -> str:
    """Convert `text` to one safe path component. Distinct inputs give distinct names."""
    if re.fullmatch(r"\w[\w.-]{0,79}", text, re.ASCII):
        return text
    prefix = re.sub(r"\W+", "_", text, flags=re.ASCII).strip("_")[:60]
    return f"{prefix}_{hashlib.sha256(text.encode()).hexdigest()[:8]}"


def list_visible_entries(directory: str | Path) -> list[os.DirEntry[str]]:
    """Sorted by name, without hidden files and the metadata directories of file managers and archivers."""
    with os.scandir(directory) as entries:
        visible = [e for e in entries if not e.name.startswith(".") and e.name not in _METADATA_DIRECTORIES]
    return sorted(visible, key=lambda entry: entry.name)
