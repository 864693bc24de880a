"""The argument that every measure receives. A sweep file can import it without importing torch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor, nn

    from texbias.data.sources.stimuli import Stimuli
    from texbias.measures.extraction import ExtractedFeatures, FeatureRequest
    from texbias.measures.human_images import StagedHumanBenchmark
    from texbias.measures.stylized_pairs import StylizedPairs
    from texbias.models.layers import LayerReader


@dataclass(frozen=True)
class MeasureContext:
    """A network, and the images to measure it on.

    Each `*_pixels` attribute can be iterated repeatedly. It yields uint8 batches of shape
    (images, resolution, resolution, 3) on the network's device.
    """

    model: nn.Module  # in eval mode
    resolution: int
    normalise: Callable[[Tensor], Tensor]  # maps a batch of pixels from 0 to 255 to the model's input
    stimuli: Stimuli  # the name, shape class and texture class of each image of `stimulus_pixels`
    stimulus_pixels: Iterable[Tensor]
    output_classes: Sequence[str | None] = ()  # each output's object class, or None
    val_pixels: Iterable[Tensor] | None = None  # None without a dataset
    val_labels: np.ndarray | None = None  # the object class of each image of `val_pixels`
    pairs: StylizedPairs | None = None
    human_benchmark: StagedHumanBenchmark | None = None  # None without the measure `human`

    @cached_property
    def layers(self) -> LayerReader:
        from texbias.models.layers import LayerReader

        return LayerReader.from_resolution(self.model, self.resolution)

    def compute_logits(self, batches: Iterable[Tensor]) -> Tensor:
        """Return the model's outputs for `batches` of pixels, as (images, outputs)."""
        import torch

        return torch.cat([self.model(self.normalise(pixels)) for pixels in batches])

    def compute_activations(self, batches: Iterable[Tensor], layer: str = "features") -> Tensor:
        """Return the activations of `layer` for `batches` of pixels, with a row for each image."""
        import torch

        inputs = map(self.normalise, batches)
        return torch.cat([self.layers.read_activations(batch, [layer])[layer] for batch in inputs])

    def extract_stimulus_features(self, requests: Sequence[FeatureRequest]) -> ExtractedFeatures:
        """Extract features into temporary files. Those that are not cached take one pass over the stimuli."""
        from texbias.measures.extraction import extract_features

        cache = self._stimulus_features
        missing_requests = [request for request in requests if request not in cache]
        cache |= extract_features(self.layers, map(self.normalise, self.stimulus_pixels), missing_requests)
        return {request: cache[request] for request in requests}

    @cached_property
    def _stimulus_features(self) -> ExtractedFeatures:
        return {}

    def resolve_layer_names(self, layers: str, defaults: Sequence[str]) -> list[str]:
        """Split and validate `layers`, which is LAYER[:LAYER…]. An empty entry stands for `defaults`."""
        names = [name for entry in layers.split(":") for name in ([entry] if entry else defaults)]
        self.layers.validate_names(names)
        return list(dict.fromkeys(names))
