"""Listing style images, and resizing images to a network's input size."""

from pathlib import Path

import numpy as np
from PIL import Image

from texbias.data.sources.image_files import iterate_image_files
from texbias.errors import InputError


def list_style_files(directory: Path) -> list[str]:
    if not directory.is_dir():
        raise InputError(f"The styles directory {directory} does not exist.")
    files = list(iterate_image_files(directory.absolute()))
    if not files:
        raise InputError(f"The styles directory {directory} has no images.")
    return files


def resize_image(image: np.ndarray, height: int, width: int) -> np.ndarray:
    if image.shape[:2] == (height, width):
        return image
    return np.asarray(Image.fromarray(image).resize((width, height), Image.Resampling.BICUBIC))


def clamp_shorter_side(image: np.ndarray, maximum: int, minimum: int = 1) -> np.ndarray:
    """Resize so that the shorter side is in this range. Upscaling is minimal, since it blurs texture."""
    size = max(minimum, min(maximum, *image.shape[:2]))
    if size == min(image.shape[:2]):
        return image
    # The aspect ratio is limited to 4, which bounds memory.
    height, width = (min(round(side * size / min(image.shape[:2])), 4 * size) for side in image.shape[:2])
    return resize_image(image, height, width)
