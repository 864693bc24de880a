"""Applies a user's augmentation to a batch, as a function of (seed, step)."""

import numpy as np
import torch
from torch import Tensor, nn

from texbias.config.components import Component
from texbias.errors import InputError
from texbias.models.random_state import seed_global_generators

# Distinct from the streams of the sample order, the crops and the distortions.
_RANDOM_STREAM = 1000


class Augmentation:
    """The component is `f(images, generator, **arguments)`, or a class whose instances are called so."""

    def __init__(self, component: Component, device: torch.device) -> None:
        self._name, self._generator = component.name, torch.Generator(device)
        if component.is_class:
            with seed_global_generators(0, device):
                self._function = component.bind("augmentation")()
            if isinstance(self._function, nn.Module):
                self._function.to(device)
        else:
            self._function = component.bind("augmentation", "images", "generator")

    def apply(self, images: Tensor, seed: int, step: int) -> Tensor:
        """`images` is float32 (N, 3, height, width) in 0..1. Returns a new, channels-last tensor."""
        own_seed, global_seed = (
            np.random.SeedSequence([seed, _RANDOM_STREAM, step]).generate_state(2).tolist()
        )
        # For code that ignores `generator`, as torchvision's transforms do.
        with seed_global_generators(global_seed, images.device), torch.no_grad():
            result = self._function(images.contiguous(), self._generator.manual_seed(own_seed))
        if not (isinstance(result, Tensor) and result.shape == images.shape and result.is_floating_point()):
            raise InputError(
                f"The augmentation {self._name} must return a float tensor with the shape of its images, "
                f"{tuple(images.shape)}, and returned {describe_value(result)}."
            )
        return torch.empty_like(images, memory_format=torch.channels_last).copy_(result)


def describe_value(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} of shape {tuple(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"
