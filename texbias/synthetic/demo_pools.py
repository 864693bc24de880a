"""Synthetic substitutes for the three datasets of Hermann & Kornblith, Section 3."""

import itertools
from collections.abc import Callable
from pathlib import Path

import numpy as np

from texbias.data.sources.pools import SEVERITIES
from texbias.synthetic import navon
from texbias.synthetic.demo_drawing import IMAGE_SIZE, OBJECT_CLASSES, TINTS, Outline, add_noise, save_image
from texbias.synthetic.pixel_letters import get_letter_bitmap

_NAVON_LETTERS = "aehlopstvx"

# At 32 px, the small letters of a rotated figure would be under 4 px high.
_NAVON_RESOLUTION = 48


def write_conflict_dataset(root: Path, rng: np.random.Generator) -> None:
    """Ten outlines of each shape, each in three exemplars of every other class's texture."""
    seeds = {key: rng.integers(2**32) for key in itertools.product(OBJECT_CLASSES, (1, 2, 3))}
    for shape, i in itertools.product(OBJECT_CLASSES, range(1, 11)):
        outline = Outline.sample(shape, rng)
        for (texture, j), seed in seeds.items():
            if texture != shape:
                tint = list(TINTS)[(i + j) % 2]
                colours = outline.render_texture(texture, tint, np.random.default_rng(seed))
                save_image(add_noise(colours, rng), root / shape, f"{shape}{i}-{texture}{j}")


def write_navon_dataset(root: Path, rng: np.random.Generator) -> None:
    # Bitmap letters, since a font's rendering differs between machines.
    grids = {letter: get_letter_bitmap(letter) > 0 for letter in _NAVON_LETTERS}
    tiles = {letter: np.pad(get_letter_bitmap(letter), (0, 1)) for letter in _NAVON_LETTERS}
    navon.write_figures(root, grids, tiles, _NAVON_RESOLUTION, rng, repeat_count=2, suffix="bmp")


def _apply_blur(colours: np.ndarray, severity: int, rng: np.random.Generator) -> np.ndarray:
    for axis in (0, 1) * severity:
        colours = (np.roll(colours, 1, axis) + 2 * colours + np.roll(colours, -1, axis)) / 4
    return colours


def _apply_pixelation(colours: np.ndarray, severity: int, rng: np.random.Generator) -> np.ndarray:
    cell_count = 18 - 2 * severity
    nearest = ((np.arange(IMAGE_SIZE) * cell_count // IMAGE_SIZE + 0.5) * IMAGE_SIZE / cell_count).astype(int)
    return colours[nearest][:, nearest]


def _add_impulse_noise(colours: np.ndarray, severity: int, rng: np.random.Generator) -> np.ndarray:
    mask = rng.random(colours.shape) < 0.03 * severity
    return np.where(mask, rng.integers(2, size=colours.shape), colours)


_CORRUPTIONS: dict[str, Callable[[np.ndarray, int, np.random.Generator], np.ndarray]] = {
    "gaussian_noise": lambda colours, severity, rng: add_noise(colours, rng, 0.04 + 0.05 * severity),
    "impulse_noise": _add_impulse_noise,
    "gaussian_blur": _apply_blur,
    "pixelate": _apply_pixelation,
    "contrast": lambda colours, severity, _: colours.mean() + (colours - colours.mean()) / (1 + severity / 2),
    "brightness": lambda colours, severity, _: colours + 0.08 * severity,
}


def write_corrupted_dataset(root: Path, rng: np.random.Generator) -> None:
    for shape, index in itertools.product(OBJECT_CLASSES, range(10)):
        # Every class has every texture, so that only the outline determines the class.
        texture, tint = OBJECT_CLASSES[index % len(OBJECT_CLASSES)], list(TINTS)[index % 2]
        colours = add_noise(Outline.sample(shape, rng).render_texture(texture, tint, rng), rng, 0.05)
        for (name, corrupt), severity in itertools.product(_CORRUPTIONS.items(), SEVERITIES):
            directory = root / name / str(severity) / shape
            save_image(corrupt(colours, severity, rng), directory, f"{shape}-{index}")
