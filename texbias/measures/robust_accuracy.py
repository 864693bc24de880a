"""The validation accuracy under a PGD attack."""

import math
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from texbias.errors import InputError
from texbias.measures.context import MeasureContext
from texbias.measures.decisions import compute_balanced_accuracy
from texbias.measures.extraction import FeatureRequest
from texbias.measures.pgd import PGDAttack

_PATH_LENGTH = 2.5  # in multiples of epsilon, as in Madry et al. (2018)


def list_feature_requests(
    context: MeasureContext, norm: str = "linf", epsilon: float | str = "auto", steps: int = 10
) -> list[FeatureRequest]:
    PGDAttack.from_arguments(norm, epsilon, steps, context.resolution)
    if context.val_pixels is None:
        raise InputError("It attacks validation images: give a dataset with --data.")
    return []


def compute_metrics(
    context: MeasureContext, norm: str = "linf", epsilon: float | str = "auto", steps: int = 10
) -> dict[str, float]:
    """An image counts if its object class is predicted both before and after the attack."""
    assert context.val_pixels is not None and context.val_labels is not None
    attack = PGDAttack.from_arguments(norm, epsilon, steps, context.resolution)
    metric_name = f"robust_accuracy/{norm}_{attack.epsilon:.4g}/steps_{steps}"
    classes = sorted({name for name in context.output_classes if name})
    targets = np.array([classes.index(name) if name in classes else -1 for name in context.val_labels])
    if not (targets >= 0).any():
        return {metric_name: math.nan}
    columns = [[i for i, output in enumerate(context.output_classes) if output == name] for name in classes]

    def compute_class_logits(pixels: Tensor) -> Tensor:
        logits = context.model(context.normalise((255 * pixels).permute(0, 2, 3, 1)))
        return torch.stack([logits[:, indices].logsumexp(1) for indices in columns], dim=1)

    def compute_loss(batch_targets: Tensor, pixels: Tensor) -> Tensor:
        # The log odds of an error have the direction of the cross-entropy's gradient, and never saturate.
        logits, is_target = compute_class_logits(pixels), F.one_hot(batch_targets, len(classes)).bool()
        return (logits.masked_fill(is_target, -1e30).logsumexp(1) - logits[is_target]).sum()

    decisions, start = np.full(len(targets), -1), 0
    with torch.no_grad():
        for batch in context.val_pixels:
            pixels = batch.permute(0, 3, 1, 2) / 255
            predictions = compute_class_logits(pixels).argmax(1)
            rows = np.flatnonzero(predictions.cpu().numpy() == targets[start : start + len(batch)])
            if len(rows):
                perturbed = attack.perturb(
                    pixels[rows], partial(compute_loss, predictions[rows]), _PATH_LENGTH
                )
                decisions[start + rows] = compute_class_logits(perturbed).argmax(1).cpu().numpy()
            start += len(batch)
    return {metric_name: compute_balanced_accuracy(decisions[targets >= 0], targets[targets >= 0])}
