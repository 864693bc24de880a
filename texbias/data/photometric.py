"""Colour distortion, greyscale, blur and noise on whole batches, each a function of (seed, step).

The colour operations are TensorFlow's, as in the papers: contrast is per channel, and saturation is HSV's.
"""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from texbias.data.loading.augment import get_eval_batch_size

# Each image has a row of uniform random draws: those that select its operations, then their strengths.
COLOUR_COLUMN, JITTER_COLUMN, COLOUR_DROP_COLUMN, GREY_COLUMN, BLUR_COLUMN, NOISE_COLUMN = range(6)
BRIGHTNESS, CONTRAST, SATURATION, HUE, BLUR_SIGMA, NOISE_SIGMA, NOISE_OFFSET = range(6, 13)

_RANDOM_STREAM = 2
NOISE_OFFSET_COUNT = 2**22

_INCEPTION_ORDERS = (
    (BRIGHTNESS, SATURATION, HUE, CONTRAST),
    (SATURATION, BRIGHTNESS, CONTRAST, HUE),
    (CONTRAST, HUE, BRIGHTNESS, SATURATION),
    (HUE, SATURATION, CONTRAST, BRIGHTNESS),
)

# Takes images, which it may overwrite, and their draws as (images, draws, 1, 1, 1).
DistortionOperation = Callable[[Tensor, Tensor], Tensor]
# `jitter_colour`, or a faster equivalent.
ColourJitter = Callable[..., Tensor]


def sample_distortion_draws(count: int, seed: int, step: int) -> np.ndarray:
    """A row for each image. Every column is sampled, so recipes with the same seed get the same draws."""
    rng = np.random.default_rng([seed, _RANDOM_STREAM, step])
    return rng.random((count, NOISE_OFFSET + 1), dtype=np.float32)


def sample_colour_order(kind: str, seed: int, step: int) -> tuple[int, ...]:
    """One order for a whole batch: an order for each image would take four times the passes on a GPU."""
    rng = np.random.default_rng([seed, _RANDOM_STREAM, step, 1])
    if kind == "inception":
        return _INCEPTION_ORDERS[rng.integers(len(_INCEPTION_ORDERS))]
    return tuple(rng.permutation([BRIGHTNESS, CONTRAST, SATURATION, HUE]).tolist())


def jitter_colour(images: Tensor, draws: Tensor, kind: str, order: tuple[int, ...]) -> Tensor:
    max_change = {"simclr": 0.8, "inception": 0.5}[kind]
    for column in order:
        amount = 2 * draws[:, column] - 1
        factor = 1 + max_change * amount
        if column == BRIGHTNESS:
            images = images.mul_(factor) if kind == "simclr" else images.add_(32 / 255 * amount)
        elif column == CONTRAST:
            mean = images.mean((2, 3), keepdim=True)
            images = images.mul_(factor).add_(mean * (1 - factor))
        elif column == SATURATION:
            high, _, chroma = _compute_channel_range(images)
            images = images.sub_(high).mul_(torch.minimum(high / chroma, factor)).add_(high)
        else:
            images = _rotate_hue(images, 0.2 * amount)
        images.clamp_(0, 1)
    return images


def distort(
    images: Tensor,
    draws: Tensor,
    seed: int,
    step: int,
    *,
    colour: float = 0,
    colour_kind: str = "simclr",
    blur: float = 0,
    noise: float = 0,
    noise_sigma: float = 0.1,
    grey: float = 0,
    jitter: ColourJitter = jitter_colour,
) -> Tensor:
    """Distort float (images, 3, height, width) in 0..1 in place.

    `colour`, `blur`, `noise` and `grey` are each the probability that an image gets that distortion.
    """
    stages: list[tuple[DistortionOperation, Tensor]] = []
    if colour:
        mask = draws[:, COLOUR_COLUMN] < colour
        apply_jitter = partial(jitter, kind=colour_kind, order=sample_colour_order(colour_kind, seed, step))
        if colour_kind == "simclr":
            stages += [
                (apply_jitter, mask & (draws[:, JITTER_COLUMN] < 0.8)),
                (_convert_to_grey, mask & (draws[:, COLOUR_DROP_COLUMN] < 0.2)),
            ]
        else:
            stages.append((apply_jitter, mask))
    for operation, column, probability in (
        (_convert_to_grey, GREY_COLUMN, grey),
        (_apply_blur, BLUR_COLUMN, blur),
        (partial(_add_noise, max_sigma=noise_sigma), NOISE_COLUMN, noise),
    ):
        if probability:
            stages.append((operation, draws[:, column] < probability))
    if not stages:
        return images

    chunk_size = get_eval_batch_size(images.shape[-1], images.device)
    for start in range(0, len(images), chunk_size):
        chunk = slice(start, start + chunk_size)
        planes = images[chunk].contiguous()  # a CPU vectorises planes, but not interleaved channels
        chunk_draws = draws[chunk, :, None, None, None]
        for stage, mask in stages:
            planes = _apply_masked(stage, planes, chunk_draws, mask[chunk])
        images[chunk] = planes
    return images


def _apply_masked(operation: DistortionOperation, images: Tensor, draws: Tensor, mask: Tensor) -> Tensor:
    if not images.is_cpu:  # `nonzero` would synchronize with the device
        return torch.where(mask[:, None, None, None], operation(images.clone(), draws), images)
    indices = mask.nonzero()[:, 0]
    if len(indices) == len(images):
        return operation(images, draws)
    if len(indices):
        images.index_copy_(0, indices, operation(images.index_select(0, indices), draws[indices]))
    return images


def _compute_channel_range(images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each pixel's highest and lowest channel, and their difference, which is never zero."""
    red, green, blue = images.split(1, dim=1)
    high, low = red.maximum(green).maximum(blue), red.minimum(green).minimum(blue)
    return high, low, (high - low).clamp_(min=1e-12)


def _rotate_hue(images: Tensor, turns: Tensor) -> Tensor:
    """HSV's hexagon without branches, which are slow on a CPU."""
    red, green, blue = images.split(1, dim=1)
    high, low, chroma = _compute_channel_range(images)
    sixths_from_red = (high - red).add_(green - low).add_(blue - low).div_(chroma).copysign_(green - blue)
    primaries = torch.arange(3, device=images.device).view(3, 1, 1) / 3
    turns_from_primary = torch.add(turns - primaries, sixths_from_red, alpha=1 / 6)
    distance = turns_from_primary.sub_(turns_from_primary.round()).abs_()
    # A channel is highest within a sixth of a turn of its primary, and lowest beyond a third.
    return distance.mul_(-6).add_(2).clamp_(0, 1).mul_(chroma).add_(low)


def compute_luminance(images: Tensor) -> Tensor:
    """Return (N, 1, height, width), with the weights of ITU-R 601."""
    red, green, blue = images.split(1, dim=1)
    return (0.2989 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def _convert_to_grey(images: Tensor, draws: Tensor) -> Tensor:
    return images.copy_(compute_luminance(images))


def _apply_blur(images: Tensor, draws: Tensor) -> Tensor:
    count, channels, height, width = images.shape
    side = min(height, width)
    radius = max(1, side // 20)
    # Below 224 px only the kernel shrinks, as in SimCLR: a sigma scaled to 32 px would blur nothing.
    sigma = (0.1 + 1.9 * draws[:, BLUR_SIGMA]) * max(1, side / 224)
    offsets = torch.arange(-radius, radius + 1, device=images.device)
    # The floor avoids denormal numbers, which a CPU multiplies slowly.
    kernel = (-0.5 * (offsets / sigma) ** 2).clamp_(min=-25).softmax(-1).repeat_interleave(channels, dim=0)
    planes = F.pad(images, [radius] * 4, mode="reflect").flatten(0, 1)[None]
    for weights in (kernel, kernel.transpose(2, 3)):
        planes = F.conv2d(planes, weights, groups=count * channels)
    return planes.reshape(images.shape).clamp_(0, 1)


def _add_noise(images: Tensor, draws: Tensor, max_sigma: float) -> Tensor:
    offsets = (draws[:, NOISE_OFFSET].flatten() * NOISE_OFFSET_COUNT).long()
    windows = get_noise_windows(images[0].numel(), images.device)
    noise = windows[offsets].view(images.shape)
    return images.addcmul_(noise, max_sigma * draws[:, NOISE_SIGMA]).clamp_(0, 1)


@cache
def get_noise_windows(size: int, device: torch.device) -> Tensor:
    """Every window of `size` values in one fixed table, so that all device types add the same noise."""
    rng = np.random.default_rng(_RANDOM_STREAM)
    table = rng.standard_normal(NOISE_OFFSET_COUNT + size, dtype=np.float32)
    return torch.from_numpy(table).to(device).unfold(0, size, 1)
