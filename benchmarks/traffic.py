"""The bytes that a ResNet's step moves, counted without a GPU. The peer has only `stem` and `norm`."""

from collections.abc import Collection

from benchmarks.launches import trace_kernel_launches
from benchmarks.rows import BenchmarkRow, make_row

_BATCH_SIZE = 256
_BASE_CANDIDATES = ["stem", "norm"]
# Each row adds one of these to the candidates of the row before it.
_EXTRA_CANDIDATES = ["update", "pool", "widen", "shortcut", "prologue", "narrow", "narrow256"]


def run_benchmark() -> list[BenchmarkRow]:
    rows = []
    for arch, resolution in (("resnet50", 224), ("resnet50", 64), ("resnet18", 64), ("resnet18", 32)):
        candidates = list(_BASE_CANDIDATES)
        baseline = _count_traffic(arch, resolution, candidates)
        # `widen` and the later fusions apply only to large outputs.
        for added in _EXTRA_CANDIDATES if resolution == 224 else _EXTRA_CANDIDATES[:2]:
            candidates.append(added)
            traffic = _count_traffic(arch, resolution, candidates)
            name = f"{arch} {resolution} px, adding {added}"
            rows += [make_row(name, unit, traffic[unit], baseline[unit]) for unit in traffic]
    return rows


def _count_traffic(arch: str, resolution: int, candidates: Collection[str]) -> dict[str, float]:
    launches = trace_kernel_launches(arch, resolution, _BATCH_SIZE, candidates)
    byte_count = sum(launch.byte_count for launch in launches)
    repeated_byte_count = sum(launch.repeated_byte_count for launch in launches)
    return {
        "MB an image": byte_count / _BATCH_SIZE / 1e6,
        "MB an image with repeated loads": (byte_count + repeated_byte_count) / _BATCH_SIZE / 1e6,
        "launches": len(launches),
    }
