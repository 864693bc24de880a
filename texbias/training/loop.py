"""The training loop, shared by every objective."""

import math
import sys
import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np
import torch

from texbias.config.components import is_user_component
from texbias.config.measures import MEASURES_TAG, OOD_FINGERPRINT_TAG, SUPPRESSION_METRICS, MeasureRequest
from texbias.config.recipe import Recipe
from texbias.data.loading.augment import Normaliser
from texbias.data.loading.staging import StagedDataset
from texbias.data.loading.store import PixelFile
from texbias.storage.result import (
    BEST_METRICS,
    CUE_CONFLICT_METRICS,
    DECODING_REVISION_KEY,
    EVALUATION_METRICS,
    GUARDED_CONVOLUTIONS_KEY,
    METRIC_NAMES,
    NORMALISATION_KEY,
    MetricCurve,
    Result,
    ResultStatus,
    get_scoring_tags,
    has_current_scores,
    parse_normalisation,
)
from texbias.storage.tensor_files import deserialize_tensors, serialize_tensors
from texbias.training.batches import iterate_batches
from texbias.training.ema import ModelEMA
from texbias.training.measuring import compute_missing_measures
from texbias.training.objectives.base import copy_tensors
from texbias.training.optimiser import compute_learning_rate
from texbias.training.rank_group import RankGroup
from texbias.training.replica import Replica
from texbias.training.runtime.batch_feeds import BatchGenerator, get_batch_fields
from texbias.training.runtime.initialisation import InitialWeights
from texbias.training.runtime.slots import ExecutionSlot
from texbias.training.runtime.worker import Worker
from texbias.training.scorer import NonFiniteOutputError, Resumable, Scorer
from texbias.training.torch_optimiser import TorchOptimiser

# Batch norm can keep a diverged network's loss finite indefinitely. An untrained network's is under 10.
DIVERGED_LOSS = 1000.0

# The divergence check is the only device synchronisation between evaluations.
_STEPS_PER_CHECK = 25

# The maximum number of points in a curve, besides its evaluations.
_MAX_LOSS_POINT_COUNT = 200


def get_evaluation_steps(steps: int, count: int | None = None) -> set[int]:
    """Return `count` evenly spaced steps that end at `steps`. The default is 20, or fewer in a short run."""
    count = count or min(20, max(1, round(math.sqrt(steps) / 5)))
    return {steps * (i + 1) // count for i in range(count)}


def _drop_stimulus_scores(curve: MetricCurve) -> MetricCurve:
    kept_names = set(METRIC_NAMES) - CUE_CONFLICT_METRICS
    return [
        (step, {name: value for name, value in point.items() if name in kept_names}) for step, point in curve
    ]


class CheckpointMismatchError(ValueError):
    """A checkpoint's tensor shapes differ from the network's, for example after a library upgrade."""


class TrainingRun:
    """One recipe on a worker. Iterate over `train()`, then call `get_result()` and `copy_weights()`."""

    checkpoint_requested = False  # if set, `train` yields True after the next step

    def __init__(
        self,
        recipe: Recipe,
        data: StagedDataset,
        worker: Worker,
        slot: ExecutionSlot | None = None,
        initial_weights: InitialWeights | None = None,
    ) -> None:
        self._data, self._worker, self._problem = data, worker, worker.get_problem(recipe, data)
        self.recipe = recipe = recipe.resolve_steps(len(self._problem.rows.train))
        self._slot = slot or worker.get_slots(recipe, data)[0]
        worker.reset_slot(self._slot, recipe, initial_weights)
        self._model = self._slot.objective.model
        statistics = worker.get_statistics(recipe, data, initial_weights)
        normalise = Normaliser(worker.backend.device, *statistics)
        self._scorer = Scorer(self._model, recipe, data, self._problem, worker, normalise)
        self._decoding_revision = worker.stimuli.stimuli.decoding_revision
        self._ema = ModelEMA(self._model, recipe.ema)
        self._environment = {NORMALISATION_KEY: " ".join(map(str, [*statistics[0], *statistics[1]]))}
        self.step = 0
        self.curve: MetricCurve = []
        self._unlogged_losses: list[float] = []  # the losses since the curve's last point
        self._best_weights: dict[str, torch.Tensor] = {}  # set only with keep=best
        self._decisions: list[str] = []
        self._status: ResultStatus = "finished"
        self._start_time = time.perf_counter()

    def train(self, prune_threshold: float = 0) -> Iterator[bool]:
        """Yield after each step or evaluation batch: True when `create_checkpoint` may be called.

        The run is pruned if its validation accuracy is below `prune_threshold` in the second half.
        """
        recipe = self.recipe
        if recipe.steps:
            self._environment |= {**self._slot.tags, GUARDED_CONVOLUTIONS_KEY: "true"}
            self._environment |= self._worker.backend.select_colour_jitter(recipe).tags
            yield from self._run_steps(prune_threshold)
        else:
            self.curve.append((0, (yield from self._evaluate(final=True))))
        summary = self._get_best_scores() if self._status == "finished" else {}
        self._ema.apply()
        if summary and self._best_weights:
            self._model.load_state_dict(self._best_weights)
            # MLflow shows a metric's last value, so the kept checkpoint's scores follow the last step's.
            self.curve.append((self.step + 1, (yield from self._evaluate(final=True))))
        seconds = time.perf_counter() - self._start_time
        summary |= {"seconds": seconds, "images_per_second": self.step * recipe.batch_size / seconds}
        self.curve[-1][1].update(summary)

    def join_ranks(self, group: RankGroup) -> None:
        """Take the state of rank 0, and share each later step with the other ranks."""
        content = group.broadcast_bytes(b"" if group.rank else serialize_tensors(self.create_checkpoint()))
        if group.rank:
            self.restore_checkpoint(deserialize_tensors(content))
        self._slot.objective.replica = Replica(group, self._slot.objective.module_dict)
        self._environment["rank_count"] = str(group.size)

    def follow(self, group: RankGroup) -> None:
        """Train as a rank other than 0, which neither evaluates nor decides when the run stops."""
        self.join_ranks(group)
        with closing(self._iterate_losses()) as losses:
            for _ in losses:
                pass

    def _iterate_batches(self) -> BatchGenerator:
        recipe, worker, objective = self.recipe, self._worker, self._slot.objective
        loader, normalise = worker.get_train_loader(self._data), self._scorer.normalise
        self._environment |= getattr(loader, "tags", {})  # the JPEG decoder of a compressed pack
        if objective.replica:
            loader = objective.replica.shard_loader(loader, recipe)
        start_batches = partial(
            iterate_batches, recipe, objective, self._problem, loader, worker.backend, normalise
        )
        augmentation = recipe.get_component("augmentation")
        # An instance of the user's class may have state, which belongs to one run.
        if not self._slot.is_shared or (augmentation.is_user_defined and augmentation.is_class):
            return start_batches(self.step)
        key = self._data.fingerprint, self._environment[NORMALISATION_KEY], get_batch_fields(recipe)
        return worker.batch_feeds.iterate_batches(key, range(self.step, recipe.steps), start_batches)

    def _iterate_losses(self) -> Generator[torch.Tensor, None, None]:
        """Take the remaining steps, and yield the loss of each."""
        recipe, objective, replica = self.recipe, self._slot.objective, self._slot.objective.replica
        objective.set_normaliser(self._scorer.normalise)
        with closing(self._iterate_batches()) as batches:
            for inputs, targets in batches:
                inputs = objective.augment_views(inputs, recipe.seed, self.step)
                if replica:
                    inputs, targets = replica.select_shard(inputs), replica.select_shard(targets)
                    replica.seed_step(self._slot.generator, recipe.seed, self.step)
                objective.set_learning_rate(self._compute_learning_rate(self.step))
                loss = self._slot.step(inputs, targets)
                self.step += 1
                yield loss

    def _run_steps(self, prune_threshold: float) -> Iterator[bool]:
        recipe, losses = self.recipe, []
        evaluation_steps = get_evaluation_steps(recipe.steps, recipe.evaluations)
        with closing(self._iterate_losses()) as step_losses:
            for loss in step_losses:
                losses.append(loss)
                self._ema.update(self.step)
                should_evaluate = self.step in evaluation_steps
                if should_evaluate or self.step % _STEPS_PER_CHECK == 0 or self.checkpoint_requested:
                    yield False  # lets other slots enqueue work before this one synchronises
                    yield from self._check_progress(
                        torch.stack(losses).tolist(), should_evaluate, prune_threshold
                    )
                    losses = []
                    if self._status != "finished" or self.step == recipe.steps:
                        break
                yield not losses

    def _compute_learning_rate(self, step: int) -> float:
        epoch_steps = self.recipe.count_epoch_steps(len(self._problem.rows.train))
        return compute_learning_rate(self.recipe, step, epoch_steps)

    def _check_progress(
        self, losses: list[float], should_evaluate: bool, prune_threshold: float
    ) -> Iterator[bool]:
        """Check `losses` for divergence, evaluate if asked to, and append to the curve when due."""
        steps, keeps_best, scores = self.recipe.steps, self.recipe.keep == "best", {}
        self._unlogged_losses += losses
        # The scale of a user-defined loss is unknown.
        max_loss = math.inf if is_user_component(self.recipe.objective) else DIVERGED_LOSS
        if not all(loss < max_loss for loss in losses):
            scores = self._mark_diverged()
        elif should_evaluate:
            with self._ema.use_averaged_weights():
                scores = yield from self._evaluate(final=self.step == steps and not keeps_best)
                previous_scores = (self._get_selection_score(point) for _, point in self._evaluations)
                if keeps_best and all(self._get_selection_score(scores) > score for score in previous_scores):
                    self._best_weights = self.copy_weights()
            if steps / 2 <= self.step < steps and scores["val_accuracy"] < prune_threshold:
                self._status = "pruned"
        log_interval = _STEPS_PER_CHECK * math.ceil(steps / _STEPS_PER_CHECK / _MAX_LOSS_POINT_COUNT)
        if scores or self.step % log_interval == 0:
            point = {
                "train_loss": float(np.mean(self._unlogged_losses)),
                "learning_rate": self._compute_learning_rate(self.step - 1),
            }
            self.curve.append((self.step, point | scores))
            self._unlogged_losses = []

    def _evaluate(self, final: bool) -> Resumable[dict[str, float]]:
        try:
            scores, decisions = yield from self._scorer.compute_scores(final)
        except NonFiniteOutputError:
            return self._mark_diverged()
        self._decisions = list(map(sys.intern, decisions.tolist()))
        return scores

    def _mark_diverged(self) -> dict[str, float]:
        self._status = "diverged"
        # MLflow shows a metric's last value, which must not be one from before the divergence.
        logged_names = (name for _, point in self._evaluations[-1:] for name in point)
        return {
            name: math.nan
            for name in (*EVALUATION_METRICS, *logged_names)
            if name not in ("train_loss", "learning_rate")
        }

    @property
    def _evaluations(self) -> MetricCurve:
        return [entry for entry in self.curve if "val_accuracy" in entry[1]]

    def _get_selection_score(self, point: dict[str, float]) -> float:
        """Return the accuracy by which the best evaluation is selected."""
        if self.recipe.holdout:
            return point["holdout_accuracy"]
        uses_task_accuracy = self.recipe.keep == "best" or not self._problem.head.object_classes
        return point["task_accuracy" if uses_task_accuracy else "val_accuracy"]

    def _get_best_scores(self) -> dict[str, float]:
        """Return the scores of the best evaluation, the earliest on a tie (Hermann & Kornblith 7.1)."""
        step, best = max(self._evaluations, key=lambda entry: self._get_selection_score(entry[1]))
        if math.isnan(self._get_selection_score(best)):
            return {}
        return {"best_step": step} | {
            name: best[score] for name, score in BEST_METRICS.items() if score in best
        }

    def rescore(
        self, weights: dict[str, torch.Tensor], previous: Result, has_same_stimuli: bool
    ) -> Iterator[bool]:
        """Score stored `weights` on this worker's stimuli, instead of calling `train`.

        If the stimuli or their decoding changed, the cue-conflict scores before the last step cannot be
        recomputed, and are dropped. If the scores of `previous` are outdated, so are its measures.
        """
        self._model.load_state_dict(weights)
        if statistics := parse_normalisation(previous.environment):
            self._scorer.normalise = Normaliser(self._worker.backend.device, *statistics)
        has_same_stimuli &= previous.environment.get(DECODING_REVISION_KEY, "") == self._decoding_revision
        dropped = {DECODING_REVISION_KEY} if has_same_stimuli else {DECODING_REVISION_KEY, MEASURES_TAG}
        if not has_current_scores(previous.environment, self._decoding_revision):
            dropped |= {MEASURES_TAG, OOD_FINGERPRINT_TAG, *SUPPRESSION_METRICS}
            dropped |= previous.curve[-1][1].keys() - METRIC_NAMES  # the measures' metrics
        # The recorded device, precision and versions remain those of the training.
        self._environment |= {k: v for k, v in previous.environment.items() if k not in dropped}
        scores = yield from self._evaluate(final=True)
        for step, point in previous.curve if has_same_stimuli else _drop_stimulus_scores(previous.curve):
            self.curve.append((step, {name: value for name, value in point.items() if name not in dropped}))
        self.step, last_point = self.recipe.steps, self.curve[-1][1]
        if self.recipe.keep == "best" or last_point.get("best_step") == self.step:  # `weights` are the best
            last_point |= {name: scores[score] for name, score in BEST_METRICS.items() if name in last_point}
        last_point |= scores

    def compute_measures(
        self, request: MeasureRequest, ood_images: PixelFile | None = None
    ) -> Iterator[bool]:
        """Add the requested measures to a finished run's last point."""
        if self._status == "finished":
            yield from compute_missing_measures(
                request, self._scorer, ood_images, self.curve[-1][1], self._environment
            )

    def _get_state_tensors(self) -> list[torch.Tensor]:
        return [*self._slot.objective.get_state_tensors(), *self._ema.tensors]

    def _list_torch_optimisers(self) -> list[TorchOptimiser]:
        optimisers = self._slot.objective.optimisers
        return [optimiser for optimiser in optimisers if isinstance(optimiser, TorchOptimiser)]

    def create_checkpoint(self) -> dict[str, Any]:
        """Return a state that loads with `weights_only`. It aliases live tensors: save it before stepping."""
        on_gpu = self._worker.backend.device.type == "cuda"
        return {
            "step": self.step,
            "curve": self.curve,
            "unlogged": self._unlogged_losses,
            "seconds": time.perf_counter() - self._start_time,
            "tensors": [tensor.detach().cpu() for tensor in self._get_state_tensors()],
            "optimisers": [optimiser.state_dict() for optimiser in self._list_torch_optimisers()],
            "best": self._best_weights,
            DECODING_REVISION_KEY: self._decoding_revision,
            "random": torch.get_rng_state(),
            "gpu_random": self._slot.generator.get_state() if on_gpu else None,
        }

    def restore_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """On a shape mismatch, raise `CheckpointMismatchError` and change nothing."""
        shape_pairs = zip_longest(
            (tuple(tensor.shape) for tensor in checkpoint["tensors"]),
            (tuple(tensor.shape) for tensor in self._get_state_tensors()),
        )
        for index, (saved_shape, expected_shape) in enumerate(shape_pairs):
            if saved_shape != expected_shape:
                raise CheckpointMismatchError(
                    f"tensor {index} has shape {saved_shape}, not {expected_shape}."
                )
        self.step, self.curve = checkpoint["step"], checkpoint["curve"]
        self._unlogged_losses, self._best_weights = checkpoint["unlogged"], checkpoint.get("best", {})
        if checkpoint.get(DECODING_REVISION_KEY, "") != self._decoding_revision:
            self.curve = _drop_stimulus_scores(self.curve)
        self._start_time = time.perf_counter() - checkpoint["seconds"]
        copy_tensors(self._get_state_tensors(), checkpoint["tensors"])
        for index, optimiser in enumerate(self._list_torch_optimisers()):
            optimiser.load_state_dict(checkpoint["optimisers"][index])
        torch.set_rng_state(checkpoint["random"])
        if checkpoint["gpu_random"] is not None and self._worker.backend.device.type == "cuda":
            self._slot.generator.set_state(checkpoint["gpu_random"])

    def get_result(self) -> Result:
        decisions = self._decisions if self._status == "finished" else []
        scoring_tags = get_scoring_tags(self._decoding_revision)
        environment = self._worker.backend.describe_environment() | self._environment | scoring_tags
        return Result(self._status, self.curve, decisions, self._problem.head.output_names, environment)

    def copy_weights(self, spare_tensors: Mapping[str, torch.Tensor] = {}) -> dict[str, torch.Tensor]:
        """Return the model's state dict, contiguous and on the CPU.

        It overwrites those of `spare_tensors` that fit, because page faults take most of a new copy's time.
        """
        weights = {}
        for name, tensor in self._model.state_dict().items():
            target = spare_tensors.get(name)
            if target is None or (target.shape, target.dtype) != (tensor.shape, tensor.dtype):
                target = torch.empty(tensor.shape, dtype=tensor.dtype)
            weights[name] = target.copy_(tensor)
        return weights
