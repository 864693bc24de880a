"""Which classes a stimulus's nearest neighbours share with it (Hermann & Kornblith, Table B.2)."""

import numpy as np
import torch

from texbias.errors import InputError
from texbias.measures.context import MeasureContext
from texbias.measures.disk_matrix import DiskMatrix, find_best_partners
from texbias.measures.extraction import FeatureRequest, flatten_features
from texbias.measures.stylized_pairs import CueSource
from texbias.models.layers import FEATURES_LAYER

NEIGHBOUR_COUNT = 5

# A tied vote goes to the first label in sorted order, as in scikit-learn.
MATCH_LABELS = ("both_match", "other", "shape_match", "texture_match")


def list_feature_requests(context: MeasureContext, layers: str = "") -> list[FeatureRequest]:
    names = context.resolve_layer_names(layers, ["pool3" if "pool3" in context.layers else FEATURES_LAYER])
    _validate_candidate_counts(context.stimuli)
    return [(name, flatten_features) for name in names]


def compute_metrics(context: MeasureContext, layers: str = "") -> dict[str, float]:
    metrics = {}
    for (layer, _), features in context.extract_stimulus_features(
        list_feature_requests(context, layers)
    ).items():
        votes = classify_by_neighbours(features, context.stimuli)
        for label in ("shape_match", "texture_match", "both_match", "other"):
            metrics[f"neighbour_{label}/{layer}"] = float(np.mean(votes == label))
    return metrics


def _validate_candidate_counts(cues: CueSource) -> None:
    has_conflict = cues.shapes != cues.textures
    candidate_counts = has_conflict.sum() + 1
    for exemplars in (cues.shape_exemplars, cues.texture_exemplars):
        _, indices, counts = np.unique(exemplars[has_conflict], return_inverse=True, return_counts=True)
        candidate_counts = candidate_counts - counts[indices]
    if not has_conflict.any() or candidate_counts.min() < NEIGHBOUR_COUNT:
        raise InputError(f"Each stimulus needs {NEIGHBOUR_COUNT} others that share neither of its exemplars.")


def classify_by_neighbours(features: DiskMatrix, cues: CueSource) -> np.ndarray:
    """Return the majority label among the neighbours of each stimulus that has a conflict."""
    has_conflict = cues.shapes != cues.textures
    exemplars = cues.shape_exemplars, cues.texture_exemplars
    exemplar_indices = [np.unique(names, return_inverse=True)[1] for names in exemplars]

    def compute_costs(left: slice, right: slice, distances: torch.Tensor) -> list[torch.Tensor]:
        is_excluded = ~(has_conflict[left, None] & has_conflict[right])
        for indices in exemplar_indices:
            is_excluded |= indices[left, None] == indices[right]
        return [distances.masked_fill(torch.from_numpy(is_excluded).to(distances.device), torch.inf)]

    nearest = find_best_partners([features], compute_costs, NEIGHBOUR_COUNT)[0].cpu().numpy()[has_conflict]
    shape, texture = (
        labels[nearest] == labels[has_conflict, None] for labels in (cues.shapes, cues.textures)
    )
    votes = [shape & texture, ~shape & ~texture, shape & ~texture, ~shape & texture]
    return np.array(MATCH_LABELS)[np.sum(votes, axis=2).argmax(0)]
