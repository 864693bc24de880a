"""Finds the archives of each split in a directory, and checks that they form one complete series."""

import filecmp
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from texbias.data.sources.image_directory import VAL_SPLIT_NAMES
from texbias.data.sources.source import Split
from texbias.data.sources.synsets import SYNSET_PATTERN
from texbias.errors import InputError
from texbias.io.digests import compute_digest
from texbias.io.files import list_visible_entries

_SHARD_PATTERN = re.compile(r".*\.(tar|parquet|beton|ffcv|tgz|tar\.(gz|bz2|xz|zst))", re.IGNORECASE)

# ImageNet's other downloads, which have the name of a split: Task 3's dogs, test images and bounding boxes.
_IGNORED_PATTERN = re.compile(r"ILSVRC2012_(img_train_t3|img_test|bbox|devkit)")

# Such as train-000012, and Hugging Face's train-00012-of-00294 with an optional hash.
_NUMBER_PATTERN = re.compile(r"(.*?)(\d+)(?:-of-(\d+))?(?:-[0-9a-f]{16})?")


def find_shard_files(path: Path) -> dict[Split, list[Path]]:
    """A word in an archive's name, or in its directory's, is its split. A single file defaults to val."""
    if path.is_file():
        is_shard = _SHARD_PATTERN.fullmatch(path.name)
        return {"train" if _get_split_name(path) == "train" else "val": [path.absolute()]} if is_shard else {}
    files_by_name = defaultdict(list)
    for file in _iterate_archives(path.absolute(), max_depth=2):
        files_by_name[_get_split_name(file)].append(file)
    val_name = next((name for name in VAL_SPLIT_NAMES if name in files_by_name), "val")
    names: dict[Split, str] = {"train": "train", "val": val_name}
    return {split: files_by_name[name] for split, name in names.items() if name in files_by_name}


def _iterate_archives(directory: Path, max_depth: int) -> Iterator[Path]:
    for entry in list_visible_entries(directory):
        if entry.is_dir() and max_depth:
            with suppress(PermissionError):  # such as lost+found
                yield from _iterate_archives(Path(entry.path), max_depth - 1)
        elif _SHARD_PATTERN.fullmatch(entry.name) and not _IGNORED_PATTERN.match(entry.name):
            yield Path(entry.path)


def _get_split_name(file: Path) -> str | None:
    if SYNSET_PATTERN.fullmatch(file.stem) and file.parent.name.lower() not in VAL_SPLIT_NAMES:
        return "train"
    words = [*reversed(re.findall("[a-z]+", file.name.lower())), file.parent.name.lower()]
    return next((word for word in words if word in ("train", *VAL_SPLIT_NAMES)), None)


def validate_shard_files(files: list[Path], is_complete: bool) -> None:
    """Check the `files` of one split. With `is_complete`, no shard of their series may be missing."""
    for file in files:
        if not file.exists():
            raise InputError(f"{file} is a link to a file that does not exist.")
        if file.suffix.lower() not in (".tar", ".parquet", ".beton", ".ffcv"):
            raise InputError(f"{file} is compressed, so its images cannot be read in place. Decompress it.")
    series = {_get_series(file): file for file in files}
    if len(series) > 1:
        first, second, *_ = series.values()
        raise InputError(
            f"{first} and {second} have the same split, but are not shards of one series. Pass a directory "
            "that has only one of them."
        )
    if is_complete:
        _require_all_shards(files)
    for first, second in pairwise(sorted(files, key=_compute_signature)):
        if filecmp.cmp(first, second, shallow=False):
            raise InputError(f"The shards {first} and {second} are identical. Replace or remove one.")


def _compute_signature(file: Path) -> tuple[int, int]:
    """Identical files have equal signatures, and different shards rarely do."""
    with file.open("rb") as opened:
        return file.stat().st_size, compute_digest(opened.read(1 << 16))


def _get_series(file: Path) -> tuple[object, ...]:
    match = _NUMBER_PATTERN.fullmatch(file.stem)
    is_numbered = match and file.suffix.lower() in (
        ".tar",
        ".parquet",
    )  # ffcv-imagenet's numbers are settings
    return (file.parent, file.suffix, match[1], match[3]) if match and is_numbered else (file,)


def _require_all_shards(files: list[Path]) -> None:
    matches = [match for file in files if (match := _NUMBER_PATTERN.fullmatch(file.stem))]
    if not matches or SYNSET_PATTERN.fullmatch(files[0].stem) or (len(files) == 1 and not matches[0][3]):
        return
    numbers = {int(match[2]) for match in matches}
    if len(numbers) < len(files):
        raise InputError(f"Two shards in the series of {files[0]} have the same number. Remove the older.")
    declared_count = int(matches[0][3] or 0) or _read_shard_count(files[0])
    first_number = int(0 not in numbers and declared_count in (0, max(numbers)))
    expected_count = max(declared_count, max(numbers) + 1 - first_number)
    if len(files) < expected_count:
        missing = next(number for number in range(first_number, len(files) + 2) if number not in numbers)
        raise InputError(
            f"The series of {files[0]} has {len(files):,} of its {expected_count:,} shards: number {missing} "
            "is missing. Copy or download it again."
        )


def _read_shard_count(file: Path) -> int:
    """Return the length of the series of `file` according to timm's _info.json, or 0 if there is none."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        for split in json.loads(file.with_name("_info.json").read_bytes())["splits"].values():
            if file.name in split["filenames"]:
                return len(split["filenames"])
    return 0
