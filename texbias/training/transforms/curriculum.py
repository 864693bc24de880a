"""Blur, colour and contrast on a schedule, such as the Developmental Visual Diet (Lu et al. 2025)."""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from texbias.config.recipe import Recipe
from texbias.data.photometric import compute_luminance
from texbias.training.transforms.chunks import iterate_chunks

_ADULT_MONTHS = 300


class CurriculumStage(NamedTuple):
    """The strengths of one step. The defaults leave images unchanged."""

    blur_sigma: float = 0  # in pixels of a 224 px image
    saturation: float = 1
    contrast: float = 1
    min_power: float = 0  # of the Fourier coefficients that are kept, as a fraction of the batch's largest


def compute_dvd_sigma(months: float) -> float:
    return 18.06 * math.exp(-0.79 * months) + 1.6 * math.exp(-0.027 * months)


def compute_dvd_saturation(months: float) -> float:
    def compute_threshold(years: float) -> float:
        return 0.008604 * years**-0.8808 + 4.381e-5 * years**0.8808

    return compute_threshold(20.37) / compute_threshold(months / 12) if months else 0


def compute_dvd_sensitivity(months: float) -> float:
    def compute_hill_function(age: float) -> float:
        return age**2.1633 / (age**2.1633 + 57.6**2.1633)

    return compute_hill_function(months) / compute_hill_function(_ADULT_MONTHS)


def compute_stage(recipe: Recipe, step: int) -> CurriculumStage:
    """A function of the step alone, so a resumed run continues its curriculum."""
    progress = step / recipe.steps
    months = recipe.dvd_months * progress

    def evaluate_schedule(schedule: str, neutral_value: float, dvd_value: float) -> float:
        if schedule in ("none", "dvd"):
            return dvd_value if schedule == "dvd" else neutral_value
        points = list(map(float, schedule.split(":")))
        return float(np.interp(progress, np.linspace(0, 1, len(points)), points))

    sensitivity = compute_dvd_sensitivity(months)
    divisor = max(1, 2 * math.floor(_ADULT_MONTHS * sensitivity / recipe.dvd_lambda))
    return CurriculumStage(
        evaluate_schedule(recipe.blur_schedule, 0, compute_dvd_sigma(months)),
        evaluate_schedule(recipe.colour_schedule, 1, compute_dvd_saturation(months)),
        evaluate_schedule(recipe.contrast_schedule, 1, 1),
        recipe.dvd_beta * max(0, 1 - sensitivity) / divisor if recipe.contrast_schedule == "dvd" else 0,
    )


def apply_stage(images: Tensor, stage: CurriculumStage) -> Tensor:
    """Filter float (N, 3, side, side) in 0..1 in place: blur, then colour, then contrast."""
    sigma = stage.blur_sigma * images.shape[2] / 224
    radius = int(8 * sigma) // 2
    blur = blur_by_shifts if images.is_cpu else blur_by_convolution
    weights = (-0.5 * (torch.arange(-radius, radius + 1, device=images.device) / sigma) ** 2).softmax(0)
    for chunk in iterate_chunks(images) if radius or (stage.saturation, stage.contrast) != (1, 1) else ():
        pixels = images[chunk]
        if radius or stage.saturation != 1:
            pixels = pixels.contiguous()  # a CPU vectorises planes, but not interleaved channels
        if radius:
            pixels = blur(F.pad(pixels, [radius] * 4, mode="reflect"), weights)
        if stage.saturation != 1:
            grey = compute_luminance(pixels)
            pixels.mul_(stage.saturation).add_(grey, alpha=1 - stage.saturation)
        if stage.contrast != 1:
            mean = compute_luminance(_sum_pixels(pixels)) / pixels[0, 0].numel()
            pixels.mul_(stage.contrast).add_(mean, alpha=1 - stage.contrast)
        images[chunk] = pixels.clamp_(0, 1)
    return _remove_weak_frequencies(images, stage.min_power) if stage.min_power else images


def _sum_pixels(images: Tensor) -> Tensor:
    """Return (N, 3, 1, 1). The permutations let a CPU vectorise the sum of channels-last rows."""
    return images.permute(0, 2, 3, 1).sum(1).sum(1)[:, :, None, None]


def blur_by_convolution(padded: Tensor, weights: Tensor) -> Tensor:
    kernel = weights.repeat(3, 1, 1, 1)
    return F.conv2d(F.conv2d(padded, kernel, groups=3), kernel.transpose(2, 3), groups=3)


def blur_by_shifts(padded: Tensor, weights: Tensor) -> Tensor:
    """For a CPU, on which it is several times faster than a convolution of three channels."""
    first_weight, *other_weights = weights.tolist()
    for axis in (3, 2):
        length = padded.shape[axis] - len(other_weights)
        total = first_weight * padded.narrow(axis, 0, length)
        for offset, weight in enumerate(other_weights, 1):
            total.add_(padded.narrow(axis, offset, length), alpha=weight)
        padded = total
    return padded


def _remove_weak_frequencies(images: Tensor, min_power: float) -> Tensor:
    # No pixel is negative, so a channel's largest coefficient is its sum.
    threshold = min_power * _sum_pixels(images).max() ** 2
    for chunk in iterate_chunks(images):
        spectrum = torch.fft.rfft2(images[chunk].contiguous())
        spectrum *= spectrum.real.square().addcmul_(spectrum.imag, spectrum.imag).ge_(threshold)
        images[chunk] = torch.fft.irfft2(spectrum, images.shape[2:]).clamp_(0, 1)
    return images
