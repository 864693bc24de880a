"""Navon figures: a large letter (shape) made of another (texture). Hermann & Kornblith, Section 3."""

import itertools
import json
import math
import string
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from texbias.data.sources.decode import MAX_SIDE
from texbias.data.sources.pools import NAVON_MARKER_FILENAME
from texbias.errors import InputError
from texbias.io.files import require_empty_directory, stage_atomic_write
from texbias.io.threads import map_threaded
from texbias.synthetic.pixel_letters import get_letter_bitmap

MIN_RESOLUTION = 64

# The center, and towards each corner.
_POSITIONS = ((0, 0), (-1, -1), (1, -1), (-1, 1), (1, 1))
_MAX_ANGLE = 45

# The fraction of the image's side that a rotated figure may span. The rest is the margin for translation.
_MAX_SPAN_FRACTION = 0.88


def generate_navon(output: str | Path, resolution: int = 224, seed: int = 0) -> int:
    """Write each pair of different letters at five positions, and return the number of images."""
    output = Path(output).expanduser()
    if not MIN_RESOLUTION <= resolution <= MAX_SIDE:
        raise InputError(
            f"Navon figures require a resolution from {MIN_RESOLUTION} to {MAX_SIDE}, not {resolution}."
        )
    require_empty_directory(output)
    # Small images have fewer letters per figure, so that each stays legible.
    render, rows, columns = (_render_font_glyph, 11, 9) if resolution >= 160 else (_render_bitmap_glyph, 5, 5)
    scale_factor = math.ceil(128 / resolution)
    cell_size = int(_MAX_SPAN_FRACTION * scale_factor * resolution / math.hypot(rows, columns))
    glyphs = {letter: render(letter) for letter in string.ascii_lowercase}
    grids = {letter: _compute_grid(glyph, rows, columns) for letter, glyph in glyphs.items()}
    tiles = {letter: _render_tile(glyph, cell_size) for letter, glyph in glyphs.items()}
    rng = np.random.default_rng(seed)
    with stage_atomic_write(output.resolve()) as temporary_path:
        return write_figures(temporary_path, grids, tiles, resolution, rng, scale_factor)


def _render_bitmap_glyph(letter: str) -> Image.Image:
    return Image.fromarray(get_letter_bitmap(letter)).resize((100, 100), Image.Resampling.NEAREST)


def _render_font_glyph(letter: str) -> Image.Image:
    """The capital letter, white on black."""
    import matplotlib

    font = ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSansMono-Bold.ttf"), 200)
    image = Image.new("L", (300, 300))
    ImageDraw.Draw(image).text((50, 10), letter.upper(), fill=255, font=font)
    return image.crop(image.getbbox())


def _compute_grid(glyph: Image.Image, rows: int, columns: int) -> np.ndarray:
    """Return a mask of the cells in which the large letter has a small one."""
    return np.asarray(glyph.resize((columns, rows), Image.Resampling.BOX)) > 127


def _render_tile(glyph: Image.Image, cell_size: int) -> np.ndarray:
    size = round(0.83 * cell_size)
    resized = ImageOps.pad(glyph, (size, size), Image.Resampling.LANCZOS)
    return np.pad(np.asarray(resized), (0, cell_size - size))


def write_figures(
    root: Path,
    grids: Mapping[str, np.ndarray],
    tiles: Mapping[str, np.ndarray],
    resolution: int,
    rng: np.random.Generator,
    scale_factor: int = 1,
    repeat_count: int = 1,
    suffix: str = "png",
) -> int:
    """Write figures, named like cue-conflict stimuli. `tiles` are supersampled by `scale_factor`."""
    positions = list(enumerate(_POSITIONS * repeat_count, start=1))
    figures = [
        (shape, texture, number, position, rng.uniform(-_MAX_ANGLE, _MAX_ANGLE))
        for shape, texture in itertools.permutations(grids, 2)
        for number, position in positions
    ]

    def write_figure(figure: tuple[str, str, int, tuple[int, int], float]) -> None:
        shape, texture, number, position, angle = figure
        pixels = np.kron(grids[shape], tiles[texture])
        image = _position_figure(pixels, scale_factor * resolution, position, angle).reduce(scale_factor)
        path = root / shape / f"{shape}{number}-{texture}{number}.{suffix}"
        ImageOps.invert(image).save(path, compress_level=1)

    for shape in grids:
        (root / shape).mkdir(parents=True)
    (root / NAVON_MARKER_FILENAME).write_text(json.dumps({"format": 1}))
    return len(list(map_threaded(write_figure, figures)))


def _position_figure(
    figure: np.ndarray, resolution: int, position: tuple[int, int], angle: float
) -> Image.Image:
    height, width = figure.shape
    margin = int((0.98 * resolution - math.hypot(height, width)) / 2)
    canvas = Image.new("L", (resolution, resolution))
    canvas.paste(Image.fromarray(figure), ((resolution - width) // 2, (resolution - height) // 2))
    translation = margin * position[0], margin * position[1]
    return canvas.rotate(angle, Image.Resampling.BILINEAR, translate=translation)
