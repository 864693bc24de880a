"""DINO (Caron et al. 2021). The model is the student, and takes the teacher's weights in the last step."""

import copy
import math
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from texbias.config.recipe import Recipe
from texbias.errors import InputError
from texbias.models.readout import set_training_mode
from texbias.training.objectives.base import copy_tensors, list_model_tensors
from texbias.training.objectives.pixels import validate_ranges
from texbias.training.objectives.views import MultiViewObjective, distort_views
from texbias.training.step_config import StepConfig

_GLOBAL_COUNT, _BOTTLENECK_SIZE = 2, 256
_STUDENT_TEMPERATURE, _CENTRE_MOMENTUM = 0.1, 0.9
_JITTER_STRENGTHS = (0.5, 0.5, 0.25, 0.5)  # ranges of 0.4, 0.4, 0.2 and 0.1
_MIN_LOCAL_AREA = 0.05

# The prototypes get no gradient in this fraction of the steps, which is the first of 100 epochs.
_FROZEN_FRACTION = 0.01

# With these, timm's vision transformers resample their position embedding to each input.
_DYNAMIC_SIZE_ARGUMENTS = (("arch.dynamic_img_pad", True), ("arch.dynamic_img_size", True))


class DINOHead(nn.Module):
    """The projection head after its first linear layer. Its outputs are cosine similarities."""

    def __init__(self, width: int, prototype_count: int, uses_batch_norm: bool) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for output_count in (width, _BOTTLENECK_SIZE):
            layers += [nn.BatchNorm1d(width)] if uses_batch_norm else []
            layers += [nn.GELU(), linear := nn.Linear(width, output_count)]
            nn.init.normal_(linear.weight, std=0.02)
            nn.init.zeros_(linear.bias)
        self.mlp = nn.Sequential(*layers)
        self.prototypes = nn.Linear(_BOTTLENECK_SIZE, prototype_count, bias=False).weight

    def forward(self, features: Tensor, is_frozen: Tensor | None = None) -> Tensor:
        prototypes = F.normalize(self.prototypes)
        if is_frozen is not None:
            prototypes = torch.where(is_frozen, prototypes.detach(), prototypes)
        return F.linear(F.normalize(self.mlp(features)), prototypes).float()


class _TrainingState(nn.Module):
    """Buffers, so that a checkpoint has them and a CUDA graph advances them."""

    def __init__(self, prototype_count: int) -> None:
        super().__init__()
        self.centre, self.batch_centre = (nn.Buffer(torch.zeros(prototype_count)) for _ in range(2))
        self.step, self.step_count = (nn.Buffer(torch.tensor(value)) for value in (0, Recipe.steps))


class DINO(MultiViewObjective):
    def __init__(
        self,
        local_crops: int = 8,
        local_scale: float = 96 / 224,
        global_min_area: float = 0.4,
        prototypes: int = 65_536,
        width: int = 2048,
        batch_norm: bool = False,
        teacher_temperature: float = 0.04,
        teacher_momentum: float = 0.996,
    ) -> None:
        validate_ranges(
            local_crops=(local_crops, 0, 64),
            local_scale=(local_scale, 0.125, 1),
            global_min_area=(global_min_area, _MIN_LOCAL_AREA, 1),
            prototypes=(prototypes, 2, 2**20),
            width=(width, 1, 65_536),
            teacher_temperature=(teacher_temperature, 0.001, 100),
            teacher_momentum=(teacher_momentum, 0, 1),
        )
        self.width, self.view_count = width, _GLOBAL_COUNT + local_crops
        self.pass_count = _GLOBAL_COUNT + math.ceil(local_crops * local_scale**2)
        self._local_count, self._local_scale = local_crops, local_scale
        self._global_min_area, self._head_arguments = global_min_area, (width, prototypes, batch_norm)
        self._teacher_temperature, self._teacher_momentum = teacher_temperature, teacher_momentum

    def validate_recipe(self, recipe: Recipe) -> None:
        super().validate_recipe(recipe)
        if recipe.crop != "random" or recipe.min_area != Recipe.min_area:
            raise InputError(
                "objective=dino samples its own random crops, so crop and min_area must have their "
                "defaults. Set objective.global_min_area instead."
            )

    def get_area_range(self, recipe: Recipe) -> tuple[np.ndarray, np.ndarray]:
        ranges = [(self._global_min_area, 1.0)] * _GLOBAL_COUNT
        ranges += [(_MIN_LOCAL_AREA, self._global_min_area)] * self._local_count
        low, high = np.tile(ranges, (recipe.batch_size, 1)).T
        return low[:, None], high[:, None]

    def _get_local_size(self, step_config: StepConfig) -> int:
        return round(self._local_scale * step_config.resolution)

    def build_modules(self, step_config: StepConfig) -> nn.ModuleDict:
        modules = self._build_multi_size_modules(step_config)
        modules["head"] = DINOHead(*self._head_arguments)
        modules["teacher"] = copy.deepcopy(modules).requires_grad_(False)
        modules["state"] = _TrainingState(self._head_arguments[1])
        return modules

    def _build_multi_size_modules(self, step_config: StepConfig) -> nn.ModuleDict:
        """Build a network that accepts both the global and the local crops."""
        size = self._get_local_size(step_config)
        for arguments in (step_config.arguments, step_config.arguments + _DYNAMIC_SIZE_ARGUMENTS):
            try:
                modules = super().build_modules(replace(step_config, arguments=arguments))
                if self._local_count:
                    with torch.no_grad():
                        modules["model"].eval()(torch.zeros(2, 3, size, size))
                return modules.train()
            except (RuntimeError, AssertionError, ValueError, TypeError, InputError):
                continue
        raise InputError(
            f"arch={step_config.arch} does not accept the {size} px local crops of objective=dino. "
            "Set objective.local_scale=1, or objective.local_crops=0."
        )

    def reset(self, initial_modules: nn.ModuleDict, recipe: Recipe) -> None:
        super().reset(initial_modules, recipe)
        # `init` loads only the student.
        copy_tensors(list_model_tensors(self._teacher), list_model_tensors(self._student))
        self.module_dict["state"].get_buffer("step_count").fill_(recipe.steps)

    @property
    def _student(self) -> nn.Module:
        return nn.ModuleList([self.model, self.module_dict["head"]])

    @property
    def _teacher(self) -> nn.Module:
        return self.module_dict["teacher"]

    def _split_views(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the global and the local crops, each as (images, views, 3, height, width)."""
        views = inputs.unflatten(0, (-1, self.view_count))
        return views[:, :_GLOBAL_COUNT], views[:, _GLOBAL_COUNT:]

    def augment_views(self, inputs: Tensor, seed: int, step: int) -> Tensor:
        """Overwrite `inputs`. Each local crop is downsampled into the top left corner of its view."""
        global_views, local_views = self._split_views(inputs)
        pixels = self.restore_pixels(global_views.flatten(0, 1))
        pixels = distort_views(pixels, seed, step, _JITTER_STRENGTHS, (1, 0.1), (0, 0.2))
        global_views.copy_(self.normalise_pixels(pixels).unflatten(0, global_views.shape[:2]))
        if self._local_count:
            size, pixels = (
                self._get_local_size(self.step_config),
                self.restore_pixels(local_views.flatten(0, 1)),
            )
            pixels = F.interpolate(pixels, size, mode="bilinear", antialias=True)
            pixels = distort_views(pixels, seed, step, _JITTER_STRENGTHS, [0.5], stream=1)
            local_views[..., :size, :size] = self.normalise_pixels(pixels).unflatten(0, local_views.shape[:2])
        return inputs

    def compute_loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        state, size = dict(self.module_dict["state"].named_buffers()), self._get_local_size(self.step_config)
        global_views, local_views = self._split_views(inputs)
        crops = [
            views.permute(0, 1, 3, 4, 2).contiguous().flatten(0, 1).permute(0, 3, 1, 2)  # channels last
            for views in (global_views, local_views[..., :size, :size])
            if views.numel()
        ]
        image_count = len(global_views)
        teacher_outputs = self._compute_teacher_outputs(crops[0])
        state["batch_centre"] += teacher_outputs.mean(0) * (image_count / self.step_config.batch_size)
        features = torch.cat(
            [self.compute_outputs(crop_batch).unflatten(0, (image_count, -1)) for crop_batch in crops], 1
        )
        with self._use_autocast(inputs):
            is_frozen = state["step"] < _FROZEN_FRACTION * state["step_count"]
            student_outputs = self.module_dict["head"](features.flatten(0, 1), is_frozen)
        return compute_dino_loss(
            student_outputs.unflatten(0, (image_count, -1)),
            (teacher_outputs - state["centre"]).unflatten(0, (image_count, -1)),
            self._teacher_temperature,
        )

    @torch.no_grad()
    def _compute_teacher_outputs(self, inputs: Tensor) -> Tensor:
        """The teacher has no dropout, and normalises by the batch's statistics."""
        network, head = self._teacher.children()
        for module in self.model.eval().modules():
            if isinstance(module, nn.modules.batchnorm._NormBase):
                module.train()
        tensors = dict(network.named_parameters()) | dict(network.named_buffers())
        with self._use_autocast(inputs):
            # Through the student's module, which has the hook for its memory format.
            outputs = head(torch.func.functional_call(self.model, tensors, inputs))
        set_training_mode(self.model)
        return outputs

    def list_batch_means(self) -> list[Tensor]:
        return [self.module_dict["state"].get_buffer("batch_centre")]

    def step(self, inputs: Tensor, targets: Tensor) -> Tensor:
        loss, state = super().step(inputs, targets), dict(self.module_dict["state"].named_buffers())
        with torch.no_grad():
            state["centre"].lerp_(state["batch_centre"], 1 - _CENTRE_MOMENTUM)
            state["batch_centre"].zero_()
            cosine = (1 + torch.cos(math.pi * state["step"] / state["step_count"])) / 2
            weights = (list[Tensor](module.parameters()) for module in (self._teacher, self._student))
            _interpolate_tensors(*weights, weight=(1 - self._teacher_momentum) * cosine)
            state["step"] += 1
            networks = (self.model, self._teacher.get_submodule("model"))
            tensors = (
                [t for t in list_model_tensors(network) if t.is_floating_point()] for network in networks
            )
            _interpolate_tensors(*tensors, weight=(state["step"] == state["step_count"]).float())
        return loss


def _interpolate_tensors(tensors: list[Tensor], ends: list[Tensor], *, weight: Tensor) -> None:
    """Move `tensors` towards `ends`, in place. `_foreach_lerp_` takes no device scalar."""
    differences = torch._foreach_sub(ends, tensors)
    torch._foreach_mul_(differences, weight)
    torch._foreach_add_(tensors, differences)


def compute_dino_loss(student_outputs: Tensor, teacher_outputs: Tensor, teacher_temperature: float) -> Tensor:
    """Return the mean cross-entropy over the pairs of a teacher's view and another view of the student.

    Both outputs are (images, views, prototypes), with the global views first. The teacher's are centred.
    """
    log_probabilities = (student_outputs / _STUDENT_TEMPERATURE).log_softmax(2)
    probabilities = (teacher_outputs / teacher_temperature).softmax(2)
    other_views = log_probabilities.sum(1, keepdim=True) - log_probabilities[:, : probabilities.shape[1]]
    return -(probabilities * other_views).sum(2).mean() / (log_probabilities.shape[1] - 1)
