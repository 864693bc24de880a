"""The three tasks on which labeling schemes are compared, and out-of-distribution detection."""

import numpy as np

from texbias.measures.decisions import compute_balanced_accuracy


def compute_task_scores(
    shapes: tuple[np.ndarray, np.ndarray], styles: tuple[np.ndarray, np.ndarray], granular: np.ndarray
) -> dict[str, float]:
    """`shapes` and `styles` are (decisions, labels), and `granular` has decisions of the form SHAPE/STYLE."""
    tasks = {
        "shape": shapes,
        "texture": styles,
        "granular": (granular, join_granular_labels(shapes[1], styles[1])),
    }
    scores = {}
    for task, (decisions, labels) in tasks.items():
        scores[f"{task}_task_accuracy"] = compute_balanced_accuracy(decisions, labels)
        scores[f"{task}_task_f1"] = compute_macro_f1(decisions, labels)
    return scores


def join_granular_labels(shapes: np.ndarray, styles: np.ndarray) -> np.ndarray:
    return np.strings.add(np.strings.add(shapes, "/"), styles)


def compute_macro_f1(decisions: np.ndarray, labels: np.ndarray) -> float:
    """The mean F1 score over the classes in `labels`."""
    names, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    ordered = np.sort(decisions)
    predicted_counts = np.searchsorted(ordered, names, "right") - np.searchsorted(ordered, names)
    return float(np.mean(2 * np.bincount(classes, decisions == labels) / (counts + predicted_counts)))


def compute_auroc(val_scores: np.ndarray, ood_scores: np.ndarray) -> float:
    """The probability that an in-distribution score exceeds an out-of-distribution one. Ties count half."""
    ordered = np.sort(ood_scores)
    ranks = (np.searchsorted(ordered, val_scores) + np.searchsorted(ordered, val_scores, "right")) / 2
    return float(ranks.mean() / len(ood_scores))
