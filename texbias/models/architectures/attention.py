"""ResNets with local self-attention in place of every spatial convolution (Ramachandran et al. 2019)."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from texbias.models.architectures.bottleneck import RESNET50_DEPTHS, build_resnet

_PATCH_SIZE, _MIXTURE_COUNT = 4, 4

# Finite, because it is multiplied by zeros in a matrix product.
_MASKED_LOGIT = -1e4


def build_resnet50_attention(output_count: int) -> nn.Module:
    return _build_network(64, RESNET50_DEPTHS, (1, 2, 2, 2), output_count, head_count=8, recompute=True)


def build_small_attention(output_count: int) -> nn.Module:
    """A reduced version for 32 px."""
    return _build_network(16, (1, 1), (1, 2), output_count, head_count=2, recompute=False)


def _build_network(
    width: int,
    depths: Sequence[int],
    strides: Sequence[int],
    output_count: int,
    head_count: int,
    recompute: bool,
) -> nn.Module:
    def build_spatial_layer(channels: int, stride: int) -> nn.Module:
        attention = LocalAttention(channels, head_count, kernel_size=7, recompute=recompute)
        return attention if stride == 1 else nn.Sequential(attention, nn.AvgPool2d(stride, ceil_mode=True))

    stem = {
        "conv1": StemAttention(width, head_count // 2, recompute),
        "bn1": nn.BatchNorm2d(width),
        "maxpool": nn.MaxPool2d(_PATCH_SIZE),
        "relu": nn.ReLU(inplace=True),
    }
    return build_resnet(stem, build_spatial_layer, width, depths, strides, output_count)


class LocalAttention(nn.Module):
    """Each pixel attends to the pixels of the feature map in a square neighbourhood.

    The first half of a query multiplies an embedding of the key's row offset, and the second half one of its
    column offset. With `recompute`, only the layer's input is saved for the backward pass.
    """

    def __init__(self, width: int, head_count: int, kernel_size: int, recompute: bool = False) -> None:
        super().__init__()
        self.head_count, self.kernel_size, self.recompute = head_count, kernel_size, recompute
        self.projection = nn.Parameter(torch.randn(3 * width, width) / width**0.5)  # queries, keys, values
        self.rows, self.columns = (
            nn.Parameter(torch.randn(head_count, kernel_size, width // head_count // 2)) for _ in range(2)
        )

    def forward(self, x: Tensor) -> Tensor:
        return _call_with_checkpointing(self._attend, x, self.recompute)

    def _attend(self, x: Tensor) -> Tensor:
        """The pixels of a tile share one window of keys, so keys are copied 3.4 times instead of 49.

        Indices: n image, y and x tile, h head, i and j pixel of a tile, a and b pixel of a window, d channel.
        """
        y_tiling, x_tiling = (_Tiling(size, self.kernel_size, x.device) for size in x.shape[2:])
        projected = F.linear(x.permute(0, 2, 3, 1), self.projection).unflatten(3, (3, self.head_count, -1))
        queries = x_tiling.split_tiles(y_tiling.split_tiles(projected[:, :, :, 0], 1), 3)
        queries = queries.permute(0, 1, 3, 5, 2, 4, 6)
        windows = x_tiling.extract_windows(y_tiling.extract_windows(projected[:, :, :, 1:], 1), 2)
        keys, values = windows.permute(3, 0, 1, 2, 4, 6, 7, 5).flatten(5, 6).flatten(2, 4)

        # Positions and the neighbourhood mask are extra channels, so that a fused kernel needs no mask. A key
        # one-hot encodes its row and column in the window, and a query has a logit for each.
        row_queries, column_queries = queries.chunk(2, dim=-1)
        row_embeddings = y_tiling.expand_embeddings(self.rows)
        row_logits = torch.einsum("nyxhijd,hiad->nyxhija", row_queries, row_embeddings)
        column_embeddings = x_tiling.expand_embeddings(self.columns)
        column_logits = torch.einsum("nyxhijd,hjbd->nyxhijb", column_queries, column_embeddings)
        row_logits = row_logits + y_tiling.logit_mask[:, None, None, :, None].to(keys.dtype)
        column_logits = column_logits + x_tiling.logit_mask[:, None, None].to(keys.dtype)
        height, width = y_tiling.window_size, x_tiling.window_size
        rows, columns = (torch.eye(size, dtype=keys.dtype, device=x.device) for size in (height, width))
        position_one_hot = torch.cat([rows.repeat_interleave(width, dim=0), columns.repeat(height, 1)], 1)
        attended = F.scaled_dot_product_attention(
            _concatenate_padded(queries, row_logits, column_logits).flatten(4, 5).flatten(1, 3),
            _concatenate_padded(keys, position_one_hot.expand(*keys.shape[:2], -1, -1)),
            values.contiguous(),
            scale=values.shape[-1] ** -0.5,
        )
        return _merge_tiles(attended.reshape(queries.shape))[:, :, : y_tiling.size, : x_tiling.size]


class _Tiling:
    """One axis of a feature map split into tiles, each with a window that covers its pixels' neighbours."""

    def __init__(self, size: int, kernel_size: int, device: torch.device) -> None:
        radius = kernel_size // 2
        self.size = size
        self.tile_size, self.margin = (size, 0) if size <= 2 * kernel_size else (kernel_size, radius)
        self.window_size, self.padding = self.tile_size + 2 * self.margin, -size % self.tile_size
        keys = torch.arange(-self.margin, self.tile_size + self.margin, device=device)
        offsets = keys - torch.arange(self.tile_size, device=device)[:, None]
        self._one_hot = offsets[..., None] == torch.arange(-radius, radius + 1, device=device)
        key_indices = torch.arange(0, size, self.tile_size, device=device)[:, None, None] + keys
        is_masked = (offsets.abs() > radius) | (key_indices < 0) | (key_indices >= size)
        self.logit_mask = _MASKED_LOGIT * is_masked  # (tiles, tile pixels, window pixels)

    def expand_embeddings(self, embeddings: Tensor) -> Tensor:
        """Map (heads, offsets, channels) to (heads, tile pixels, window pixels, channels)."""
        return self._one_hot.to(embeddings.dtype) @ embeddings[:, None]

    def split_tiles(self, values: Tensor, axis: int) -> Tensor:
        return self._pad_axis(values, axis, 0).unflatten(axis, (-1, self.tile_size))

    def extract_windows(self, values: Tensor, axis: int) -> Tensor:
        """In the result, `axis` indexes the tiles, and a new last axis indexes their windows' pixels."""
        if not self.margin:  # a view, whose backward pass is free
            return values.unsqueeze(-1).transpose(axis, -1)
        return self._pad_axis(values, axis, self.margin).unfold(axis, self.window_size, self.tile_size)

    def _pad_axis(self, values: Tensor, axis: int, margin: int) -> Tensor:
        padding = [0, 0] * (values.ndim - 1 - axis) + [margin, margin + self.padding]
        return F.pad(values, padding) if any(padding) else values


class StemAttention(nn.Module):
    """Attention within each 4 × 4 patch. Value matrices are mixed by position, to detect edges."""

    def __init__(self, width: int, head_count: int, recompute: bool = False) -> None:
        super().__init__()
        self.head_count, self.recompute = head_count, recompute
        self.queries, self.keys = (nn.Parameter(torch.randn(width, 3) / 3**0.5) for _ in range(2))
        self.values = nn.Parameter(torch.randn(_MIXTURE_COUNT, width, 3) / 3**0.5)
        self.rows, self.columns = (nn.Parameter(torch.randn(_PATCH_SIZE, width)) for _ in range(2))
        self.mixtures = nn.Parameter(torch.randn(_MIXTURE_COUNT, width) / width**0.5)

    def forward(self, images: Tensor) -> Tensor:
        return _call_with_checkpointing(self._attend, images, self.recompute)

    def _attend(self, images: Tensor) -> Tensor:
        patches = images.unfold(2, _PATCH_SIZE, _PATCH_SIZE).unfold(3, _PATCH_SIZE, _PATCH_SIZE)
        patches = patches.permute(0, 2, 3, 4, 5, 1)
        pixels = patches.reshape(len(images), -1, _PATCH_SIZE**2, 3)
        embeddings = (self.rows[:, None] + self.columns).flatten(0, 1)
        mixture_weights = F.linear(embeddings, self.mixtures).softmax(1)
        matrices = torch.einsum("pm,mwc->pwc", mixture_weights, self.values)
        values = torch.einsum("ntpc,pwc->ntpw", pixels, matrices).unflatten(3, (self.head_count, -1))
        # A pixel has three channels, so a head's queries and keys reduce to one 3 × 3 matrix.
        queries, keys = (weight.unflatten(0, (self.head_count, -1)) for weight in (self.queries, self.keys))
        bilinear_forms = (keys.mT @ queries).flatten(0, 1) * keys.shape[1] ** -0.5
        logits = F.linear(pixels, bilinear_forms).view(*pixels.shape[:2], -1, 3) @ pixels.mT
        weights = logits.unflatten(2, (-1, self.head_count)).transpose(2, 3).softmax(-1)
        attended = weights @ values.transpose(2, 3)
        tiles = attended.reshape(*patches.shape[:3], self.head_count, _PATCH_SIZE, _PATCH_SIZE, -1)
        return _merge_tiles(tiles)


def _call_with_checkpointing(attend: Callable[[Tensor], Tensor], x: Tensor, recompute: bool) -> Tensor:
    if recompute and torch.is_grad_enabled():
        return checkpoint(attend, x, use_reentrant=False, preserve_rng_state=False)
    return attend(x)


def _concatenate_padded(*parts: Tensor) -> Tensor:
    """Concatenate channels, and pad with zeros to the multiple of 8 that fused GPU attention requires."""
    padding = -sum(part.shape[-1] for part in parts) % 8
    return torch.cat([*parts, parts[0].new_zeros(*parts[0].shape[:-1], padding)], dim=-1)


def _merge_tiles(tiles: Tensor) -> Tensor:
    """Reshape (images, tile rows, tile columns, heads, rows, columns, channels) to a channels-last map."""
    return tiles.permute(0, 1, 4, 2, 5, 3, 6).flatten(5).flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)
