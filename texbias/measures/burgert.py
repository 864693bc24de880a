"""The cue-suppression protocol of Burgert et al. (2025), with OpenCV's filters as they used."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import ModuleType

import numpy as np
import torch

from texbias.data.sampling.subset import select_validation
from texbias.data.sources.source import DatasetSource
from texbias.errors import InputError
from texbias.measures.decisions import predict_classes
from texbias.measures.image_sets import IMAGE_SIZE, ImageSet, OutputClasses, UnitBenchmark
from texbias.measures.trials import compute_ratio

IMAGES_PER_CLASS = 50
_SPACE_SIGMA = 75

type Transform = Callable[[np.ndarray, np.random.Generator], np.ndarray]


def _import_opencv() -> ModuleType:
    try:
        import cv2
    except ImportError:
        raise InputError("Cue suppression requires OpenCV: pip install opencv-python-headless") from None
    return cv2


def shuffle_grid(image: np.ndarray, random: np.random.Generator, size: int) -> np.ndarray:
    """As Albumentations' RandomGridShuffle: if `size` does not divide a side, the tiles differ by a pixel,
    in a random order, and only tiles of the same shape are exchanged."""
    rows, columns = (
        np.cumsum([0, *random.permutation([len(part) for part in np.array_split(np.arange(side), size)])])
        for side in image.shape[:2]
    )
    tiles_by_shape: dict[tuple[int, ...], list[tuple[slice, slice]]] = {}
    for row, column in np.ndindex(size, size):
        tile = slice(*rows[row : row + 2]), slice(*columns[column : column + 2])
        tiles_by_shape.setdefault(image[tile].shape, []).append(tile)
    shuffled = np.empty_like(image)
    for tiles in tiles_by_shape.values():
        for tile, index in zip(tiles, random.permutation(len(tiles)), strict=True):
            shuffled[tile] = image[tiles[index]]
    return shuffled


def _filter_bilateral(image: np.ndarray, _: object, diameter: int, colour_sigma: int) -> np.ndarray:
    return _import_opencv().bilateralFilter(image, diameter, colour_sigma, _SPACE_SIGMA)


def _blend_greyscale(image: np.ndarray, _: object, weight: float) -> np.ndarray:
    """The blend is in float32 from 0 to 1, and is truncated to uint8."""
    cv2 = _import_opencv()
    grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)[..., None]
    blend = (1 - weight) * (image / np.float32(255)) + weight * (grey / np.float32(255))
    return (255 * blend).clip(0, 255).astype(np.uint8)


_TRANSFORMS: dict[str, Transform] = {
    "global_shape_suppressed": partial(shuffle_grid, size=3),
    "local_shape_suppressed": partial(shuffle_grid, size=6),
    "texture_suppressed": partial(_filter_bilateral, diameter=12, colour_sigma=170),
    "colour_suppressed": partial(_blend_greyscale, weight=1.0),
}
_HUMAN_SCORES = dict(zip(_TRANSFORMS, (0.965, 0.763, 0.979, 0.999), strict=True))

# Each name is SERIES/LEVEL.
_CURVE_TRANSFORMS: dict[str, Transform] = {
    **{f"shuffle_grid/{size}": partial(shuffle_grid, size=size) for size in range(2, 17, 2)},
    **{
        f"bilateral_diameter/{diameter}": partial(_filter_bilateral, diameter=diameter, colour_sigma=sigma)
        for diameter, sigma in zip(range(4, 15, 2), range(50, 201, 30), strict=True)
    },
    **{f"greyscale_blend/{step / 5}": partial(_blend_greyscale, weight=step / 5) for step in range(1, 6)},
}


def suppress_cues(image: np.ndarray, transforms: Mapping[str, Transform], seed: int) -> np.ndarray:
    """Return the resized image, followed along the first axis by each transform of it."""
    cv2, random = _import_opencv(), np.random.default_rng(seed % 2**64)
    image = cv2.resize(image, (IMAGE_SIZE, IMAGE_SIZE), interpolation=cv2.INTER_LINEAR)
    return np.concatenate([image, *(transform(image, random) for transform in transforms.values())])


def decide_by_threshold(
    logits: torch.Tensor, output_classes: OutputClasses, classes: Sequence[str]
) -> np.ndarray:
    """Return the class whose summed probability exceeds 0.5, or "" if none does."""
    is_member = np.array(output_classes, dtype=object)[:, None] == np.array(classes, dtype=object)
    sums = logits.double().softmax(1).numpy() @ is_member
    return np.where(sums.max(axis=1) > 0.5, np.array(classes)[sums.argmax(axis=1)], "")


def load_benchmark(source: DatasetSource, has_curves: bool = False) -> UnitBenchmark:
    """Use the first `IMAGES_PER_CLASS` validation images of each object class, in the order of digests."""
    listing, digests = select_validation(source)
    labels = np.array([(source.object_class_map[name] or "").lower() for name in listing.classes.tolist()])
    order, classes = np.argsort(digests, kind="stable"), sorted(set(labels.tolist()) - {""})
    indices = np.concatenate([order[labels[order] == name][:IMAGES_PER_CLASS] for name in classes])
    labels, image_ids = labels[indices], listing.image_ids.tolist()
    transforms = _CURVE_TRANSFORMS if has_curves else _TRANSFORMS
    chance = 1 / len(classes) if has_curves else 0

    def read_item(index: int) -> np.ndarray:
        return suppress_cues(source.read_image("val", image_ids[index]), transforms, int(digests[index]))

    def check_classes(output_classes: OutputClasses) -> None:
        if missing_classes := sorted(set(classes).difference(output_classes)):
            raise InputError(f"The network lacks classes of {source.path}: {', '.join(missing_classes)}.")

    def compute_scores(decisions: np.ndarray, weights: np.ndarray) -> dict[str, np.ndarray]:
        is_correct = labels == decisions.reshape(len(labels), -1).T
        intact, *suppressed = is_correct @ weights / weights.sum(axis=0)
        scale = np.where(intact > chance, intact - chance, np.nan)
        relative = (compute_ratio(accuracy - chance, scale) for accuracy in suppressed)
        return {"intact_accuracy": intact, **dict(zip(transforms, relative, strict=True))}

    protocol = f"burgert 1 {_import_opencv().__version__} {list(transforms)} {classes}"
    return UnitBenchmark(
        {"suppression": ImageSet(read_item, indices, digests[indices], protocol, 1 + len(transforms))},
        check_classes,
        partial(predict_classes, candidates=classes)
        if has_curves
        else partial(decide_by_threshold, classes=classes),
        f"Cue suppression (Burgert et al. 2025) on {len(labels):,} images of {len(classes)} classes",
        np.zeros(len(labels)),
        compute_scores,
        {} if has_curves else _HUMAN_SCORES,
    )
