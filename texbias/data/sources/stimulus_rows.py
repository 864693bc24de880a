"""Assigns canonical names, such as cat3-clock1, to the rows of a user's stimulus layout.

Stored decisions and analyses identify a stimulus, its classes and its exemplars by that name alone.
"""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from texbias.data.sources.stimulus_names import select_exemplar_template
from texbias.data.sources.user_layout import UserLayout
from texbias.errors import InputError
from texbias.io.digests import compute_file_digests

_COLUMNS = ("file", "shape", "texture")
_COLUMNS_WITH_EXEMPLARS = (*_COLUMNS, "shape_exemplar", "texture_exemplar")


def name_stimulus_rows(layout: UserLayout, cache: Path | None) -> dict[str, str]:
    """Call `layout`, and return the file of each stimulus name."""
    labels_by_file: dict[str, list[str]] = {}
    for row in layout.read_rows(layout.call_function(), _COLUMNS, _COLUMNS_WITH_EXEMPLARS):
        if (file := layout.resolve_file(row)) in labels_by_file:
            raise layout.create_error(f"returned {file} twice. Expected one row per file")
        labels_by_file[file] = _parse_labels(layout, row)
    files = list(labels_by_file)
    shapes, textures, *exemplar_ids = zip(*labels_by_file.values(), strict=True)
    if not exemplar_ids:
        # Each image is its own exemplar. Its id sorts by content, so paths and row order have no effect.
        digests = compute_file_digests(files, cache).tolist()
        ids = tuple(map(repr, zip(digests, shapes, textures, files, strict=True)))
        exemplar_ids = [ids, ids]
    try:
        template = select_exemplar_template({*shapes, *textures})
    except InputError as error:
        raise layout.create_error(f"returned an invalid class. {error}".removesuffix(".")) from None
    shape_exemplars = _name_exemplars(template, shapes, exemplar_ids[0])
    texture_exemplars = _name_exemplars(template, textures, exemplar_ids[1])
    file_by_name: dict[str, str] = {}
    for file, *exemplars in zip(files, shape_exemplars, texture_exemplars, strict=True):
        if (first_file := file_by_name.setdefault("-".join(exemplars), file)) != file:
            raise layout.create_error(
                f"returned the same classes and exemplars for {first_file} and {file}. Expected one image "
                "per pair of exemplars"
            )
    return file_by_name


def _parse_labels(layout: UserLayout, row: Sequence[Any]) -> list[str]:
    labels = [layout.parse_label(row, index, _COLUMNS_WITH_EXEMPLARS[index]) for index in range(1, len(row))]
    shape, texture, *exemplar_ids = labels
    if {"/", "\\"} & set(shape + texture):  # observer files store the name as a file name
        raise layout.create_row_error(row, "Expected class names without slashes")
    return [shape.lower(), texture.lower(), *exemplar_ids]


def _name_exemplars(template: str, classes: Sequence[str], exemplar_ids: Sequence[str]) -> list[str]:
    """If all ids of a class are numbers they are kept. Otherwise they are numbered from 1 in sorted order."""
    ids_by_class = defaultdict(set)
    for class_name, exemplar_id in zip(classes, exemplar_ids, strict=True):
        ids_by_class[class_name].add(exemplar_id)
    names = {}
    for class_name, ids in ids_by_class.items():
        are_numbers = all(map(str.isdecimal, ids))
        for number, exemplar_id in enumerate(sorted(ids), start=1):
            names[class_name, exemplar_id] = template.format(
                class_name, exemplar_id if are_numbers else number
            )
    return [names[key] for key in zip(classes, exemplar_ids, strict=True)]
