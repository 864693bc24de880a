"""The evaluation pipeline of sweeps and of `texbias eval`: inference, accuracy, cue conflict and measures."""

from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from texbias.data.sampling.splits import sample_evenly
from texbias.data.sources.stimuli import Stimuli
from texbias.measures import cue_conflict, suppression
from texbias.measures.context import MeasureContext
from texbias.measures.decisions import compute_known_class_accuracy, predict_classes
from texbias.measures.human_images import StagedHumanBenchmark
from texbias.measures.registry import MetricsBySpec, run_measures
from texbias.measures.stylized_pairs import StylizedPairs
from texbias.models.precision import use_float32

# A computation that yields False after each batch, so that a worker can interleave other runs and reports.
type Resumable[T] = Generator[bool, None, T]

# Measures get at most this many validation images, because AdaBA compares every pair of them.
MAX_MEASURE_IMAGES = 10_000


def run_to_completion[T](computation: Resumable[T]) -> T:
    while True:
        try:
            next(computation)
        except StopIteration as stop:
            return stop.value


@dataclass(frozen=True)
class ValidationSet:
    labels: np.ndarray  # each image's object class, or ""
    create_batches: Callable[[np.ndarray], Iterable[Tensor]]  # the pixels of the images at these indices


@dataclass
class EvaluationPipeline:
    """Scores one network, which must be in eval mode. Pixels are uint8 batches, as in `MeasureContext`."""

    model: nn.Module
    resolution: int
    normalise: Callable[[Tensor], Tensor]
    validate_outputs: Callable[[Tensor], Tensor]  # returns its argument, or raises
    output_classes: Sequence[str | None]  # each output's object class. Empty if the outputs are not classes
    stimuli: Stimuli
    stimulus_pixels: Iterable[Tensor]
    mapping: str = "sum"
    _stimulus_logits: list[Tensor] = field(default_factory=list, init=False)  # from the measures' pass

    @property
    def classes(self) -> list[str]:
        return sorted({name for name in self.output_classes if name})

    def compute_outputs(
        self, batches: Iterable[Tensor], forward: Callable[[Tensor], Tensor] | None = None
    ) -> Resumable[Tensor]:
        """Return the outputs on the CPU. `forward` replaces the model, for example to read a layer."""
        outputs = []
        for pixels in batches:
            outputs.append(self._run_batch(pixels, forward).cpu())
            yield False
        return self.validate_outputs(torch.cat(outputs))

    def _run_batch(self, pixels: Tensor, forward: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        with torch.no_grad(), use_float32():
            return (forward or self.model)(self.normalise(pixels))

    def compute_accuracy(self, logits: Tensor, labels: np.ndarray) -> float:
        """Return the mean per-class accuracy on the images of the network's classes, or NaN without any."""
        if not np.isin(labels, self.classes).any():
            return float("nan")
        decisions = predict_classes(logits, self.output_classes, self.classes, self.mapping)
        return compute_known_class_accuracy(decisions, labels, self.classes)

    def score_suppression(self, batches: Iterable[Tensor], labels: np.ndarray) -> dict[str, float]:
        """Return `val_accuracy` and the cue-suppression scores, from one pass over `batches`."""

        def compute_logits(pixels: Tensor) -> Tensor:
            return self.validate_outputs(self._run_batch(pixels))

        return suppression.measure_suppression(
            compute_logits, batches, labels, self.output_classes, self.mapping
        )

    def score_cue_conflict(self) -> Resumable[tuple[dict[str, float], np.ndarray]]:
        """Return the cue-conflict metrics, and the decision on each stimulus."""
        if len(cue_conflict.get_shared_classes(self.stimuli, self.output_classes)) < 2:
            return cue_conflict.score_logits(torch.zeros(len(self.stimuli.names), 0), [], self.stimuli)
        if self._stimulus_logits:
            logits = self.validate_outputs(torch.cat(self._stimulus_logits))
        else:
            logits = yield from self.compute_outputs(self.stimulus_pixels)
        return cue_conflict.score_logits(logits, self.output_classes, self.stimuli, self.mapping)

    def compute_measures(
        self,
        specs: Sequence[str],
        validation: ValidationSet | None,
        pairs: StylizedPairs | None = None,
        human_benchmark: StagedHumanBenchmark | None = None,
    ) -> MetricsBySpec:
        """A later `score_cue_conflict` reuses the logits of the measures' pass over the stimuli."""
        val_pixels = val_labels = None
        if validation:
            indices = sample_evenly(np.arange(len(validation.labels)), MAX_MEASURE_IMAGES)
            val_pixels, val_labels = validation.create_batches(indices), validation.labels[indices]
        context = MeasureContext(
            self.model,
            self.resolution,
            self.normalise,
            self.stimuli,
            self.stimulus_pixels,
            self.output_classes,
            val_pixels,
            val_labels,
            pairs,
            human_benchmark,
        )
        self._stimulus_logits = []
        with use_float32():
            return run_measures(specs, context, self._stimulus_logits.append)
