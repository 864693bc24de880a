"""REFINED-BIAS (Kim et al. 2026): the reciprocal rank of the correct class, given only shape or texture."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image

from texbias.data.sources.decode import decode_image
from texbias.data.sources.image_files import iterate_image_files, list_subdirectories
from texbias.errors import InputError, suggest_names
from texbias.io.digests import compute_file_digests
from texbias.measures.image_sets import (
    IMAGE_SIZE,
    ImageSet,
    OutputClasses,
    UnitBenchmark,
    require_imagenet_classes,
)

IMAGENET_INDICES = {
    "shape": {
        "balloon": [417],
        "book": [917],
        "camera": [732, 759],
        "cassette": [481],
        "clock": [409, 530, 892],
        "hourglass": [604],
        "ipod": [605],
        "mouse": [673],
        "revolver": [763],
        "soccer_ball": [805],
    },
    "texture": {
        "brain_coral": [109],
        "broccoli": [937],
        "cheetah": [293],
        "dishrag": [533],
        "elephant": [385, 386],
        "honeycomb": [599],
        "porcupine": [334],
        "strawberry": [949],
        "tiger": [292],
        "zebra": [340],
    },
}
_INDICES_BY_CLASS = IMAGENET_INDICES["shape"] | IMAGENET_INDICES["texture"]
_RESIZED_SIDE = 256


def compute_class_ranks(logits: torch.Tensor, output_classes: OutputClasses) -> np.ndarray:
    """Return (images, classes): the rank of each class's best output among all outputs, from 1."""
    ranks = logits.argsort(dim=1, descending=True, stable=True).argsort(dim=1) + 1
    return torch.stack([ranks[:, indices].amin(1) for indices in _INDICES_BY_CLASS.values()], dim=1).numpy()


def _read_image(path: str) -> np.ndarray:
    from torchvision.transforms.functional import center_crop, resize

    return np.asarray(center_crop(resize(Image.fromarray(decode_image(path)), _RESIZED_SIDE), IMAGE_SIZE))


def load_benchmark(root: Path, cache: Path | None) -> UnitBenchmark:
    """`root` contains refined_bias_shape/ and refined_bias_texture/, or is a checkout of the repository."""
    rows = [(cue, name, path) for cue in IMAGENET_INDICES for name, path in _list_images(root, cue)]
    cues, names, paths = map(np.array, zip(*rows, strict=True))
    class_indices = list(map(list(_INDICES_BY_CLASS).index, names))

    def compute_scores(ranks: np.ndarray, weights: np.ndarray) -> dict[str, np.ndarray]:
        reciprocals = 1 / ranks[np.arange(len(rows)), class_indices]
        masks = (cues == cue for cue in IMAGENET_INDICES)
        shape, texture = (reciprocals[mask] @ weights[mask] / weights[mask].sum(axis=0) for mask in masks)
        return {
            "shape_sensitivity": shape,
            "texture_sensitivity": texture,
            "shape_preference": shape / (shape + texture),
        }

    counts = " and ".join(f"{np.count_nonzero(cues == cue):,} {cue}" for cue in IMAGENET_INDICES)
    return UnitBenchmark(
        {"cues": ImageSet(_read_image, paths, compute_file_digests(paths.tolist(), cache), "refined-bias 1")},
        require_imagenet_classes,
        compute_class_ranks,
        f"REFINED-BIAS (Kim et al. 2026) on {counts} images of {len(set(names))} of 20 classes",
        cues,
        compute_scores,
        {},
    )


def _list_images(root: Path, cue: str) -> list[tuple[str, str]]:
    """Return the class and path of each image of `cue`."""
    candidates = (
        root / parent / f"refined_bias_{cue}" for parent in ("", "datasets", "refined_bias/datasets")
    )
    images = []
    for directory in (
        list_subdirectories(found) if (found := next(filter(Path.is_dir, candidates), None)) else ()
    ):
        if directory.name not in IMAGENET_INDICES[cue]:
            suggestion = suggest_names(directory.name, IMAGENET_INDICES[cue])
            raise InputError(f"{directory} is not a {cue} class of REFINED-BIAS.{suggestion}")
        images += [(directory.name, path) for path in iterate_image_files(directory.absolute())]
    if not images:
        raise InputError(f"{root} has no images in refined_bias_{cue}/CLASS/.")
    return images
