"""The directory layouts of ImageNet, Kaggle's ImageNet and Tiny ImageNet, and one directory per class."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from texbias.data.sources.file_source import FileSource, create_file_listing
from texbias.data.sources.image_files import iterate_image_files, list_subdirectories
from texbias.data.sources.label_tables import (
    LABEL_TABLE_NAMES,
    find_label_table,
    read_label_table,
)
from texbias.data.sources.source import ImageListing, Split
from texbias.data.sources.stylized import add_style_labels
from texbias.data.sources.synsets import (
    contains_synset,
    find_class_among_synsets,
    map_object_classes,
)
from texbias.errors import InputError
from texbias.io.markers import STYLIZED_MARKER

# The parent of train/ in the published archives, relative to each directory that a user may pass.
_SPLIT_ROOTS = (".", "ILSVRC/Data/CLS-LOC", "Data/CLS-LOC", "CLS-LOC", "tiny-imagenet-200")

# In order of preference: Tiny ImageNet and Kaggle's ImageNet also have an unlabeled test/.
VAL_SPLIT_NAMES = ("val", "valid", "validation", "test")

# The glob patterns of binary formats that `texbias fetch` converts, with the name of the download.
_CONVERTIBLE_FORMATS = {"cifar-10-*": "cifar10", "cifar-100-*": "cifar100", "train_32x32.mat": "svhn"}


class DirectorySource(FileSource):
    """Lists the files of a class on demand. With `validation_only`, train/ is not read and need not exist."""

    def __init__(self, path: Path, cache: Path | None = None, validation_only: bool = False) -> None:
        super().__init__(path, cache)
        self._is_stylized = STYLIZED_MARKER.exists_in(path)
        train_directory, val_directory = _resolve_split_directories(path, validation_only)
        train_classes = _find_training_classes(train_directory) if train_directory else {}
        val_classes = _find_class_directories(val_directory)
        # Tiny ImageNet's val/images/ is not a class.
        class_names = train_classes or val_classes.keys() - {"images"}
        has_synsets = not class_names or contains_synset(class_names)
        self._flat_val_files: dict[str, list[str]] = {}
        has_val_table = not val_classes and find_label_table(val_directory)
        if has_val_table or (has_synsets and not contains_synset(val_classes)):
            # With `validation_only`, the names of train/'s directories can still identify integer labels.
            sibling = train_directory or find_split_directories(path).get("train")
            known_classes = [each.name for each in list_subdirectories(sibling)] if sibling else []
            val_classes, self._flat_val_files = {}, _group_flat_val_files(val_directory, known_classes)
            has_synsets = contains_synset(train_classes or self._flat_val_files)
        else:
            _reject_unlabeled_images(val_directory)
        self._class_directories = {"train": train_classes, "val": val_classes}
        self.object_class_map = map_object_classes(
            {*train_classes, *val_classes, *self._flat_val_files}, has_synsets
        )

    def list_images(self, split: Split, classes: Sequence[str]) -> ImageListing:
        listing = create_file_listing({name: self._list_class_files(split, name) for name in classes})
        return add_style_labels(listing, self._class_directories[split]) if self._is_stylized else listing

    def _list_class_files(self, split: Split, class_name: str) -> list[str]:
        if class_name in self._class_directories[split]:
            return list(iterate_image_files(self._class_directories[split][class_name]))
        return self._flat_val_files.get(class_name, []) if split == "val" else []


def find_split_directories(path: Path, required: Sequence[str] = ("train",)) -> dict[str, Path]:
    """Return the split directories by lower-case name, or {} if none has a name in `required`."""
    for root in filter(Path.is_dir, (path.absolute() / relative for relative in _SPLIT_ROOTS)):
        directories = {directory.name.lower(): directory for directory in list_subdirectories(root)}
        if directories.keys() & required:
            return directories
    return {}


def find_validation_splits(path: Path) -> dict[str, Path]:
    """Like `find_split_directories`, but train/ is optional, and `path` may be the validation directory."""
    if not path.is_dir():
        return {}
    if directories := find_split_directories(path) or find_split_directories(path, VAL_SPLIT_NAMES):
        return directories
    words = set(re.findall("[a-z]+", path.resolve().name.lower()))
    table = find_label_table(path.absolute())
    is_validation = words & set(VAL_SPLIT_NAMES) or (table and table.parent == path.absolute())
    return {"val": path.absolute()} if is_validation and "train" not in words else {}


def _resolve_split_directories(path: Path, validation_only: bool) -> tuple[Path | None, Path]:
    directories = find_validation_splits(path) if validation_only else find_split_directories(path)
    if not directories:
        for pattern, name in _CONVERTIBLE_FORMATS.items():
            if any(path.glob(pattern)):
                raise InputError(
                    f"{path} has {name} in its binary format. Convert it: texbias fetch {name} --from {path}"
                )
        if find_validation_splits(path):
            raise InputError(
                f"{path} is not a dataset to train on: it has only validation images. `eval` and `cka` read "
                "it, but sweeps and `pack` also need train/."
            )
        raise InputError(
            f"{path} is not a dataset: expected train/ and val/ (or test/), archives of both, a pack, "
            "cue-conflict stimuli, Navon figures or ImageNet-C. For another layout, see docs/layouts.md."
        )
    for name in VAL_SPLIT_NAMES:
        if name in directories:
            return None if validation_only else directories["train"], directories[name]
    raise InputError(f"{directories['train'].parent} has train/ but neither val/ nor test/.")


def _find_training_classes(train_directory: Path) -> dict[str, str]:
    directories = _find_class_directories(train_directory)
    if not directories:
        raise InputError(
            f"{train_directory} has no directories of images. Expected one extracted directory per class."
        )
    if name := find_class_among_synsets(directories):
        raise InputError(f"{train_directory} mixes ImageNet synsets with other classes, such as {name!r}.")
    _reject_unlabeled_images(train_directory)
    return directories


def _find_class_directories(split_directory: Path) -> dict[str, str]:
    return {
        directory.name: str(directory)
        for directory in list_subdirectories(split_directory)
        if next(iterate_image_files(directory), None)
    }


def _reject_unlabeled_images(split_directory: Path) -> None:
    if file := next(iterate_image_files(split_directory, recursive=False), None):
        raise InputError(f"{file} has no class: it is outside the class directories of {split_directory}.")


def _group_flat_val_files(val_directory: Path, train_classes: Sequence[str]) -> dict[str, list[str]]:
    if not (table := find_label_table(val_directory)):
        raise InputError(
            f"{val_directory} has neither synset directories nor a label table ({LABEL_TABLE_NAMES})."
        )
    class_by_stem = read_label_table(table, train_classes)
    files_by_class = defaultdict(list)
    for file in iterate_image_files(val_directory):
        if (stem := Path(file).stem) not in class_by_stem:
            kind = "synset" if contains_synset(class_by_stem.values()) else "class"
            raise InputError(f"{table} has no {kind} for {file}.")
        files_by_class[class_by_stem[stem]].append(file)
    return files_by_class
