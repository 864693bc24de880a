"""Mixup and CutMix as in timm's batch mode, and the soft targets that they and label smoothing give."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from texbias.training.transforms.chunks import iterate_chunks
from texbias.training.transforms.spatial import sample_centred_boxes


class Mix(NamedTuple):
    """Image `i` is mixed with image `N - 1 - i`. Its neighbour may be a repeat of the same image."""

    partner_weight: float = 0
    box: tuple[int, ...] | None = None  # CutMix's (top, left, bottom, right)


def sample_mix(side: int, mixup: float, cutmix: float, rng: np.random.Generator) -> Mix:
    """`mixup` and `cutmix` parametrise symmetric beta distributions. With both, each has half the batches."""
    uses_cutmix = rng.random() < 0.5 if mixup and cutmix else bool(cutmix)
    alpha = cutmix if uses_cutmix else mixup
    weight = rng.beta(alpha, alpha)
    if not uses_cutmix:
        return Mix(weight)
    top, left, bottom, right = sample_centred_boxes(np.array([int(side * weight**0.5)]), side, rng)[
        0
    ].tolist()
    return Mix((bottom - top) * (right - left) / side**2, (top, left, bottom, right))


def mix_images(inputs: Tensor, mix: Mix) -> Tensor:
    """Mix (N, 3, side, side) in place."""
    top, left, bottom, right = mix.box or (None,) * 4
    region, count = inputs[:, :, top:bottom, left:right], len(inputs)
    for chunk in iterate_chunks(inputs, count // 2):
        first, second = region[chunk], region[count - chunk.stop : count - chunk.start]
        for images, partners in ((first, second.flip(0)), (second, first.flip(0))):
            if mix.box:
                images.copy_(partners)
            else:
                images.lerp_(partners, mix.partner_weight)
    return inputs


def soften_targets(one_hot_targets: Tensor, smoothing: float, mix: Mix) -> Tensor:
    targets = one_hot_targets
    if mix.partner_weight:
        targets = targets.lerp(targets.flip(0), mix.partner_weight)
    return (targets * (1 - smoothing)).add_(smoothing / targets.shape[1]) if smoothing else targets
