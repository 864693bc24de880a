"""A device's cache between runs: images, evaluation crops, models and their CUDA graphs."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from texbias.config.recipe import Recipe
from texbias.data.loading.augment import NAMED_STATISTICS, ChannelStatistics
from texbias.data.loading.staging import StagedDataset
from texbias.data.loading.stimulus_pixels import StagedStimuli
from texbias.data.loading.store import BatchLoader
from texbias.data.sampling.splits import sample_evenly
from texbias.data.sources.source import Split
from texbias.training.problem import TrainingProblem
from texbias.training.runtime.backend import Backend
from texbias.training.runtime.batch_feeds import BatchFeeds
from texbias.training.runtime.eval_crops import EvaluationCrops
from texbias.training.runtime.initialisation import Initialiser, InitialWeights
from texbias.training.runtime.loader_pool import get_max_slot_count, open_shared_loader
from texbias.training.runtime.slots import ExecutionSlot
from texbias.training.runtime.step_parts import Candidate
from texbias.training.step_config import StepConfig

_STATISTICS_IMAGE_COUNT = 4096


class Worker:
    def __init__(
        self,
        stimuli: StagedStimuli,
        device: str = "cpu",
        plain: bool = False,
        candidates: Sequence[Candidate] | None = None,
    ) -> None:
        self.backend, self.stimuli = Backend(torch.device(device), plain, candidates), stimuli
        self.initialiser, self.batch_feeds = Initialiser(), BatchFeeds()
        self._cache: dict[str, tuple[Hashable, Any]] = {}

    def _get_cached[T](self, cache_name: str, key: Hashable, create: Callable[[], T]) -> T:
        """Cache one value per `cache_name`. When `key` changes, free it before calling `create`."""
        if cache_name not in self._cache or self._cache[cache_name][0] != key:
            self._cache.pop(cache_name, None)
            self._cache[cache_name] = key, create()
        return self._cache[cache_name][1]

    def get_train_loader(self, data: StagedDataset) -> BatchLoader:
        images = data.images["train"]
        open_loader = partial(open_shared_loader, images, partial(self.backend.open_loader, images))
        return self._get_cached("train", data.fingerprint, open_loader)

    def get_problem(self, recipe: Recipe, data: StagedDataset) -> TrainingProblem:
        key = data.fingerprint, TrainingProblem.get_cache_key(recipe)
        return self._get_cached("problem", key, partial(TrainingProblem.from_recipe, recipe, data.labels))

    def get_slots(
        self, recipe: Recipe, data: StagedDataset, planned_steps: int | None = None
    ) -> list[ExecutionSlot]:
        """Return the slots that concurrently train recipes with the `StepConfig` of `recipe` on `data`.

        `planned_steps` counts the steps of all such runs on this worker, and defaults to the recipe's.
        """
        step_config = StepConfig.from_recipe(recipe, self.get_problem(recipe, data).head)
        planned_steps = recipe.steps if planned_steps is None else planned_steps
        key = (step_config, data.fingerprint, planned_steps > 0)
        if self._cache.get("slots", [key])[0] != key:
            del self._cache["slots"]
        if planned_steps:
            self.get_train_loader(data)  # first, so that the slot count is based on the remaining memory

        def build_slots() -> list[ExecutionSlot]:
            max_count = get_max_slot_count(data.images["train"], recipe.batch_size)
            slots = self.backend.build_slots(step_config, planned_steps, max_count)
            for slot in slots:
                slot.is_shared = len(slots) > 1
            return slots

        return self._get_cached("slots", key, build_slots)

    def reset_slot(self, slot: ExecutionSlot, recipe: Recipe, initial_weights: InitialWeights | None) -> None:
        """Reset `slot` to step 0 of `recipe`, independently of its previous runs."""
        if slot.build_objective:
            torch.manual_seed(recipe.seed)
            slot.objective = slot.build_objective()
            slot.step = slot.objective.step
        torch.manual_seed(recipe.seed)  # for the initial weights, and then for dropout
        slot.generator.manual_seed(recipe.seed)
        initial_modules, random_state = self.initialiser.get_state(slot.objective, recipe, initial_weights)
        torch.set_rng_state(random_state)
        slot.objective.reset(initial_modules, recipe)

    def get_statistics(
        self, recipe: Recipe, data: StagedDataset, initial_weights: InitialWeights | None
    ) -> ChannelStatistics:
        """Return the mean and standard deviation by which `recipe` normalises each channel."""
        if recipe.normalise == "auto":
            return initial_weights.statistics if initial_weights else NAMED_STATISTICS["imagenet"]
        if recipe.normalise != "data":
            return NAMED_STATISTICS[recipe.normalise]
        rows = sample_evenly(self.get_problem(recipe, data).rows.train, _STATISTICS_IMAGE_COUNT)

        def compute_statistics() -> ChannelStatistics:
            counts = torch.zeros(3, 256, dtype=torch.float64)
            images, device = data.images["train"], self.backend.device
            for pixels in EvaluationCrops(images, recipe.resolution, False, device, rows, use_cache=False):
                counts += torch.stack([c.flatten().bincount(minlength=256) for c in pixels.unbind(3)]).cpu()
            frequencies, levels = counts / counts.sum(1, keepdim=True), torch.arange(256).double() / 255
            mean = frequencies @ levels
            std = (frequencies @ levels**2 - mean**2).clamp(min=1e-4).sqrt()
            return tuple(mean.round(decimals=4).tolist()), tuple(std.round(decimals=4).tolist())

        key = data.fingerprint, recipe.resolution, rows.tobytes()
        return self._get_cached("statistics", key, compute_statistics)

    def get_split_crops(
        self, cache_name: str, recipe: Recipe, data: StagedDataset, split: Split, rows: np.ndarray
    ) -> EvaluationCrops:
        resolution, center = recipe.resolution, recipe.crop != "none"
        create = partial(EvaluationCrops, data.images[split], resolution, center, self.backend.device, rows)
        return self._get_cached(cache_name, (data.fingerprint, resolution, center, rows.tobytes()), create)

    def get_stimulus_crops(self, resolution: int) -> EvaluationCrops:
        create = partial(EvaluationCrops, self.stimuli.images, resolution, False, self.backend.device)
        return self._get_cached("stimuli", resolution, create)
