"""The dataset of a user's layout that returns (file, split, class_name) rows."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from texbias.data.sources.file_source import FileSource, create_file_listing
from texbias.data.sources.source import SPLITS, ImageListing, Split
from texbias.data.sources.synsets import contains_synset, find_class_among_synsets, map_object_classes
from texbias.data.sources.user_layout import UserLayout

_COLUMNS = ("file", "split", "class_name")


class RowSource(FileSource):
    """Equivalent to a `DirectorySource` with the same files, splits and classes."""

    def __init__(self, layout: UserLayout, rows: object, cache: Path | None, validation_only: bool) -> None:
        super().__init__(layout.path, cache)
        splits: tuple[Split, ...] = ("val",) if validation_only else SPLITS
        self._files = _group_files(layout, rows, splits)
        for split in splits:
            if not self._files[split]:
                raise layout.create_error(f"returned no rows with the split {split!r}. Expected at least one")
        train_classes, val_classes = self._files["train"], self._files["val"]
        if name := find_class_among_synsets(train_classes):
            raise layout.create_error(
                f"mixes ImageNet synsets with other classes, such as {name!r}. Expected only one kind"
            )
        has_synsets = contains_synset(train_classes or val_classes)
        self.object_class_map = map_object_classes({*train_classes, *val_classes}, has_synsets)

    def list_images(self, split: Split, classes: Sequence[str]) -> ImageListing:
        # Ties between equal stems are broken in a directory's order, so that the rows' order has no effect.
        files = {name: sorted(self._files[split].get(name, ()), key=_split_path) for name in classes}
        return create_file_listing(files)


def _split_path(file: str) -> list[str]:
    return file.split(os.sep)  # noqa: PTH206


def _group_files(
    layout: UserLayout, rows: object, splits: Sequence[Split]
) -> dict[Split, dict[str, list[str]]]:
    """Return the files by split and class. Rows outside `splits` are validated, but need not exist."""
    files: dict[Split, dict[str, list[str]]] = {split: defaultdict(list) for split in SPLITS}
    split_by_file: dict[str, str] = {}
    for row in layout.read_rows(rows, _COLUMNS):
        if not isinstance(row[1], str) or row[1] not in SPLITS:
            raise layout.create_row_error(row, "Expected 'train' or 'val' as split")
        split = SPLITS[SPLITS.index(row[1])]
        file, class_name = layout.resolve_file(row, split in splits), layout.parse_label(row, 2, "class_name")
        if file in split_by_file:
            problem = f"twice in the split {split!r}" if split_by_file[file] == split else "in both splits"
            raise layout.create_error(f"returned {file} {problem}. Expected one row per file")
        split_by_file[file] = split
        if split in splits:
            files[split][class_name].append(file)
    return files
