"""The tables that give the class of each image in a flat validation directory or archive."""

import io
import re
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from texbias.data.sources.class_names import (
    CLASS_LIST_HINT,
    is_imagenet_file,
    name_integer_labels,
    parse_integer_labels,
    read_class_list,
    validate_class_name,
)
from texbias.data.sources.synsets import SYNSET_PATTERN
from texbias.errors import InputError

_DEVKIT = "ILSVRC2012_devkit_t12"
_GROUND_TRUTH, _SYNSET_TABLE = "data/ILSVRC2012_validation_ground_truth.txt", "data/meta.mat"
_PAIR_TABLES = ("val.txt", "meta/val.txt", "val_map.txt")

LABEL_TABLE_NAMES = f"val.txt, LOC_val_solution.csv, val_annotations.txt or {_DEVKIT}.tar.gz"


def list_label_tables(val_directory: Path) -> list[Path]:
    """Return the candidate paths of a flat validation directory's label table, in order of preference."""
    directories = [val_directory, *val_directory.parents[:4]]
    names = (f"{_DEVKIT}.tar.gz", f"{_DEVKIT}/{_GROUND_TRUTH}", *_PAIR_TABLES)
    return [
        val_directory / "val_annotations.txt",
        *(directory / "LOC_val_solution.csv" for directory in directories),
        *(directory / name for directory in directories[:2] for name in names),
    ]


def find_label_table(val_directory: Path) -> Path | None:
    return next(filter(Path.is_file, list_label_tables(val_directory)), None)


def read_label_table(table: Path, train_classes: Sequence[str] = ()) -> dict[str, str]:
    """Return the class of each file stem. Integer labels may be indices into the sorted `train_classes`."""
    if table.name.startswith("ILSVRC2012_"):
        return _read_devkit(table)
    has_pairs, label_by_stem = table.name in _PAIR_TABLES, dict[str, str]()
    lines = enumerate(table.read_text("utf-8-sig", errors="replace").splitlines(), start=1)
    for line_number, stem, label in _parse_pairs(table, lines) if has_pairs else _parse_synset_rows(lines):
        if label_by_stem.setdefault(stem, label) != label:
            raise InputError(
                f"{table}, line {line_number}: {stem} has the {'label' if has_pairs else 'synset'} {label}, "
                f"but {label_by_stem[stem]} on an earlier line."
            )
    if not label_by_stem:
        raise InputError(f"{table} has no row with an image name and a synset. It must be UTF-8 text.")
    names = {label: label for label in label_by_stem.values()}
    if integers := parse_integer_labels(names):
        class_by_label = _name_labels(table, integers, next(iter(label_by_stem)), train_classes)
        names = {str(label): name for label, name in class_by_label.items()}
    names = {label: validate_class_name(table, name) for label, name in names.items()}
    return {stem: names[label] for stem, label in label_by_stem.items()}


def _parse_synset_rows(lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str, str]]:
    """Kaggle's and Tiny ImageNet's tables, whose bounding boxes are ignored."""
    for line_number, line in lines:
        if (stem := re.search(r"\w*val_\d+", line)) and (synset := SYNSET_PATTERN.search(line)):
            yield line_number, stem[0], synset[0]


def _parse_pairs(table: Path, lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str, str]]:
    for line_number, line in lines:
        if match := re.fullmatch(r"(.*[^\s,])[\s,]+([^\s,]+)", line.strip()):
            yield line_number, Path(match[1]).stem, match[2]
        elif line.strip():
            raise InputError(f"{table}, line {line_number}: expected a file name and a label.")


def _name_labels(table: Path, labels: set[int], stem: str, train_classes: Sequence[str]) -> dict[int, str]:
    class_list = read_class_list([table.parent])
    if not class_list and set(map(str, labels)) <= set(train_classes):
        return {label: str(label) for label in labels}
    if not class_list and labels == set(range(len(train_classes))):
        return dict(enumerate(sorted(train_classes)))
    if names := name_integer_labels(table, labels, class_list, stem):
        return names
    if train_classes or is_imagenet_file(stem):
        raise InputError(
            f"The labels of {table} range from {min(labels)} to {max(labels)}, so they are neither "
            f"ImageNet's 0 to 999 nor the indices of the training classes. {CLASS_LIST_HINT}"
        )
    return {label: str(label) for label in labels}


def _read_devkit(path: Path) -> dict[str, str]:
    """Line n of the ground truth has the devkit's own class id of validation image n."""
    from scipy.io import loadmat

    try:
        if path.suffix == ".gz":
            with tarfile.open(path) as archive:
                files = [archive.extractfile(f"{_DEVKIT}/{name}") for name in (_GROUND_TRUTH, _SYNSET_TABLE)]
                ground_truth, synset_table = (file.read() for file in files if file)
        else:
            ground_truth, synset_table = path.read_bytes(), (path.parents[1] / _SYNSET_TABLE).read_bytes()
        rows = loadmat(io.BytesIO(synset_table), squeeze_me=True)["synsets"]
        synset_by_id = {int(row["ILSVRC2012_ID"]): str(row["WNID"]) for row in rows}
        class_ids = enumerate(map(int, ground_truth.split()), start=1)
        return {f"ILSVRC2012_val_{number:08}": synset_by_id[class_id] for number, class_id in class_ids}
    except Exception as error:  # tarfile, zlib and SciPy raise many types
        raise InputError(f"Cannot read ImageNet's devkit {path}: {error}. Download it again.") from None
