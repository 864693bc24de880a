"""Built-in data for the labeling schemes: natural images with restyled copies, and OOD images."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from texbias.io.markers import MARKER_FORMAT_VERSION, STYLIZED_MARKER
from texbias.synthetic.demo_drawing import (
    IMAGE_SIZE,
    OBJECT_CLASSES,
    TEXTURE_PATTERNS,
    TINTS,
    Outline,
    ScalarField,
    add_noise,
    save_image,
)

_IMAGES_PER_CLASS = {"train": 120, "val": 40}

_STYLES: dict[str, ScalarField] = {
    "lattice": lambda u, v: 1.4 * np.sin(u / 1.5) * np.sin(v / 1.5),
    "blotches": lambda u, v: np.tanh(3 * np.sin(u / 2.5) * np.sin(v / 2.5)),
    "ripples": lambda u, v: np.sin(np.hypot(u - np.pi, v - np.pi) / 1.3),
}

# The fraction of an image's texture that a style replaces. At the minimum it looks almost natural.
_STRENGTH_RANGE = (0.15, 1.0)
_OVERLAY_AMPLITUDE = 0.28

# Low opacity keeps the shape task from being trivial.
_OPACITY_RANGE = (0.2, 1.0)


def write_paired_dataset(shapes: Sequence[str], style: str, root: Path, rng: np.random.Generator) -> None:
    for directory, name, outline, pattern, tint in _sample_objects(shapes, root, rng):
        save_image(add_noise(outline.fill_pattern(pattern, tint, rng), rng), directory / "natural", name)
        save_image(_render_stylized(outline, pattern, tint, style, rng), directory / "stylized", name)


def write_stylized_dataset(shapes: Sequence[str], root: Path, rng: np.random.Generator) -> None:
    for directory, name, outline, pattern, tint in _sample_objects(shapes, root, rng):
        style = list(_STYLES)[rng.integers(len(_STYLES))]
        save_image(_render_stylized(outline, pattern, tint, style, rng), directory / "stylized", name)


def _sample_objects(
    shapes: Sequence[str], root: Path, rng: np.random.Generator
) -> Iterator[tuple[Path, str, Outline, np.ndarray, str]]:
    """Create `root` with its marker, and yield (directory, name, outline, pattern, tint) for each image."""
    root.mkdir()
    marker = {"format": MARKER_FORMAT_VERSION, "complete": True}
    (root / STYLIZED_MARKER.filename).write_text(json.dumps(marker))
    for split, count in _IMAGES_PER_CLASS.items():
        for class_index, shape in enumerate(shapes):
            texture = TEXTURE_PATTERNS[OBJECT_CLASSES[class_index % len(OBJECT_CLASSES)]]
            for index in range(count):
                outline, tint = Outline.sample(shape, rng), list(TINTS)[index % 2]
                outline = replace(outline, coverage=outline.coverage * rng.uniform(*_OPACITY_RANGE))
                pattern = outline.sample_pattern(texture, rng)
                yield root / split / shape, f"{shape}-{index}", outline, pattern, tint


def _render_stylized(
    outline: Outline, pattern: np.ndarray, tint: str, style: str, rng: np.random.Generator
) -> np.ndarray:
    """As in style transfer, the object's own texture fades and the style covers the whole image."""
    strength = rng.uniform(*_STRENGTH_RANGE)
    overlay = _OVERLAY_AMPLITUDE * strength * outline.sample_pattern(_STYLES[style], rng)
    return add_noise(outline.fill_pattern((1 - strength) * pattern, tint, rng) + overlay[..., None], rng)


def write_ood_dataset(root: Path, rng: np.random.Generator) -> None:
    """Patches of colour with no object in them."""
    for split, count in (("train", 20), ("val", 80)):
        for name, rows, columns in (("tiles", 4, 4), ("bands", 4, 1), ("panels", 1, 4)):
            for index in range(count):
                patches = rng.uniform(0.1, 0.6, (rows, columns, 1)) * rng.uniform(0.6, 1, 3)
                colours = patches.repeat(IMAGE_SIZE // rows, axis=0).repeat(IMAGE_SIZE // columns, axis=1)
                save_image(add_noise(colours, rng), root / split / name, f"{name}-{index}")
