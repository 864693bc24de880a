"""Detects validation images that are also training images."""

from collections.abc import Mapping

import numpy as np

from texbias.data.sources.shard_source import describe_image
from texbias.data.sources.source import DatasetSource, ImageListing, Split
from texbias.errors import InputError

# A dataset is rejected if its duplicates exceed both limits: their count, and their effect on an accuracy.
_MAX_DUPLICATE_COUNT, _MAX_INFLATION = 2, 0.01


def check_overlap(
    source: DatasetSource, listings: Mapping[Split, ImageListing], digests: Mapping[Split, np.ndarray]
) -> int:
    """Return how many validation files equal a training file, or raise if that would inflate accuracy.

    Only a duplicate within one class counts towards the limit. ImageNet has 797 that are in other synsets.
    """
    train, val = listings["train"], listings["val"]
    indices = np.flatnonzero(np.isin(digests["train"], digests["val"]))
    train_keys = zip(train.classes[indices].tolist(), digests["train"][indices].tolist(), strict=True)
    train_ids = dict(zip(train_keys, train.image_ids[indices].tolist(), strict=True))
    val_keys = list(zip(val.classes.tolist(), digests["val"].tolist(), strict=True))
    is_leaked = np.array([key in train_ids for key in val_keys])
    if is_leaked.sum() > _MAX_DUPLICATE_COUNT:
        # Accuracies are means over classes, or over object classes.
        object_classes = np.array([source.object_class_map[name] or "" for name, _ in val_keys])
        inflation = max(
            _compute_leaked_fraction(is_leaked, groups) for groups in (val.classes, object_classes)
        )
        if inflation > _MAX_INFLATION:
            index = int(is_leaked.argmax())
            raise InputError(
                f"{is_leaked.sum():,} of the {len(val):,} validation images of {source.path} are also "
                f"training images of their class, which could add {100 * inflation:.1f} points to the "
                f"accuracy. The limit is {100 * _MAX_INFLATION:g}. Remove them from one split. For example, "
                f"validation image {describe_image(source, 'val', val.image_ids[index])} equals training "
                f"image {describe_image(source, 'train', train_ids[val_keys[index]])}."
            )
    return int(np.isin(digests["val"], digests["train"][indices]).sum())


def _compute_leaked_fraction(is_leaked: np.ndarray, groups: np.ndarray) -> float:
    """Return the mean over `groups` of the leaked fraction. The group "" counts towards no accuracy."""
    names, indices, counts = np.unique(groups, return_inverse=True, return_counts=True)
    return float(np.mean((np.bincount(indices, is_leaked) / counts)[names != ""]))
