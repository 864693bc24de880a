"""The part of a recipe that a training step is built for. Runs that agree in it share modules and a graph."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from texbias.config.components import Component
from texbias.config.recipe import Recipe
from texbias.config.schema import ADAPTIVE_OPTIMISERS
from texbias.config.values import Scalar
from texbias.training.labeling import HeadSpec

if TYPE_CHECKING:  # a sweep's driver imports this module without torch
    from torch import nn

STEP_COMPONENT_FIELDS = ("arch", "objective", "optimiser")


@dataclass(frozen=True)
class StepConfig:
    arch: str
    output_count: int  # of a supervised head
    resolution: int
    batch_size: int  # of one rank
    part_size: int
    objective: str = "supervised"
    readout: str = "none"
    optimiser: str = "sgd"
    loss: str = "ce"
    has_soft_targets: bool = False  # targets are float32 (N, outputs), and not class indices
    style_output_count: int = 0  # how many of the outputs are a multilabel head's styles
    has_untrained_backbone: bool = False
    arguments: tuple[tuple[str, Scalar], ...] = ()
    # The values of these optimiser fields are tensors. A step only depends on whether it reads them.
    has_custom_beta2: bool = False
    clips_gradients: bool = False
    has_layer_decay: bool = False
    rank_count: int = 1

    @staticmethod
    def from_recipe(recipe: Recipe, head: HeadSpec) -> "StepConfig":
        return StepConfig(
            recipe.arch,
            len(head.output_names),
            recipe.resolution,
            recipe.batch_size // recipe.gpus,
            recipe.effective_part_size,
            recipe.objective,
            recipe.readout,
            recipe.optimiser,
            loss=recipe.loss,
            has_soft_targets=recipe.has_soft_targets,
            style_output_count=len(head.style_classes) if recipe.labeling == "multilabel" else 0,
            has_untrained_backbone=recipe.readout != "none" and recipe.init == "none",
            arguments=tuple(
                pair for pair in recipe.effective_arguments if pair[0].startswith(STEP_COMPONENT_FIELDS)
            ),
            has_custom_beta2=recipe.optimiser in ADAPTIVE_OPTIMISERS and recipe.beta2 != Recipe.beta2,
            clips_gradients=recipe.grad_clip > 0,
            has_layer_decay=recipe.layer_decay < 1,
            rank_count=recipe.gpus,
        )

    def get_component(self, field: str) -> Component:
        return Component.from_fields(field, getattr(self, field), self.arguments)

    @property
    def user_components(self) -> list[str]:
        components = map(self.get_component, STEP_COMPONENT_FIELDS)
        return [component.name for component in components if component.is_user_defined]

    def build_network(self, output_count: int) -> "nn.Module":
        """Build a network, initialised from torch's global generator."""
        from texbias.models.readout import build_with_readout, unfreeze_norm_statistics

        model = build_with_readout(self.get_component("arch"), output_count, self.resolution, self.readout)
        if self.has_untrained_backbone:
            unfreeze_norm_statistics(model)
        return model
