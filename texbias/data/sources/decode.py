"""Decodes image files to RGB arrays."""

import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageOps

from texbias.errors import InputError

# A lower limit would blur the small random crops, and so alter the texture.
MAX_SIDE = 500

# The limits on a file's declared size, which is checked before any pixel is decoded.
MAX_FILE_PIXELS, MAX_FILE_SIDE = 120_000_000, 65_535
_SIZE_LIMIT = f"the limit of {MAX_FILE_PIXELS:,} pixels, or {MAX_FILE_SIDE:,} on a side"
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # Pillow warns from 89 million


def decode_image(file: str | BinaryIO) -> np.ndarray:
    """Return uint8 (height, width, 3). EXIF rotation and alpha are ignored, as in ImageNet training."""
    return _decode_file(_drop_alpha, file)


def decode_stimulus(file: str) -> np.ndarray:
    """Like `decode_image`, but composited on a white background and with EXIF rotation applied."""
    return _decode_file(_render_stimulus, file)


def needs_rendering(file: str) -> bool:
    """Whether transparency or EXIF rotation changes what `decode_stimulus` returns for `file`."""
    with _open_image(file) as image:
        is_16_bit = _is_16_bit(image)
        if not (image.has_transparency_data or "exif" in image.info or is_16_bit):
            return False
        rgb = _convert_to_rgb(image)
        rendered = _render_stimulus(image, rgb)
        if is_16_bit:
            _check_16_bit_range(rendered)
        return not np.array_equal(np.asarray(rendered), np.asarray(rgb))


@contextmanager
def _open_image(file: str | BinaryIO) -> Iterator[Image.Image]:
    """Any exception in the block becomes an `InputError` that names `file`."""
    try:
        with Image.open(file) as image:
            if image.width * image.height > MAX_FILE_PIXELS or max(image.size) > MAX_FILE_SIDE:
                raise Image.DecompressionBombError
            yield image
    except Exception as error:  # Pillow's decoders raise many types.
        cause = f"it exceeds {_SIZE_LIMIT}" if isinstance(error, Image.DecompressionBombError) else error
        raise InputError(f"Cannot read the image {file}: {cause}. Replace or remove it.") from None


def _decode_file(
    flatten: Callable[[Image.Image, Image.Image], Image.Image], file: str | BinaryIO
) -> np.ndarray:
    """`flatten` takes the file's image and its RGB conversion, and returns the RGB image to use."""
    with _open_image(file) as original:
        is_16_bit = _is_16_bit(original)
        image = flatten(original, _convert_to_rgb(original))
        if is_16_bit:
            _check_16_bit_range(image)
    return np.asarray(limit_image_size(image))


def limit_image_size(image: Image.Image) -> Image.Image:
    """Downscale `image` if its long side exceeds `MAX_SIDE`."""
    if max(image.size) <= MAX_SIDE:
        return image
    width, height = (max(1, round(side * MAX_SIDE / max(image.size))) for side in image.size)
    return image.resize((width, height), Image.Resampling.BICUBIC)


def _is_16_bit(image: Image.Image) -> bool:
    """Call before loading: Pillow reduces 16-bit colour to 8 bits, which only a tile's raw mode shows."""
    return image.mode.startswith("I") or bool(re.search(";16[BLN]", str(getattr(image, "tile", ())[:1])))


def _check_16_bit_range(image: Image.Image) -> None:
    """Cameras store 10 to 14 bits in 16 without scaling them, and need not declare how many."""
    if np.asarray(image).max() < 2**14 >> 8:
        raise ValueError(
            f"it has 16 bits per channel, but all values are under {2**14:,}, as with unscaled 10, 12 or 14 "
            "bits, so it would be nearly black. It must be scaled to the full range, or saved with 8 bits"
        )


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.mode in ("F", "I"):  # floats and 32-bit integers have no defined range
        lower_bound, upper_bound = (1, 255) if image.mode == "F" else (255, 65_535)
        values = np.asarray(image)
        if not lower_bound < values.max() <= upper_bound or (image.mode == "I" and values.min() < 0):
            raise ValueError(
                f"its 32-bit values range from {values.min():g} to {values.max():g}, so it must be saved "
                "with 8 or 16 unsigned bits"
            )
    if image.mode.startswith("I"):  # Pillow's own conversion clips 16-bit greys to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image.convert("RGB")


def _get_alpha(image: Image.Image) -> Image.Image:
    return image.convert("RGBA").getchannel("A")


def _drop_alpha(image: Image.Image, rgb: Image.Image) -> Image.Image:
    if image.has_transparency_data and rgb.getcolors(1) and not _get_alpha(image).getcolors(1):
        raise ValueError(
            "its content is only in its alpha channel, which is ignored in a dataset, so it would be blank. "
            "It must be saved on an opaque background"
        )
    return rgb


def _render_stimulus(image: Image.Image, rgb: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        rgb = Image.composite(rgb, Image.new("RGB", rgb.size, "white"), _get_alpha(image))
    if "exif" in image.info:
        rgb.info["exif"] = image.info["exif"]
        rgb = ImageOps.exif_transpose(rgb)
    return rgb


def estimate_bytes[T](read: Callable[[T], np.ndarray], items: Sequence[T]) -> float:
    """Estimate the total size of `read(item)` over `items`, from an evenly spaced sample."""
    return len(items) * float(np.mean([read(item).size for item in items[:: max(1, len(items) // 32)]]))
