"""How many units encode shape and texture, from pairs of images that share one (Islam et al. 2021)."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from texbias.measures.stylized_pairs import CueSource

# A correlation of 1 has an infinite bound. In float32, this value is indistinguishable from 1.
_MAX_SQUARED_CORRELATION = 1 - 1e-7


@dataclass(frozen=True)
class PairMoments:
    """Each unit's second moments over the image pairs (a, b)."""

    covariance: torch.Tensor
    variance: torch.Tensor  # of a
    partner_variance: torch.Tensor  # of b

    @property
    def score(self) -> torch.Tensor:
        return self.covariance.sum() / self.variance.sum()

    @property
    def mutual_information(self) -> torch.Tensor:
        """Each unit's bound on mutual information, in nats. It is 0 for a constant unit."""
        product = self.variance * self.partner_variance
        squared = torch.where(product > 0, self.covariance.square() / product, 0)
        return -torch.log1p(-squared.clamp(max=_MAX_SQUARED_CORRELATION)) / 2


def estimate_dimensionality(shape: PairMoments, texture: PairMoments) -> dict[str, float]:
    scores = torch.stack([shape.score, texture.score, torch.ones_like(shape.score)])
    units = (len(shape.variance) * scores.softmax(0)).tolist()
    return {
        **dict(zip(("shape_units", "texture_units", "residual_units"), units, strict=True)),
        "shape_score": float(shape.score),
        "texture_score": float(texture.score),
        "shape_information": float(shape.mutual_information.mean()),
        "texture_information": float(texture.mutual_information.mean()),
    }


def compute_partner_moments(features: torch.Tensor, partners: torch.Tensor) -> PairMoments:
    """The moments of the pairs (i, partners[i]). An image whose partner is -1 is excluded."""
    is_paired = partners >= 0

    def compute_moments(units: torch.Tensor) -> list[torch.Tensor]:
        a, b = (side - side.mean(0) for side in (units[is_paired], units[partners[is_paired]]))
        return [(a * b).mean(0), a.square().mean(0), b.square().mean(0)]

    return _compute_in_chunks(compute_moments, features)


def compute_islam_metrics(features: torch.Tensor, cues: CueSource) -> dict[str, float]:
    return estimate_dimensionality(
        *(compute_all_pair_moments(features, *factor) for factor in get_factor_labels(cues).values())
    )


def get_factor_labels(cues: CueSource) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """For each factor, the labels that are equal within a pair, and the labels that differ."""
    return {"shape": (cues.shape_exemplars, cues.textures), "texture": (cues.texture_exemplars, cues.shapes)}


def compute_all_pair_moments(
    features: torch.Tensor, equal_labels: np.ndarray, differing_labels: np.ndarray
) -> PairMoments:
    """The moments of all ordered pairs that agree only in `equal_labels`, computed from group sums."""
    partner_counts = count_partners(equal_labels, differing_labels)
    weights = torch.from_numpy(partner_counts).to(features.device, torch.float64)
    indices = _get_group_indices(equal_labels, differing_labels)
    groups, cells = (torch.from_numpy(array).to(features.device) for array in indices)
    pair_count = weights.sum()

    def sum_products(values: torch.Tensor, group_indices: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(values).index_add_(0, group_indices, values).square_().sum(0)

    def compute_moments(units: torch.Tensor) -> list[torch.Tensor]:
        values = (units - weights @ units / pair_count) * (weights[:, None] > 0)
        variance = weights @ values.square() / pair_count
        return [(sum_products(values, groups) - sum_products(values, cells)) / pair_count, variance, variance]

    return _compute_in_chunks(compute_moments, features)


def _compute_in_chunks(
    compute_moments: Callable[[torch.Tensor], list[torch.Tensor]], features: torch.Tensor
) -> PairMoments:
    """In float64, for 128 units at a time. Subtracting the first row makes a constant unit exactly 0."""
    chunks = [compute_moments(units.double() - units[0]) for units in features.split(128, 1)]
    return PairMoments(*map(torch.cat, zip(*chunks, strict=True)))


def count_partners(equal_labels: np.ndarray, differing_labels: np.ndarray) -> np.ndarray:
    """The partner count of each image. An image with an empty label in `equal_labels` has none."""
    groups, cells = _get_group_indices(equal_labels, differing_labels)
    return (np.bincount(groups)[groups] - np.bincount(cells)[cells]) * (equal_labels != "")


def _get_group_indices(
    equal_labels: np.ndarray, differing_labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    groups = np.unique(equal_labels, return_inverse=True)[1]
    subgroups = np.unique(differing_labels, return_inverse=True)[1]
    return groups, np.unique(groups * len(equal_labels) + subgroups, return_inverse=True)[1]
