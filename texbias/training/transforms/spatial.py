"""Quarter turns, the Sobel filter, cutout and random erasing."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from texbias.data import photometric
from texbias.training.kernels.transfer import copy_to_device
from texbias.training.transforms.chunks import iterate_chunks, write_images

# torchvision's and timm's RandomErasing.
_ERASING_AREAS, _ERASING_MIN_ASPECT, _ERASING_ATTEMPT_COUNT = (0.02, 1 / 3), 0.3, 10


def sample_quarter_turns(count: int, probability: float, rng: np.random.Generator) -> np.ndarray:
    return rng.integers(1, 4, size=count) * (rng.random(count) < probability)


def apply_quarter_turns(images: Tensor, turns: np.ndarray) -> Tensor:
    """Rotate each of (N, side, side, 3) anticlockwise by `turns` × 90°, in place."""
    order = copy_to_device(turns.argsort(kind="stable"), images.device)
    stops = np.bincount(turns, minlength=4).cumsum().tolist()
    positions = torch.arange(images[0, ..., 0].numel(), device=images.device).view(images.shape[1:3])
    for turn_count in (1, 2, 3):
        sources = positions.rot90(turn_count).flatten()  # a CPU gathers pixels faster than it transposes them
        for chunk in iterate_chunks(images, stops[turn_count], stops[turn_count - 1]):
            selected = images.index_select(0, order[chunk])
            write_images(
                images, order[chunk], selected.flatten(1, 2).index_select(1, sources).view_as(selected)
            )
    return images


def apply_sobel(images: Tensor, is_selected: np.ndarray, scale: float) -> Tensor:
    """Replace the selected (N, 3, height, width) in 0..1 by their luminance's gradient magnitude, in place.

    With a `scale` of 1, a straight edge between black and white gives 1.
    """
    indices = copy_to_device(np.flatnonzero(is_selected), images.device)
    interleaved = images.permute(0, 2, 3, 1)
    for chunk in iterate_chunks(images, len(indices)):
        selected = interleaved.index_select(0, indices[chunk]).permute(0, 3, 1, 2)
        grey = F.pad(photometric.compute_luminance(selected)[:, 0], [1] * 4, mode="replicate")
        horizontal, vertical = grey[:, :, 2:] - grey[:, :, :-2], grey[:, 2:] - grey[:, :-2]
        horizontal = (horizontal[:, :-2] + horizontal[:, 2:]).add_(horizontal[:, 1:-1], alpha=2)
        vertical = (vertical[:, :, :-2] + vertical[:, :, 2:]).add_(vertical[:, :, 1:-1], alpha=2)
        magnitude = horizontal.square_().addcmul_(vertical, vertical).sqrt_().mul_(scale / 4).clamp_(max=1)
        write_images(interleaved, indices[chunk], torch.stack([magnitude] * 3, dim=3))
    return images


def sample_centred_boxes(lengths: np.ndarray, side: int, rng: np.random.Generator) -> np.ndarray:
    """Return squares around uniform centres, clipped to the image, as rows of (top, left, bottom, right)."""
    corners = rng.integers(side, size=(len(lengths), 2)) - lengths[:, None] // 2
    return np.concatenate([corners, corners + lengths[:, None]], axis=1).clip(0, side)


def sample_cutout_boxes(
    count: int, side: int, probability: float, size: float, rng: np.random.Generator
) -> np.ndarray:
    """DeVries & Taylor (2017). `size` is a fraction of `side`. An unselected image's box is empty."""
    return sample_centred_boxes(max(1, round(size * side)) * (rng.random(count) < probability), side, rng)


def sample_erasing_boxes(count: int, side: int, probability: float, rng: np.random.Generator) -> np.ndarray:
    """Zhong et al. (2020): the first of ten candidates that fits inside the image, or else an empty box."""
    shape, max_log_aspect = (count, _ERASING_ATTEMPT_COUNT), -math.log(_ERASING_MIN_ASPECT)
    areas = side**2 * rng.uniform(*_ERASING_AREAS, shape)
    aspects = np.exp(rng.uniform(-max_log_aspect, max_log_aspect, shape))
    candidates = np.round(np.sqrt(np.stack([areas * aspects, areas / aspects], axis=2))).astype(np.int64)
    fits = (candidates < side).all(axis=2)
    is_selected = (rng.random(count) < probability) & fits.any(axis=1)
    sizes = candidates[np.arange(count), fits.argmax(axis=1)] * is_selected[:, None]
    corners = (rng.random((count, 2)) * (side - sizes + 1)).astype(np.int64)
    return np.concatenate([corners, corners + sizes], axis=1)


def erase_boxes(inputs: Tensor, boxes: np.ndarray, noise_offsets: np.ndarray | None = None) -> Tensor:
    """Fill a box of each normalised (N, 3, side, side) in place: with 0, or with standard normal noise."""
    erase = erase_by_slices if inputs.is_cpu else erase_by_mask
    erase(inputs.permute(0, 2, 3, 1), boxes, noise_offsets)
    return inputs


def erase_by_slices(images: Tensor, boxes: np.ndarray, noise_offsets: np.ndarray | None) -> None:
    """For a CPU: it writes only the boxes."""
    pixels, offsets = images.numpy(), [] if noise_offsets is None else noise_offsets.tolist()
    noise = _get_noise_images(images).numpy() if offsets else np.empty(0)
    for index, (top, left, bottom, right) in enumerate(boxes.tolist()):
        if top < bottom:
            box = slice(top, bottom), slice(left, right)
            pixels[index][box] = noise[offsets[index]][box] if offsets else 0


def erase_by_mask(images: Tensor, boxes: np.ndarray, noise_offsets: np.ndarray | None) -> None:
    """For a GPU: the number of launches does not depend on the number of boxes."""
    bounds = copy_to_device(boxes, images.device)[:, :, None]
    positions = torch.arange(images.shape[1], device=images.device)
    in_rows, in_columns = ((positions >= bounds[:, :2]) & (positions < bounds[:, 2:])).unbind(1)
    mask = in_rows[:, :, None, None] & in_columns[:, None, :, None]
    if noise_offsets is None:
        images.masked_fill_(mask, 0)
    else:
        noise = _get_noise_images(images)[copy_to_device(noise_offsets, images.device)]
        torch.where(mask, noise.to(images.dtype), images, out=images)


def _get_noise_images(images: Tensor) -> Tensor:
    return photometric.get_noise_windows(images[0].numel(), images.device).unflatten(1, images.shape[1:])
