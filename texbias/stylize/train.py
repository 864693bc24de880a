"""Training a decoder on a fixed VGG (Huang & Belongie 2017, section 6.2)."""

import time
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.functional import l1_loss, mse_loss
from tqdm import tqdm

from texbias.data.sources.decode import decode_image
from texbias.data.sources.layouts import open_source
from texbias.data.sources.source import DatasetSource
from texbias.errors import InputError
from texbias.io.digests import compute_file_digest, compute_file_digests, compute_fingerprint
from texbias.io.files import stage_atomic_write
from texbias.io.output import require_same_settings
from texbias.io.threads import map_threaded, prefetch_map
from texbias.stylize import weights
from texbias.stylize.networks import (
    apply_adain,
    build_mirrored_decoder,
    compute_channel_statistics,
    extract_style_features,
    truncate_encoder,
)
from texbias.stylize.settings import DEFAULT_ENCODER, DecoderTrainingConfig
from texbias.stylize.styles import clamp_shorter_side, list_style_files
from texbias.stylize.weights import AdainNetworks

_CHECKPOINT_SECONDS = 60
_MAX_CONTENT_IMAGES = 100_000  # all are hashed at each start


def train_decoder(
    source: str | Path,
    styles: str | Path,
    output: str | Path,
    encoder: str | Path = DEFAULT_ENCODER,
    training: DecoderTrainingConfig | None = None,
) -> None:
    """Train a decoder, and save it with its encoder. Repeating an interrupted call resumes it."""
    source, styles, output, encoder = (Path(path).expanduser() for path in (source, styles, output, encoder))
    training = training or DecoderTrainingConfig()
    sampler = _CropSampler(open_source(source), list_style_files(styles), training)
    is_library_name = ":" in str(encoder) and not encoder.exists()
    vgg = None if is_library_name else weights.load_published_encoder(encoder)
    settings = asdict(training) | {
        "encoder": str(encoder) if is_library_name else compute_file_digest(encoder),
        "images": sampler.fingerprint,
    }
    if output.exists():
        checkpoint = _read_resumable_checkpoint(output, settings)
        if "optimiser" in checkpoint:
            networks = weights.restore_adain_networks(checkpoint, output)
            _run_training_loop(networks, sampler, training, checkpoint, output)
        return
    sampler.validate_images()
    vgg = truncate_encoder(vgg or weights.load_pretrained_encoder(str(encoder)), training.layer)
    if is_library_name:
        weights.normalise_activations(vgg, sampler.sample_calibration_images())
    with torch.random.fork_rng(devices=[]):
        torch.random.default_generator.manual_seed(training.seed)
        networks = AdainNetworks(vgg, build_mirrored_decoder(vgg, training.width), training.size)
    _run_training_loop(networks, sampler, training, {"settings": settings, "step": 0}, output)


def _read_resumable_checkpoint(output: Path, settings: dict[str, Any]) -> dict[str, Any]:
    try:
        checkpoint = weights.read_weights_file(output)
    except InputError:
        checkpoint = {}
    if "texbias_decoder" not in checkpoint:
        raise InputError(f"{output} already exists, and train-decoder did not write it. Choose another file.")
    require_same_settings(output, checkpoint["settings"], settings)
    return checkpoint


class _CropSampler:
    """A batch depends only on the seed and the step, so that training can resume."""

    def __init__(
        self, source: DatasetSource, style_files: list[str], training: DecoderTrainingConfig
    ) -> None:
        self._source, self._style_files, self._training = source, style_files, training
        image_ids = source.list_images("train", list(source.object_class_map)).image_ids
        image_ids = image_ids[:: len(image_ids) // _MAX_CONTENT_IMAGES + 1]
        self._image_ids = image_ids.tolist()
        self._read_style_image = lru_cache(256)(
            lambda file: clamp_shorter_side(decode_image(file), training.size, training.crop)
        )
        self.fingerprint = compute_fingerprint(
            source.get_digests("train", image_ids), compute_file_digests(style_files, None)
        )

    def validate_images(self) -> None:
        """Decode every image. Repairing one later would change the settings and invalidate checkpoints."""
        list(map_threaded(lambda file: decode_image(file).shape, self._style_files))
        list(map_threaded(lambda image_id: self._source.read_image("train", image_id).shape, self._image_ids))

    def sample_calibration_images(self) -> torch.Tensor:
        return self._sample_crops(np.random.default_rng(self._training.seed), 32, 32)

    def sample_batch(self, step: int) -> torch.Tensor:
        generator, count = np.random.default_rng([self._training.seed, step]), self._training.batch_size
        if step < self._training.reconstruction_steps:
            # Photos vary little on the green-magenta axis. Permuting channels trains that axis too.
            images = self._sample_crops(generator, count - count // 4, count // 4)
            return torch.stack([image[generator.permutation(3)] for image in images])
        # The remaining styles are content images, since cue-conflict stimuli use photos as styles.
        return self._sample_crops(generator, count, (count + 1) // 2)

    def _sample_crops(
        self, generator: np.random.Generator, content_count: int, style_count: int
    ) -> torch.Tensor:
        size, crop = self._training.size, self._training.crop
        image_ids = [self._image_ids[i] for i in generator.integers(len(self._image_ids), size=content_count)]
        files = [self._style_files[i] for i in generator.integers(len(self._style_files), size=style_count)]
        images = [
            *(clamp_shorter_side(self._source.read_image("train", i), size, crop) for i in image_ids),
            *map(self._read_style_image, files),
        ]
        corners = [generator.integers(np.array(image.shape[:2]) - crop + 1) for image in images]
        crops = [image[y : y + crop, x : x + crop] for image, (y, x) in zip(images, corners, strict=True)]
        return torch.from_numpy(np.stack(crops)).permute(0, 3, 1, 2) / 255


def compute_adain_loss(
    networks: AdainNetworks, images: torch.Tensor, training: DecoderTrainingConfig
) -> torch.Tensor:
    """Equations 11 to 13. The batch's first images are the contents, and its last their styles."""
    contents, styles = slice(training.batch_size), slice(-training.batch_size, None)
    features = extract_style_features(networks.encoder, images)
    style_statistics = [compute_channel_statistics(feature_map[styles]) for feature_map in features]
    content_features = features[-1][contents]
    target = apply_adain(content_features, compute_channel_statistics(content_features), style_statistics[-1])
    pixels = networks.decoder(target)
    output_features = extract_style_features(networks.encoder, pixels)
    # Twice the mean over both statistics equals the sum of their two losses.
    style_loss = sum(
        2 * mse_loss(compute_channel_statistics(feature_map), target_statistics)
        for feature_map, target_statistics in zip(output_features, style_statistics, strict=True)
    )
    # Not in the paper: the content in the style's colours, which preserves shapes in a short training.
    pixel_statistics = [compute_channel_statistics(images[part]) for part in (contents, styles)]
    recoloured = apply_adain(images[contents], pixel_statistics[0], pixel_statistics[1])
    return (
        mse_loss(output_features[-1], target)
        + training.style_weight * style_loss
        + training.pixel_weight * l1_loss(pixels, recoloured)
    )


def _run_training_loop(
    networks: AdainNetworks,
    sampler: _CropSampler,
    training: DecoderTrainingConfig,
    checkpoint: dict[str, Any],
    output: Path,
) -> None:
    device = networks.move_to_device()
    optimiser = torch.optim.Adam(networks.decoder.parameters(), betas=(0.9, 0.99), fused=True)
    if "optimiser" in checkpoint:
        optimiser.load_state_dict(checkpoint["optimiser"])

    def save_checkpoint(**progress: object) -> None:
        if not all(parameter.isfinite().all() for parameter in networks.decoder.parameters()):
            raise InputError(f"Training diverged. Remove {output}, and try a lower --lr.")
        content = networks.to_checkpoint() | {"settings": checkpoint["settings"]} | progress
        with stage_atomic_write(output) as temporary_path:
            torch.save(content, temporary_path)

    step_count, last_save_time = training.reconstruction_steps + training.steps, -np.inf
    steps = range(checkpoint["step"], step_count)
    batches = prefetch_map(sampler.sample_batch, steps)
    batches = tqdm(batches, initial=steps.start, total=step_count, unit="step", disable=None)
    for step, batch in zip(steps, batches, strict=True):
        if time.monotonic() - last_save_time >= _CHECKPOINT_SECONDS:
            save_checkpoint(step=step, optimiser=optimiser.state_dict())
            last_save_time = time.monotonic()
        images = batch.to(device, memory_format=torch.channels_last)
        # From random weights, AdaIN's loss plateaus with grey streaks. Reconstruction avoids that.
        if step < training.reconstruction_steps:
            loss = l1_loss(networks.decoder(networks.encoder(images)), images)
        else:
            loss = compute_adain_loss(networks, images, training)
        optimiser.param_groups[0]["lr"] = training.lr * min((step + 1) / 50, 1 - step / step_count)
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(networks.decoder.parameters(), 1.0)
        optimiser.step()
    save_checkpoint()
