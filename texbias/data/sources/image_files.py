"""Lists the image files of a directory, and rejects unknown files that may be images."""

import os
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from PIL import Image

from texbias.errors import InputError
from texbias.io.files import list_visible_entries

# Pillow identifies these formats, but decodes them only through another program or not at all.
_UNDECODED_FORMATS = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}

# Lower-case suffixes, or the names of files that have no suffix.
_IGNORED_SUFFIXES = {
    *("txt", "md", "rst", "log", "html", "htm", "readme", "license", "licence", "copying", "notice"),
    *("csv", "tsv", "xls", "xlsx", "json", "jsonl", "xml", "yaml", "yml", "toml", "cfg", "xmp", "aae"),
    *("py", "pyc", "ipynb", "sh", "bat", "m", "makefile", "cache", "lock", "bak"),
    *("md5", "sha1", "sha256", "md5sums", "sha256sums"),
    *("db", "ini", "lnk", "url", "identifier", "icon\r"),  # written by Windows and macOS
}
# These can contain images, so they are ignored only if the directory also has an image or a subdirectory.
_CONTAINER_SUFFIXES = {
    *("zip", "tar", "tgz", "gz", "bz2", "xz", "zst", "7z", "rar"),
    *("pdf", "doc", "docx", "pptx"),
}


def iterate_image_files(directory: str | Path, recursive: bool = True, strict: bool = True) -> Iterator[str]:
    """Yield the image paths in name order. With `strict`, then raise for any file of unknown type."""
    suffixes, entries, other_files = get_image_suffixes(), list_visible_entries(directory), []
    for entry in entries:
        if entry.is_dir():
            yield from iterate_image_files(entry.path, strict=strict) if recursive else ()
        elif entry.name[entry.name.rfind(".") :].lower() in suffixes:
            yield entry.path
        elif strict:
            other_files.append(entry)
    if other_files:
        _reject_unknown_files(other_files, entries)


def list_subdirectories(directory: Path) -> list[Path]:
    return [Path(entry.path) for entry in list_visible_entries(directory) if entry.is_dir()]


@cache
def get_image_suffixes() -> frozenset[str]:
    formats = Image.registered_extensions()
    readable = {*Image.OPEN, "MPO"} - _UNDECODED_FORMATS  # the JPEG plugin opens MPO files
    return frozenset(suffix for suffix, name in formats.items() if name in readable)


def _reject_unknown_files(
    other_files: Sequence[os.DirEntry[str]], entries: Sequence[os.DirEntry[str]]
) -> None:
    """`other_files` are the `entries` of one directory that are neither images nor subdirectories."""
    ignored = _IGNORED_SUFFIXES
    if len(other_files) < len(entries):
        ignored = ignored | _CONTAINER_SUFFIXES
    if unknown := [entry for entry in other_files if entry.name.rpartition(".")[2].lower() not in ignored]:
        # A sidecar is named after its image, as a.npy and a.jpg.part are after a.jpg.
        image_names = {entry.name for entry in set(entries) - set(other_files) if not entry.is_dir()}
        image_names |= {Path(name).stem for name in image_names}
        unknown = [entry for entry in unknown if Path(entry.name.rstrip("~")).stem not in image_names]
    if unknown:
        count_note = f" (and {len(unknown) - 1:,} more in its directory)" if len(unknown) > 1 else ""
        raise InputError(
            f"{unknown[0].path}{count_note} does not have the suffix of an image format that Pillow "
            "reads. Convert it to PNG, extract it or correct its suffix. If it contains no image, move it, "
            "or prefix its name with a dot."
        )
