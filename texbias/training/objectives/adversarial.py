"""Adversarial training on PGD examples only (Madry et al. 2018; Salman et al. 2020)."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from texbias.config.recipe import Recipe
from texbias.measures.pgd import PGDAttack
from texbias.models.readout import set_training_mode
from texbias.training.objectives.pixels import PixelObjective
from texbias.training.objectives.supervised import Supervised, compute_classification_loss
from texbias.training.step_config import StepConfig

_PATH_LENGTH = 2  # in multiples of epsilon

# bfloat16 rounds a normalised pixel by up to 0.46/255, which would erase a weak attack's steps.
_MIN_BFLOAT16_PERTURBATION = 1.5 / 255


class Adversarial(PixelObjective, Supervised):
    def __init__(self, norm: str = "linf", epsilon: float | str = "auto", steps: int = 3) -> None:
        self._arguments, self.relative_cost = (norm, epsilon, steps), 1 + int(steps or 0)

    def _create_attack(self, resolution: int) -> PGDAttack:
        return PGDAttack.from_arguments(*self._arguments, resolution, prefix="objective.")

    def validate_recipe(self, recipe: Recipe) -> None:
        super().validate_recipe(recipe)
        self._create_attack(recipe.resolution)

    def attach(
        self, modules: nn.ModuleDict, step_config: StepConfig, precision: torch.dtype, *arguments: Any
    ) -> None:
        self._attack = attack = self._create_attack(step_config.resolution)
        pixel_norm = 1 if attack.norm == "linf" else math.sqrt(3) * step_config.resolution
        is_weak = attack.epsilon / pixel_norm < _MIN_BFLOAT16_PERTURBATION
        super().attach(modules, step_config, torch.float32 if is_weak else precision, *arguments)

    def compute_loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return super().compute_loss(self.create_adversarial_inputs(inputs, targets), targets)

    def create_adversarial_inputs(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """The attack runs in eval mode, so batch norm's statistics are updated once in a step."""

        def compute_attack_loss(pixels: Tensor) -> Tensor:
            with self._use_autocast(pixels):
                logits = self.model(self.normalise_pixels(pixels)).float()
            return compute_classification_loss(logits, targets, self.step_config)

        self.model.eval()
        pixels = self._attack.perturb(self.restore_pixels(inputs), compute_attack_loss, _PATH_LENGTH)
        set_training_mode(self.model)
        return self.normalise_pixels(pixels)
