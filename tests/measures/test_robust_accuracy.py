from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from texbias import InputError
from texbias.config.measures import parse_measure
from texbias.data.loading.augment import Normaliser
from texbias.measures.context import MeasureContext
from texbias.measures.registry import run_measures


@pytest.fixture
def context():
    """A linear classifier of two classes, which predicts every label. Its third output has no class."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 3)).eval()
    pixels, normalise = (
        torch.randint(64, 192, (200, 4, 4, 3), dtype=torch.uint8),
        Normaliser(torch.device("cpu")),
    )
    labels = np.array(["cat", "dog"])[model(normalise(pixels))[:, :2].argmax(1)]
    return MeasureContext(model, 4, normalise, None, [], ["cat", "dog", None], pixels.split(64), labels)


def measure(spec, context):
    (metrics,) = run_measures([parse_measure(spec)], context).values()
    return metrics


@pytest.mark.parametrize(
    ("norm", "epsilon", "dual_order"), [("linf", 0.01, 1), ("l2", 0.08, 2), ("l2", 0, 2)]
)
def test_linear_classifier_has_its_exact_robust_accuracy(context, norm, epsilon, dual_order):
    """An image is robust if its margin exceeds epsilon times the dual norm of the weights."""
    logits = context.compute_logits(context.val_pixels).detach()
    weight = context.model[1].weight.detach()
    weight = (weight[0] - weight[1]).view(3, 16) * 255 * context.normalise.affine[0, :, None]
    is_robust = ((logits[:, 0] - logits[:, 1]).abs() > epsilon * weight.flatten().norm(dual_order)).numpy()
    expected = np.mean([is_robust[context.val_labels == name].mean() for name in ("cat", "dog")])
    assert 0.1 < expected < 0.9 if epsilon else expected == 1
    assert measure(f"robust_accuracy(norm={norm},epsilon={epsilon})", context) == {
        f"robust_accuracy/{norm}_{epsilon}/steps_10": pytest.approx(expected)
    }
    assert all(parameter.grad is None for parameter in context.model.parameters())


def test_network_without_classes_has_no_robust_accuracy(context):
    metrics = measure("robust_accuracy", replace(context, output_classes=()))
    assert np.isnan(metrics["robust_accuracy/linf_0.01569/steps_10"])


def test_invalid_radius_and_missing_validation_images_are_refused(context):
    with pytest.raises(InputError, match="epsilon=8 is not possible"):
        measure("robust_accuracy(epsilon=8)", context)
    with pytest.raises(InputError, match="validation images"):
        measure("robust_accuracy", replace(context, val_pixels=None))
