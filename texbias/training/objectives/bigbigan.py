"""BigBiGAN (Donahue & Simonyan 2019): the model is the encoder's backbone, and its head feeds the MLP."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from texbias.config.recipe import Recipe
from texbias.errors import InputError
from texbias.models.bigbigan import IMAGE_SIZES, Discriminator, EncoderMLP, Generator
from texbias.training.objectives.base import Objective
from texbias.training.step_config import StepConfig

# By generated image size. In a short run at the small sizes, 12 scored slightly higher than 120.
_LATENT_SIZES = {16: 12, 32: 12, 64: 120, 128: 120}

# The largest magnitude of a pixel normalised by ImageNet's statistics. Generated pixels lie within ±1.
_MAX_PIXEL_MAGNITUDE = 2.65


class BigBiGAN(Objective):
    """A step updates the discriminator on each half batch, then the generator and encoder on the first.

    The recipe's learning rate is the discriminator's. The generator has a quarter of it, and the encoder ten
    times the generator's.
    """

    relative_cost = 8

    def get_output_count(self, step_config: StepConfig) -> int:
        return EncoderMLP.get_input_width(_get_image_size(step_config))

    def build_modules(self, step_config: StepConfig) -> nn.ModuleDict:
        modules, image_size = super().build_modules(step_config), _get_image_size(step_config)
        module_types = {"mlp": EncoderMLP, "generator": Generator, "discriminator": Discriminator}
        for name, module_type in module_types.items():
            modules[name] = module_type(_LATENT_SIZES[image_size], image_size)
        return modules

    def validate_recipe(self, recipe: Recipe) -> None:
        super().validate_recipe(recipe)
        half_size, remainder = divmod(recipe.batch_size, 2)
        part_size = min(half_size, recipe.effective_part_size)
        if remainder or part_size < 2 or half_size % part_size:
            raise InputError(
                "objective=bigbigan takes a step on each half of a batch, so batch_size must be an even "
                "multiple of the part size, and a part must have at least 2 images. "
                f"Got batch_size={recipe.batch_size} and part_size={recipe.effective_part_size}."
            )

    def _get_lr_multipliers(self) -> dict[nn.Module, float]:
        encoder = nn.ModuleList([self.model, self.module_dict["mlp"]])
        return {self.module_dict["discriminator"]: 1, self.module_dict["generator"]: 0.25, encoder: 2.5}

    def step(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """Return the discriminator's loss: 6 at chance, and 0 when it separates the pairs."""
        discriminator_optimiser, *other_optimisers = self.optimisers
        halves = list(zip(inputs.chunk(2), targets.chunk(2), strict=True))
        first_loss, second_loss = [
            self._update_parameters(self.compute_discriminator_loss, *half, [discriminator_optimiser])
            for half in halves
        ]
        self._update_parameters(self.compute_loss, *halves[0], other_optimisers)
        return (first_loss + second_loss) / 2

    def compute_loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """Return the encoder's and generator's loss, which is low when the discriminator is wrong."""
        encoded, generated = self._compute_scores(*self._create_pairs(inputs))
        return (encoded - generated).sum(1).mean()

    def compute_discriminator_loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """Return the sum of the hinge losses on the image, latent and joint scores."""
        with torch.no_grad():
            pairs = self._create_pairs(inputs)
        encoded, generated = self._compute_scores(*pairs)
        return (F.relu(1 - encoded) + F.relu(1 + generated)).sum(1).mean()

    def _create_pairs(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return images and latents: the (real, encoded) pairs, then the (generated, sampled) pairs."""
        outputs = self.compute_outputs(inputs)
        with self._use_autocast(inputs):
            encoded = self.module_dict["mlp"](outputs)
            sampled = torch.randn_like(encoded)
            generated = self.module_dict["generator"](sampled).float()
        # Clamp, because with other statistics a pixel outside the generator's range identifies a real image.
        resized = F.adaptive_avg_pool2d(inputs.float(), _get_image_size(self.step_config))
        real = (resized / _MAX_PIXEL_MAGNITUDE).clamp(-1, 1)
        return torch.cat([real, generated]), torch.cat([encoded, sampled])

    def _compute_scores(self, images: Tensor, latents: Tensor) -> tuple[Tensor, ...]:
        with self._use_autocast(images):
            return self.module_dict["discriminator"](images, latents).float().chunk(2)


def _get_image_size(step_config: StepConfig) -> int:
    """Return the generator's image size, which is about half of the encoder's resolution."""
    return next((size for size in IMAGE_SIZES if size >= step_config.resolution / 2), IMAGE_SIZES[-1])
