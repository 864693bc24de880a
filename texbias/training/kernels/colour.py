"""Colour jitter with each operation compiled to one pass, as a checked and timed candidate."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from texbias.config.recipe import Recipe
from texbias.data import photometric
from texbias.training.kernels.selection import CandidateNames, KernelSelector, MismatchError, time_call

# It is tried only if a run would otherwise spend this long on colour: several times a cold compilation.
_MIN_EAGER_SECONDS = 120

_TOLERANCE = 1e-4  # a fortieth of an 8-bit level


class JitterSelection(NamedTuple):
    jitter: photometric.ColourJitter
    tags: dict[str, str]  # logged with the run


EAGER_JITTER = JitterSelection(photometric.jitter_colour, {})


@cache
def _compile_jitter() -> Callable[..., Tensor]:
    return torch.compile(photometric.jitter_colour, dynamic=True)


def jitter_colour_compiled(images: Tensor, draws: Tensor, kind: str, order: tuple[int, ...]) -> Tensor:
    """One graph for each operation. A graph for each order would take 24 compilations."""
    for column in order:
        images = _compile_jitter()(images, draws, kind, (column,))
    return images


def select_jitter(selector: KernelSelector, recipe: Recipe, device: torch.device) -> JitterSelection:
    side, kind = recipe.resolution, recipe.colour_kind

    def measure_seconds(names: CandidateNames) -> float:
        generator = torch.Generator(device).manual_seed(0)
        images = torch.rand(recipe.batch_size, side, side, 3, generator=generator, device=device)
        images = images.permute(0, 3, 1, 2)
        draws = torch.from_numpy(photometric.sample_distortion_draws(len(images), 0, 0)).to(device)
        distort = partial(photometric.distort, draws=draws, seed=0, step=0, colour=1, colour_kind=kind)
        if not names:
            return time_call(lambda: distort(images.clone()), device)
        difference = distort(images.clone(), jitter=jitter_colour_compiled) - distort(images.clone())
        if not (error := float(difference.abs().max())) <= _TOLERANCE:
            raise MismatchError(f"a pixel differs from plain torch's by {error:.3g}.")
        return time_call(lambda: distort(images.clone(), jitter=jitter_colour_compiled), device)

    shape, candidates = (
        f"colour {kind} {recipe.batch_size} {side}",
        {"compile": _MIN_EAGER_SECONDS / recipe.steps},
    )
    selection = selector.select(shape, candidates, measure_seconds)
    if selection.names:
        return JitterSelection(jitter_colour_compiled, {"colour_kernel": "compile"})
    reason = selection.rejection_reasons["compile"]
    return EAGER_JITTER._replace(tags={"colour_kernel": f"none (compile: {reason})"})
