"""Runs a network on two zero images, to validate it and estimate its memory use before training."""

import logging
from dataclasses import dataclass

from texbias.config.components import Component
from texbias.errors import InputError


@dataclass(frozen=True)
class MemoryFootprint:
    weight_bytes: int
    activation_bytes: int  # saved for the backward pass, per image, in float32
    has_narrow_convolution: bool = False  # one that trains, and whose input is narrower than its stride

    def estimate_training_bytes(self, batch_size: int) -> float:
        """Weights, gradients, momentum, a temporary and two copies for saving, with the activations."""
        return 6 * self.weight_bytes + 1.1 * self.activation_bytes * batch_size


def measure_footprint(
    arch: str | Component, output_count: int, resolution: int, batch_size: int, readout: str = "none"
) -> MemoryFootprint:
    import torch  # a sweep's driver imports `MemoryFootprint` without torch

    from texbias.models.memory_format import is_narrower_than_stride
    from texbias.models.position_embedding import count_ignored_pixels
    from texbias.models.readout import build_with_readout

    image_count = min(batch_size, 2)
    saved_sizes: dict[int, int] = {}

    def record_size(tensor: torch.Tensor) -> torch.Tensor:
        saved_sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    narrow_convolutions = []

    def record_width(module: torch.nn.Conv2d, inputs: tuple[torch.Tensor, ...]) -> None:
        if inputs and is_narrower_than_stride(inputs[0], max(module.stride)):
            narrow_convolutions.append(module)

    hooks = torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor)
    try:
        with torch.random.fork_rng(devices=[]), hooks:
            model = build_with_readout(arch, output_count, resolution, readout)
            for module in model.modules():
                if isinstance(module, torch.nn.Conv2d) and module.weight.requires_grad:
                    module.register_forward_pre_hook(record_width)
            logits = model(torch.zeros(image_count, 3, resolution, resolution))
    except InputError:
        raise
    except Exception as error:
        batch_note = " with a batch or part of 1 image" if image_count == 1 else ""
        cause = " ".join(str(error).split())
        raise InputError(
            f"{arch} cannot train at resolution={resolution}{batch_note}: {type(error).__name__}: {cause}"
        ) from None
    if not isinstance(logits, torch.Tensor) or logits.shape != (image_count, output_count):
        raise InputError(f"{arch} must return one tensor of logits, of shape (images, {output_count}).")
    if ignored_count := count_ignored_pixels(model, resolution):
        logging.getLogger(__name__).warning(
            f"Warning: the patches of {arch} do not cover resolution={resolution}, so it ignores the last "
            f"{ignored_count} rows and columns. Set resolution={resolution - ignored_count} to avoid that."
        )
    weight_sizes = {
        tensor.untyped_storage().data_ptr(): tensor.nbytes for tensor in model.state_dict().values()
    }
    activation_bytes = sum(size for pointer, size in saved_sizes.items() if pointer not in weight_sizes)
    # A frozen backbone saves no tensors, but its forward pass still allocates activations.
    min_bytes = 0 if readout == "none" else 400 * resolution**2
    image_bytes = max(activation_bytes // image_count, min_bytes)
    return MemoryFootprint(sum(weight_sizes.values()), image_bytes, bool(narrow_convolutions))
