"""SimCLR (Chen et al. 2020)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from texbias.training.objectives.pixels import validate_ranges
from texbias.training.objectives.views import MultiViewObjective, distort_views
from texbias.training.step_config import StepConfig

_EMBEDDING_SIZE = 128


class SimCLR(MultiViewObjective):
    view_count = pass_count = 2
    is_contrastive = True

    def __init__(
        self, temperature: float = 0.1, colour_strength: float = 1.0, blur: float = 0.5, width: int = 2048
    ) -> None:
        validate_ranges(
            temperature=(temperature, 0.01, 100),
            colour_strength=(colour_strength, 0, 1.25),
            blur=(blur, 0, 1),
            width=(width, 1, 65_536),
        )
        self.width, self._temperature = width, temperature
        self._colour_strength, self._blur = colour_strength, blur

    def build_modules(self, step_config: StepConfig) -> nn.ModuleDict:
        modules = super().build_modules(step_config)
        modules["projection"] = nn.Sequential(
            nn.BatchNorm1d(self.width),
            nn.ReLU(),
            nn.Linear(self.width, _EMBEDDING_SIZE, bias=False),
            nn.BatchNorm1d(_EMBEDDING_SIZE, affine=False),
        )
        return modules

    def augment_views(self, inputs: Tensor, seed: int, step: int) -> Tensor:
        pixels = self.restore_pixels(inputs)
        return self.normalise_pixels(distort_views(pixels, seed, step, [self._colour_strength], [self._blur]))

    def compute_loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        embeddings = self.module_dict["projection"](self.compute_outputs(inputs))
        return compute_nt_xent_loss(embeddings, self._temperature)


def compute_nt_xent_loss(embeddings: Tensor, temperature: float) -> Tensor:
    """Equation 1, averaged over all views. Rows 2i and 2i + 1 of `embeddings` are the views of image i."""
    embeddings, indices = F.normalize(embeddings), torch.arange(len(embeddings), device=embeddings.device)
    logits = (embeddings @ embeddings.T / temperature).masked_fill(indices[:, None] == indices, -torch.inf)
    return F.cross_entropy(logits, indices ^ 1)
