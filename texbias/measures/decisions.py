"""From a network's outputs to one class for each image."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import numpy as np

from texbias.errors import InputError

if TYPE_CHECKING:
    import torch

MAPPINGS = ("sum", "mean")


def validate_mapping(mapping: str) -> None:
    if mapping not in MAPPINGS:
        raise InputError(f"The mapping {mapping!r} must be one of {', '.join(MAPPINGS)}.")


def predict_classes(
    logits: "torch.Tensor",
    output_classes: Sequence[str | None],
    candidates: Collection[str],
    mapping: str = "sum",
) -> np.ndarray:
    """Each image's most probable class of `candidates`. `output_classes` has each output's class.

    Hermann & Kornblith (C.3) sum the probabilities of a class's outputs. Geirhos et al. take their mean.
    """
    validate_mapping(mapping)
    classes = sorted(candidates)
    scores = []
    for name in classes:
        columns = [i for i, output in enumerate(output_classes) if output == name]
        # In log space: a large logit outside every class would make the other probabilities underflow.
        total = logits[:, columns].double().logsumexp(dim=1).cpu().numpy()
        scores.append(total - np.log(len(columns)) if mapping == "mean" else total)
    return np.array(classes)[np.argmax(scores, axis=0)]


def compute_balanced_accuracy(decisions: np.ndarray, labels: np.ndarray) -> float:
    """The mean accuracy over the classes in `labels`. NaN if `labels` is empty."""
    _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    return float(np.mean(np.bincount(classes, decisions == labels) / counts)) if len(labels) else float("nan")


def compute_known_class_accuracy(decisions: np.ndarray, labels: np.ndarray, classes: Sequence[str]) -> float:
    """The balanced accuracy on the images whose label is in `classes`."""
    is_known = np.isin(labels, classes)
    return compute_balanced_accuracy(decisions[is_known], labels[is_known])
