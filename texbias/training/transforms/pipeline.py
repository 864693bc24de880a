"""The order of a recipe's augmentations, from decoded images to the network's inputs and targets."""

import numpy as np
import torch
from torch import Tensor

from texbias.config.recipe import Recipe
from texbias.config.schema import DEFAULT_MAGNITUDES, SCHEDULE_FIELDS
from texbias.data import photometric
from texbias.data.loading.augment import LevelNormaliser, Normaliser, sample_training_crops
from texbias.data.loading.store import PackedImages
from texbias.training.augmentation import Augmentation
from texbias.training.kernels.transfer import copy_to_device
from texbias.training.objectives import Objective
from texbias.training.runtime.backend import Backend
from texbias.training.transforms import curriculum, mixing, policies, spatial
from texbias.training.transforms.sampling import RandomStream


class BatchTransform:
    """Each stage runs only if the recipe sets one of its fields."""

    def __init__(self, recipe: Recipe, objective: Objective, backend: Backend, normalise: Normaliser) -> None:
        self._recipe, self._backend, self._normalise = recipe, backend, normalise
        self._area_range = objective.get_area_range(recipe)
        self._jitter = backend.select_colour_jitter(recipe).jitter
        self._grey = max(recipe.grey, objective.grey_probability)
        component = recipe.get_component("augmentation")
        self._augmentation = Augmentation(component, backend.device) if component.is_user_defined else None
        uses_levels = recipe.augment != "none" or recipe.rotate
        self._keep_levels = LevelNormaliser(backend.device) if uses_levels else None
        self._distorts = recipe.colour or recipe.blur or recipe.noise or self._grey
        self._has_curriculum = any(getattr(recipe, field) != "none" for field in SCHEDULE_FIELDS)
        self._uses_pixels = self._distorts or recipe.sobel or self._augmentation or self._has_curriculum

    def apply(self, images: PackedImages, step: int) -> tuple[Tensor, mixing.Mix]:
        """Return the network's inputs, and how their targets must be mixed."""
        recipe = self._recipe
        inputs = self._erase(self._compute_inputs(images, step), step)
        if not (recipe.mixup or recipe.cutmix):
            return inputs, mixing.Mix()
        rng = RandomStream.MIXING.create_generator(recipe.seed, step)
        mix = mixing.sample_mix(recipe.resolution, recipe.mixup, recipe.cutmix, rng)
        return mixing.mix_images(inputs, mix), mix

    def _compute_inputs(self, images: PackedImages, step: int) -> Tensor:
        recipe, backend, resolution = self._recipe, self._backend, self._recipe.resolution
        crops = sample_training_crops(
            images.sizes, recipe.crop, resolution, recipe.flip, recipe.seed, step, *self._area_range
        )
        if self._keep_levels:
            levels = backend.prepare_inputs(images, crops, resolution, self._keep_levels, torch.float32)
            levels = self._transform_levels(levels.permute(0, 2, 3, 1).byte(), step)
            if not self._uses_pixels:
                return self._normalise(levels)
            pixels = backend.unit_normalise(levels)
        elif self._uses_pixels:
            pixels = backend.prepare_inputs(images, crops, resolution, backend.unit_normalise, torch.float32)
        else:
            return backend.prepare_inputs(images, crops, resolution, self._normalise)
        return self._normalise(self._transform_pixels(pixels, step).mul_(255).permute(0, 2, 3, 1))

    def _transform_levels(self, levels: Tensor, step: int) -> Tensor:
        """`levels` is uint8 (N, side, side, 3)."""
        recipe = self._recipe
        if recipe.rotate:
            rng = RandomStream.ROTATE.create_generator(recipe.seed, step)
            spatial.apply_quarter_turns(levels, spatial.sample_quarter_turns(len(levels), recipe.rotate, rng))
        if recipe.augment == "none":
            return levels
        rng = RandomStream.POLICY.create_generator(recipe.seed, step)
        if recipe.augment == "trivialaugment":
            return policies.apply_trivialaugment(levels, rng)
        magnitude = DEFAULT_MAGNITUDES[recipe.augment] if recipe.magnitude is None else recipe.magnitude
        if recipe.augment == "augmix":
            return policies.apply_augmix(levels, int(magnitude), rng)
        return policies.apply_randaugment(levels, magnitude, rng)

    def _transform_pixels(self, pixels: Tensor, step: int) -> Tensor:
        """`pixels` is float32 (N, 3, side, side) in 0..1."""
        recipe, seed = self._recipe, self._recipe.seed
        if self._distorts:
            draws = photometric.sample_distortion_draws(len(pixels), seed, step)
            pixels = photometric.distort(
                pixels,
                copy_to_device(draws, pixels.device),
                seed,
                step,
                colour=recipe.colour,
                colour_kind=recipe.colour_kind,
                blur=recipe.blur,
                noise=recipe.noise,
                noise_sigma=recipe.noise_sigma,
                grey=self._grey,
                jitter=self._jitter,
            )
        if recipe.sobel:
            is_selected = RandomStream.SOBEL.create_generator(seed, step).random(len(pixels)) < recipe.sobel
            pixels = spatial.apply_sobel(pixels, is_selected, recipe.sobel_scale)
        if self._augmentation:
            pixels = self._augmentation.apply(pixels, seed, step)
        if self._has_curriculum:
            pixels = curriculum.apply_stage(pixels, curriculum.compute_stage(recipe, step))
        return pixels

    def _erase(self, inputs: Tensor, step: int) -> Tensor:
        recipe, side = self._recipe, self._recipe.resolution
        if recipe.cutout:
            rng = RandomStream.CUTOUT.create_generator(recipe.seed, step)
            boxes = spatial.sample_cutout_boxes(len(inputs), side, recipe.cutout, recipe.cutout_size, rng)
            spatial.erase_boxes(inputs, boxes)
        if recipe.erasing:
            rng = RandomStream.ERASING.create_generator(recipe.seed, step)
            boxes = spatial.sample_erasing_boxes(len(inputs), side, recipe.erasing, rng)
            offsets: np.ndarray = rng.integers(photometric.NOISE_OFFSET_COUNT, size=len(inputs))
            spatial.erase_boxes(inputs, boxes, offsets if recipe.erasing_fill == "noise" else None)
        return inputs
