"""AdaBA's pair mining: finding images that share a shape or a texture, from the network's activations."""

import hashlib
import math

import numpy as np
import torch
from torch import Tensor

from texbias.measures.disk_matrix import DiskMatrix, find_best_partners
from texbias.models.layers import to_feature_map

# Fractions of the block count. In ResNet-50 they are layer3.4 and layer1.1, the 12th and the 2nd of 16.
SHAPE_LAYER_DEPTH, TEXTURE_LAYER_DEPTH = 3 / 4, 1 / 8


def compute_gram_features(values: Tensor) -> Tensor:
    """The upper triangle of each Gram matrix, weighted to preserve the distances between full matrices."""
    maps = to_feature_map(values)
    _, channels, positions = maps.shape
    rows, columns = torch.triu_indices(channels, channels, device=maps.device)
    weights = torch.where(rows == columns, 1, math.sqrt(2)) / positions
    return (maps @ maps.transpose(1, 2)).flatten(1)[:, rows * channels + columns] * weights


def compute_pixel_digests(pixels: Tensor) -> list[str]:
    return [hashlib.sha256(image.data).hexdigest() for image in pixels.contiguous().cpu().numpy()]


def mine_pairs(deep_maps: DiskMatrix, grams: DiskMatrix, digests: np.ndarray) -> Tensor:
    """The index of each image's shape partner and texture partner, with shape (2, images).

    Images with equal `digests` never pair. Activations cannot identify duplicates, because of rounding.
    """
    image_ids = torch.from_numpy(np.unique(digests, return_inverse=True)[1]).to(deep_maps.device)

    def compute_costs(left: slice, right: slice, shape: Tensor, texture: Tensor) -> list[Tensor]:
        is_duplicate = image_ids[left, None] == image_ids[right]
        costs = shape / texture, texture.square() / shape
        return [cost.masked_fill_(is_duplicate, torch.inf) for cost in costs]

    return find_best_partners([deep_maps, grams], compute_costs)[..., 0]
