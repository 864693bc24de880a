"""Divides a dataset into a recipe's training, holdout and validation images (Hermann & Kornblith 3).

Images are sorted by class and digest, and every shuffle has a fixed seed. The indices therefore depend on
neither paths nor a run's seed.
"""

from dataclasses import dataclass

import numpy as np

from texbias.data.sampling.labels import Labels
from texbias.data.sources.class_splits import create_stable_rng, select_split_classes
from texbias.errors import InputError

SPLIT_COUNT = 5


@dataclass(frozen=True)
class SplitIndices:
    """Sorted indices. `train` and `holdout` index the training images, and `val` the validation images."""

    train: np.ndarray
    val: np.ndarray
    holdout: np.ndarray


def select_split_indices(
    labels: Labels, task: str = "shape", split: int = 0, fraction: float = 1.0, holdout: float = 0.0
) -> SplitIndices:
    """Split a pooled dataset, hold out `holdout` of the training images, and keep `fraction` of the rest."""
    _validate_arguments(labels, task, split, fraction, holdout)
    train, val = np.arange(len(labels.classes["train"])), np.arange(len(labels.classes["val"]))
    if labels.is_pooled:
        val_mask = _compute_pooled_val_mask(labels, task, split)
        train, val = train[~val_mask], val[val_mask]
    held_out = train[:0]
    if holdout:
        holdout_mask = _compute_holdout_mask(labels, train, holdout, split)
        train, held_out = train[~holdout_mask], train[holdout_mask]
    if fraction < 1:
        train = _subsample_indices(labels, train, fraction, split)
    return SplitIndices(train, val, held_out)


def _validate_arguments(labels: Labels, task: str, split: int, fraction: float, holdout: float) -> None:
    if task not in ("shape", "texture"):
        raise InputError(f"task={task!r} must be shape or texture.")
    if split not in range(SPLIT_COUNT):
        raise InputError(f"split={split} must be an integer from 0 to {SPLIT_COUNT - 1}.")
    if split and not labels.is_pooled:
        raise InputError(
            f"split={split} requires cue-conflict stimuli, Navon figures or ImageNet-C. This dataset has "
            "fixed validation images, so its only split is 0."
        )
    if not 0 < fraction <= 1:
        raise InputError(f"train_fraction={fraction} must be above 0 and at most 1.")
    if not 0 <= holdout <= 0.5:
        raise InputError(f"holdout={holdout} must be from 0 to 0.5.")


def compute_conflict_val_mask(
    shapes: np.ndarray,
    textures: np.ndarray,
    shape_exemplars: np.ndarray,
    texture_exemplars: np.ndarray,
    split: int,
) -> np.ndarray:
    """Mark the images that use the held-out shape or texture exemplar of any class (C.1.2)."""
    val_mask = np.zeros(len(shapes), dtype=bool)
    for classes, exemplars in ((shapes, shape_exemplars), (textures, texture_exemplars)):
        for name in np.unique(classes):
            class_exemplars = np.unique(exemplars[classes == name])
            val_mask |= (classes == name) & (exemplars == class_exemplars[split % len(class_exemplars)])
    hint = "Each class needs more than one shape and texture exemplar."
    for factor, classes in (("shape", shapes), ("texture", textures)):
        _require_classes_in_both_sets(factor, classes, val_mask, split, hint)
    return val_mask


def _compute_pooled_val_mask(labels: Labels, task: str, split: int) -> np.ndarray:
    assert labels.styles
    shapes, textures = labels.get_shape_classes("train"), labels.styles["train"]
    if not (class_count := labels.held_out_class_count):
        assert labels.exemplars and labels.style_exemplars
        exemplars = labels.exemplars["train"], labels.style_exemplars["train"]
        return compute_conflict_val_mask(shapes, textures, *exemplars, split)
    classes_by_factor = {"shape": shapes, "texture": textures}
    other_factor = "texture" if task == "shape" else "shape"
    other_classes = classes_by_factor[other_factor]
    val_mask = np.isin(other_classes, select_split_classes(other_classes, class_count, split))
    hint = f"The {task} task validates on {class_count} {other_factor} classes, and trains on the others."
    _require_classes_in_both_sets(task, classes_by_factor[task], val_mask, split, hint)
    return val_mask


def _require_classes_in_both_sets(
    factor: str, classes: np.ndarray, val_mask: np.ndarray, split: int, hint: str
) -> None:
    for set_name, mask in (("training", ~val_mask), ("validation", val_mask)):
        if missing := np.setdiff1d(classes, classes[mask]).tolist():
            raise InputError(f"Split {split} has no {set_name} image of the {factor} {missing[0]!r}. {hint}")


def _compute_holdout_mask(labels: Labels, indices: np.ndarray, fraction: float, split: int) -> np.ndarray:
    """Mark `fraction` of each shape's content images, with all their copies."""
    shapes, styles, classes = _encode_labels(labels, indices)
    exemplars = labels.exemplars["train"][indices] if labels.exemplars else indices
    _, first_indices, content_ids = np.unique(exemplars, return_index=True, return_inverse=True)
    content_shapes = shapes[first_indices]
    sort_keys = _compute_stratified_keys(classes[first_indices], SPLIT_COUNT + split)
    cover = _find_class_cover(shapes, styles, np.argsort(-sort_keys[content_ids], kind="stable"))
    is_required = np.zeros(len(first_indices), dtype=bool)
    is_required[content_ids[cover]] = True
    holdout_counts = np.maximum(1, np.round(fraction * np.bincount(content_shapes)))
    ranks = rank_within_groups(content_shapes, is_required, sort_keys)
    is_held_out = ~is_required & (ranks < holdout_counts[content_shapes])
    if not is_held_out.any():
        raise InputError(f"holdout={fraction:g} selects no image: all are required to train on every class.")
    return is_held_out[content_ids]


def _subsample_indices(labels: Labels, indices: np.ndarray, fraction: float, split: int) -> np.ndarray:
    """Take a prefix of one fixed order, so that a smaller fraction is a subset of a larger one."""
    shapes, styles, classes = _encode_labels(labels, indices)
    # Both factors are stratified equally, or the subsets would favour one task.
    sort_keys = _compute_stratified_keys(classes * (styles.max() + 1) + styles, split)
    cover = _find_class_cover(shapes, styles, np.argsort(sort_keys, kind="stable"))
    count = round(fraction * len(indices))
    if count < len(cover):
        raise InputError(
            f"train_fraction={fraction:g} selects {count:,} of {len(indices):,} training images, but "
            f"including every class requires {len(cover):,}."
        )
    sort_keys[cover] = -1
    return np.sort(indices[np.argsort(sort_keys, kind="stable")[:count]])


def _encode_labels(labels: Labels, indices: np.ndarray) -> list[np.ndarray]:
    """Return the shape, style and class of the training images at `indices`, as integers from 0."""
    styles = labels.styles["train"][indices] if labels.styles else np.zeros(len(indices))
    columns = labels.get_shape_classes("train")[indices], styles, labels.classes["train"][indices]
    return [np.unique(column, return_inverse=True)[1] for column in columns]


def _compute_stratified_keys(groups: np.ndarray, seed: int) -> np.ndarray:
    """Return a random key in [0, 1) per entry, such that about a fraction p of every group is below p."""
    rng = create_stable_rng(seed)
    ranks = rank_within_groups(groups, rng.permutation(len(groups)))
    return (ranks + rng.random_sample(len(groups))) / np.bincount(groups)[groups]


def _find_class_cover(shapes: np.ndarray, styles: np.ndarray, order: np.ndarray) -> list[int]:
    """Greedily select indices, early in `order`, that include every shape and every style."""
    pair_ids = shapes[order] * (styles.max() + 1) + styles[order]
    candidates = order[np.sort(np.unique(pair_ids, return_index=True)[1])].tolist()
    cover, covered_shapes, covered_styles = [], set(), set()
    for min_gain in (2, 1):
        for index in candidates:
            if (shapes[index] not in covered_shapes) + (styles[index] not in covered_styles) >= min_gain:
                cover.append(index)
                covered_shapes.add(shapes[index])
                covered_styles.add(styles[index])
    return cover


def rank_within_groups(groups: np.ndarray, *keys: np.ndarray) -> np.ndarray:
    """Return each entry's index within its group, when the group is sorted by `keys`."""
    order = np.lexsort((*reversed(keys), groups))
    sorted_groups = groups[order]
    ranks = np.empty(len(order), dtype=np.int64)
    ranks[order] = np.arange(len(order)) - np.searchsorted(sorted_groups, sorted_groups)
    return ranks


def sample_evenly(indices: np.ndarray, max_count: int) -> np.ndarray:
    """Return up to `max_count` evenly spaced `indices`."""
    return indices[np.linspace(0, len(indices) - 1, min(max_count, len(indices))).round().astype(np.int64)]
