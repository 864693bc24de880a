"""Dosovitskiy et al.'s exemplar task with a triplet loss (Hermann & Kornblith 5.1.1)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from texbias.config.recipe import Recipe
from texbias.errors import InputError
from texbias.training.objectives.base import Objective
from texbias.training.step_config import StepConfig

_EMBEDDING_SIZE, _MARGIN = 1000, 0.5


class Exemplar(Objective):
    view_count = pass_count = 8
    grey_probability = 2 / 3
    is_contrastive = True

    def get_output_count(self, step_config: StepConfig) -> int:
        return _EMBEDDING_SIZE

    def validate_recipe(self, recipe: Recipe) -> None:
        super().validate_recipe(recipe)
        if recipe.effective_part_size < 2 or recipe.batch_size >= 8192:
            raise InputError(
                "objective=exemplar requires from 2 to 8,191 images in a batch and in each of its parts. "
                f"Got batch_size={recipe.batch_size} and part_size={recipe.effective_part_size}."
            )

    def compute_loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return compute_triplet_loss(F.normalize(self.compute_outputs(inputs)), self.view_count)


def compute_triplet_loss(embeddings: Tensor, view_count: int) -> Tensor:
    """Use semi-hard negatives (Schroff et al. 2015). `embeddings` are unit vectors, grouped by image.

    A pair's negative is the nearest one that is further away than the positive, or else the furthest.
    """
    indices = torch.arange(len(embeddings), device=embeddings.device)
    distances = 2 - 2 * embeddings @ embeddings.T  # squared
    first_view = indices[:, None] // view_count * view_count
    positives = distances.gather(1, first_view + (indices[:, None] + indices[1:view_count]) % view_count)
    with torch.no_grad():
        is_same_image = first_view == first_view.T
        sorted_distances, order = distances.masked_fill(is_same_image, torch.inf).sort(dim=1)
        max_rank = len(indices) - view_count - 1
        ranks = torch.searchsorted(sorted_distances, positives, right=True).clamp(max=max_rank)
    return F.relu(positives - distances.gather(1, order.gather(1, ranks)) + _MARGIN).mean()
