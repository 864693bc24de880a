"""Each batch augmentation against torchvision v2's or timm's transform in a DataLoader, in CPU time."""

import resource
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from timm.data import Mixup, rand_augment_transform
from timm.data.random_erasing import RandomErasing
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate
from torchvision.transforms import v2

from benchmarks.rows import BenchmarkRow, make_row
from texbias.config.recipe import Recipe
from texbias.data.loading.augment import IMAGENET_MEAN, IMAGENET_STD, Normaliser
from texbias.data.loading.store import PackedImages
from texbias.training.objectives import Objective
from texbias.training.objectives.supervised import encode_targets
from texbias.training.runtime.backend import Backend
from texbias.training.transforms.curriculum import compute_stage
from texbias.training.transforms.mixing import soften_targets
from texbias.training.transforms.pipeline import BatchTransform

_BATCH_SIZE, _CLASS_COUNT, _ROUND_COUNT = 128, 1000, 3
_PIXELS_PER_ROUND = 13_000_000
_DVD_STEP = 4000  # an age of 30 months, at which all three filters are active

Transform = Callable[[Any], Any]


class Peer(NamedTuple):
    """The transforms of a Pillow image, of its tensor in 0..1, of its normalised tensor and of a batch."""

    on_image: Transform = v2.Identity()
    on_pixels: Transform = v2.Identity()
    on_inputs: Transform = v2.Identity()
    on_batch: Callable[[Tensor, Tensor], Any] = lambda *batch: batch


class _PeerDataset(Dataset[tuple[Tensor, int]]):
    def __init__(self, images: list[Image.Image], peer: Peer, length: int) -> None:
        self._images, self._peer, self._length = images, peer, length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = _apply_transform(self._peer.on_image, self._images[index % len(self._images)])
        pixels = v2.functional.to_dtype(v2.functional.pil_to_tensor(image), torch.float32, scale=True)
        pixels = _apply_transform(self._peer.on_pixels, pixels)
        inputs = v2.functional.normalize(pixels, IMAGENET_MEAN, IMAGENET_STD, inplace=True)
        return _apply_transform(self._peer.on_inputs, inputs), index % _CLASS_COUNT


def _apply_transform(transform: Transform, image: Any) -> Any:
    return image if isinstance(transform, v2.Identity) else transform(image)


def _filter_sobel(pixels: Tensor) -> Tensor:
    kernel = torch.tensor([[1.0, 0, -1], [2, 0, -2], [1, 0, -1]])
    grey = v2.functional.pad(v2.functional.rgb_to_grayscale(pixels), [1], padding_mode="edge")
    gradients = torch.conv2d(grey, torch.stack([kernel, kernel.T])[:, None])
    return (torch.hypot(*gradients) / 4).clamp(max=1).repeat(3, 1, 1)


def _filter_dvd(pixels: Tensor, blur_sigma: float, saturation: float, min_power: float) -> Tensor:
    sigma = blur_sigma * pixels.shape[-1] / 224
    pixels = v2.functional.gaussian_blur(pixels, int(8 * sigma) | 1, sigma)
    spectrum = torch.fft.fft2(v2.functional.adjust_saturation(pixels, saturation))
    power = spectrum.abs() ** 2
    return torch.fft.ifft2(spectrum * (power >= min_power * power.max())).real.clamp(0, 1)


def _list_cases(resolution: int) -> Iterator[tuple[dict[str, Any], Peer]]:
    bilinear = v2.InterpolationMode.BILINEAR
    hyperparameters = {"img_mean": (124, 116, 104), "interpolation": Image.Resampling.BILINEAR}
    turns = [partial(Image.Image.rotate, angle=angle) for angle in (90, 180, 270)]
    stage = compute_stage(Recipe(preset="dvd", steps=40_000), _DVD_STEP)
    sigma = 2 * resolution / 224
    yield {"flip": False}, Peer()
    yield {"augment": "randaugment"}, Peer(rand_augment_transform("rand-m9-mstd0.5-inc1", hyperparameters))
    yield {"augment": "trivialaugment"}, Peer(v2.TrivialAugmentWide(interpolation=bilinear))
    yield {"augment": "augmix"}, Peer(v2.AugMix())
    yield {"rotate": 0.5}, Peer(v2.RandomApply([v2.RandomChoice(turns)]))
    yield {"sobel": 0.5}, Peer(on_pixels=v2.RandomApply([_filter_sobel]))
    yield {"cutout": 0.5}, Peer(on_inputs=v2.RandomErasing(0.5, (0.25, 0.25), (1, 1), inplace=True))
    yield (
        {"erasing": 0.25, "erasing_fill": "noise"},
        Peer(on_inputs=RandomErasing(0.25, mode="pixel", device="cpu")),
    )
    yield {"mixup": 0.8}, Peer(on_batch=Mixup(0.8, 0, label_smoothing=0, num_classes=_CLASS_COUNT))
    yield {"cutmix": 1}, Peer(on_batch=Mixup(0, 1, label_smoothing=0, num_classes=_CLASS_COUNT))
    yield {"blur_schedule": 2}, Peer(on_pixels=v2.GaussianBlur(int(8 * sigma) | 1, sigma))
    yield {"colour_schedule": 0.5}, Peer(v2.ColorJitter(saturation=(0.5, 0.5)))
    yield {"contrast_schedule": 0.5}, Peer(v2.ColorJitter(contrast=(0.5, 0.5)))
    dvd = partial(
        _filter_dvd, blur_sigma=stage.blur_sigma, saturation=stage.saturation, min_power=stage.min_power
    )
    yield {"preset": "dvd", "grey": 0}, Peer(on_pixels=dvd)


def _measure_cpu_seconds(function: Callable[[], object]) -> float:
    def get_cpu_seconds() -> float:
        usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        return sum(usage.ru_utime + usage.ru_stime for usage in usages)

    start_seconds = get_cpu_seconds()
    function()
    return get_cpu_seconds() - start_seconds


def _create_images(resolution: int) -> np.ndarray:
    """Smooth images with some noise. Their content affects only the speed of histograms."""
    generator = torch.Generator().manual_seed(0)
    coarse = torch.rand(_BATCH_SIZE, 3, 8, 8, generator=generator)
    images = 230 * torch.nn.functional.interpolate(coarse, resolution, mode="bilinear")
    images += 25 * torch.rand(images.shape, generator=generator)
    return images.permute(0, 2, 3, 1).byte().contiguous().numpy()


def _compare_with_peer(
    arrays: np.ndarray, fields: dict[str, Any], peer: Peer, backend: Backend, worker_count: int
) -> BenchmarkRow:
    resolution = arrays.shape[1]
    batch_count = _PIXELS_PER_ROUND // (_BATCH_SIZE * max(resolution, 112) ** 2)
    recipe = Recipe(**{"resolution": resolution, "crop": "none", "flip": False, "steps": 40_000} | fields)
    transform = BatchTransform(recipe, Objective(), backend, Normaliser(backend.device))
    packed, images = PackedImages.from_arrays(arrays), list(map(Image.fromarray, arrays))

    def transform_batches(count: int) -> None:
        for step in range(_DVD_STEP, _DVD_STEP + count):
            _, mix = transform.apply(packed, step)
            if recipe.has_soft_targets:
                soften_targets(encode_targets(torch.arange(_BATCH_SIZE), _CLASS_COUNT), 0, mix)

    def load_batches(count: int) -> None:
        loader = DataLoader(
            _PeerDataset(images, peer, count * _BATCH_SIZE),
            _BATCH_SIZE,
            num_workers=worker_count,
            collate_fn=lambda samples: peer.on_batch(*default_collate(samples)),
            multiprocessing_context="fork" if worker_count else None,
        )
        for _ in loader:
            pass

    def measure_microseconds(function: Callable[[int], None]) -> tuple[float, ...]:
        """Return the time of no batch, which is the start-up of the peer's worker, and that of a round."""
        seconds = (_measure_cpu_seconds(partial(function, count)) for count in (0, batch_count))
        return tuple(1e6 * value / (batch_count * _BATCH_SIZE) for value in seconds)

    rounds = [list(map(measure_microseconds, (transform_batches, load_batches))) for _ in range(_ROUND_COUNT)]
    start_up, total = np.min(rounds, axis=0).T
    name = " ".join(f"{field}={value}" for field, value in fields.items())
    return make_row(f"{name}, {resolution} px", "CPU µs an image", *(total - start_up).tolist())


def run_benchmark(only: list[str], resolutions: list[int], workers: int) -> Iterator[BenchmarkRow]:
    """Both sides go from decoded images of the final size to a normalised batch, so no resize is timed."""
    torch.set_num_threads(1)
    backend = Backend(torch.device("cpu"))  # configures the allocator as in training, for the peer too
    for resolution in resolutions:
        arrays = _create_images(resolution)
        for fields, peer in _list_cases(resolution):
            if any(part in str(fields) for part in only):
                yield _compare_with_peer(arrays, fields, peer, backend, workers)
