"""The 207 ImageNet synsets that Geirhos et al. (2019) group into 16 superclasses."""

import csv
import re
from collections.abc import Collection, Iterable
from importlib import resources

SYNSET_PATTERN = re.compile(r"n\d{8}")

_ROWS = list(csv.DictReader((resources.files(__package__) / "superclasses.csv").read_text().splitlines()))

SUPERCLASS_BY_SYNSET: dict[str, str] = {row["synset"]: row["superclass"] for row in _ROWS}
SUPERCLASSES = tuple(sorted(set(SUPERCLASS_BY_SYNSET.values())))


def list_output_superclasses() -> list[str | None]:
    """Return the superclass, or None, of each output of a standard 1000-way ImageNet head."""
    superclass_by_output = {int(row["output"]): row["superclass"] for row in _ROWS}
    return [superclass_by_output.get(output) for output in range(1000)]


def contains_synset(class_names: Iterable[str]) -> bool:
    return any(map(SYNSET_PATTERN.fullmatch, class_names))


def find_class_among_synsets(class_names: Collection[str]) -> str | None:
    """Return the first name that is not a synset if `class_names` has both kinds, and otherwise None."""
    other_names = (name for name in class_names if not SYNSET_PATTERN.fullmatch(name))
    return next(other_names, None) if contains_synset(class_names) else None


def map_object_classes(class_names: Iterable[str], are_synsets: bool) -> dict[str, str | None]:
    """Return the `object_class_map` of a `DatasetSource`, sorted by class name."""
    return {name: SUPERCLASS_BY_SYNSET.get(name) if are_synsets else name for name in sorted(class_names)}
