"""A dataset whose images are read in place from tar, Parquet or FFCV files. See docs/data.md."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from texbias.data.sources.beton_shard import BetonShard
from texbias.data.sources.class_names import (
    CLASS_LIST_HINT,
    is_imagenet_file,
    name_integer_labels,
    parse_integer_labels,
    read_class_list,
    validate_class_name,
)
from texbias.data.sources.label_tables import LABEL_TABLE_NAMES, find_label_table, read_label_table
from texbias.data.sources.shard import Shard, decode_strings
from texbias.data.sources.shard_files import validate_shard_files
from texbias.data.sources.source import SPLITS, DatasetSource, ImageListing, Split, compute_file_ranks
from texbias.data.sources.synsets import (
    SYNSET_PATTERN,
    contains_synset,
    find_class_among_synsets,
    map_object_classes,
)
from texbias.data.sources.tar_shard import TarShard
from texbias.errors import InputError
from texbias.io.threads import prefetch_map

# An image's id is its shard's index times this, plus its row. So sorted ids are in storage order.
_ROWS_PER_SHARD = 1 << 32

# Hugging Face's copy of ImageNet appends the synset to the original stem.
_APPENDED_SYNSET = re.compile(rf"(?<=\d)_{SYNSET_PATTERN.pattern}(?=\.JPEG$)")


class ShardSource:
    """A `DatasetSource` that is equivalent to a directory with the same files, splits and classes."""

    has_versions = False

    def __init__(
        self, path: Path, files: Mapping[Split, list[Path]], cache: Path | None, validation_only: bool
    ) -> None:
        self.path, self._files, self._cache_directory = path, files, cache
        splits: tuple[Split, ...] = ("val",) if validation_only else SPLITS
        for split in splits:
            if split not in files:
                raise InputError(
                    f"{path} has archives, but none with `{split}` in its name or its directory's. "
                    + (
                        "Sweeps and `pack` need both splits"
                        if split == "train"
                        else "Add the validation split"
                    )
                    + ", and either both or neither must be extracted."
                )
        self._shards = {split: self._open_shards(split) if split in splits else [] for split in SPLITS}
        # The labels of each shard, except for those of one class, which are scanned only if they are listed.
        labels = {
            shard: self._read_labels(shard, split)
            for split in splits
            for shard in self._shards[split]
            if not shard.class_name
        }
        names = self._name_labels(labels)
        self._classes = {
            shard: np.array([names[label] for label in shard_labels], str)
            for shard, shard_labels in labels.items()
        }
        train_classes, val_classes = map(self._list_classes, SPLITS)
        if name := find_class_among_synsets(train_classes | val_classes):
            raise InputError(f"{path} mixes ImageNet synsets with other classes, such as {name!r}.")
        all_classes = train_classes | val_classes
        self.object_class_map = map_object_classes(all_classes, contains_synset(all_classes))

    def _open_shards(self, split: Split) -> list[Shard]:
        files, cache = self._files[split], self._cache_directory
        validate_shard_files(files, is_complete=self.path.is_dir())
        if files[0].suffix.lower() == ".tar":
            archives = [TarShard(file, cache) for file in files]
            return [*((len(archives) == 1 and archives[0].list_class_archives()) or archives)]
        if files[0].suffix.lower() == ".parquet":
            from texbias.data.sources.parquet_shard import ParquetShard, RowGroupCache

            row_groups = RowGroupCache(cache)
            return [ParquetShard(file, cache, row_groups) for file in files]
        return [BetonShard(file, cache) for file in files]

    def _list_classes(self, split: Split) -> set[str]:
        groups = (
            [source_shard.class_name] if source_shard.class_name else self._classes[source_shard]
            for source_shard in self._shards[split]
        )
        return {name for group in groups for name in np.unique(group).tolist()}

    def _read_labels(self, shard: Shard, split: Split) -> list[str]:
        """An archive without labels takes them from its directories, or from a table beside it."""
        labels = decode_strings(shard.index["labels"])
        if all(labels):
            return labels
        problem = f"{shard.describe_row(labels.index(''))} has no class"
        if any(labels):
            raise InputError(f"{problem}, although other images there have one.")
        files = list(map(Path, decode_strings(shard.index["names"])))
        directories = {file.parent for file in files}
        has_class_directories = len(directories) > 1 or contains_synset([files[0].parent.name])
        if has_class_directories and len({directory.parent for directory in directories}) == 1:
            return [file.parent.name for file in files]
        if not (table := split == "val" and find_label_table(shard.path.parent)):
            raise InputError(
                f"{problem}. Expected a .cls file for each image, one directory per class, or for validation "
                f"images a label table beside the archive ({LABEL_TABLE_NAMES})."
            )
        train_classes = [
            source_shard.class_name for source_shard in self._shards["train"] if source_shard.class_name
        ]
        class_by_stem = read_label_table(table, train_classes)
        if row := next((row for row, file in enumerate(files, 1) if file.stem not in class_by_stem), 0):
            raise InputError(f"{table} has no class for {shard.describe_row(row - 1)}.")
        return [class_by_stem[file.stem] for file in files]

    def _name_labels(self, labels: Mapping[Shard, list[str]]) -> dict[str, str]:
        """Return the class name of each label."""
        names = {label: label for shard_labels in labels.values() for label in set(shard_labels)}
        if integers := parse_integer_labels(names):
            class_by_label = self._name_integer_labels(integers, list(labels))
            names |= {str(label): name for label, name in class_by_label.items()}
        return {label: validate_class_name(self.path, name) for label, name in names.items()}

    def _name_integer_labels(self, labels: set[int], shards: list[Shard]) -> dict[int, str]:
        """Return {} if the integers themselves are the class names."""
        class_lists = {
            tuple(decode_strings(source_shard.index.get("class_list", np.array([])))): source_shard
            for source_shard in shards
        }
        if len(class_lists) > 1:
            first, second, *_ = class_lists.values()
            raise InputError(f"{first.path} and {second.path} have different class names.")
        class_list = read_class_list([self.path, shards[0].path.parent]) or list(*class_lists)
        files = (name for shard in shards for name in decode_strings(shard.index["names"]))
        example_file = next(filter(is_imagenet_file, files), "")
        names = name_integer_labels(self.path, labels, class_list, example_file) or {}
        if class_list and not contains_synset(names.values()):
            return names
        if not (names or self._shards["train"]) and "train" in self._files:
            shards = shards + self._open_shards("train")  # only the training files are named by synset
        synsets_by_label = _group_file_synsets(shards)
        if not names and labels <= synsets_by_label.keys():
            names = {label: min(synsets) for label, synsets in synsets_by_label.items()}
        for label, synsets in synsets_by_label.items():
            if label in names and (other_synsets := synsets - {names[label]}):
                raise InputError(
                    f"In {self.path}, the label {label} means {names[label]}, but is also on a file that is "
                    f"named after {min(other_synsets)}. Either the shards are from different datasets, or "
                    f"the classes are not synsets. {CLASS_LIST_HINT}"
                )
        if not names and is_imagenet_file(example_file):
            raise InputError(
                f"{self.path} has ImageNet's files, but its labels from {min(labels)} to {max(labels)} do "
                f"not identify their synsets. {CLASS_LIST_HINT}"
            )
        return names

    def require_subset(self, all_classes: bool, images_per_class: int | None) -> None:
        """The shards are the complete dataset, so every subset is available."""

    def list_images(self, split: Split, classes: Sequence[str]) -> ImageListing:
        image_ids, class_names, files = [np.zeros(0, np.int64)], [np.zeros(0, str)], list[str]()
        requested_classes = set(classes)
        for shard_index, shard in enumerate(self._shards[split]):
            if shard.class_name and shard.class_name not in requested_classes:
                continue
            names = shard.index["names"]
            shard_classes = (
                np.full(len(names), shard.class_name) if shard.class_name else self._classes[shard]
            )
            rows = np.flatnonzero([name in requested_classes for name in shard_classes.tolist()])
            image_ids.append(shard_index * _ROWS_PER_SHARD + rows)
            class_names.append(shard_classes[rows])
            files += (
                _APPENDED_SYNSET.sub("", name) or f"{image_id}."
                for name, image_id in zip(decode_strings(names[rows]), image_ids[-1].tolist(), strict=True)
            )
        return ImageListing(np.concatenate(image_ids), np.concatenate(class_names), compute_file_ranks(files))

    def get_digests(self, split: Split, image_ids: np.ndarray) -> np.ndarray:
        order, digests = np.argsort(image_ids), np.zeros(len(image_ids), np.int64)
        shard_indices, rows = np.divmod(image_ids, _ROWS_PER_SHARD)

        def hash_shard(indices: np.ndarray) -> None:
            digests[indices] = self._shards[split][shard_indices[indices[0]]].get_digests(rows[indices])

        groups = np.split(order, np.flatnonzero(np.diff(shard_indices[order])) + 1)
        list(prefetch_map(hash_shard, filter(len, groups)))
        return digests

    def read_image(self, split: Split, image_id: str | int) -> np.ndarray:
        shard, row = self._locate_image(split, image_id)
        return shard.read_image(row)

    def read_file(self, split: Split, image_id: str | int) -> bytes:
        """Return the encoded image, or b"" if it is stored as pixels."""
        shard, row = self._locate_image(split, image_id)
        return (
            b"" if isinstance(shard, BetonShard) and shard.index["raw_widths"][row] else shard.read_file(row)
        )

    def describe_image(self, split: Split, image_id: str | int) -> str:
        shard, row = self._locate_image(split, image_id)
        return shard.describe_row(row)

    def count_reencoded_images(self, split: Split, image_ids: np.ndarray) -> int:
        """Count the images that FFCV's writer encoded as JPEG."""
        shard = self._shards[split][0]
        return int((shard.index["raw_widths"][image_ids] == 0).sum()) if isinstance(shard, BetonShard) else 0

    def _locate_image(self, split: Split, image_id: str | int) -> tuple[Shard, int]:
        shard_index, row = divmod(int(image_id), _ROWS_PER_SHARD)
        return self._shards[split][shard_index], row


def describe_image(source: DatasetSource, split: Split, image_id: str | int) -> str:
    return source.describe_image(split, image_id) if isinstance(source, ShardSource) else str(image_id)


def get_read_order(source: DatasetSource, image_ids: np.ndarray) -> np.ndarray:
    """Return the permutation of `image_ids` in which `source` reads them fastest."""
    return np.argsort(image_ids) if isinstance(source, ShardSource) else np.arange(len(image_ids))


def _group_file_synsets(shards: Iterable[Shard]) -> dict[int, set[str]]:
    """Return the synsets that occur in the file names of each integer label."""
    synsets_by_label = defaultdict(set)
    for shard in shards:
        for name, label in zip(
            decode_strings(shard.index["names"]), shard.index["labels"].tolist(), strict=True
        ):
            if label.isdigit() and (match := SYNSET_PATTERN.search(name)):
                synsets_by_label[int(label)].add(match[0])
    return synsets_by_label
