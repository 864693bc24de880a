"""timm's RandAugment, and torchvision's TrivialAugmentWide and AugMix, on uint8 (N, side, side, 3)."""

import numpy as np
import torch
from torch import Tensor

from texbias.data.loading.augment import IMAGENET_MEAN
from texbias.training.kernels.transfer import copy_to_device
from texbias.training.transforms.chunks import iterate_chunks, truncate_to_levels
from texbias.training.transforms.operations import apply_operations

# Each operation of a policy, with the value that it would take for each image.
OperationValues = dict[str, np.ndarray]

_ENHANCEMENTS = ("brightness", "colour", "contrast", "sharpness")
_MEAN_COLOUR = tuple(round(255 * value) for value in IMAGENET_MEAN)
_AUGMIX_CHAIN_COUNT = _AUGMIX_MAX_DEPTH = 3


def _scale_shared_operations(
    signed_levels: np.ndarray, degrees: float, shear: float, enhancement: float, shifts: np.ndarray
) -> OperationValues:
    return {
        "rotate": degrees * signed_levels,
        **dict.fromkeys(("autocontrast", "equalize"), np.zeros_like(signed_levels)),
        **dict.fromkeys(("shear_x", "shear_y"), shear * signed_levels),
        **dict.fromkeys(("translate_x", "translate_y"), shifts),
        **dict.fromkeys(_ENHANCEMENTS, 1 + enhancement * signed_levels),
    }


def scale_randaugment(levels: np.ndarray, signs: np.ndarray) -> OperationValues:
    """`levels` run from 0 to 1, and `signs` are -1 or 1."""
    return _scale_shared_operations(signs * levels, 30, 0.3, 0.9, 0.45 * signs * levels) | {
        "invert": np.zeros_like(levels),
        "posterize": 4 - np.floor(4 * levels),
        "solarize": 256 - np.floor(256 * levels),
        "solarize_add": np.floor(110 * levels),
    }


def scale_trivialaugment(levels: np.ndarray, signs: np.ndarray, side: int) -> OperationValues:
    return _scale_shared_operations(signs * levels, 135, 0.99, 0.99, signs * np.floor(32 * levels) / side) | {
        "identity": np.zeros_like(levels),
        "posterize": np.round(8 - 6 * levels),
        "solarize": 255 * (1 - levels),
    }


def scale_augmix(levels: np.ndarray, signs: np.ndarray, side: int) -> OperationValues:
    shifts = signs * np.floor(side / 3 * levels + 1e-9) / side
    return _scale_shared_operations(signs * levels, 30, 0.3, 0.9, shifts) | {
        "posterize": np.round(4 - 4 * levels),
        "solarize": 255 * (1 - levels),
    }


def _sample_signs(count: int, rng: np.random.Generator) -> np.ndarray:
    return 2 * rng.integers(2, size=count) - 1


def _sample_operations(
    options: OperationValues, is_applied: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the name and value of one uniformly sampled operation for each image."""
    choices = rng.integers(len(options), size=len(is_applied))
    names = np.where(is_applied, np.array(list(options))[choices], "identity")
    return names, np.stack(list(options.values()))[choices, np.arange(len(choices))]


def apply_randaugment(images: Tensor, magnitude: float, rng: np.random.Generator) -> Tensor:
    """timm's `rand-mM-mstd0.5-inc1`: two operations, each applied with probability 0.5."""
    count = len(images)
    for _ in range(2):
        levels = (magnitude + 0.5 * rng.standard_normal(count)).clip(0, 10) / 10
        options = scale_randaugment(levels, _sample_signs(count, rng))
        apply_operations(images, *_sample_operations(options, rng.random(count) < 0.5, rng), _MEAN_COLOUR)
    return images


def apply_trivialaugment(images: Tensor, rng: np.random.Generator) -> Tensor:
    """One operation, with one of 31 magnitudes."""
    count, side = images.shape[:2]
    options = scale_trivialaugment(rng.integers(31, size=count) / 30, _sample_signs(count, rng), side)
    return apply_operations(images, *_sample_operations(options, np.full(count, True), rng))


def apply_augmix(images: Tensor, severity: int, rng: np.random.Generator) -> Tensor:
    """Blend each image with three chains of one to three operations, at the first `severity` of 10 levels."""
    count, side = images.shape[:2]
    augmented_weights = rng.random((count, 1))
    chain_weights = augmented_weights * rng.dirichlet(np.ones(_AUGMIX_CHAIN_COUNT), count)
    host_weights = np.concatenate([1 - augmented_weights, chain_weights], axis=1).astype(np.float32)
    weights = copy_to_device(host_weights, images.device)[:, :, None, None, None]

    chains = torch.cat([images] * _AUGMIX_CHAIN_COUNT)
    depths = rng.integers(1, _AUGMIX_MAX_DEPTH + 1, size=len(chains))
    for depth in range(_AUGMIX_MAX_DEPTH):
        levels = np.floor(severity * rng.random(len(chains))) / 9
        options = scale_augmix(levels, _sample_signs(len(chains), rng), side)
        apply_operations(chains, *_sample_operations(options, depth < depths, rng))

    for chunk in iterate_chunks(images):
        blend = images[chunk].float().mul_(weights[chunk, 0])
        for index, chain in enumerate(chains.split(count), 1):
            blend.addcmul_(chain[chunk].float(), weights[chunk, index])
        images[chunk] = truncate_to_levels(blend.round_())
    return images
