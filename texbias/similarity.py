"""Comparing the layers of two networks, as `texbias cka` does."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from texbias.analysis.cka import CKAPanel, SimilarityResult
from texbias.config.components import Component
from texbias.data.loading.store import PackedImages
from texbias.data.sampling.subset import select_validation
from texbias.data.sources.decode import decode_stimulus
from texbias.data.sources.fetch import resolve_stimuli_directory
from texbias.data.sources.layouts import open_source
from texbias.data.sources.stimuli import find_stimuli
from texbias.errors import InputError
from texbias.evaluation.model_resolver import (
    CheckpointOptions,
    NamedClassifier,
    is_decisions_file,
    resolve_model,
)
from texbias.io.paths import resolve_output_directory
from texbias.io.threads import map_threaded
from texbias.measures.cka import CKA, MIN_IMAGE_COUNT, compute_centred_gram, make_shuffled_batches
from texbias.measures.crops import crop_batch, crop_validation_image
from texbias.models.blocks import list_block_names
from texbias.models.classifier import Classifier, InferenceModel
from texbias.models.layers import LayerReader
from texbias.models.precision import use_float32


def similarity(
    pairs: Sequence[tuple[Any, Any]],
    data: str | Path | None = None,
    stimuli: str | Path | None = None,
    layers: Sequence[str] = (),
    batch_size: int = 64,
    names: Mapping[str, Any] | None = None,
    checkpoint: CheckpointOptions | None = None,
    out: str | Path | None = None,
    stimulus_layout: Any = None,
    layout: Any = None,
) -> SimilarityResult:
    """Compute CKA for each pair of networks, on the validation images of `data` or else on the stimuli.

    A network is a model that `evaluate` accepts, or a key of `names`, which is then its label. Each network
    runs once, even if it is in several pairs. `layers` defaults to every block.
    """
    if not pairs or not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise InputError("`pairs` must be a list of pairs of networks, such as [(a, b)].")
    if batch_size < MIN_IMAGE_COUNT:
        raise InputError(f"batch_size={batch_size} must be at least {MIN_IMAGE_COUNT}.")
    read_image, items = _open_images(data, stimuli, layout, stimulus_layout)
    if len(items) < MIN_IMAGE_COUNT:
        raise InputError(f"CKA needs at least {MIN_IMAGE_COUNT} images, and there are {len(items)}.")

    models = {_get_model_key(model): model for pair in pairs for model in pair}
    checkpoint, out = checkpoint or CheckpointOptions(), resolve_output_directory(out)
    classifiers = {
        key: _load_classifier(model, names or {}, checkpoint, out) for key, model in models.items()
    }
    networks = {key: _Network(*named, bool(data), layers) for key, named in classifiers.items()}
    for name in layers:
        if not any(name in network.layers for network in networks.values()):
            next(iter(networks.values())).layers.validate_names([name])

    accumulators = [(_get_model_key(a), _get_model_key(b), CKA()) for a, b in pairs]
    for indices in make_shuffled_batches(len(items), batch_size):
        batch = PackedImages.from_arrays(map_threaded(read_image, items[indices].tolist()))
        grams = {key: network.compute_grams(batch) for key, network in networks.items()}
        for a, b, cka in accumulators:
            cka.add_batch(grams[a], grams[b])
    panels = []
    for a, b, cka in accumulators:
        first, second = networks[a], networks[b]
        panels.append(
            CKAPanel(first.label, second.label, first.names, second.names, cka.compute_similarity())
        )
    return SimilarityResult(panels, len(items), "validation images" if data else "stimuli")


class _Network:
    def __init__(
        self, label: str, classifier: Classifier, uses_validation_crop: bool, layer_names: Sequence[str]
    ) -> None:
        self.label, self._resolution = label, classifier.resolution
        self._crop_validation = partial(crop_validation_image, classifier) if uses_validation_crop else None
        try:
            self._network = InferenceModel(classifier)
            self.layers = LayerReader.from_resolution(self._network.model, self._resolution)
            self.names = [name for name in dict.fromkeys(layer_names) if name in self.layers]
            if not self.names:
                self.layers.validate_names(layer_names)
                self.names = list_block_names(self.layers) or ["features"]
        except InputError as error:
            raise InputError(f"{label}: {error}") from None

    def compute_grams(self, batch: PackedImages) -> torch.Tensor:
        if self._crop_validation:
            batch = PackedImages.from_arrays(map_threaded(self._crop_validation, batch.get_array_views()))
        inputs = self._network.preprocess_images(crop_batch(batch, self._resolution, center=False))
        with use_float32():
            grams_by_layer = self.layers.read_activations(inputs, self.names, compute_centred_gram)
        grams = torch.stack(list(grams_by_layer.values()))
        if not grams.isfinite().all():
            raise InputError(f"{self.label}: The network's activations are not finite.")
        return grams


def _get_model_key(model: Any) -> object:
    return str(model) if isinstance(model, str | Path) else id(model)


def _load_classifier(
    model: Any, names: Mapping[str, Any], checkpoint: CheckpointOptions, out: Path
) -> tuple[str, Classifier]:
    label = model if isinstance(model, str) and model in names else None
    model = model if label is None else names[label]
    if is_decisions_file(model):
        raise InputError(f"{model} is a file of decisions, which has no layers.")
    first, *others = itertools.islice(resolve_model(model, label, checkpoint, out), 2)
    if others:
        raise InputError(f"{model} matches several runs. Give more fields, such as seed=0, or a run's key.")
    return cast(NamedClassifier, first)[:2]


def _open_images(
    data: str | Path | None, stimuli: str | Path | None, layout: Any, stimulus_layout: Any
) -> tuple[Callable[[Any], np.ndarray], np.ndarray]:
    """Return a function that reads an image, and its argument for each image."""
    layout, stimulus_layout = (value and Component.parse(value) for value in (layout, stimulus_layout))
    if not data:
        if layout:
            raise InputError(
                "--layout requires --data. For the layout of the stimuli, use --stimulus-layout."
            )
        return decode_stimulus, find_stimuli(resolve_stimuli_directory(stimuli), layout=stimulus_layout).paths
    if stimuli or stimulus_layout:
        raise InputError("--data is mutually exclusive with --stimuli and --stimulus-layout.")
    source = open_source(Path(data).expanduser(), validation_only=True, layout=layout)
    return partial(source.read_image, "val"), select_validation(source)[0].image_ids
