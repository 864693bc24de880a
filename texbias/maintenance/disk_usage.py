"""The sizes of the files in a storage and in a results directory."""

import os
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from texbias.io.paths import StoragePath
from texbias.tracking.artifact_checks import get_artifact_directory

KEY_PATTERN = re.compile(r"[0-9a-f]{20}|init-[0-9a-f]+")

# The size of each file by name.
type FileSizes = dict[str, int]


def list_file_sizes(directory: str | Path) -> FileSizes:
    """A subdirectory has the size of its content. Links are not followed. A missing directory is empty."""
    sizes = {}
    # A driver may remove a checkpoint meanwhile.
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(directory) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                sizes[entry.name] = sum(list_file_sizes(entry.path).values())
            else:
                sizes[entry.name] = entry.stat(follow_symlinks=False).st_size
    return sizes


def list_storage_sizes(root: StoragePath) -> dict[str, FileSizes]:
    """Return the files of each key. Entries that are not named like a key are not texbias's."""
    if isinstance(root, Path):
        keys = filter(KEY_PATTERN.fullmatch, os.listdir(root) if root.is_dir() else [])  # noqa: PTH208
        return {key: list_file_sizes(f"{root}/{key}") for key in keys}
    sizes: dict[str, FileSizes] = defaultdict(dict)
    for path, details in root.fs.find(root.path, detail=True).items():
        key, _, name = path.removeprefix(root.path).lstrip("/").partition("/")
        if KEY_PATTERN.fullmatch(key):
            sizes[key][name] = details["size"]
    return sizes


def count_artifact_bytes(uri: str) -> int:
    return sum(list_file_sizes(get_artifact_directory(uri)).values())
