"""Runs the user's components on a small batch, so that a faulty one is refused before anything trains."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from texbias.config.components import Component
from texbias.config.recipe import Recipe
from texbias.errors import InputError
from texbias.training.augmentation import Augmentation
from texbias.training.objectives import create_objective
from texbias.training.runtime.step_builder import StepBuilder
from texbias.training.step_config import StepConfig

_BATCH_SIZE = 4
_MAX_PIXEL_VALUE = 20  # allows for noise, and refuses a scale of 0..255
_CPU = torch.device("cpu")


@contextmanager
def attribute_errors(description: str) -> Iterator[None]:
    """Convert an exception of the user's code to an `InputError`. Torch's global generator is restored."""
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{description} failed: {type(error).__name__}: {' '.join(str(error).split())}"
        ) from error


def check_augmentation(component: Component, resolution: int) -> None:
    images = torch.rand(_BATCH_SIZE, 3, resolution, resolution, generator=torch.Generator().manual_seed(0))
    with attribute_errors(f"The augmentation {component}, on float images of shape {tuple(images.shape)},"):
        max_value = Augmentation(component, _CPU).apply(images, seed=0, step=0).abs().max()
    if not max_value < _MAX_PIXEL_VALUE:
        raise InputError(f"The augmentation {component} must return pixels in 0..1, not {max_value:.3g}.")


def check_step(step_config: StepConfig, momentum: float) -> None:
    """Take one training step, if the objective or the optimiser is the user's.

    A built-in objective with arguments only builds its modules, which checks its files and the network.
    """
    components = {field: step_config.get_component(field) for field in ("objective", "optimiser")}
    if not (names := [f"{field}={each}" for field, each in components.items() if each.is_user_defined]):
        if (objective := components["objective"]).arguments:
            with attribute_errors(f"Building the modules of objective={objective.name}"):
                create_objective(objective).build_modules(step_config)
        return
    batch_size = min(step_config.batch_size, _BATCH_SIZE)
    small_config = replace(
        step_config, batch_size=batch_size, part_size=min(step_config.part_size, batch_size)
    )
    builder = StepBuilder(small_config, _CPU, torch.float32, plain=False)
    with attribute_errors(f"A training step on {batch_size} images with {' and '.join(names)}"):
        slot = builder.build_slot([])
        slot.objective.reset(slot.objective.module_dict, Recipe(momentum=momentum))
        slot.step(*builder.example_batch)
