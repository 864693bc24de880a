"""Running the evaluation pipeline on image files, for any number of classifiers."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from texbias.data.sampling.subset import select_validation
from texbias.data.sources.decode import decode_image, decode_stimulus
from texbias.data.sources.source import DatasetSource
from texbias.data.sources.stimuli import Stimuli
from texbias.errors import InputError
from texbias.evaluation.progress_batches import ProgressBatches
from texbias.io.threads import map_threaded
from texbias.measures import cue_conflict
from texbias.measures.crops import CropBatches, crop_validation_image
from texbias.measures.human_images import StagedHumanBenchmark
from texbias.measures.pipeline import EvaluationPipeline, ValidationSet, run_to_completion
from texbias.measures.stylized_pairs import read_stylized_pairs
from texbias.measures.trials import get_known_mask
from texbias.models.classifier import Classifier, InferenceModel, resolve_output_classes, validate_logits


class ClassifierEvaluator:
    """Decodes the stimuli once for all classifiers."""

    def __init__(
        self,
        stimuli: Stimuli,
        source: DatasetSource | None = None,
        mapping: str = "sum",
        measure_specs: Sequence[str] = (),
        pairs_directory: Path | None = None,
        human_benchmark: StagedHumanBenchmark | None = None,
    ) -> None:
        self._human_benchmark = human_benchmark
        self._stimuli, self._mapping, self._measure_specs = stimuli, mapping, measure_specs
        self._source, self._val_listing = source, select_validation(source)[0] if source else None
        self._pairs = read_stylized_pairs(pairs_directory) if pairs_directory else None
        self._images = list(map_threaded(decode_stimulus, stimuli.paths.tolist()))

    def score_classifier(self, classifier: Classifier) -> tuple[dict[str, str], dict[str, float]]:
        """Return the decision on each stimulus of the network's classes, and the other metrics.

        With measures, a network need not have any class of the stimuli or of the dataset.
        """
        network, stimuli, specs = InferenceModel(classifier), self._stimuli, self._measure_specs
        resolution, device = classifier.resolution, network.device
        output_classes = resolve_output_classes(classifier.classes, network.output_count, not specs)
        classes = cue_conflict.get_shared_classes(stimuli, output_classes)
        has_conflicts = cue_conflict.get_scored_mask(stimuli, classes).any()
        if not (has_conflicts or specs):
            raise InputError(
                "No stimulus sets two of the network's classes in conflict. "
                f"The stimuli's classes are {', '.join(sorted(stimuli.classes))}."
            )
        pipeline = EvaluationPipeline(
            network.model,
            resolution,
            network.preprocess_images,
            validate_logits,
            output_classes,
            stimuli,
            ProgressBatches(
                self._images.__getitem__, range(len(self._images)), resolution, device, "Stimuli"
            ),
            self._mapping,
        )
        validation, pairs = self._create_validation_set(classifier, device), None
        if self._pairs:
            labels, paths = self._pairs
            pairs = replace(labels, pixels=CropBatches(decode_image, paths, resolution, device))

        # Measures come first, so that an invalid one raises before the pass over the validation images.
        results = pipeline.compute_measures(specs, validation, pairs, self._human_benchmark)
        scores = self._score_validation_set(pipeline, validation) if validation else {}
        scores |= {name: value for metrics in results.values() for name, value in metrics.items()}
        if not has_conflicts:
            return {}, scores
        _, decisions = run_to_completion(pipeline.score_cue_conflict())
        is_known = get_known_mask(stimuli.shapes, stimuli.textures, classes)
        return dict(zip(stimuli.names[is_known].tolist(), decisions[is_known].tolist(), strict=True)), scores

    def _create_validation_set(self, classifier: Classifier, device: torch.device) -> ValidationSet | None:
        source, listing = self._source, self._val_listing
        if source is None or listing is None:
            return None

        def read_crop(image_id: str | int) -> np.ndarray:
            return crop_validation_image(classifier, source.read_image("val", image_id))

        def create_batches(indices: np.ndarray) -> CropBatches:
            image_ids = listing.image_ids[indices].tolist()
            return ProgressBatches(read_crop, image_ids, classifier.resolution, device, "Validation images")

        labels = [(source.object_class_map[name] or "").lower() for name in listing.classes.tolist()]
        return ValidationSet(np.array(labels), create_batches)

    def _score_validation_set(
        self, pipeline: EvaluationPipeline, validation: ValidationSet
    ) -> dict[str, float]:
        indices = np.flatnonzero(np.isin(validation.labels, pipeline.classes))
        if not len(indices):
            if self._source and not self._measure_specs:
                raise InputError(f"{self._source.path} has no validation images of the network's classes.")
            return {}
        labels = validation.labels[indices]
        counts = {"val_images": len(labels), "val_classes": len(np.unique(labels))}
        return counts | pipeline.score_suppression(validation.create_batches(indices), labels)
