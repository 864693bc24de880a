"""The classification objectives: predicting an image's label, or its rotation."""

import torch
import torch.nn.functional as F
from torch import Tensor

from texbias.training.objectives.base import Objective
from texbias.training.step_config import StepConfig


def encode_targets(targets: Tensor, output_count: int, style_count: int = 0) -> Tensor:
    """Return float32 one-hot rows. A multilabel head, whose last outputs are styles, gets two ones."""
    indices, targets = torch.arange(output_count, device=targets.device), targets[:, None]
    if not style_count:
        return (indices == targets).float()
    shape_index, style_index = targets // style_count, output_count - style_count + targets % style_count
    return ((indices == shape_index) | (indices == style_index)).float()


def compute_classification_loss(logits: Tensor, targets: Tensor, step_config: StepConfig) -> Tensor:
    """`targets` are class indices (N,), or soft targets (N, outputs). BCE is the mean over outputs too."""
    if step_config.loss == "ce" and not step_config.style_output_count:
        return F.cross_entropy(logits, targets)
    if targets.ndim == 1:
        targets = encode_targets(targets, logits.shape[1], step_config.style_output_count)
    return F.binary_cross_entropy_with_logits(logits, targets)


class Supervised(Objective):
    accepts_soft_targets = True

    def compute_loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return compute_classification_loss(self.compute_outputs(inputs), targets, self.step_config)


class Rotation(Objective):
    """Gidaris et al. (2018). Every image is shown in all four rotations."""

    pass_count = 4

    def get_output_count(self, step_config: StepConfig) -> int:
        return 4

    def create_validation_task(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        return rotate_images(pixels)

    def compute_loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        rotated, labels = rotate_images(inputs.permute(0, 2, 3, 1))
        return F.cross_entropy(self.compute_outputs(rotated.permute(0, 3, 1, 2)), labels)


def rotate_images(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return (N, height, width, 3) `images` in all four rotations, and each result's quarter turns."""
    rotated = torch.cat([images.rot90(turns, (1, 2)) for turns in range(4)]).contiguous()
    return rotated, torch.arange(len(rotated), device=images.device) // len(images)
