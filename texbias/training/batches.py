"""A run's batches, each a function of its recipe and step."""

from collections.abc import Generator
from contextlib import closing
from itertools import tee

import numpy as np
import torch

from texbias.config.recipe import Recipe
from texbias.data.loading.augment import Normaliser, iterate_batch_indices
from texbias.data.loading.store import BatchLoader
from texbias.training.kernels.transfer import copy_to_device
from texbias.training.objectives import Objective
from texbias.training.objectives.supervised import encode_targets
from texbias.training.problem import TrainingProblem
from texbias.training.runtime.backend import Backend
from texbias.training.step_config import StepConfig
from texbias.training.transforms.mixing import soften_targets
from texbias.training.transforms.pipeline import BatchTransform


def iterate_batches(
    recipe: Recipe,
    objective: Objective,
    problem: TrainingProblem,
    loader: BatchLoader,
    backend: Backend,
    normalise: Normaliser,
    first_step: int,
) -> Generator[tuple[torch.Tensor, torch.Tensor], None, None]:
    """Yield the inputs, before `Objective.augment_views`, and their targets, from `first_step` on."""
    train_rows, seed = problem.rows.train, recipe.seed
    indices = iterate_batch_indices(
        seed, len(train_rows), recipe.batch_size, recipe.steps, first_step, recipe.repeats
    )
    batch_rows, prefetched_rows = tee(
        problem.select_batch_rows(batch, recipe, step) for step, batch in enumerate(indices, first_step)
    )
    views = np.arange(recipe.batch_size).repeat(objective.view_count)
    transform = BatchTransform(recipe, objective, backend, normalise)
    step_config = StepConfig.from_recipe(recipe, problem.head)
    with closing(loader.iterate_batches(prefetched_rows)) as batches:
        for step, (rows, images) in enumerate(zip(batch_rows, batches, strict=True), first_step):
            if objective.view_count > 1:
                images = images.to(backend.device)[views]
            inputs, mix = transform.apply(images, step)
            targets = copy_to_device(problem.targets[rows][views], backend.device)
            if step_config.has_soft_targets:
                one_hot = encode_targets(targets, step_config.output_count, step_config.style_output_count)
                targets = soften_targets(one_hot, recipe.label_smoothing, mix)
            yield inputs, targets
