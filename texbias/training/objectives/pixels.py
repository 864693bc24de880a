"""The base class of the objectives that operate on pixels in [0, 1], and the check of their arguments."""

from typing import Any

import torch
from torch import Tensor, nn

from texbias.config.values import make_number_parser
from texbias.data.loading.augment import Normaliser
from texbias.errors import InputError
from texbias.training.objectives.base import Objective


def validate_ranges(**ranges: tuple[float, float, float]) -> None:
    """Raise `InputError` unless each argument's (value, low, high) has low <= value <= high."""
    for name, (value, low, high) in ranges.items():
        try:
            make_number_parser(low, high)(str(value))
        except ValueError as error:
            raise InputError(f"objective.{name}={value} is not possible: {error}") from None


class PixelObjective(Objective):
    """Holds the run's normalisation in a device tensor, so that one CUDA graph serves every run."""

    def attach(self, modules: nn.ModuleDict, *arguments: Any, **keywords: Any) -> None:
        super().attach(modules, *arguments, **keywords)
        self._affine = torch.empty(2, 3, 1, 1, device=next(modules.parameters()).device)
        self.set_normaliser(Normaliser(self._affine.device))

    def set_normaliser(self, normalise: Normaliser) -> None:
        self._affine.copy_(normalise.affine[..., None, None])[0].mul_(255)

    def restore_pixels(self, inputs: Tensor) -> Tensor:
        """Return the float32 pixels in [0, 1] of normalised `inputs`."""
        scale, shift = self._affine
        return (inputs - shift).div_(scale).clamp_(0, 1)

    def normalise_pixels(self, pixels: Tensor) -> Tensor:
        scale, shift = self._affine
        return pixels * scale + shift
