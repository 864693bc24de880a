"""The built-in architectures, and the photometric operations against torchvision's, on one CPU thread."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torchvision.transforms import v2

from benchmarks.rows import BenchmarkRow, make_row
from texbias.data.photometric import distort, sample_distortion_draws
from texbias.models.build import BUILTIN_ARCHITECTURES, build_model
from texbias.models.footprint import measure_footprint
from texbias.training.runtime.backend import Backend


def run_benchmark() -> list[BenchmarkRow]:
    torch.set_num_threads(1)
    Backend(torch.device("cpu"))  # configures the allocator as in training
    rows = [*_benchmark_distortions(64, 32), *_benchmark_distortions(256, 224)]
    for arch in (*BUILTIN_ARCHITECTURES, "resnet50"):
        rows += _benchmark_network(arch, *((32, 32, 10) if arch.startswith("small_") else (2, 224, 1000)))
    return rows


def _benchmark_distortions(count: int, resolution: int) -> list[BenchmarkRow]:
    images = torch.rand(count, 3, resolution, resolution)
    draws = torch.from_numpy(sample_distortion_draws(count, 0, 0))
    batch = images.contiguous(memory_format=torch.channels_last)
    jitter = v2.RandomApply([v2.ColorJitter(0.8, 0.8, 0.8, 0.2)], 0.8)
    peers = {
        "colour": v2.Compose([jitter, v2.RandomGrayscale(0.2)]),
        "blur": v2.GaussianBlur(resolution // 20 * 2 + 1),
        "noise": v2.GaussianNoise(),
        "grey": v2.Grayscale(3),
    }

    def compare_with_peer(name: str) -> BenchmarkRow:
        probabilities: dict[str, Any] = {other: float(other == name) for other in peers}
        milliseconds = _time_call(partial(distort, batch, draws, 0, 0, colour_kind="simclr", **probabilities))
        peer_milliseconds = _time_call(lambda: torch.stack([peers[name](image) for image in images]))
        label = f"{name}, {count} images of {resolution} px"
        return make_row(label, "CPU ms", milliseconds, peer_milliseconds)

    return [compare_with_peer(name) for name in peers]


def _benchmark_network(arch: str, count: int, resolution: int, output_count: int) -> list[BenchmarkRow]:
    model = build_model(arch, output_count, resolution).to(memory_format=torch.channels_last)
    images = torch.randn(count, resolution, resolution, 3).permute(0, 3, 1, 2)
    milliseconds = _time_call(lambda: model(images).sum().backward())
    activation_bytes = measure_footprint(arch, output_count, resolution, count).activation_bytes
    return [
        make_row(f"{arch}, forward and backward at {resolution} px", "CPU ms an image", milliseconds / count),
        make_row(f"{arch}, kept for the backward pass", "MB an image", activation_bytes / 1e6),
    ]


def _time_call(function: Callable[[], object]) -> float:
    """Return the mean CPU milliseconds of a call, over half a second of calls after one warm-up call."""
    function()
    call_count, start_time = 0, time.process_time()
    while (elapsed := time.process_time() - start_time) < 0.5:
        function()
        call_count += 1
    return 1000 * elapsed / call_count
