"""What SimCLR and DINO share: distorted views of each image, and a projection head."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from texbias.config.recipe import Recipe
from texbias.data import photometric
from texbias.errors import InputError
from texbias.models.layers import find_head_name
from texbias.training.kernels.transfer import copy_to_device
from texbias.training.objectives.pixels import PixelObjective
from texbias.training.step_config import StepConfig

# Distinct from the streams of the recipe's own crops and distortions.
_RANDOM_STREAM = 900

_JITTER_COLUMNS = [photometric.BRIGHTNESS, photometric.CONTRAST, photometric.SATURATION, photometric.HUE]


class MultiViewObjective(PixelObjective):
    """The model's last layer, with `width` outputs, is the first layer of the projection head."""

    width: int

    def get_output_count(self, step_config: StepConfig) -> int:
        return self.width

    def build_modules(self, step_config: StepConfig) -> nn.ModuleDict:
        model = step_config.build_network(self.width)
        head = model.get_submodule(find_head_name(model, step_config.resolution))
        # torchvision's ViT starts with a zero classifier, which gives every image the same embedding.
        if isinstance(head, nn.Linear) and not head.weight.any():
            head.reset_parameters()
        return nn.ModuleDict({"model": model})

    def validate_recipe(self, recipe: Recipe) -> None:
        super().validate_recipe(recipe)
        if recipe.effective_part_size < 2:
            raise InputError(
                f"objective={recipe.objective} requires at least 2 images in a batch and in each of its "
                f"parts. Got batch_size={recipe.batch_size} and part_size={recipe.effective_part_size}."
            )


def distort_views(
    pixels: Tensor,
    seed: int,
    step: int,
    jitter_strengths: Sequence[float],
    blur_probabilities: Sequence[float],
    solarise_probabilities: Sequence[float] = (0,),
    stream: int = 0,
) -> Tensor:
    """Apply colour jitter, greyscale, blur and solarisation to `pixels`, which it may overwrite.

    `jitter_strengths` multiply SimCLR's ranges of brightness, contrast, saturation and hue. The
    probabilities have an entry for each view of an image. Each `stream` has independent draws.
    """
    rng = np.random.default_rng([seed, _RANDOM_STREAM + stream, step])
    draws = rng.random((len(pixels), photometric.NOISE_OFFSET + 2), dtype=np.float32)
    draws[:, _JITTER_COLUMNS] = 0.5 + (draws[:, _JITTER_COLUMNS] - 0.5) * np.array(jitter_strengths)
    # These draws become 0 for the selected images, and 1 for the others.
    for column, probabilities in (
        (photometric.BLUR_COLUMN, blur_probabilities),
        (-1, solarise_probabilities),
    ):
        draws[:, column] = draws[:, column] >= np.resize(probabilities, len(pixels))
    device_draws = copy_to_device(draws, pixels.device)
    pixels = photometric.distort(
        pixels, device_draws, seed, step, colour=any(jitter_strengths), blur=any(blur_probabilities)
    )
    if not any(solarise_probabilities):
        return pixels
    is_solarised = device_draws[:, -1, None, None, None] == 0
    return torch.where(is_solarised, pixels.minimum(1 - pixels), pixels)
