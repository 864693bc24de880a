"""Sample order, crops and flips, each a pure function of (seed, step)."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F

from texbias.data.loading.store import PackedImages

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

# Each channel's mean and standard deviation, for pixels from 0 to 1.
ChannelStatistics = tuple[tuple[float, ...], tuple[float, ...]]
NAMED_STATISTICS: dict[str, ChannelStatistics] = {
    "imagenet": (IMAGENET_MEAN, IMAGENET_STD),
    "half": ((0.5,) * 3, (0.5,) * 3),
}

# The columns of a crop, which is a row of integers: crop a box, resize it, crop the output, and flip it.
BOX_CORNER, BOX_SIZE = slice(0, 2), slice(2, 4)
RESIZED_SIZE, OUTPUT_CORNER = slice(4, 6), slice(6, 8)
FLIP = 8

# A fraction of an image's area, for all crops or as a column with a row for each.
AreaBound = float | np.ndarray

_ORDER_STREAM, _CROP_STREAM = 0, 1


def iterate_batch_indices(
    seed: int, image_count: int, batch_size: int, step_count: int, first_step: int = 0, repeats: int = 1
) -> Iterator[np.ndarray]:
    """Yield each batch's indices from `first_step` on. Epochs are shuffled, and a batch can span two.

    With `repeats`, an epoch keeps its length, and has each of the first images of its order that many times.
    """
    pending = np.empty(0, dtype=np.int64)
    epoch, offset = divmod(first_step * batch_size, image_count)
    for _ in range(first_step, step_count):
        while len(pending) < batch_size:
            permutation = np.random.default_rng([seed, _ORDER_STREAM, epoch]).random(image_count).argsort()
            permutation = permutation[np.arange(image_count) // repeats] if repeats > 1 else permutation
            pending, epoch, offset = np.concatenate([pending, permutation[offset:]]), epoch + 1, 0
        yield pending[:batch_size]
        pending = pending[batch_size:]


def sample_training_crops(
    sizes: np.ndarray,
    policy: str,
    resolution: int,
    flip: bool,
    seed: int,
    step: int,
    min_area: AreaBound = 0.08,
    max_area: AreaBound = 1,
) -> np.ndarray:
    rng = np.random.default_rng([seed, _CROP_STREAM, step])
    # Sampled first under every policy, so that recipes with the same seed get the same flips and positions.
    flips, positions = rng.random(len(sizes)) < 0.5, rng.random((len(sizes), 2))
    crops = compute_fixed_crops(sizes, resolution, center=policy in ("center", "mild"))
    crops[:, FLIP] = flips & flip
    if policy == "mild":
        crops[:, OUTPUT_CORNER] = positions * (crops[:, RESIZED_SIZE] - resolution + 1)
    elif policy == "random":
        box, has_fit = _sample_box_sizes(sizes, min_area, max_area, rng)
        crops[:, BOX_SIZE] = box
        margins = sizes - box
        crops[:, BOX_CORNER] = np.where(has_fit[:, None], positions * (margins + 1), margins // 2)
    return crops


def compute_fixed_crops(sizes: np.ndarray, resolution: int, center: bool) -> np.ndarray:
    """The whole image, or a center crop after resizing the short side to 256/224 of `resolution`."""
    crops = np.zeros((len(sizes), 9), dtype=np.int64)
    crops[:, BOX_SIZE], crops[:, RESIZED_SIZE] = sizes, resolution
    if center:
        crops[:, RESIZED_SIZE] = round(resolution * 256 / 224) * sizes // sizes.min(axis=1, keepdims=True)
        crops[:, OUTPUT_CORNER] = np.round((crops[:, RESIZED_SIZE] - resolution) / 2)
    return crops


def get_eval_batch_size(resolution: int, device: torch.device) -> int:
    """The same number of pixels in every batch: few enough for a CPU's cache, or enough to fill a GPU."""
    max_batch_size = 65_535  # the crop kernel's grid has a row for each image
    return max(1, min(max_batch_size, (2**18 if device.type == "cpu" else 2**22) // resolution**2))


def _sample_box_sizes(
    sizes: np.ndarray, min_area: AreaBound, max_area: AreaBound, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """torchvision's RandomResizedCrop: the first of ten candidates that fits, or the largest valid box.

    Also returns, for each image, whether a candidate fitted.
    """
    count = len(sizes)
    area = sizes.prod(axis=1, keepdims=True) * rng.uniform(min_area, max_area, (count, 10))
    aspect = np.exp(rng.uniform(math.log(3 / 4), math.log(4 / 3), (count, 10)))
    candidates = np.round(np.sqrt(np.stack([area / aspect, area * aspect], axis=2)))
    fits = ((candidates > 0) & (candidates <= sizes[:, None])).all(axis=2)
    has_fit = fits.any(axis=1)
    largest = np.minimum(sizes, np.round(sizes[:, ::-1] * 4 / 3))
    first_fit = candidates[np.arange(count), fits.argmax(axis=1)]
    return np.where(has_fit[:, None], first_fit, largest), has_fit


def extract_crop_boxes(images: PackedImages, crops: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """Return a view of each crop's box (about 40% of the pixels, if random) and crops relative to it."""
    views = images.get_array_views()
    boxes = [
        image[top : top + height, left : left + width]
        for image, (top, left, height, width, *_) in zip(views, crops.tolist(), strict=True)
    ]
    relative_crops = crops.copy()
    relative_crops[:, BOX_CORNER] = 0
    return boxes, relative_crops


def resample_crops(images: PackedImages, crops: np.ndarray, resolution: int) -> torch.Tensor:
    """Antialiased bilinear crops as uint8 (images, resolution, resolution, 3).

    On a CPU, one call of torch's uint8 kernel per image is faster than batched matrix products.
    """
    outputs = []
    for image, crop in zip(images, crops.tolist(), strict=True):
        top, left, height, width, *resized, y, x, flip = crop
        box = image[None, top : top + height, left : left + width].permute(0, 3, 1, 2)
        if resized != [height, width]:
            box = F.interpolate(box if box.is_cpu else box.float(), resized, mode="bilinear", antialias=True)
        if resized != [resolution, resolution]:
            box = box[:, :, y : y + resolution, x : x + resolution]
        outputs.append(box.flip(3) if flip else box)
    batch = torch.cat(outputs).permute(0, 2, 3, 1)
    return (batch.round() if batch.is_floating_point() else batch).to(torch.uint8).contiguous()


class Normaliser:
    """Converts (images, height, width, 3) in 0..255 to a network's input, in place if it is float."""

    def __init__(
        self, device: torch.device, mean: Sequence[float] = IMAGENET_MEAN, std: Sequence[float] = IMAGENET_STD
    ) -> None:
        scale_and_shift = torch.tensor([[1 / 255] * 3, [-value for value in mean]])
        self.affine = (scale_and_shift / torch.tensor(std)).to(device)

    def __call__(self, pixels: torch.Tensor) -> torch.Tensor:
        # On a CPU, broadcasting over whole rows is several times faster than over three channels.
        scale, shift = self.affine.repeat(1, pixels.shape[2])
        rows = pixels.flatten(2).float().mul_(scale).add_(shift)
        return rows.view(pixels.shape).permute(0, 3, 1, 2)


class LevelNormaliser(Normaliser):
    """The identity, for operations on 8-bit levels. It does not convert uint8 pixels to float."""

    def __init__(self, device: torch.device) -> None:
        self.affine = torch.tensor([[1.0] * 3, [0.0] * 3]).to(device)

    def __call__(self, pixels: torch.Tensor) -> torch.Tensor:
        return pixels.permute(0, 3, 1, 2)
