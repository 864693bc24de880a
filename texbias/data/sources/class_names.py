"""Converts the integer labels of an archive or a label table to class names."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from texbias.data.sources.synsets import SYNSET_PATTERN
from texbias.errors import InputError

CLASS_LIST_FILENAMES = ("classes.txt", "classnames.txt", "synsets.txt")
CLASS_LIST_HINT = "List the class names in classes.txt beside it, one per line, starting with label 0."

_IMAGENET_CLASS_COUNT = 1000
_IMAGENET_FILE_PATTERN = re.compile(rf"ILSVRC2012_val_\d+|{SYNSET_PATTERN.pattern}_\d+")


def parse_integer_labels(labels: Iterable[str]) -> set[int] | None:
    """Return the distinct labels, or None unless all are integers without leading zeros."""
    distinct = set(labels)
    return set(map(int, distinct)) if all(re.fullmatch(r"0|-?[1-9]\d*", text) for text in distinct) else None


def read_class_list(directories: Iterable[Path]) -> list[str]:
    """Return the lines of the first class list in `directories`, or [] if there is none."""
    candidates = (directory / name for directory in directories for name in CLASS_LIST_FILENAMES)
    file = next(filter(Path.is_file, candidates), None)
    text = file.read_text("utf-8-sig", errors="replace") if file else ""
    return [line.strip() for line in text.rstrip().splitlines()]


def name_integer_labels(
    origin: Path, labels: Collection[int], class_list: Sequence[str], example_file: str
) -> dict[int, str] | None:
    """Return the class of each label, from `class_list` or ImageNet's order. None if neither applies.

    Labels from 0 to n - 1 may number any n synsets, so they identify ImageNet's classes only if n is 1,000.
    """
    if min(labels) < 0:
        raise InputError(f"{origin} has images without a class: their label is {min(labels)}.")
    if class_list:
        names = _normalize_class_list(origin, class_list)
    elif max(labels) < _IMAGENET_CLASS_COUNT and (
        len(labels) == _IMAGENET_CLASS_COUNT or (is_imagenet_file(example_file) and _has_gaps(labels))
    ):
        names = _get_imagenet_classes()[0]
    else:
        return None
    if max(labels) >= len(names):
        raise InputError(f"{origin} has the label {max(labels)}, but only {len(names):,} class names.")
    return {label: names[label] for label in labels}


def _has_gaps(labels: Collection[int]) -> bool:
    """Whether most labels up to the largest are unused, unlike in a subset that is numbered from 0 or 1."""
    return 2 * len(labels) < max(labels)


def is_imagenet_file(name: str) -> bool:
    return bool(_IMAGENET_FILE_PATTERN.search(name))


def validate_class_name(origin: Path, name: str) -> str:
    """Return `name` in a form that can name a directory, which `stylize` creates for each class."""
    if not name or name.startswith(".") or not name.isprintable():
        raise InputError(f"{origin} has the class {name!r}. Expected printable text without a leading dot.")
    return name.replace("/", "_")


def _normalize_class_list(origin: Path, names: Sequence[str]) -> Sequence[str]:
    """Return synsets if the names start with one each, or are the descriptions of ImageNet's classes."""
    matches = [re.match(rf"({SYNSET_PATTERN.pattern})(\s|$)", name) for name in names]
    if all(matches):
        names = [match[1] for match in matches if match]
    elif len(names) == _IMAGENET_CLASS_COUNT:
        synsets, descriptions = _get_imagenet_classes()
        # Published lists differ in spelling, and CLIP's renames some classes.
        pairs = zip(names, descriptions, strict=True)
        if sum(name.lower().partition(",")[0] in text.lower() for name, text in pairs) > len(names) / 2:
            return synsets
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise InputError(f"The class names of {origin} give {name!r} to {count} labels.")
    return names


def _get_imagenet_classes() -> tuple[list[str], list[str]]:
    """Return the synsets and their descriptions, in the order of a standard head."""
    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    return info.label_names(), [info.index_to_description(index) for index in range(_IMAGENET_CLASS_COUNT)]
