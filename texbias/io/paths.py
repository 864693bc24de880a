"""Storage paths: a local directory, or a URI such as s3://bucket/directory."""

import os
import re
from contextlib import suppress
from pathlib import Path

from upath import UPath

from texbias.errors import InputError

StoragePath = Path | UPath


def get_default_output_directory() -> Path:
    return Path(os.environ.get("TEXBIAS_OUT") or "results").expanduser()


def resolve_output_directory(out: str | Path | None) -> Path:
    """`out` with `~` expanded, or the default if it is None."""
    return get_default_output_directory() if out is None else Path(out).expanduser()


def is_remote_uri(text: str) -> bool:
    return bool(re.match(r"\w+://", text)) and not text.startswith("file://")


def parse_storage_path(location: str | StoragePath) -> StoragePath:
    text = str(location)
    if not is_remote_uri(text):
        return Path(text.removeprefix("file://")).expanduser()
    try:
        remote = UPath(text, use_listings_cache=False)
        remote.fs  # noqa: B018 - imports the protocol's library
    except (ImportError, ValueError) as error:
        raise InputError(
            f"Cannot use {text}: {error}. texbias's `cloud` extra has s3:// and gs://."
        ) from None
    return remote


# UPath's `glob` and `unlink` interpret [, * and ? anywhere in a URI as a pattern. These functions do not.


def list_directory(directory: StoragePath) -> list[StoragePath]:
    """The entries of `directory`, or none if it does not exist."""
    try:
        return list(directory.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def remove_file(path: StoragePath) -> None:
    """Remove `path` if it exists."""
    with suppress(FileNotFoundError):
        if isinstance(path, Path):
            path.unlink()
        else:
            path.fs.rm_file(path.path)
