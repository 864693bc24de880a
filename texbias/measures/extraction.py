"""Extracting the requested features of several layers in one pass over the images."""

from collections.abc import Callable, Iterable

import torch

from texbias.errors import InputError
from texbias.measures.disk_matrix import DiskMatrix
from texbias.models.layers import LayerReader

# A layer's name, and a function that reduces its activations to the shape (images, values).
FeatureRequest = tuple[str, Callable[[torch.Tensor], torch.Tensor]]
ExtractedFeatures = dict[FeatureRequest, DiskMatrix]


def flatten_features(values: torch.Tensor) -> torch.Tensor:
    return values.flatten(1)


def extract_features(
    layers: LayerReader, inputs: Iterable[torch.Tensor], requests: Iterable[FeatureRequest]
) -> ExtractedFeatures:
    features = {request: DiskMatrix() for request in requests}
    for batch in inputs if features else ():
        activations = layers.read_activations(batch, {name for name, _ in features})
        for (name, reduce), matrix in features.items():
            values = reduce(activations[name])
            if not values.sum().isfinite():
                raise InputError(f"The activations of the layer {name} are not finite.")
            matrix.append(values)
    return features
