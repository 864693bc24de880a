"""Cue-conflict stimuli, identified by names such as cat3-clock1 (Geirhos et al. 2019)."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from texbias.config.components import Component
from texbias.data.sources.decode import needs_rendering
from texbias.data.sources.image_files import iterate_image_files
from texbias.data.sources.stimulus_names import StimulusName, parse_stimulus_name
from texbias.data.sources.stimulus_rows import name_stimulus_rows
from texbias.data.sources.user_layout import AUTO_LAYOUT, UserLayout
from texbias.errors import InputError
from texbias.io.digests import compute_digest, compute_file_digests, compute_fingerprint
from texbias.io.markers import CONFLICT_MARKER

# The `decoding_revision` of stimuli that have transparency or EXIF rotation.
_RENDERED_REVISION = "rendered"


@dataclass(frozen=True)
class Stimuli:
    """Each array has one entry per image, sorted by name. Class names are in lower case."""

    paths: np.ndarray
    names: np.ndarray
    shapes: np.ndarray
    textures: np.ndarray
    digests: np.ndarray

    # Empty if the files' RGB values are used as they are stored. Otherwise it identifies the decoding, so
    # that pixels and scores from another decoding of the same files are not reused.
    decoding_revision: str = ""

    @property
    def classes(self) -> set[str]:
        return {*self.shapes.tolist(), *self.textures.tolist()}

    @property
    def shape_exemplars(self) -> np.ndarray:
        """The name of each stimulus's content image, such as cat3."""
        return np.array([name.shape_exemplar for name in _parse_names(self.names.tolist())])

    @property
    def texture_exemplars(self) -> np.ndarray:
        return np.array([name.texture_exemplar for name in _parse_names(self.names.tolist())])

    @property
    def fingerprint(self) -> str:
        return compute_fingerprint(self.digests, self.names.tolist())

    def add_revision(self, digests: np.ndarray) -> np.ndarray:
        """Combine the files' `digests` with `decoding_revision`, so that they identify the decoded pixels."""
        if not self.decoding_revision:
            return digests
        return digests ^ compute_digest(self.decoding_revision.encode())


def contains_stimuli(directory: Path) -> bool:
    """Whether the first image has a stimulus name, and is in `directory` or in the directory of its shape."""
    file = Path(next(iterate_image_files(directory, strict=False), ""))
    name = parse_stimulus_name(file.stem.lower())
    return name is not None and (file.parent == directory or file.parent.name.lower() == name.shape)


def find_stimuli(path: Path, cache: Path | None = None, layout: Component | None = None) -> Stimuli:
    if layout and layout != AUTO_LAYOUT:
        file_by_name = name_stimulus_rows(UserLayout(layout, "stimulus layout", path), cache)
    else:
        file_by_name = _list_named_files(path)
    names = sorted(file_by_name)
    files, parsed_names = [file_by_name[name] for name in names], _parse_names(names)
    digests = compute_file_digests(files, cache)
    return Stimuli(
        paths=np.array(files),
        names=np.array(names),
        shapes=np.array([name.shape for name in parsed_names]),
        textures=np.array([name.texture for name in parsed_names]),
        digests=digests,
        decoding_revision=_find_decoding_revision(files, digests, cache),
    )


def _parse_names(names: list[str]) -> list[StimulusName]:
    return [parsed_name for parsed_name in map(parse_stimulus_name, names) if parsed_name]


def _list_named_files(directory: Path) -> dict[str, str]:
    """Return the file of each stimulus name, for the built-in layout in which the stem is the name."""
    if not directory.is_dir():
        raise InputError(f"There is no directory of stimuli at {directory}.")
    CONFLICT_MARKER.exists_in(directory)  # raises if the generation is incomplete
    file_by_name: dict[str, str] = {}
    for file in iterate_image_files(directory.absolute()):
        name = Path(file).stem.lower()
        if not parse_stimulus_name(name):
            raise InputError(
                f"The stimulus {file} is not named by shape and texture, like cat3-clock1.png. For other "
                "names, see docs/layouts.md."
            )
        if file_by_name.setdefault(name, file) != file:
            raise InputError(f"The stimulus {name} occurs twice: {file_by_name[name]} and {file}.")
    if not file_by_name:
        raise InputError(f"The stimulus directory {directory} has no images.")
    parsed_names = _parse_names(list(file_by_name))
    classes = {class_name for name in parsed_names for class_name in (name.shape, name.texture)}
    for file, parsed_name in zip(file_by_name.values(), parsed_names, strict=True):
        if Path(file).parent.name.lower() in classes - {parsed_name.shape}:
            raise InputError(
                f"The stimulus {file} has the shape {parsed_name.shape!r}, but is in the directory of "
                "another class."
            )
    return file_by_name


def _find_decoding_revision(files: list[str], digests: np.ndarray, cache: Path | None) -> str:
    """This reads every file, so an empty marker file in `cache` records that none needs rendering."""
    marker = cache and cache / f"{compute_fingerprint(digests)}.unrendered"
    if marker and marker.exists():
        return ""
    if any(map(needs_rendering, files)):
        return _RENDERED_REVISION
    if marker:
        marker.touch()
    return ""
