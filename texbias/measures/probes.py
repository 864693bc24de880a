"""Linear probes for shape and for texture (Hermann & Kornblith 4)."""

import numpy as np
import torch

from texbias.data.sampling.splits import SPLIT_COUNT, compute_conflict_val_mask
from texbias.errors import InputError
from texbias.measures.context import MeasureContext
from texbias.measures.disk_matrix import DiskMatrix
from texbias.measures.extraction import FeatureRequest, flatten_features
from texbias.measures.probe_training import prepare_probe_inputs, train_probes
from texbias.measures.stylized_pairs import CueSource
from texbias.models.layers import FEATURES_LAYER, LayerReader

# For inputs at the scale of `prepare_probe_inputs`.
LEARNING_RATES = (1e-4, 1e-3, 1e-2, 1e-1)
WEIGHT_DECAYS = (1e-3, 1e-2, 1e-1, 1.0)

_TASKS = ("shape", "texture")


def list_feature_requests(context: MeasureContext, layers: str = "") -> list[FeatureRequest]:
    names = context.resolve_layer_names(layers, _get_default_layers(context.layers))
    make_validation_masks(context.stimuli)  # raises InputError if the stimuli cannot be split
    return [(name, flatten_features) for name in names]


def compute_metrics(context: MeasureContext, layers: str = "") -> dict[str, float]:
    features = context.extract_stimulus_features(list_feature_requests(context, layers))
    return {
        f"probe_{name}/{layer}": value
        for (layer, _), matrix in features.items()
        for name, value in evaluate_probes(matrix, context.stimuli).items()
    }


def _get_default_layers(reader: LayerReader) -> list[str]:
    if "pool3" in reader:
        return [name for name in ("pool3", "fc6", "fc7") if name in reader]
    if "pre-pool" not in reader:
        return [FEATURES_LAYER]
    return ["pre-pool", "post-pool" if "ResNet" in type(reader.model).__name__ else FEATURES_LAYER]


def make_validation_masks(cues: CueSource) -> list[np.ndarray]:
    """Return each split's validation mask over the stimuli that have a conflict."""
    has_conflict = cues.shapes != cues.textures
    if not has_conflict.any():
        raise InputError("No stimulus sets two classes in conflict.")
    columns = cues.shapes, cues.textures, cues.shape_exemplars, cues.texture_exemplars
    shapes, textures, shape_exemplars, texture_exemplars = (column[has_conflict] for column in columns)
    return [
        compute_conflict_val_mask(shapes, textures, shape_exemplars, texture_exemplars, split)
        for split in range(SPLIT_COUNT)
    ]


def evaluate_probes(features: DiskMatrix, cues: CueSource) -> dict[str, float]:
    """As in the paper, the learning rate is selected first, and then the weight decay."""
    has_conflict, val_masks = cues.shapes != cues.textures, make_validation_masks(cues)
    inputs = prepare_probe_inputs(features)[torch.from_numpy(has_conflict)]
    labels = cues.shapes[has_conflict], cues.textures[has_conflict]
    targets = np.array([np.unique(names, return_inverse=True)[1] for names in labels])

    def compute_curves(rates: np.ndarray, decays: np.ndarray) -> np.ndarray:
        """Map arrays of shape (tasks, settings) to accuracies of shape (tasks, settings, splits, epochs)."""
        probe_targets = targets.repeat(rates.shape[1], axis=0)
        curves = [
            train_probes(inputs, probe_targets, mask, rates.ravel(), decays.ravel()) for mask in val_masks
        ]
        return np.stack(curves, 1).reshape(*rates.shape, len(val_masks), -1)

    rates = np.array([LEARNING_RATES] * len(_TASKS))
    rate_curves = compute_curves(rates, np.zeros_like(rates))
    best_rates = np.array(LEARNING_RATES)[rate_curves.max(3).mean(2).argmax(1), None]
    decays = np.array([WEIGHT_DECAYS] * len(_TASKS))
    decay_curves = compute_curves(best_rates.repeat(len(WEIGHT_DECAYS), axis=1), decays)

    metrics = {}
    for task, curves in zip(_TASKS, np.concatenate([rate_curves, decay_curves], 1), strict=True):
        best = curves[curves.max(2).mean(1).argmax()]
        metrics[f"{task}_accuracy"] = float(best.max(1).mean())
        metrics[f"{task}_sd"] = float(best.max(1).std(ddof=1))
        metrics[f"{task}_last_accuracy"] = float(best[:, -1].mean())
    return metrics
