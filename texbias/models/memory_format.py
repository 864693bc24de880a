"""Prepares a network for the device: its memory format, and a workaround for a faulty CPU kernel."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from texbias.models.precision import use_float32


def try_channels_last(model: nn.Module, resolution: int, device: torch.device) -> bool:
    """Convert the filters to channels-last, unless the model then fails, as `x.view(len(x), -1)` does.

    Return whether they were converted. The model is left in eval mode.
    """

    def set_memory_format(memory_format: torch.memory_format) -> None:
        for tensor in model.parameters():
            if tensor.ndim == 4:
                tensor.data = tensor.data.contiguous(memory_format=memory_format)

    set_memory_format(torch.channels_last)
    try:
        with torch.no_grad(), use_float32():
            model.eval()(torch.zeros(2, resolution, resolution, 3, device=device).permute(0, 3, 1, 2))
    except RuntimeError:
        set_memory_format(torch.contiguous_format)
        return False
    return True


def is_narrower_than_stride(x: torch.Tensor, stride: int) -> bool:
    return min(x.shape[-2:]) < stride


def guard_strided_convolutions(modules: nn.Module) -> None:
    """Make each convolution compute in float32 on a CPU whenever its input is narrower than its stride.

    In bfloat16, oneDNN then returns uninitialised memory in the weight gradient (torch 2.16). A ResNet has
    such a layer at resolutions up to 16.
    """
    for module in modules.modules():
        if isinstance(module, nn.Conv2d) and max(module.stride) > 1:
            module.forward = partial(_convolve_guarded, module.forward, max(module.stride))  # type: ignore[method-assign]


def _convolve_guarded(
    forward: Callable[..., torch.Tensor], stride: int, x: torch.Tensor, *arguments: Any, **keywords: Any
) -> torch.Tensor:
    if not (is_narrower_than_stride(x, stride) and torch.is_autocast_enabled("cpu")):
        return forward(x, *arguments, **keywords)
    with torch.autocast("cpu", enabled=False):
        outputs = forward(x.float(), *arguments, **keywords)
    return outputs.to(torch.get_autocast_dtype("cpu"))
