"""BigBiGAN's generator, joint discriminator and encoder's MLP (Donahue & Simonyan 2019)."""

from collections.abc import Callable
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from texbias.errors import InputError

# For each image side: the channels at each resolution from that side down to 4 px, then the width and block
# count of the discriminator's MLPs. Those for 128 px are meant to be the paper's, and follow BigGAN.
_DIMENSIONS_BY_SIDE = {
    16: ((8, 16, 32), 64, 1),
    32: ((8, 8, 16, 32), 64, 1),
    64: ((32, 64, 128, 256, 512), 512, 4),
    128: ((96, 192, 384, 768, 1536, 1536), 2048, 4),
}
IMAGE_SIZES = tuple(_DIMENSIONS_BY_SIDE)
_ATTENTION_SIDE = 64


class Generator(nn.Module):
    """Maps (n, latent) to (n, 3, side, side) in -1..1. Each block gets its own chunk of the latent."""

    def __init__(self, latent: int, side: int) -> None:
        super().__init__()
        widths = _get_dimensions(side)[0][::-1]
        if latent < len(widths):
            raise InputError(f"BigBiGAN at {side} px needs a latent of at least {len(widths)}, not {latent}.")
        self.latent_chunk_sizes = [len(range(first, latent, len(widths))) for first in range(len(widths))]
        self.start = SpectralLayer(self.latent_chunk_sizes[0], 4 * 4 * widths[0])
        block_sizes = zip(pairwise(widths), self.latent_chunk_sizes[1:], strict=True)
        self.blocks = nn.ModuleList(
            _UpsamplingBlock(channels, width, chunk_size, has_attention=8 << index == _ATTENTION_SIDE)
            for index, ((channels, width), chunk_size) in enumerate(block_sizes)
        )
        self.finish = nn.Sequential(
            nn.BatchNorm2d(widths[-1]), nn.ReLU(inplace=True), SpectralLayer(widths[-1], 3, 3), nn.Tanh()
        )

    def forward(self, latents: Tensor) -> Tensor:
        first_chunk, *chunks = latents.split(self.latent_chunk_sizes, dim=1)
        x = self.start(first_chunk).unflatten(1, (4, 4, -1)).permute(0, 3, 1, 2)
        for block, chunk in zip(self.blocks, chunks, strict=True):
            x = block(x, chunk)
        return self.finish(x)


class Discriminator(nn.Module):
    """Returns (n, 3) scores: of the image, of the latent, and of the pair. Images are in -1..1."""

    def __init__(self, latent: int, side: int) -> None:
        super().__init__()
        widths, hidden_width, depth = _get_dimensions(side)
        blocks: list[nn.Module] = []
        for index, (channels, width) in enumerate(pairwise((3, *widths))):
            downsample = index < len(widths) - 1
            blocks.append(_DownsamplingBlock(channels, width, is_first=index == 0, downsample=downsample))
            if side >> (index + 1) == _ATTENTION_SIDE:
                blocks.append(_SelfAttention(width))
        self.images = nn.Sequential(*blocks, nn.ReLU())  # the paper's F, H and J
        self.latents = _ResidualMLP(SpectralLayer(latent, hidden_width), hidden_width, depth)
        self.pairs = _ResidualMLP(SpectralLayer(widths[-1] + hidden_width, hidden_width), hidden_width, depth)
        feature_widths = widths[-1], hidden_width, hidden_width
        self.scores = nn.ModuleList(SpectralLayer(width, 1) for width in feature_widths)

    def forward(self, images: Tensor, latents: Tensor) -> Tensor:
        features = [self.images(images).sum((2, 3)), self.latents(latents)]
        features.append(self.pairs(torch.cat(features, dim=1)))
        scores = [layer(feature) for layer, feature in zip(self.scores, features, strict=True)]
        return torch.cat(scores, dim=1)


class EncoderMLP(nn.Module):
    """Maps (n, `get_input_width(side)`) backbone outputs to a Gaussian, and returns (n, latent) samples."""

    def __init__(self, latent: int, side: int) -> None:
        super().__init__()
        width = self.get_input_width(side)
        self.hidden = _ResidualMLP(nn.Identity(), width, block_count=2, linear=nn.Linear)
        self.gaussian = nn.Linear(width, 2 * latent)

    @staticmethod
    def get_input_width(side: int) -> int:
        return 2 * _get_dimensions(side)[1]

    def forward(self, x: Tensor) -> Tensor:
        mean, raw_std = self.gaussian(self.hidden(x)).float().chunk(2, dim=1)
        return mean + F.softplus(raw_std) * torch.randn_like(mean)


class SpectralLayer(nn.Module):
    """A linear layer, or with `kernel_size` a convolution, with spectral normalisation.

    Each call in training mode runs one power iteration. torch's implementation would run it in bfloat16
    under autocast.
    """

    left: Tensor

    def __init__(self, channels: int, width: int, kernel_size: int = 0) -> None:
        super().__init__()
        shape = (width, channels, kernel_size, kernel_size) if kernel_size else (width, channels)
        self.weight = nn.Parameter(nn.init.orthogonal_(torch.empty(shape)))
        self.bias = nn.Parameter(torch.zeros(width))
        self.register_buffer("left", F.normalize(torch.randn(width), dim=0))

    def forward(self, x: Tensor) -> Tensor:
        # Autocast leaves elementwise products and sums in float32. `matrix` views a channels-last filter.
        matrix = self.weight.movedim(1, -1).flatten(1)
        with torch.no_grad():
            right = F.normalize((self.left[:, None] * matrix).sum(0), dim=0)
        projection = (matrix * right).sum(1)
        singular_value = projection.norm()
        if self.training:
            self.left.copy_((projection / singular_value).detach())
        if self.weight.ndim == 2:
            return F.linear(x, self.weight / singular_value, self.bias)
        return F.conv2d(x, self.weight / singular_value, self.bias, padding=self.weight.shape[-1] // 2)


class _ConditionalNorm(nn.Module):
    """Batch norm whose gain and shift are computed from the latent, followed by ReLU."""

    def __init__(self, width: int, chunk_size: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(width, affine=False)
        self.gain, self.shift = SpectralLayer(chunk_size, width), SpectralLayer(chunk_size, width)

    def forward(self, x: Tensor, chunk: Tensor) -> Tensor:
        gain, shift = (layer(chunk)[:, :, None, None] for layer in (self.gain, self.shift))
        return (self.norm(x) * (1 + gain)).add_(shift).relu_()


class _UpsamplingBlock(nn.Module):
    def __init__(self, channels: int, width: int, chunk_size: int, has_attention: bool) -> None:
        super().__init__()
        self.norm1, self.conv1 = _ConditionalNorm(channels, chunk_size), SpectralLayer(channels, width, 3)
        self.norm2, self.conv2 = _ConditionalNorm(width, chunk_size), SpectralLayer(width, width, 3)
        self.shortcut = SpectralLayer(channels, width, 1)
        self.attention = _SelfAttention(width) if has_attention else nn.Identity()

    def forward(self, x: Tensor, chunk: Tensor) -> Tensor:
        hidden = self.conv1(F.interpolate(self.norm1(x, chunk), scale_factor=2))
        hidden = self.conv2(self.norm2(hidden, chunk))
        return self.attention(hidden + F.interpolate(self.shortcut(x), scale_factor=2))


class _DownsamplingBlock(nn.Module):
    def __init__(self, channels: int, width: int, is_first: bool, downsample: bool) -> None:
        super().__init__()
        pool = nn.AvgPool2d(2) if downsample else nn.Identity()
        self.branch = nn.Sequential(
            nn.Identity() if is_first else nn.ReLU(),
            SpectralLayer(channels, width, 3),
            nn.ReLU(inplace=True),
            SpectralLayer(width, width, 3),
            pool,
        )
        resizes = downsample or channels != width
        self.shortcut = nn.Sequential(pool, SpectralLayer(channels, width, 1)) if resizes else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x) + self.shortcut(x)


class _SelfAttention(nn.Module):
    """Every pixel attends to a pooled copy of the whole map. The block starts as the identity."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.queries, self.keys = SpectralLayer(width, width // 8, 1), SpectralLayer(width, width // 8, 1)
        self.values, self.out = SpectralLayer(width, width // 2, 1), SpectralLayer(width // 2, width, 1)
        self.gain = nn.Parameter(torch.zeros(1))

    def forward(self, x: Tensor) -> Tensor:
        projections = self.queries(x), F.max_pool2d(self.keys(x), 2), F.max_pool2d(self.values(x), 2)
        # Pad the channels to a multiple of 8. Otherwise a GPU would store the whole attention matrix.
        queries, keys, values = (
            F.pad(projection.flatten(2).mT[:, None], (0, -projection.shape[1] % 8)).contiguous()
            for projection in projections
        )
        attended = F.scaled_dot_product_attention(queries, keys, values, scale=1)
        return x + self.gain.to(x.dtype) * self.out(attended[:, 0].mT.unflatten(2, x.shape[2:]))


class _ResidualMLP(nn.Module):
    """`start`, and then residual blocks of two layers."""

    def __init__(
        self,
        start: nn.Module,
        width: int,
        block_count: int,
        linear: Callable[[int, int], nn.Module] = SpectralLayer,
    ) -> None:
        super().__init__()
        self.start = start
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.ReLU(), linear(width, width), nn.ReLU(), linear(width, width))
            for _ in range(block_count)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.start(x)
        for block in self.blocks:
            x = x + block(x)
        return x.relu()


def _get_dimensions(side: int) -> tuple[tuple[int, ...], int, int]:
    if side not in _DIMENSIONS_BY_SIDE:
        sides = ", ".join(map(str, IMAGE_SIZES))
        raise InputError(f"BigBiGAN generates images of {sides} px, not of {side}.")
    return _DIMENSIONS_BY_SIDE[side]
