"""Verification of fused layers against plain torch, on small inputs, before a worker trains with them."""

import copy
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from texbias.training.kernels.selection import MismatchError


def verify_kernel(
    name: str,
    fused: Callable[..., Sequence[Tensor]],
    reference: Callable[..., Tensor | tuple[Tensor, ...]],
    layers: nn.Module,
    shapes: Sequence[tuple[int, ...]],
    device: torch.device,
    precision: torch.dtype,
) -> None:
    """Raise `MismatchError` if outputs, gradients or running statistics differ from those of `reference`.

    Both functions take `layers`, then the inputs. `fused` returns its output once per incoming gradient.
    If the outputs differ from each other, `reference` returns them as a tuple.
    """
    generator = torch.Generator().manual_seed(0)

    def sample_normal(shape: Sequence[int]) -> Tensor:
        # Exactly representable in every dtype. Otherwise rounding alone would flip some ReLUs.
        return torch.randn(shape, generator=generator).bfloat16().to(device, torch.float32)

    layers.to(device)
    for parameter in layers.parameters():
        parameter.data = sample_normal(parameter.shape)
    reference_layers, values = copy.deepcopy(layers).double(), list(map(sample_normal, shapes))
    inputs = [value.to(precision, copy=True).requires_grad_() for value in values]
    reference_inputs = [value.double().requires_grad_() for value in values]
    outputs = fused(layers, *inputs)
    output_grads = [sample_normal(output.shape) for output in outputs]

    def compute_results(layers: nn.Module, inputs: list[Tensor], outputs: Sequence[Tensor]) -> list[Tensor]:
        leaves = [*inputs, *layers.parameters()]
        gradients = torch.autograd.grad(outputs, leaves, [grad.to(outputs[0].dtype) for grad in output_grads])
        return [*map(Tensor.detach, outputs), *gradients, *(buffer.double() for buffer in layers.buffers())]

    tolerance = 1e-4 if precision == torch.float32 else 2e-2
    reference_outputs = reference(reference_layers, *reference_inputs)
    if isinstance(reference_outputs, Tensor):
        reference_outputs = (reference_outputs,) * len(outputs)
    expected_results = compute_results(reference_layers, reference_inputs, reference_outputs)
    for actual, expected in zip(compute_results(layers, inputs, outputs), expected_results, strict=True):
        if not (error := float((actual - expected).norm() / expected.norm())) < tolerance:
            raise MismatchError(f"The {name} kernels differ from torch's by {error:.1%}.")
