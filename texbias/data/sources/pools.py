"""The three datasets of Hermann & Kornblith 3. Each image has a shape and a texture, and no fixed split."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from texbias.data.sources.class_splits import select_split_classes
from texbias.data.sources.decode import decode_stimulus
from texbias.data.sources.file_source import FileSource
from texbias.data.sources.image_files import iterate_image_files, list_subdirectories
from texbias.data.sources.source import ImageListing, Split, compute_file_ranks
from texbias.data.sources.stimuli import contains_stimuli, find_stimuli
from texbias.errors import InputError
from texbias.io.digests import compute_digest

NAVON_MARKER_FILENAME = "navon.json"
SEVERITIES = (1, 2, 3, 4, 5)
VERSION_CLASS_COUNT = 19


class PooledSource(FileSource):
    """A source in which both splits list all images. Every class is its own object class."""

    held_out_class_count = 0  # see `Labels`

    def __init__(self, path: Path, cache: Path | None, classes: Sequence[str]) -> None:
        super().__init__(path, cache)
        self.object_class_map = {name: name for name in classes}

    def get_version_classes(self, split: int) -> list[str]:
        """Return the classes that `split` uses."""
        classes = list(self.object_class_map)
        if not self.has_versions:
            return classes
        return select_split_classes(np.array(classes), VERSION_CLASS_COUNT, split).tolist()


class CueConflictSource(PooledSource):
    """Images named like cat3-clock1.png, excluding those whose shape and texture classes are equal."""

    def __init__(self, path: Path, cache: Path | None, held_out_class_count: int = 0) -> None:
        stimuli = self._stimuli = find_stimuli(path, cache)
        # Exemplars are numbered in name order, so that the numbers give the same splits as the names.
        shape_exemplars, texture_exemplars = (
            None if held_out_class_count else np.unique(names, return_inverse=True)[1]
            for names in (stimuli.shape_exemplars, stimuli.texture_exemplars)
        )
        files = stimuli.paths.astype(object)
        ranks = compute_file_ranks(files)
        listing = ImageListing(
            files, stimuli.shapes, ranks, stimuli.textures, shape_exemplars, texture_exemplars
        )
        self._listing = listing[stimuli.shapes != stimuli.textures]
        self.held_out_class_count = held_out_class_count
        super().__init__(path, cache, np.unique(self._listing.classes).tolist())

    def list_images(self, split: Split, classes: Sequence[str]) -> ImageListing:
        return self._listing[np.isin(self._listing.classes, classes)]

    def get_digests(self, split: Split, image_ids: np.ndarray) -> np.ndarray:
        return self._stimuli.add_revision(super().get_digests(split, image_ids))

    def read_image(self, split: Split, image_id: str | int) -> np.ndarray:
        return decode_stimulus(str(image_id))


class CorruptedSource(PooledSource):
    """ImageNet-C's layout, `<corruption>/<severity>/<class>/`. The corruption is the texture."""

    held_out_class_count = 2

    def __init__(self, path: Path, cache: Path | None, corruption_directories: Sequence[Path]) -> None:
        directory_by_name: dict[str, Path] = {}
        for directory in corruption_directories:
            if (first := directory_by_name.setdefault(directory.name, directory)) != directory:
                raise InputError(f"The corruption {directory.name} occurs twice: {first} and {directory}.")
        self._severity_directories = [
            severity for directory in corruption_directories for severity in list_subdirectories(directory)
        ]
        classes_by_directory = {
            directory: {child.name for child in list_subdirectories(directory)}
            for directory in self._severity_directories
        }
        classes = set().union(*classes_by_directory.values())
        for directory, directory_classes in classes_by_directory.items():
            if missing := classes - directory_classes:
                raise InputError(f"{directory} is missing the class {min(missing)}. Is it fully extracted?")
        super().__init__(path, cache, sorted(classes))
        self.has_versions = len(classes) > VERSION_CLASS_COUNT

    def list_images(self, split: Split, classes: Sequence[str]) -> ImageListing:
        directories = [severity / name for severity in self._severity_directories for name in classes]
        file_lists = [list(iterate_image_files(directory)) for directory in directories]
        counts = list(map(len, file_lists))
        if 0 in counts:
            raise InputError(f"{directories[counts.index(0)]} has no images. Is it fully extracted?")
        files = np.array([file for file_list in file_lists for file in file_list], dtype=object)
        ranks, class_names = compute_file_ranks(files), [directory.name for directory in directories]
        return ImageListing(
            image_ids=files,
            classes=np.repeat(class_names, counts),
            ranks=ranks,
            styles=np.repeat([directory.parent.parent.name for directory in directories], counts),
            exemplars=ranks ^ np.repeat([compute_digest(os.fsencode(name)) for name in class_names], counts),
        )


def open_pooled_source(path: Path, cache: Path | None) -> PooledSource | None:
    """Return None if `path` is not a pooled dataset."""
    if (path / NAVON_MARKER_FILENAME).exists():
        return CueConflictSource(path, cache, held_out_class_count=3)
    if contains_stimuli(path):
        return CueConflictSource(path, cache)
    directories = list(_find_corruption_directories(path.absolute(), max_depth=2))
    return CorruptedSource(path, cache, directories) if directories else None


def _find_corruption_directories(root: Path, max_depth: int) -> Iterator[Path]:
    """Each published archive (noise, blur and so on) may be extracted into its own subdirectory."""
    for directory in list_subdirectories(root):
        children = list_subdirectories(directory)
        are_severities = {child.name for child in children} <= set(map(str, SEVERITIES))
        if are_severities and any(map(list_subdirectories, children)):
            yield directory
        elif max_depth > 1:
            yield from _find_corruption_directories(directory, max_depth - 1)
