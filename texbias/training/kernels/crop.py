"""Crop, resize, flip and normalise in one Triton kernel that reads directly from the uint8 store."""

from itertools import product

import numpy as np
import torch
import triton
import triton.language as tl

from texbias.data.loading import augment
from texbias.data.loading.store import PackedImages, gather_images
from texbias.training.kernels.selection import MismatchError
from texbias.training.kernels.transfer import copy_to_device

PIXELS_PER_PROGRAM = 256


@triton.jit
def _compute_filter_window(index: tl.tensor, length: tl.tensor, resized_length: tl.tensor) -> tuple:
    """Return the triangle filter's center, radius, first tap and maximum tap count along one axis."""
    scale = length.to(tl.float32) / resized_length.to(tl.float32)
    radius = tl.maximum(scale, 1.0)
    center = (index.to(tl.float32) + 0.5) * scale - 0.5
    first_tap = tl.maximum(tl.ceil(center - radius), 0.0).to(tl.int32)
    return center, radius, first_tap, (2 * radius).to(tl.int32) + 1


@triton.jit
def _store_channel(target: tl.tensor, value: tl.tensor, affine: tl.tensor, mask: tl.tensor) -> None:
    """Round to an 8-bit level, as the plain path does, then scale and shift."""
    tl.store(target, tl.floor(value + 0.5) * tl.load(affine) + tl.load(affine + 3), mask)


@triton.jit
def crop_kernel(
    store: tl.tensor,
    table: tl.tensor,
    affine: tl.tensor,
    output: tl.tensor,
    SIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    image = tl.program_id(1).to(tl.int64)
    pixel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = pixel < SIDE * SIDE

    # A table row holds the box's offset in the store, the image's row stride, then the crop parameters.
    row = table + 9 * image
    box = store + tl.load(row)
    stride = tl.load(row + 1).to(tl.int32)
    height, width = tl.load(row + 2).to(tl.int32), tl.load(row + 3).to(tl.int32)
    column = tl.where(tl.load(row + 8) != 0, SIDE - 1 - pixel % SIDE, pixel % SIDE)
    y_index = pixel // SIDE + tl.load(row + 6)
    y_center, y_radius, y_first, y_tap_count = _compute_filter_window(y_index, height, tl.load(row + 4))
    x_index = column + tl.load(row + 7)
    x_center, x_radius, x_first, x_tap_count = _compute_filter_window(x_index, width, tl.load(row + 5))

    red = tl.zeros((BLOCK,), tl.float32)
    green = tl.zeros((BLOCK,), tl.float32)
    blue = tl.zeros((BLOCK,), tl.float32)
    weight_sum = tl.zeros((BLOCK,), tl.float32)
    for dy in range(y_tap_count):
        y = y_first + dy
        y_weight = tl.where(y < height, tl.maximum(y_radius - tl.abs(y - y_center), 0.0), 0.0)
        for dx in range(x_tap_count):
            x = x_first + dx
            weight = y_weight * tl.where(x < width, tl.maximum(x_radius - tl.abs(x - x_center), 0.0), 0.0)
            source, tap_mask = box + (y * stride + 3 * x), mask & (weight > 0)
            red += weight * tl.load(source, tap_mask, 0).to(tl.float32)
            green += weight * tl.load(source + 1, tap_mask, 0).to(tl.float32)
            blue += weight * tl.load(source + 2, tap_mask, 0).to(tl.float32)
            weight_sum += weight

    weight_sum = tl.where(mask, weight_sum, 1.0)
    target = output + 3 * (image * SIDE * SIDE + pixel)
    _store_channel(target, red / weight_sum, affine, mask)
    _store_channel(target + 1, green / weight_sum, affine + 1, mask)
    _store_channel(target + 2, blue / weight_sum, affine + 2, mask)


def resample_crops(
    images: PackedImages, crops: np.ndarray, resolution: int, affine: torch.Tensor, precision: torch.dtype
) -> torch.Tensor:
    """Return (images, resolution, resolution, 3) crops, normalised by `affine` and on its device."""
    device = affine.device
    if images.pixels.device != device:
        boxes, crops = augment.extract_crop_boxes(images, crops)
        images = gather_images(boxes, device)
    strides = 3 * images.sizes[:, 1]
    top, left = crops[:, augment.BOX_CORNER].T
    table = crops.copy()
    table[:, 0], table[:, 1] = images.offsets + top * strides + 3 * left, strides
    output = torch.empty(len(images), resolution, resolution, 3, dtype=precision, device=device)
    grid = (triton.cdiv(resolution**2, PIXELS_PER_PROGRAM), len(images))
    crop_kernel[grid](
        images.pixels, copy_to_device(table, device), affine, output, resolution, PIXELS_PER_PROGRAM
    )
    return output


def verify_numerics(device: torch.device) -> None:
    """Raise `MismatchError` if the kernel disagrees with torch on this device."""
    generator = np.random.default_rng(0)
    sizes = [(9, 14), (70, 45), (24, 24), (31, 90)]
    arrays = [generator.integers(256, size=(*size, 3), dtype=np.uint8) for size in sizes]
    images = PackedImages.from_arrays(arrays)
    normaliser = augment.Normaliser(device)
    for policy, store in product(("random", "mild"), (images, images.to(device))):
        crops = augment.sample_training_crops(images.sizes, policy, 24, flip=True, seed=0, step=0)
        actual = resample_crops(store, crops, 24, normaliser.affine, torch.float32).permute(0, 3, 1, 2)
        expected = normaliser(augment.resample_crops(images, crops, 24).to(device))
        # torch rounds to 8-bit levels after each axis, and the kernel only once.
        channel_errors = (actual - expected).abs().amax((0, 2, 3)) / normaliser.affine[0]
        if not (error := float(channel_errors.max())) < 1.01:
            raise MismatchError(f"The crop kernel differs from torch's by {error:.0f} of 255 levels.")
