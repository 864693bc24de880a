"""Scoring a run's model on its validation images and on the stimuli."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from texbias.config.recipe import Recipe
from texbias.data.loading.augment import Normaliser
from texbias.data.loading.staging import StagedDataset
from texbias.data.loading.store import PixelFile
from texbias.data.loading.stream import PackStream
from texbias.data.sampling.splits import sample_evenly
from texbias.data.sources.source import Split
from texbias.measures import tasks
from texbias.measures.decisions import compute_balanced_accuracy, predict_classes
from texbias.measures.linear import fit_readout
from texbias.measures.pipeline import EvaluationPipeline, Resumable, ValidationSet
from texbias.models.layers import FEATURES_LAYER, LayerReader
from texbias.models.readout import set_training_mode
from texbias.training.objectives import create_objective
from texbias.training.problem import TrainingProblem
from texbias.training.runtime.eval_crops import EvaluationCrops
from texbias.training.runtime.worker import Worker

_MAX_READOUT_IMAGES = 20_000


class NonFiniteOutputError(Exception):
    """The network has diverged."""


def _require_finite(outputs: Tensor) -> Tensor:
    if not outputs.isfinite().all():
        raise NonFiniteOutputError("The network's outputs are not finite.")
    return outputs


class Scorer:
    """Applies the evaluation pipeline to a run's data, and adds the metrics of its training task."""

    def __init__(
        self,
        model: nn.Module,
        recipe: Recipe,
        data: StagedDataset,
        problem: TrainingProblem,
        worker: Worker,
        normalise: Normaliser,
    ) -> None:
        self.normalise, self.head = normalise, problem.head
        self._model, self._recipe, self._data, self._problem, self._worker = (
            model,
            recipe,
            data,
            problem,
            worker,
        )
        self._objective = create_objective(recipe.get_component("objective"))
        rows = problem.rows
        self.val_crops = worker.get_split_crops("val", recipe, data, "val", rows.val)
        self._holdout_crops = None
        if recipe.holdout:
            self._holdout_crops = worker.get_split_crops("holdout", recipe, data, "train", rows.holdout)
        self._stimulus_crops = worker.get_stimulus_crops(recipe.resolution)
        self.human_benchmark = worker.stimuli.human_benchmark
        self.validation = ValidationSet(
            self._get_object_labels("val", rows.val),
            lambda indices: self.create_crops(data.images["val"], rows.val[indices]),
        )

    def create_pipeline(self, output_classes: Sequence[str | None]) -> EvaluationPipeline:
        """This puts the model in eval mode."""
        return EvaluationPipeline(
            self._model.eval(),
            self._recipe.resolution,
            self.normalise,
            _require_finite,
            output_classes,
            self._worker.stimuli.stimuli,
            self._stimulus_crops,
        )

    def create_crops(self, images: PixelFile | PackStream, rows: np.ndarray | None = None) -> EvaluationCrops:
        """Crop `images` as the validation images are cropped, without caching."""
        resolution, center = self._recipe.resolution, self._recipe.crop != "none"
        return EvaluationCrops(images, resolution, center, self._worker.backend.device, rows, use_cache=False)

    def compute_scores(self, final: bool) -> Resumable[tuple[dict[str, float], np.ndarray]]:
        """Return the metrics, and the decision on each stimulus. Only a `final` evaluation fits readouts."""
        head, rows = self.head, self._problem.rows
        pipeline = self.create_pipeline(head.output_objects)
        task_accuracy, logits = yield from self._score_training_task(
            pipeline, self.val_crops, "val", rows.val
        )
        val_accuracy = pipeline.compute_accuracy(logits, self.validation.labels)
        metrics = {"val_accuracy": val_accuracy, "task_accuracy": task_accuracy}
        if crops := self._holdout_crops:
            accuracy, _ = yield from self._score_training_task(pipeline, crops, "train", rows.holdout)
            metrics["holdout_accuracy"] = accuracy
        if self._problem.has_two_factors and (final or (head.object_classes and head.style_classes)):
            metrics |= yield from self._score_factor_tasks(pipeline, logits)

        # Shape bias is undefined after training on conflicting cues, which may include the stimuli.
        if self._data.labels.is_pooled:
            pipeline = self.create_pipeline([])
        conflict_metrics, decisions = yield from pipeline.score_cue_conflict()
        set_training_mode(self._model)
        return metrics | conflict_metrics, decisions

    def _get_object_labels(self, split: Split, rows: np.ndarray) -> np.ndarray:
        class_names = self._data.classes[split][rows].tolist()
        return np.array([self._data.object_class_map[name] or "" for name in class_names])

    def _score_training_task(
        self, pipeline: EvaluationPipeline, crops: Iterable[Tensor], split: Split, rows: np.ndarray
    ) -> Resumable[tuple[float, Tensor]]:
        """Return the accuracy on the objective's task, and the logits for `crops` if they are classes."""
        task_targets: list[Tensor] = []

        def iterate_task_inputs() -> Iterator[Tensor]:
            for pixels in crops:
                if task := self._objective.create_validation_task(pixels):
                    task_targets.append(task[1].cpu())
                yield task[0] if task else pixels

        logits = yield from pipeline.compute_outputs(iterate_task_inputs())
        if task_targets:
            accuracy = compute_balanced_accuracy(logits.argmax(1).numpy(), torch.cat(task_targets).numpy())
            if self.head.output_names:
                logits = yield from pipeline.compute_outputs(crops)
            return accuracy, logits
        if not self.head.output_names:
            return math.nan, logits
        targets, predictions = self.head.compute_targets(self._data.labels, split)[rows], logits.argmax(1)
        if self._recipe.labeling == "multilabel" and (style_count := len(self.head.style_classes)):
            predictions = logits[:, :-style_count].argmax(1) * style_count + logits[:, -style_count:].argmax(
                1
            )
        return compute_balanced_accuracy(predictions.numpy()[targets >= 0], targets[targets >= 0]), logits

    def _score_factor_tasks(
        self, pipeline: EvaluationPipeline, logits: Tensor
    ) -> Resumable[dict[str, float]]:
        """Score the shape, texture and granular tasks."""
        head, styles, rows = self.head, self._data.labels.styles, self._problem.rows
        assert styles
        train_rows = sample_evenly(rows.train, _MAX_READOUT_IMAGES)
        if head.object_classes:
            shapes = predict_classes(logits, head.output_objects, head.object_classes)
        else:
            labels = self._get_object_labels("train", train_rows)
            shapes = yield from self._predict_with_readout(pipeline, train_rows, labels)
        if head.style_classes:
            textures = predict_classes(logits, head.output_styles, head.style_classes)
        else:
            textures = yield from self._predict_with_readout(
                pipeline, train_rows, styles["train"][train_rows]
            )
        granular = tasks.join_granular_labels(shapes, textures)
        if self._recipe.labeling == "granular" and head.output_names:
            granular = np.array(head.output_names)[logits.argmax(1).numpy()]
        scores = tasks.compute_task_scores(
            (shapes, self.validation.labels), (textures, styles["val"][rows.val]), granular
        )
        return scores | {
            "val_accuracy": scores["shape_task_accuracy"],
            "shape_task_readout": float(not head.object_classes),
            "texture_task_readout": float(not head.style_classes),
        }

    def _predict_with_readout(
        self, pipeline: EvaluationPipeline, train_rows: np.ndarray, labels: np.ndarray
    ) -> Resumable[np.ndarray]:
        """Fit a linear readout for a factor that the head lacks, and classify the validation images."""
        layers = LayerReader.from_resolution(self._model, self._recipe.resolution)

        def read_features(inputs: Tensor) -> Tensor:
            return layers.read_activations(inputs, [FEATURES_LAYER])[FEATURES_LAYER]

        names, targets = np.unique(labels, return_inverse=True)
        train_crops = self.create_crops(self._data.images["train"], train_rows)
        features = yield from pipeline.compute_outputs(train_crops, read_features)
        readout = fit_readout(features.to(self._worker.backend.device), torch.from_numpy(targets), len(names))
        val_features = yield from pipeline.compute_outputs(self.val_crops, read_features)
        return names[readout(val_features).argmax(1).numpy()]
