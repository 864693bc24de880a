"""Adapts the position embeddings of a state dict to a network of another resolution."""

import math
import re
import sys
from collections.abc import Mapping
from contextlib import suppress

import torch
from torch import nn

_POSITION_KEY_PATTERN = re.compile(r"(^|[._])(pos|position|positional|relpos)[._]")

# Class and register tokens. Below 15, the token counts of two square grids determine their number.
_MAX_PREFIX_TOKEN_COUNT = 14


def resample_position_embeddings(
    model: nn.Module, state_dict: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Return `state_dict` with the grid sizes of `model`. A tensor that cannot be resampled is unchanged."""
    state = dict(state_dict)
    shapes = {
        name: tensor.shape
        for name, tensor in model.state_dict().items()
        if _POSITION_KEY_PATTERN.search(name) and name in state and state[name].shape != tensor.shape
    }
    converted = _apply_timm_filter(model, state) if shapes else {}
    for name, shape in shapes.items():
        is_converted = name in converted and converted[name].shape == shape
        state[name] = converted[name] if is_converted else _resample_grid(state[name], shape)
    return state


def _apply_timm_filter(model: nn.Module, state: Mapping[str, torch.Tensor]) -> Mapping[str, torch.Tensor]:
    """timm's own conversion for the model's family, which also resizes tables of relative positions."""
    if type(model).__module__.startswith("timm."):
        with suppress(Exception):  # a family may have no filter, or one that expects its authors' keys
            return sys.modules[type(model).__module__].checkpoint_filter_fn(dict(state), model)
    return {}


def _resample_grid(embedding: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """Resample a square grid: a sequence of tokens, or a map with its channels first or last."""
    from timm.layers import resample_abs_pos_embed, resample_abs_pos_embed_nhwc

    if embedding.ndim != len(shape) or len(shape) < 2:
        return embedding
    if len(shape) == 4:
        if embedding.shape[3] == shape[3]:
            return resample_abs_pos_embed_nhwc(embedding, list(shape[1:3]))
        if embedding.shape[1] == shape[1]:
            return resample_abs_pos_embed_nhwc(embedding.movedim(1, 3), list(shape[2:])).movedim(3, 1)
    elif embedding.shape[-1] == shape[-1] and embedding.shape[:-2].numel() == 1:
        token_counts = embedding.shape[-2], shape[-2]
        for prefix_count in range(min(_MAX_PREFIX_TOKEN_COUNT + 1, *token_counts)):
            old_side, new_side = (math.isqrt(count - prefix_count) for count in token_counts)
            if (old_side**2 + prefix_count, new_side**2 + prefix_count) == token_counts:
                tokens = embedding.reshape(1, -1, shape[-1])
                return resample_abs_pos_embed(tokens, [new_side] * 2, [old_side] * 2, prefix_count).reshape(
                    shape
                )
    return embedding


def count_ignored_pixels(model: nn.Module, resolution: int) -> int:
    """Return the number of trailing rows and columns that timm's patch embedding does not read."""
    patch_embedding = getattr(model, "patch_embed", None)
    projection = getattr(patch_embedding, "proj", None)
    if type(patch_embedding).__name__ != "PatchEmbed" or not isinstance(projection, nn.Conv2d):
        return 0
    is_padded = getattr(patch_embedding, "dynamic_img_pad", False) or any(projection.padding)
    return 0 if is_padded else (resolution - projection.kernel_size[0]) % projection.stride[0]
