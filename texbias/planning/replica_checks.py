"""Refuses a recipe with `gpus` above 1 whose ranks would not compute the step of a single process."""

from dataclasses import replace
from functools import partial

import torch

from texbias.config.recipe import Recipe
from texbias.errors import InputError
from texbias.planning.component_checks import attribute_errors
from texbias.training.objectives import Objective
from texbias.training.replica import list_batch_norms
from texbias.training.runtime.step_builder import StepBuilder
from texbias.training.step_config import StepConfig


def check_contrastive_parts(recipe: Recipe, objective: Objective) -> None:
    """`gpus` must not reduce the number of negatives unless `part_size` does."""
    part_size = recipe.effective_part_size
    if objective.is_contrastive and part_size < min(recipe.part_size or recipe.batch_size, recipe.batch_size):
        raise InputError(
            f"With gpus={recipe.gpus}, objective={recipe.objective} would contrast only the {part_size} "
            f"images on each GPU. Set part_size={part_size} to accept that, or gpus=1."
        )


def check_replicated_state(step_config: StepConfig) -> None:
    """Compute one loss, and refuse if it changes a buffer that the ranks do not synchronise."""
    prefix, size = f"gpus={step_config.rank_count} is not possible", min(step_config.part_size, 2)
    small_config = replace(step_config, batch_size=size, part_size=size)
    builder = StepBuilder(small_config, torch.device("cpu"), torch.float32, plain=False)
    with attribute_errors(f"With gpus={step_config.rank_count}, a forward pass on {size} images"):
        objective = builder.build_slot([]).objective
        if _overrides(objective, "step") and not _overrides(objective, "list_batch_means"):
            raise InputError(f"{prefix}: objective={step_config.objective} has its own step.")
        modules = objective.module_dict
        synchronised = {
            buffer for norm in list_batch_norms(modules) for buffer in norm.buffers(recurse=False)
        }
        synchronised.update(objective.list_batch_means())
        initial_values = {
            name: buffer.clone() for name, buffer in modules.named_buffers() if buffer not in synchronised
        }
        objective.compute_loss(*builder.example_batch)
    is_equal = partial(torch.allclose, rtol=0, atol=0, equal_nan=True)
    for name, value in initial_values.items():
        if not is_equal(modules.get_buffer(name), value):
            raise InputError(
                f"{prefix}: a forward pass of arch={step_config.arch} with objective={step_config.objective} "
                f"changes the buffer {name}, which would differ between the GPUs."
            )


def _overrides(objective: Objective, method: str) -> bool:
    return getattr(type(objective), method) is not getattr(Objective, method)
