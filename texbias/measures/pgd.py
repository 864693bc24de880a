"""Untargeted projected gradient descent (Madry et al. 2018) on pixels in [0, 1]."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

import torch
from torch import Tensor

from texbias.errors import InputError

_MAX_STEP_COUNT = 10_000


@dataclass(frozen=True)
class PGDAttack:
    norm: str  # "l2" or "linf"
    epsilon: float
    step_count: int

    @staticmethod
    def from_arguments(
        norm: str, epsilon: float | str, steps: int, resolution: int, prefix: str = ""
    ) -> "PGDAttack":
        """`epsilon` is a number, a fraction such as "4/255", or "auto". Errors name `prefix` + argument."""
        if norm not in ("l2", "linf"):
            raise InputError(f"{prefix}norm={norm} is not possible: it must be l2 or linf.")
        if not isinstance(steps, int) or not 1 <= steps <= _MAX_STEP_COUNT:
            raise InputError(
                f"{prefix}steps={steps} is not possible: it must be an integer from 1 to {_MAX_STEP_COUNT:,}."
            )
        if epsilon == "auto":  # under L2, the same change per pixel as a radius of 3 at 224 px
            return PGDAttack(norm, 4 / 255 if norm == "linf" else 3 * resolution / 224, steps)
        try:
            radius = float(Fraction(str(epsilon)))
        except (ValueError, ZeroDivisionError, OverflowError):
            radius = math.nan
        diameter = 1 if norm == "linf" else math.sqrt(3) * resolution
        if not 0 <= radius < diameter:
            raise InputError(
                f"{prefix}epsilon={epsilon} is not possible with {prefix}norm={norm}: pixels are in 0..1, "
                f"so it must be at least 0 and below {diameter:.4g}, as a number or a fraction such as 4/255."
            )
        return PGDAttack(norm, radius, steps)

    def perturb(self, pixels: Tensor, compute_loss: Callable[[Tensor], Tensor], path_length: float) -> Tensor:
        """Ascend `compute_loss` from float (N, 3, height, width) `pixels`, without a random start.

        The steps add up to `path_length` times `epsilon`. Parameters get no gradient.
        """
        step_size, perturbed = path_length * self.epsilon / self.step_count, pixels
        for _ in range(self.step_count):
            with torch.enable_grad():
                perturbed = perturbed.detach().requires_grad_()
                (gradient,) = torch.autograd.grad(compute_loss(perturbed), perturbed)
            offset = perturbed.detach() - pixels
            if self.norm == "linf":
                offset = (offset + step_size * gradient.sign()).clamp(-self.epsilon, self.epsilon)
            else:
                # A confident network's gradient underflows when squared, so it is rescaled first.
                gradient = gradient / gradient.abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-37)
                offset = offset + step_size * gradient / _compute_norms(gradient)
                offset = offset * (self.epsilon / _compute_norms(offset)).clamp(max=1)
            perturbed = (pixels + offset).clamp(0, 1)
        return perturbed


def _compute_norms(images: Tensor) -> Tensor:
    return torch.linalg.vector_norm(images, dim=(1, 2, 3), keepdim=True).clamp(min=1e-12)
