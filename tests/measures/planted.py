"""Synthetic stimulus labels, and features that encode their shapes and textures."""

import itertools

import numpy as np
import torch

from texbias.measures.disk_matrix import DiskMatrix
from texbias.measures.stylized_pairs import StylizedPairs


def make_cue_pairs(class_count=4, shape_count=3, texture_count=2):
    """Every shape exemplar in every texture exemplar."""
    rows = [
        (f"c{a}", f"c{b}", f"c{a}-{i}", f"c{b}-{j}")
        for a, i, b, j in itertools.product(
            range(class_count), range(shape_count), range(class_count), range(texture_count)
        )
    ]
    return StylizedPairs(*np.array(rows).T)


def encode_labels(names, unit_count, random):
    """Return one random vector for each distinct name, with a row for each image."""
    _, indices = np.unique(names, return_inverse=True)
    return torch.from_numpy(random.standard_normal((indices.max() + 1, unit_count))[indices]).float()


def make_noise_features(count, unit_count, random):
    return encode_labels(np.arange(count), unit_count, random)


def make_feature_matrix(*columns):
    matrix = DiskMatrix()
    for batch in torch.cat(columns, 1).split(7):
        matrix.append(batch)
    return matrix
