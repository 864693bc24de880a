"""The kernel launches of a ResNet's training step, traced on the meta device."""

import copy
from collections.abc import Collection
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.jit import KernelInterface

from texbias.models.build import build_model
from texbias.training.kernels.stem import fold_stems
from texbias.training.kernels.update import FusedSGD
from texbias.training.optimiser import Optimiser
from texbias.training.runtime.fusion import TracedNetwork

_CONVOLUTION = torch.ops.aten.convolution.default
_CONVOLUTION_BACKWARD = torch.ops.aten.convolution_backward.default
_IN_PLACE_ARGUMENTS = "weights", "velocities"  # the update kernel reads and writes them
# For each matrix product: the arguments that it loads once per tile of a dimension, by size and tile size.
_REPEATED_ARGUMENTS = {
    "compute_conv_norm": {("C", "COLUMNS"): ["x"]},
    "compute_gradient_products": {("C", "COLUMNS"): ["x"], ("K", "DEPTH"): ["grad", "skip_grad"]},
    "compute_widen_backward": {("K", "COLUMNS"): ["x", "grad"]},
    "compute_narrow_backward": {("C", "COLUMNS"): ["x", "z", "next_grad"]},
}


class KernelLaunch(NamedTuple):
    kernel: Any  # Triton's, or one of torch's operators
    byte_count: int  # of its input and output tensors
    arguments: dict[str, Any]  # of a Triton kernel, with a dtype for each tensor
    repeated_byte_count: int = 0  # loaded again by other tiles, and not in `byte_count`


def trace_kernel_launches(
    arch: str, resolution: int, batch_size: int, candidates: Collection[str]
) -> list[KernelLaunch]:
    """Forward and backward in bfloat16, and SGD in float32, without the weights' casts between them."""
    launches = []

    def create_launcher(kernel: Any, grid: object) -> Any:
        def launch(*values: object, **keywords: object) -> None:
            arguments = dict(zip(kernel.arg_names, values, strict=False)) | keywords
            in_place_tensors = [arguments.get(name) for name in _IN_PLACE_ARGUMENTS]
            byte_count = _count_bytes(arguments) + _count_bytes(in_place_tensors)
            signature = tree_map_only(torch.Tensor, lambda tensor: tensor.dtype, arguments)
            launches.append(
                KernelLaunch(kernel, byte_count, signature, _count_repeated_bytes(kernel, arguments))
            )

        return launch

    class OperatorRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = operator(*args, **kwargs or {})
            if operator in (_CONVOLUTION, _CONVOLUTION_BACKWARD):  # as cuDNN returns them
                result = tree_map_only(torch.Tensor, _make_channels_last, result)
            if operator is _CONVOLUTION_BACKWARD and result[0] is not None:  # one kernel for each gradient
                launches.append(KernelLaunch(operator, _count_bytes(args[0]), {}))
            if not (operator.is_view or "empty" in operator.name() or "view" in operator.name()):
                in_place_tensors = args[0] if _reads_and_writes(operator) else ()
                byte_count = _count_bytes((args, result)) + _count_bytes(in_place_tensors)
                launches.append(KernelLaunch(operator, byte_count, {}))
            return result

    model = build_model(arch, 16, resolution).to("meta", memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimiser = (FusedSGD if "update" in candidates else Optimiser)(copy.deepcopy(model), "sgd")
    for weight in optimiser.parameters:
        weight.grad = torch.empty_like(weight)
    if "stem" in candidates:
        fold_stems(model)
    forward = TracedNetwork(model, (batch_size, 3, resolution, resolution)).fuse(candidates)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
            layer.bfloat16()  # autocast does not support the meta device
    inputs = torch.empty(batch_size, resolution, resolution, 3, dtype=torch.bfloat16, device="meta")
    inputs = inputs.permute(0, 3, 1, 2)
    with patch.object(KernelInterface, "__getitem__", create_launcher), OperatorRecorder():
        forward(inputs).sum().backward()
        optimiser.step()
    return launches


def _reads_and_writes(operator: Any) -> bool:
    """Whether the operator updates its first argument in place, as opposed to overwriting it."""
    name = operator.overloadpacket.__name__
    return name.endswith("_") and name not in ("copy_", "zero_", "fill_")


def _count_repeated_bytes(kernel: Any, arguments: dict[str, Any]) -> int:
    """Return the bytes of activations that a product loads again for each tile after its first."""
    if kernel.__name__ not in _REPEATED_ARGUMENTS:
        return 0
    return sum(
        (arguments[size] // arguments[tile_size] - 1) * _count_bytes([arguments[name] for name in names])
        for (size, tile_size), names in _REPEATED_ARGUMENTS[kernel.__name__].items()
    )


def _count_bytes(values: object) -> int:
    tensors = {id(leaf): leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)}
    return sum(tensor.nbytes for tensor in tensors.values())


def _make_channels_last(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(tensor, memory_format=torch.channels_last)
