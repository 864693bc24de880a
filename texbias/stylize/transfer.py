"""AdaIN on batches of images, which may differ in size."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from texbias.data.sources.decode import MAX_SIDE
from texbias.io.digests import compute_file_digest, format_digest
from texbias.stylize.networks import apply_adain, compute_channel_statistics, get_block_channels
from texbias.stylize.settings import validate_ranges
from texbias.stylize.styles import clamp_shorter_side, resize_image
from texbias.stylize.weights import load_adain_networks

ImageShape = tuple[int, int]

# Sides are padded to a multiple of this, so that photos fall into few groups that can share a batch.
_PADDING_MULTIPLE = 16

# The feature map's side at the default working size. On CIFAR, 8 loses shapes and 32 loses brush strokes.
_DEFAULT_FEATURE_MAP_SIDE = 16

# A CPU is fastest while a batch fits its cache.
_BATCH_PIXELS = {"cpu": 2**15, "cuda": 2**21}


class Stylizer:
    """Applies an AdaIN encoder and decoder, on the GPU if there is one."""

    def __init__(
        self,
        decoder: str | Path | None,
        encoder: str | Path | None = None,
        alpha: float = 1.0,
        size: int | None = None,
        batch_size: int | None = None,
    ) -> None:
        validate_ranges(alpha=(alpha, 0, 1), size=(size, 16, 2048), batch_size=(batch_size, 1, 65_535))
        files = [Path(file).expanduser() if file else None for file in (decoder, encoder)]
        self.weights = load_adain_networks(*files)
        self._device, self._alpha, self._batch_size = self.weights.move_to_device(), alpha, batch_size
        self._stride = 2 ** (len(get_block_channels(self.weights.encoder)) - 1)
        self._size = size or _DEFAULT_FEATURE_MAP_SIDE * self._stride
        digests = [format_digest(compute_file_digest(file)) if file else None for file in files]
        self.settings = {"decoder": digests[0], "encoder": digests[1], "alpha": alpha, "size": self._size}

    def get_working_shape(self, shape: Sequence[int]) -> ImageShape:
        """An image with a smaller area than a square of the working size is upscaled to that area."""
        scale = max(1, self._size / math.sqrt(shape[0] * shape[1]))
        return round(scale * shape[0]), round(scale * shape[1])

    def _get_padded_shape(self, shape: Sequence[int]) -> ImageShape:
        height, width = self.get_working_shape(shape)
        return height + -height % _PADDING_MULTIPLE, width + -width % _PADDING_MULTIPLE

    def _get_batch_size(self, padded_shape: Sequence[int]) -> int:
        pixel_count = padded_shape[0] * padded_shape[1]
        return self._batch_size or max(1, _BATCH_PIXELS[self._device.type] // pixel_count)

    def group_into_batches(self, shapes: Sequence[ImageShape]) -> list[list[int]]:
        """Return the indices of `shapes`, grouped into batches for `apply_styles`."""
        groups = defaultdict(list)
        for index, shape in enumerate(shapes):
            groups[self._get_padded_shape(shape)].append(index)
        return [
            indices[start : start + self._get_batch_size(padded_shape)]
            for padded_shape, indices in groups.items()
            for start in range(0, len(indices), self._get_batch_size(padded_shape))
        ]

    def prepare_image(self, image: np.ndarray) -> np.ndarray:
        """Upscale and pad to a shape that depends only on `image`, so that batching changes no result."""
        height, width = self.get_working_shape(image.shape)
        padded_shape = self._get_padded_shape(image.shape)
        padding = ((0, padded_shape[0] - height), (0, padded_shape[1] - width), (0, 0))
        return np.pad(resize_image(image, height, width), padding, "reflect")

    def _encode(self, images: np.ndarray) -> torch.Tensor:
        return self.weights.encoder(torch.tensor(images, device=self._device).permute(0, 3, 1, 2) / 255)

    @torch.inference_mode()
    def encode_style(self, image: np.ndarray) -> torch.Tensor:
        """Return the channel statistics of a style image."""
        # Upscale only until there are enough positions for statistics. A blurred style gives grey artifacts.
        resized = clamp_shorter_side(image, MAX_SIDE, max(_PADDING_MULTIPLE, self._size // 2))
        return compute_channel_statistics(self._encode(resized[None]))[0]

    @torch.inference_mode()
    def apply_styles(
        self,
        prepared: np.ndarray,
        shapes: Sequence[ImageShape],
        content_indices: Sequence[int],
        style_statistics: torch.Tensor,
    ) -> Iterator[np.ndarray]:
        """Yield image `content_indices[i]` in style `style_statistics[i]`, at its working size.

        Each image of `prepared` is encoded once.
        """
        features = self._encode(prepared)
        working_shapes = [self.get_working_shape(shape) for shape in shapes]
        mask = torch.zeros(len(features), 1, *features.shape[2:])
        for image_mask, (height, width) in zip(mask, working_shapes, strict=True):
            image_mask[:, : math.ceil(height / self._stride), : math.ceil(width / self._stride)] = 1
        content_statistics = compute_channel_statistics(features, mask.to(self._device))
        batch_size = self._get_batch_size(prepared.shape[1:])
        for start in range(0, len(content_indices), batch_size):
            rows = list(content_indices[start : start + batch_size])
            targets = style_statistics[start : start + batch_size]
            stylized_features = apply_adain(features[rows], content_statistics[rows], targets, self._alpha)
            decoded = self.weights.decoder(stylized_features.contiguous(memory_format=torch.channels_last))
            pixels = decoded.mul_(255).round_().clamp_(0, 255).byte().permute(0, 2, 3, 1).cpu().numpy()
            for row, image in zip(rows, pixels, strict=True):
                yield image[: working_shapes[row][0], : working_shapes[row][1]]
