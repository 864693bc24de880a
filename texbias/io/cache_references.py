"""The record of which decoded images in the cache each sweep has used."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from texbias.io.files import sanitize_file_name

# The cache's other entries are small.
_IMAGE_ENTRY_PATTERN = re.compile(r"[0-9a-f]{16}\.(pixels|npy|checksum|pack)|\.partial-\w+")


def get_reference_path(cache_directory: Path, sweep: str) -> Path:
    return cache_directory / "sweeps" / f"{sanitize_file_name(sweep)}.txt"


def _read_references(path: Path) -> set[str]:
    with suppress(FileNotFoundError):
        return set(path.read_text("utf-8", "replace").split())
    return set()


def add_references(cache_directory: Path, sweep: str, image_paths: Iterable[Path]) -> None:
    """A pack's files are in a directory with the fingerprint's name, and a pixel file has it as its stem."""
    path = get_reference_path(cache_directory, sweep)
    fingerprints = {(image.parent if image.suffix == ".beton" else image).stem for image in image_paths}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(sorted(fingerprints | _read_references(path))), "utf-8")


def list_unreferenced_entries(
    cache_directory: Path, names: Iterable[str], sweeps: Iterable[str]
) -> list[str]:
    paths = (get_reference_path(cache_directory, sweep) for sweep in sweeps)
    fingerprints = set[str]().union(*map(_read_references, paths))
    return [name for name in names if _IMAGE_ENTRY_PATTERN.fullmatch(name) and name[:16] not in fingerprints]
