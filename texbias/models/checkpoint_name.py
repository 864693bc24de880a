"""Checkpoint names: FILE, or FILE:ENTRY for one of several state dicts in a file."""

from pathlib import Path


def parse_checkpoint_name(name: str) -> tuple[Path, str] | None:
    """Return the path and the entry (empty if `name` has none), or None if the file does not exist."""
    prefix, _, suffix = name.rpartition(":")
    for file, entry in ((name, ""), (prefix, suffix)):
        if (path := Path(file).expanduser()).is_file():
            return path, entry
    return None
