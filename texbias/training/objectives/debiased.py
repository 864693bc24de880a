"""Shape-texture debiased training (Li et al. 2021)."""

import copy
from pathlib import Path

import torch
from torch import Tensor, nn

from texbias.config.objectives import compute_files_digest
from texbias.config.recipe import Recipe
from texbias.errors import InputError
from texbias.stylize.networks import apply_adain, compute_channel_statistics, get_block_channels
from texbias.stylize.weights import AdainNetworks, load_adain_networks
from texbias.training.objectives.base import copy_tensors, list_model_tensors
from texbias.training.objectives.pixels import PixelObjective, validate_ranges
from texbias.training.objectives.supervised import Supervised, compute_classification_loss
from texbias.training.step_config import StepConfig


class Debiased(PixelObjective, Supervised):
    """Each step also trains on a copy of the batch in which each image has the style of another."""

    pass_count = relative_cost = 2

    def __init__(
        self,
        decoder: str | None = None,
        encoder: str | None = None,
        alpha: float = 0.5,
        shape_weight: float = 0.8,
        files_digest: str | None = None,
    ) -> None:
        """Planning sets `files_digest`, which stands for `decoder` and `encoder` in the run's key."""
        validate_ranges(alpha=(alpha, 0, 1), shape_weight=(shape_weight, 0, 1))
        if decoder is None:
            raise InputError(
                "objective=debiased needs AdaIN weights. Set objective.decoder to a file from "
                "`texbias train-decoder`, or set objective.decoder=decoder.pth and "
                "objective.encoder=vgg_normalised.pth."
            )
        self._files, self._files_digest = {"decoder": decoder, "encoder": encoder}, files_digest
        self._alpha, self._shape_weight = alpha, shape_weight

    def _load_networks(self) -> AdainNetworks:
        if self._files_digest not in (None, compute_files_digest(self._files)):
            raise InputError(
                f"objective.decoder={self._files['decoder']} or its encoder differs from the file that the "
                "sweep was planned with. Repeat the command."
            )
        try:
            return load_adain_networks(*(Path(str(file)) if file else None for file in self._files.values()))
        except InputError as error:
            raise InputError(str(error).replace("--encoder", "objective.encoder")) from None

    def build_modules(self, step_config: StepConfig) -> nn.ModuleDict:
        modules = super().build_modules(step_config)
        modules["auxiliary_norms"] = copy.deepcopy(nn.ModuleList(_find_norms(modules["model"]).values()))
        with torch.random.fork_rng(devices=[]):  # the dropout masks must not depend on the decoder's size
            networks = self._load_networks()
        stride = 2 ** (len(get_block_channels(networks.encoder)) - 1)
        if step_config.resolution <= stride:
            raise InputError(f"objective.decoder requires a resolution above {stride}.")
        modules["adain"] = nn.ModuleList([networks.encoder, networks.decoder]).requires_grad_(False)
        return modules

    def reset(self, initial_modules: nn.ModuleDict, recipe: Recipe) -> None:
        super().reset(initial_modules, recipe)
        # `init` loads only the model's own layers.
        norms = nn.ModuleList(_find_norms(self.model).values())
        copy_tensors(list_model_tensors(self.module_dict["auxiliary_norms"]), list_model_tensors(norms))

    def compute_loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        style_indices = torch.rand(len(inputs), device=inputs.device).argsort()
        stylized_inputs = self.stylize_inputs(inputs, style_indices)
        clean_loss = super().compute_loss(inputs, targets)
        with self._use_autocast(inputs):
            logits = self._run_with_auxiliary_norms(stylized_inputs).float()
        shape_loss, texture_loss = (
            compute_classification_loss(logits, loss_targets, self.step_config)
            for loss_targets in (targets, targets[style_indices])
        )
        return (clean_loss + texture_loss.lerp(shape_loss, self._shape_weight)) / 2

    @torch.no_grad()
    def stylize_inputs(self, inputs: Tensor, style_indices: Tensor) -> Tensor:
        """Return image i of `inputs` in the style of image `style_indices[i]`."""
        encoder, decoder = self.module_dict["adain"].children()
        with self._use_autocast(inputs):
            features = encoder(self.restore_pixels(inputs)).float()
        statistics = compute_channel_statistics(features)
        features = apply_adain(features, statistics, statistics[style_indices], self._alpha)
        with self._use_autocast(inputs):
            pixels = decoder(features).float()
        # The decoder rounds each side up to a multiple of its stride.
        return self.normalise_pixels(pixels[:, :, : inputs.shape[2], : inputs.shape[3]].clamp(0, 1))

    def _run_with_auxiliary_norms(self, inputs: Tensor) -> Tensor:
        norms = zip(_find_norms(self.model), self.module_dict["auxiliary_norms"].children(), strict=True)
        tensors = {
            name: tensor
            for prefix, norm in norms
            for name, tensor in (*norm.named_parameters(prefix), *norm.named_buffers(prefix))
        }
        return torch.func.functional_call(self.model, tensors, inputs)


def _find_norms(model: nn.Module) -> dict[str, nn.Module]:
    modules = model.named_modules()
    return {name: module for name, module in modules if isinstance(module, nn.modules.batchnorm._BatchNorm)}
