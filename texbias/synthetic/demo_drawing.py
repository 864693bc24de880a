"""Drawing the built-in images: an outline filled with a pattern. A flip changes neither's class."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

IMAGE_SIZE = 32
OBJECT_CLASSES = ("disc", "triangle", "cross", "ring", "bar", "square")
TINTS = {"warm": (1.0, 0.85, 0.6), "cool": (0.6, 0.85, 1.0)}

# These two balance the cues. See docs/methods.md.
_CONTRAST_RANGE = (0.2, 0.4)
NOISE_STD = 0.25

_GRID = np.mgrid[:IMAGE_SIZE, :IMAGE_SIZE] - (IMAGE_SIZE - 1) / 2

ScalarField = Callable[[np.ndarray, np.ndarray], np.ndarray]


def _measure_box(x: np.ndarray, y: np.ndarray, half_width: float, half_height: float) -> np.ndarray:
    """The signed distance from a centered box."""
    return np.maximum(abs(x) - half_width, abs(y) - half_height)


def _render_spots(u: np.ndarray, v: np.ndarray) -> np.ndarray:
    return (np.sin(u) + 1) * (np.sin(v) + 1) / 2 - 0.5


# The signed distance from each outline, negative inside it.
SHAPE_DISTANCE_FIELDS: dict[str, ScalarField] = {
    "disc": lambda x, y: np.hypot(x, y) - 0.95,
    "triangle": lambda x, y: np.maximum(y - 0.75, 0.87 * abs(x) - 0.5 * y - 0.6),
    "cross": lambda x, y: np.maximum(np.minimum(abs(x), abs(y)) - 0.38, _measure_box(x, y, 1.1, 1.1)),
    "ring": lambda x, y: abs(np.hypot(x, y) - 0.8) - 0.32,
    "bar": lambda x, y: _measure_box(x, y, 1.15, 0.5),
    "square": lambda x, y: _measure_box(x, y, 0.9, 0.9),
    "pillar": lambda x, y: _measure_box(x, y, 0.5, 1.15),
    "diamond": lambda x, y: 0.71 * (abs(x) + abs(y)) - 0.8,
    "wedge": lambda x, y: SHAPE_DISTANCE_FIELDS["triangle"](x, -y),
    "saltire": lambda x, y: SHAPE_DISTANCE_FIELDS["cross"](0.71 * (x + y), 0.71 * (x - y)),
    "frame": lambda x, y: abs(_measure_box(x, y, 0.75, 0.75)) - 0.25,
    "tee": lambda x, y: np.minimum(_measure_box(x, y + 0.65, 1, 0.35), _measure_box(x, y, 0.35, 1)),
    "anvil": lambda x, y: SHAPE_DISTANCE_FIELDS["tee"](x, -y),
    "dome": lambda x, y: np.maximum(np.hypot(x, y - 0.55) - 1.15, y - 0.55),
    "bowl": lambda x, y: SHAPE_DISTANCE_FIELDS["dome"](x, -y),
    "cup": lambda x, y: np.maximum(_measure_box(x, y, 0.95, 0.95), -_measure_box(x, y + 0.6, 0.4, 1)),
    "arch": lambda x, y: SHAPE_DISTANCE_FIELDS["cup"](x, -y),
    "pair": lambda x, y: np.hypot(abs(x) - 0.62, y) - 0.55,
    "colon": lambda x, y: SHAPE_DISTANCE_FIELDS["pair"](y, x),
    "rails": lambda x, y: _measure_box(x, abs(y) - 0.65, 1, 0.3),
}

TEXTURE_PATTERNS: dict[str, ScalarField] = {
    "disc": lambda u, v: np.sin(u),
    "triangle": lambda u, v: np.sin(v),
    "cross": lambda u, v: 1.4 * np.sin(u) * np.sin(v),
    "ring": lambda u, v: np.sin(u / 2),
    "bar": lambda u, v: 1.3 * _render_spots(u, v),
    "square": lambda u, v: np.sin(v / 2),
    "pillar": lambda u, v: -1.3 * _render_spots(u, v),
    "diamond": lambda u, v: 0 * u,
}


@dataclass(frozen=True)
class Outline:
    """One exemplar of a shape: its local coordinates, and the fraction of each pixel that it covers."""

    x: np.ndarray
    y: np.ndarray
    coverage: np.ndarray

    @staticmethod
    def sample(shape: str, rng: np.random.Generator) -> "Outline":
        y, x = _GRID - rng.uniform(-3, 3, (2, 1, 1))
        angle, radius = rng.uniform(-0.2, 0.2), rng.uniform(9, 13)
        x, y = x * np.cos(angle) - y * np.sin(angle), x * np.sin(angle) + y * np.cos(angle)
        distance = radius * SHAPE_DISTANCE_FIELDS[shape](x / radius, y / radius)
        return Outline(x, y, np.clip(0.5 - distance, 0, 1))

    def sample_pattern(self, pattern: ScalarField, rng: np.random.Generator) -> np.ndarray:
        frequency, phase = 2 * np.pi / rng.uniform(4, 5.5), rng.uniform(0, 2 * np.pi, 2)
        return pattern(self.x * frequency + phase[0], self.y * frequency + phase[1])

    def fill_pattern(self, pattern: np.ndarray, tint: str, rng: np.random.Generator) -> np.ndarray:
        """Return RGB values in approximately 0..1."""
        fill = rng.uniform(0.55, 0.7) + rng.uniform(*_CONTRAST_RANGE) * pattern
        grey = self.coverage * fill + (1 - self.coverage) * rng.uniform(0.1, 0.3)
        return grey[..., None] * np.array(TINTS[tint])

    def render_texture(self, texture: str, tint: str, rng: np.random.Generator) -> np.ndarray:
        return self.fill_pattern(self.sample_pattern(TEXTURE_PATTERNS[texture], rng), tint, rng)


def add_noise(colours: np.ndarray, rng: np.random.Generator, std: float = NOISE_STD) -> np.ndarray:
    return colours + rng.normal(0, std, colours.shape)


def save_image(colours: np.ndarray, directory: Path, name: str) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    pixels = (255 * colours.clip(0, 1)).round().astype(np.uint8)
    # BMP, because its bytes, and so the fingerprint, depend on no compression library.
    Image.fromarray(pixels).save(directory / f"{name}.bmp")
