"""Writes small stylized and corrupted datasets."""

import json
from itertools import product

import numpy as np

from tests.support import make_noise_image, save_image


def write_stylized_dataset(
    root, classes=("cat", "dög x"), styles=("natural", "stylized"), train_count=6, prefix=""
):
    rng = np.random.default_rng(0)
    for split, count in (("train", train_count), ("val", 2)):
        for (class_index, name), index, style in product(enumerate(classes), range(count), styles):
            suffix = "JPEG" if style == "natural" else "png"
            path = root / split / name / style / f"{prefix}{index}.v1.{suffix}"
            save_image(make_noise_image(class_index, rng, (8, 8)), path)
    (root / "stylize.json").write_text(json.dumps({"format": 1, "complete": True}))
    return root


def write_corrupted_dataset(
    root, classes=("a", "b", "c"), corruptions=("fog", "snow", "frost"), images_per_class=2
):
    rng = np.random.default_rng(0)
    for corruption, severity, name, index in product(corruptions, "12", classes, range(images_per_class)):
        path = root / corruption / severity / name / f"{index}.JPEG"
        save_image(make_noise_image(0, rng, (4, 4)), path, format="BMP")
    return root
