"""Accuracy with one cue removed, relative to intact images (Burgert et al. 2025)."""

import itertools
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
import torch.nn.functional as F

from texbias.measures.decisions import compute_known_class_accuracy, predict_classes
from texbias.measures.trials import compute_ratio

PATCH_GRID_SIZE = 4
_RADIUS = 5 / 224  # of the smoothing, as a fraction of the image's side
_COLOUR_SIGMA = 40.0  # in grey levels: much larger differences are edges, which are preserved


def measure_suppression(
    forward: Callable[[torch.Tensor], torch.Tensor],
    batches: Iterable[torch.Tensor],
    labels: np.ndarray,
    output_classes: Sequence[str | None],
    mapping: str = "sum",
) -> dict[str, float]:
    """`val_accuracy`, and `shape_suppressed`, `texture_suppressed` and `colour_suppressed` relative to it.

    `forward` maps uint8 (images, height, width, 3) to logits, and `batches` is iterated once. `labels` has
    each image's object class. Images whose class is not in `output_classes` are excluded.
    """
    random, classes = np.random.default_rng(0), sorted({name for name in output_classes if name})
    transforms: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
        "intact": lambda pixels: pixels,
        "shape": lambda pixels: shuffle_patches(pixels, random),
        "texture": apply_bilateral_filter,
        "colour": to_greyscale,
    }
    decisions: dict[str, list[np.ndarray]] = {cue: [] for cue in transforms}
    for pixels in batches:
        for cue, transform in transforms.items():
            logits = forward(transform(pixels))
            decisions[cue].append(predict_classes(logits, output_classes, classes, mapping))
    accuracy = {
        cue: compute_known_class_accuracy(np.concatenate(parts), labels, classes)
        for cue, parts in decisions.items()
    }
    intact = accuracy.pop("intact")
    relative = {
        f"{cue}_suppressed": float(compute_ratio(value, intact or np.nan)) for cue, value in accuracy.items()
    }
    return {"val_accuracy": intact, **relative}


def shuffle_patches(pixels: torch.Tensor, random: np.random.Generator) -> torch.Tensor:
    """Permute each image's grid of patches independently. Pixels outside the grid are unchanged."""
    count, height, width = len(pixels), pixels.shape[1] // PATCH_GRID_SIZE, pixels.shape[2] // PATCH_GRID_SIZE
    shuffled = pixels.clone()
    area = shuffled[:, : PATCH_GRID_SIZE * height, : PATCH_GRID_SIZE * width]
    grid = area.reshape(count, PATCH_GRID_SIZE, height, PATCH_GRID_SIZE, width, 3)
    patches = grid.transpose(2, 3).flatten(1, 2)
    # An image's order does not depend on how the images are split into batches.
    order = torch.from_numpy(random.random((count, PATCH_GRID_SIZE**2)).argsort(axis=1)).to(pixels.device)
    permuted = patches[torch.arange(count, device=pixels.device)[:, None], order]
    area.copy_(permuted.unflatten(1, (PATCH_GRID_SIZE, PATCH_GRID_SIZE)).transpose(2, 3).reshape(area.shape))
    return shuffled


def apply_bilateral_filter(pixels: torch.Tensor) -> torch.Tensor:
    """Replace each pixel with the mean over a disc, weighted by similarity in colour."""
    _, height, width, _ = pixels.shape
    radius = max(1, round(_RADIUS * min(height, width)))
    image = pixels.permute(0, 3, 1, 2).contiguous().float()
    padded = F.pad(image, [radius] * 4, mode="reflect")
    total, weights = torch.zeros_like(image), torch.zeros_like(image[:, :1])
    for y, x in itertools.product(range(2 * radius + 1), repeat=2):
        if (y - radius) ** 2 + (x - radius) ** 2 <= radius * (radius + 1):
            neighbours = padded[:, :, y : y + height, x : x + width]
            weight = (neighbours - image).square_().mean(1, keepdim=True).mul_(-0.5 / _COLOUR_SIGMA**2).exp_()
            total.addcmul_(neighbours, weight)
            weights += weight
    return _round_to_uint8((total / weights).permute(0, 2, 3, 1))


def to_greyscale(pixels: torch.Tensor) -> torch.Tensor:
    luma = torch.tensor([0.299, 0.587, 0.114], device=pixels.device)  # ITU-R 601, as in Pillow
    return _round_to_uint8((pixels * luma).sum(3, keepdim=True).expand_as(pixels))


def _round_to_uint8(values: torch.Tensor) -> torch.Tensor:
    return values.round().to(torch.uint8).contiguous()
