"""The built-in images: a shape filled with a texture. They agree in training, and conflict in the stimuli."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from texbias.data.sources.image_directory import DirectorySource
from texbias.data.sources.layouts import open_source
from texbias.data.sources.source import DatasetSource, ImageListing, Split
from texbias.errors import InputError, suggest_names
from texbias.io.files import populate_directory_once, stage_atomic_write
from texbias.synthetic import demo_pools, demo_styles
from texbias.synthetic.demo_drawing import OBJECT_CLASSES, TINTS, Outline, add_noise, save_image

_IMAGES_PER_CLASS = {"train": 300, "val": 40}
_EXEMPLAR_COUNT = 4

# Each object class has a warm and a cool variant, which simulate the synsets of a superclass. These two
# classes simulate the synsets outside the superclasses, which only labeling=imagenet trains on.
_UNMAPPED_CLASSES = ("pillar", "diamond")


class _TintedSource(DirectorySource):
    """Classes named `<object>-<tint>`. The tint is also the style."""

    def __init__(self, path: Path, cache: Path) -> None:
        super().__init__(path, cache)
        shapes = {name: name.partition("-")[0] for name in self.object_class_map}
        self.object_class_map = {
            name: shape if shape in OBJECT_CLASSES else None for name, shape in shapes.items()
        }

    def list_images(self, split: Split, classes: Sequence[str]) -> ImageListing:
        listing = super().list_images(split, classes)
        tints = [name.partition("-")[2] for name in listing.classes.tolist()]
        return replace(listing, styles=np.array(tints, dtype=str))


def _write_default_dataset(root: Path, rng: np.random.Generator) -> None:
    def write_image(directory: Path, name: str, shape: str, texture: str, tint: str) -> None:
        colours = Outline.sample(shape, rng).render_texture(texture, tint, rng)
        save_image(add_noise(colours, rng), directory, name)

    for split, count in _IMAGES_PER_CLASS.items():
        for shape, tint, index in itertools.product(OBJECT_CLASSES + _UNMAPPED_CLASSES, TINTS, range(count)):
            write_image(root / split / f"{shape}-{tint}", f"{shape}-{tint}-{index}", shape, shape, tint)
    for shape, texture in itertools.product(OBJECT_CLASSES, repeat=2):
        for i, j in np.ndindex(_EXEMPLAR_COUNT, _EXEMPLAR_COUNT):
            tint = list(TINTS)[(i + j) % 2]
            write_image(root / "stimuli" / shape, f"{shape}{i + 1}-{texture}{j + 1}", shape, texture, tint)


# A dataset's index in this table is its seed, so append new entries.
_WRITERS: dict[str, Callable[[Path, np.random.Generator], None]] = {
    "demo": _write_default_dataset,
    "demo-set1": partial(demo_styles.write_paired_dataset, OBJECT_CLASSES, "lattice"),
    "demo-set2": partial(demo_styles.write_paired_dataset, OBJECT_CLASSES, "blotches"),
    "demo-set3": partial(demo_styles.write_paired_dataset, OBJECT_CLASSES, "ripples"),
    "demo-baseline": partial(
        demo_styles.write_stylized_dataset, (*OBJECT_CLASSES, "frame", "anvil", "bowl", "colon")
    ),
    "demo-target1": partial(
        demo_styles.write_paired_dataset, ("pillar", "wedge", "saltire", "dome", "cup"), "lattice"
    ),
    "demo-target2": partial(
        demo_styles.write_paired_dataset, ("diamond", "tee", "arch", "pair", "rails"), "blotches"
    ),
    "demo-ood": demo_styles.write_ood_dataset,
    "demo-conflict": demo_pools.write_conflict_dataset,
    "demo-navon": demo_pools.write_navon_dataset,
    "demo-corrupted": demo_pools.write_corrupted_dataset,
}
DEMO_NAMES = tuple(_WRITERS)


def load_demo_data(cache: Path, name: str = "demo") -> tuple[DatasetSource, Path]:
    """Return a built-in dataset and the stimulus directory, which are generated in `cache` on first use."""
    if name not in DEMO_NAMES:
        raise InputError(f"There is no built-in data {name!r}.{suggest_names(name, DEMO_NAMES)}")
    root = _ensure_demo_dataset(cache, name)
    source = _TintedSource(root, cache) if name == "demo" else open_source(root, cache)
    return source, _ensure_demo_dataset(cache, "demo") / "stimuli"


def _ensure_demo_dataset(cache: Path, name: str) -> Path:
    root = cache / f"{name}-1"

    def generate_dataset() -> None:
        with stage_atomic_write(root) as temporary_path:
            _WRITERS[name](temporary_path, np.random.default_rng(DEMO_NAMES.index(name)))

    return populate_directory_once(root, generate_dataset)
