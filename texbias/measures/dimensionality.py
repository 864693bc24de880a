"""Shape and texture dimensionality, by the estimator of Islam et al. and by AdaBA."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch

from texbias.errors import InputError
from texbias.measures import adaba
from texbias.measures.context import MeasureContext
from texbias.measures.extraction import FeatureRequest, extract_features, flatten_features
from texbias.measures.factors import (
    compute_islam_metrics,
    compute_partner_moments,
    count_partners,
    estimate_dimensionality,
    get_factor_labels,
)
from texbias.models.blocks import find_block_at_depth
from texbias.models.layers import FEATURES_LAYER, LayerReader, pool_features


def list_feature_requests(context: MeasureContext, layers: str = "") -> list[FeatureRequest]:
    pooled, mining = _list_pooled_requests(context, layers), _get_mining_requests(context.layers)
    factors = get_factor_labels(context.pairs or context.stimuli)
    for (factor, labels), other in zip(factors.items(), ("textures", "shapes"), strict=True):
        if not count_partners(*labels).any():
            raise InputError(f"It needs images that show one {factor} exemplar with two different {other}.")
    if context.val_pixels is None:
        return [*pooled, *mining]
    return [] if context.pairs else pooled


def compute_metrics(context: MeasureContext, layers: str = "") -> dict[str, float]:
    pooled, (deep, grams) = _list_pooled_requests(context, layers), _get_mining_requests(context.layers)
    digests: list[str] = []

    def iterate_inputs(batches: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
        for pixels in batches:
            digests.extend(adaba.compute_pixel_digests(pixels))
            yield context.normalise(pixels)

    if context.val_pixels is None:
        mining_features = context.extract_stimulus_features([*pooled, deep, grams])
        digests = [
            digest for batch in context.stimulus_pixels for digest in adaba.compute_pixel_digests(batch)
        ]
    else:
        inputs = iterate_inputs(context.val_pixels)
        mining_features = extract_features(context.layers, inputs, [*pooled, deep, grams])
    partners = adaba.mine_pairs(mining_features[deep], mining_features[grams], np.array(digests))

    if context.pairs:
        cue_features = extract_features(context.layers, map(context.normalise, context.pairs.pixels), pooled)
    else:
        cue_features = context.extract_stimulus_features(pooled)
    metrics = {"adaba_images": float(len(digests)), "adaba_on_stimuli": float(context.val_pixels is None)}
    # A few images with extreme Gram matrices can be the shape partner of all others, which biases the score.
    for factor, indices in zip(("shape", "texture"), partners, strict=True):
        metrics[f"adaba_{factor}_partners"] = float(len(indices[indices >= 0].unique()))
    for request in pooled:
        features, suffix = (
            mining_features[request][:],
            "" if request[0] == FEATURES_LAYER else f"/{request[0]}",
        )
        estimates = {
            "islam": compute_islam_metrics(cue_features[request][:], context.pairs or context.stimuli),
            "adaba": estimate_dimensionality(*(compute_partner_moments(features, row) for row in partners)),
        }
        for estimator, values in estimates.items():
            metrics |= {f"{estimator}_{name}{suffix}": value for name, value in values.items()}
    return metrics


def _list_pooled_requests(context: MeasureContext, layers: str) -> list[FeatureRequest]:
    return [(name, pool_features) for name in context.resolve_layer_names(layers, [FEATURES_LAYER])]


def _get_mining_requests(reader: LayerReader) -> tuple[FeatureRequest, FeatureRequest]:
    deep_layer = find_block_at_depth(reader, adaba.SHAPE_LAYER_DEPTH)
    shallow_layer = find_block_at_depth(reader, adaba.TEXTURE_LAYER_DEPTH)
    if deep_layer is None or shallow_layer is None:
        raise InputError("AdaBA compares feature maps, and no layer of this network outputs one.")
    return (deep_layer, flatten_features), (shallow_layer, adaba.compute_gram_features)
