"""Fitting a linear or nearest-neighbour readout on a backbone's frozen features."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from texbias.config.components import Component
from texbias.data.sampling.subset import select_subset
from texbias.data.sources.layouts import open_source
from texbias.errors import InputError
from texbias.evaluation.progress_batches import ProgressBatches
from texbias.measures.crops import crop_validation_image
from texbias.measures.linear import fit_readout
from texbias.models.classifier import Classifier, HeadedNetwork, InferenceModel

# The weighted vote of Wu et al. (2018), as DINO is evaluated.
NEIGHBOUR_COUNT = 20
TEMPERATURE = 0.07


class NeighbourHead(nn.Module):
    """Returns the logarithm of each class's share of the vote, or a large negative number for none."""

    def __init__(self, features: torch.Tensor, targets: torch.Tensor, class_count: int) -> None:
        super().__init__()
        self.features = nn.Parameter(F.normalize(features, dim=1), requires_grad=False)
        self.votes = nn.Buffer(F.one_hot(targets, class_count).float())

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        similarities = F.linear(F.normalize(features, dim=1), self.features)
        nearest, indices = similarities.topk(min(NEIGHBOUR_COUNT, len(self.features)))
        shares = ((nearest / TEMPERATURE).softmax(1)[..., None] * self.votes[indices]).sum(1)
        return shares.clamp(min=1e-30).log()


def attach_fitted_readout(
    classifier: Classifier, kind: str, data: Path, layout: Component | None, images_per_class: int
) -> Classifier:
    """Fit on the training images that a sweep with `images_per_class` selects, cropped as for validation."""
    try:
        source = open_source(data, layout=layout)
        listing = select_subset(source, False, images_per_class).listings["train"]
    except InputError as error:
        raise InputError(f"A {kind} readout requires training images in --data. {error}") from None
    labels = [source.object_class_map[name] for name in listing.classes.tolist()]
    classes, targets = np.unique(np.array(labels), return_inverse=True)

    def read_crop(image_id: str | int) -> np.ndarray:
        return crop_validation_image(classifier, source.read_image("train", image_id))

    network, image_ids = InferenceModel(classifier), listing.image_ids.tolist()
    batches = ProgressBatches(
        read_crop, image_ids, classifier.resolution, network.device, "Fitting the readout"
    )
    outputs = [network(pixels).cpu() for pixels in batches]
    create_head = NeighbourHead if kind == "knn" else fit_linear_head
    head = create_head(torch.cat(outputs), torch.from_numpy(targets), len(classes))
    details = {"readout": kind, "readout_data": str(data), "readout_images": len(listing)}
    model = HeadedNetwork(classifier.model, head)
    return replace(classifier, model=model, classes=classes.tolist(), details=details, text_encoder=None)


def fit_linear_head(features: torch.Tensor, targets: torch.Tensor, class_count: int) -> nn.Module:
    """Return `fit_readout`'s function as one layer, whose weights include the standardisation."""
    readout = fit_readout(features, targets, class_count)
    weight = readout.weight * readout.scale
    head = nn.utils.skip_init(nn.Linear, features.shape[1], class_count)
    head.load_state_dict({"weight": weight, "bias": readout.bias - weight.double() @ readout.mean.double()})
    return head
