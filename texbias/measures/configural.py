"""The configural shape score (Doshi et al. 2025): recognising both images of a visual anagram."""

import io
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

from texbias.data.sources.decode import decode_image
from texbias.errors import InputError
from texbias.io.digests import compute_digest
from texbias.measures.image_sets import (
    ImageSet,
    OutputClasses,
    UnitBenchmark,
    require_imagenet_classes,
    resize_image,
)

IMAGENET_INDICES = {
    "bear": range(294, 298),
    "bunny": range(330, 333),
    "cat": range(281, 286),
    "elephant": (101, 385, 386),
    "frog": range(30, 33),
    "lizard": range(38, 49),
    "tiger": range(286, 294),
    "turtle": range(33, 38),
    "wolf": range(269, 276),
}
_COLUMNS = ["image", "label", "anagram_id"]


def decide_categories(logits: torch.Tensor, output_classes: OutputClasses) -> np.ndarray:
    """A category's logit is the maximum over its ImageNet classes."""
    maxima = torch.stack([logits[:, list(indices)].amax(1) for indices in IMAGENET_INDICES.values()])
    return np.array(list(IMAGENET_INDICES))[maxima.argmax(0).numpy()]


def load_benchmark(path: Path) -> UnitBenchmark:
    """`path` is a Parquet file of visionlab/visual-anagrams, or a directory with those of one config."""
    files = sorted(path.rglob("*.parquet")) if path.is_dir() else [path]
    if len({file.parent for file in files}) != 1:
        raise InputError(f"{path} must contain the Parquet files of one config, such as pairs-72.")
    rows = [row for file in files for row in _read_rows(file)]
    rows.sort(key=lambda row: row[:2])
    pair_ids, labels, contents = zip(*rows, strict=True)
    for pair_id, count in zip(*np.unique(pair_ids, return_counts=True), strict=True):
        if count != 2:
            raise InputError(f"{path} has {count} images with the anagram_id {pair_id}, and a pair has 2.")

    def read_item(index: int) -> np.ndarray:
        return resize_image(decode_image(io.BytesIO(contents[index])))

    def compute_scores(decisions: np.ndarray, weights: np.ndarray) -> dict[str, np.ndarray]:
        is_correct, weights = (decisions == np.array(labels)).reshape(-1, 2), weights / weights.sum(axis=0)
        return {
            "configural_shape_score": is_correct.all(axis=1) @ weights,
            "image_accuracy": is_correct.mean(axis=1) @ weights,
        }

    digests = np.array(list(map(compute_digest, contents)))
    return UnitBenchmark(
        {"anagrams": ImageSet(read_item, np.arange(len(rows)), digests, "configural 1")},
        require_imagenet_classes,
        decide_categories,
        f"Configural shape score (Doshi et al. 2025) on {len(rows) // 2:,} pairs",
        np.zeros(len(rows) // 2),
        compute_scores,
        {},
    )


def _read_rows(file: Path) -> list[tuple[str, str, bytes]]:
    """Return (anagram_id, label, encoded image) for each row."""
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.read_table(file)
        rows = table.select(_COLUMNS).to_pylist()
        # Hugging Face stores a ClassLabel as an index, with the names in the schema's metadata.
        info = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
        names = dict(enumerate(info.get("features", {}).get("label", {}).get("names", ())))
    except (OSError, KeyError, ValueError) as error:
        raise InputError(
            f"{file} is not a Parquet file with the columns {', '.join(_COLUMNS)}: {error}"
        ) from None
    if not rows:
        raise InputError(f"{file} has no rows.")
    return [_parse_row(file, row, names) for row in rows]


def _parse_row(file: Path, row: dict[str, Any], label_names: dict[int, str]) -> tuple[str, str, bytes]:
    label = label_names.get(row["label"], row["label"])
    if label not in IMAGENET_INDICES:
        raise InputError(f"{file} has the label {label!r}. Expected one of {', '.join(IMAGENET_INDICES)}.")
    content = row["image"].get("bytes") if isinstance(row["image"], dict) else row["image"]
    if not isinstance(content, bytes):
        raise InputError(f"{file} has no image bytes for the anagram_id {row['anagram_id']}.")
    return str(row["anagram_id"]), label, content
