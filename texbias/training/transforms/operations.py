"""Pillow's image operations on a batch of square uint8 images, with one operation and value per image."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from texbias.data.photometric import compute_luminance
from texbias.training.kernels.transfer import copy_to_device
from texbias.training.transforms.chunks import iterate_chunks, truncate_to_levels, write_images

# Takes uint8 (N, height, width, 3), which it may overwrite, and float32 (N, 1, 1, 1). Returns uint8.
PixelOperation = Callable[[Tensor, Tensor], Tensor]


def _blend(pixels: Tensor, degenerate: Tensor, factors: Tensor) -> Tensor:
    return truncate_to_levels(pixels.mul_(factors).add_(degenerate * (1 - factors)).clamp_(0, 255))


def _interleave_channels(planes: Tensor) -> Tensor:
    return torch.stack(planes.unbind(1), dim=3)


def _adjust_brightness(images: Tensor, factors: Tensor) -> Tensor:
    return truncate_to_levels(images.float().mul_(factors).clamp_(max=255))


def _adjust_colour(images: Tensor, factors: Tensor) -> Tensor:
    planes = images.permute(0, 3, 1, 2).contiguous().float()
    return _interleave_channels(_blend(planes, compute_luminance(planes), factors))


def _adjust_contrast(images: Tensor, factors: Tensor) -> Tensor:
    pixels = images.float()
    return _blend(pixels, compute_luminance(_reduce_channels(pixels, torch.mean).movedim(3, 1)), factors)


def _adjust_sharpness(images: Tensor, factors: Tensor) -> Tensor:
    """Pillow's SMOOTH filter is a 3×3 box with a centre weight of 5. It leaves the border unchanged."""
    levels = images.short()
    column_sums = (levels[:, :-2] + levels[:, 1:-1]).add_(levels[:, 2:])
    box_sums = (column_sums[:, :, :-2] + column_sums[:, :, 1:-1]).add_(column_sums[:, :, 2:])
    interior = levels[:, 1:-1, 1:-1]
    changes = box_sums.sub_(interior, alpha=9).float().mul_((1 - factors) / 13)
    images[:, 1:-1, 1:-1] = truncate_to_levels(changes.add_(interior.float()).clamp_(0, 255))
    return images


def _reduce_channels(images: Tensor, reduce: Callable[..., Tensor]) -> Tensor:
    """Reduce to (N, 1, 1, 3). Rows go first, because a CPU does not vectorise over three channels."""
    return reduce(reduce(images, 1, keepdim=True), 2, keepdim=True)


def _stretch_contrast(images: Tensor, _: Tensor) -> Tensor:
    low, high = (_reduce_channels(images, reduce).float() for reduce in (torch.amin, torch.amax))
    shift, scale = torch.where(high > low, low, 0), torch.where(high > low, 255 / (high - low), 1)
    shift, scale = (value.repeat(1, 1, images.shape[2], 1) for value in (shift, scale))
    return truncate_to_levels(images.float().sub_(shift).mul_(scale))


def _equalize(images: Tensor, _: Tensor) -> Tensor:
    """Each channel's histogram and lookup table is a row of 256 entries."""
    count, width = len(images), images.shape[2]
    offsets = torch.arange(0, 768 * count, 256, dtype=torch.int32, device=images.device).view(count, 1, 1, 3)
    entries = images.int().add_(offsets.repeat(1, 1, width, 1)).flatten()
    if images.is_cpu:
        histograms = entries.bincount(minlength=768 * count)
    else:  # `bincount` would synchronize with the device
        histograms = entries.new_zeros(768 * count).index_add_(0, entries, torch.ones_like(entries))
    histograms = histograms.view(-1, 256)
    counts_below = histograms.cumsum(1) - histograms
    steps = (counts_below * (histograms > 0)).amax(1, keepdim=True) // 255
    tables = ((counts_below + steps // 2) // steps.clamp(min=1)).clamp_(max=255)
    tables = torch.where(steps > 0, tables, torch.arange(256, device=images.device))
    return tables.byte().flatten().index_select(0, entries).view(images.shape)


def _posterize(images: Tensor, bit_counts: Tensor) -> Tensor:
    return images.bitwise_and_((256 - 2 ** (8 - bit_counts)).round_().byte())


def _solarize(images: Tensor, thresholds: Tensor) -> Tensor:
    """Invert the values from `thresholds` up. A comparison and `where` are several times slower on a CPU."""
    first_inverted = thresholds.ceil().clamp_(max=256)
    last_kept = (first_inverted - 1).clamp_(min=0).byte()
    is_above = images.maximum(last_kept).sub_(last_kept).clamp_(max=1)
    return images.bitwise_xor_(is_above.bitwise_or_((first_inverted == 0).byte()).mul_(255))


def _add_to_dark_values(images: Tensor, amounts: Tensor) -> Tensor:
    """timm's SolarizeAdd. `amounts` are at most 128, so the sums cannot overflow."""
    is_dark = images.bitwise_not().bitwise_and_(128).clamp_(max=1)
    return images.add_(is_dark.mul_(amounts.byte()))


PIXEL_OPERATIONS: dict[str, PixelOperation] = {
    "autocontrast": _stretch_contrast,
    "brightness": _adjust_brightness,
    "colour": _adjust_colour,
    "contrast": _adjust_contrast,
    "equalize": _equalize,
    "invert": lambda images, _: images.bitwise_not_(),
    "posterize": _posterize,
    "sharpness": _adjust_sharpness,
    "solarize": _solarize,
    "solarize_add": _add_to_dark_values,
}
AFFINE_OPERATIONS = ("rotate", "shear_x", "shear_y", "translate_x", "translate_y")


def _compute_affine_matrices(names: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return (N, 6): the maps from output to input coordinates, which run from -1 to 1.

    A rotation is in degrees about the centre, a shear is about the top left corner, and a translation is a
    fraction of the side. The signs are Pillow's.
    """
    degrees, shear_x, shear_y, shift_x, shift_y = (values * (names == name) for name in AFFINE_OPERATIONS)
    cosine, sine = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    rows = [cosine, shear_x - sine, shear_x + 2 * shift_x], [shear_y + sine, cosine, shear_y + 2 * shift_y]
    return np.stack([*rows[0], *rows[1]], axis=1)


def _warp(images: Tensor, matrices: Tensor, fill: Tensor) -> Tensor:
    """Bilinear. `fill` is the colour outside the image, as (3,)."""
    count, side = images.shape[:2]
    matrices = matrices.view(count, 1, 2, 3)
    centres = torch.linspace(1 / side - 1, 1 - 1 / side, side, device=images.device)
    # One product gives the grid, several times faster than `affine_grid`.
    row_terms = torch.stack([centres, torch.ones_like(centres)], dim=1)
    column_terms = matrices[..., 0] * centres[:, None] + matrices[..., 2]
    grid = row_terms @ torch.stack([matrices[..., 1].expand_as(column_terms), column_terms], 1).flatten(2)
    pixels = images.float().sub_(fill.repeat(side, 1)).permute(0, 3, 1, 2)
    warped = F.grid_sample(pixels, grid.view(count, side, side, 2), align_corners=False)
    return _interleave_channels(truncate_to_levels(warped.add_(fill[:, None, None] + 0.5)))


def apply_operations(
    images: Tensor, names: np.ndarray, values: np.ndarray, fill: Sequence[int] = (0, 0, 0)
) -> Tensor:
    """Apply the operation `names[i]` with `values[i]` to image `i` of uint8 (N, side, side, 3), in place.

    The images are grouped by operation on the host. The name "identity" leaves an image unchanged.
    """
    is_affine = np.isin(names, AFFINE_OPERATIONS)
    groups = np.where(is_affine, "affine", names)
    order = groups.argsort(kind="stable")
    host_parameters = np.column_stack([values, _compute_affine_matrices(names, values)])[order]
    indices, parameters, fill_colour = (
        copy_to_device(array, images.device)
        for array in (order, host_parameters.astype(np.float32), np.array(fill, np.float32))
    )
    operations = PIXEL_OPERATIONS | {"affine": partial(_warp, fill=fill_colour)}
    for name, start, count in zip(*np.unique(groups[order], True, return_counts=True), strict=True):
        for chunk in iterate_chunks(images, int(start + count), int(start)) if name != "identity" else ():
            arguments = parameters[chunk, 1:] if name == "affine" else parameters[chunk, 0, None, None, None]
            result = operations[name](images.index_select(0, indices[chunk]), arguments)
            write_images(images, indices[chunk], result)
    return images
