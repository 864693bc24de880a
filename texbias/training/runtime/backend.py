"""The interface between the training loop and the device. It selects the precision and the kernels."""

import ctypes
import dataclasses
import hashlib
import platform
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, cached_property
from importlib import metadata
from pathlib import Path

import numpy as np
import torch

from texbias.config.components import compute_code_fingerprint
from texbias.config.recipe import Recipe
from texbias.data.loading import augment
from texbias.data.loading.store import BatchLoader, PackedImages, PixelFile
from texbias.data.loading.stream import CompressedLoader, PackStream
from texbias.training.kernels.colour import EAGER_JITTER, JitterSelection, select_jitter
from texbias.training.kernels.jpeg import select_decoder
from texbias.training.kernels.selection import CandidateNames, KernelSelection, KernelSelector, time_call
from texbias.training.runtime.slots import ExecutionSlot, allocate_slots
from texbias.training.runtime.step_builder import StepBuilder, release_memory
from texbias.training.runtime.step_parts import Candidate
from texbias.training.step_config import StepConfig

# GPU memory that slots leave free, for evaluation's crops and activations.
_EVALUATION_BYTES = 8e9

_RECORDED_PACKAGES = (
    "texbias",
    "torch",
    "torchvision",
    "timm",
    "triton",
    "numpy",
    "pillow",
    "ffcv",
    "ray",
    "mlflow",
)


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware computes in bfloat16. Emulating it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


class Backend:
    def __init__(
        self, device: torch.device, plain: bool = False, candidates: Sequence[Candidate] | None = None
    ) -> None:
        """`candidates` defaults to `CANDIDATES` on a GPU, and to none on a CPU, which is deterministic."""
        self.device, self._plain = device, plain
        self.precision = torch.bfloat16 if has_bf16(device) and not plain else torch.float32
        self.unit_normalise = augment.Normaliser(device, (0, 0, 0), (1, 1, 1))  # gives pixels from 0 to 1
        self._uses_gpu_kernels = device.type == "cuda" and not plain
        if candidates is None and self._uses_gpu_kernels:
            from texbias.training.runtime.candidates import CANDIDATES

            candidates = CANDIDATES
        self._candidates = {candidate.name: candidate for candidate in candidates or ()}
        self._verified_names: set[str] = set()
        if device.type == "cuda":
            torch.backends.cudnn.benchmark = not plain
            torch.backends.cudnn.allow_tf32 = False  # or float32 convolutions keep only 10 bits
        if not plain:
            _keep_freed_memory()

    @cached_property
    def _selector(self) -> KernelSelector:
        source = b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].glob("*/*.py"))))
        environment = self.describe_environment() | {"host": "", "source": hashlib.sha256(source).hexdigest()}
        return KernelSelector(environment | {"cudnn": str(torch.backends.cudnn.version())}, self.device)

    def prepare_inputs(
        self,
        images: PackedImages,
        crops: np.ndarray,
        resolution: int,
        normalise: augment.Normaliser,
        precision: torch.dtype | None = None,
    ) -> torch.Tensor:
        """Return the normalised crops of a training step, on the device."""
        if not self._crop_selection.names:
            return normalise(augment.resample_crops(images.to(self.device), crops, resolution))
        from texbias.training.kernels import crop

        cropped = crop.resample_crops(
            images, crops, resolution, normalise.affine, precision or self.precision
        )
        return cropped.permute(0, 3, 1, 2)

    @cached_property
    def _crop_selection(self) -> KernelSelection:
        if not self._uses_gpu_kernels:
            return KernelSelection((), {})
        from texbias.training.kernels import crop

        images = PackedImages.from_arrays(np.zeros((64, 300, 400, 3), np.uint8)).to(self.device)
        crops = augment.sample_training_crops(images.sizes, "random", 224, flip=True, seed=0, step=0)

        def measure_seconds(names: CandidateNames) -> float:
            if not names:
                return time_call(
                    lambda: self.unit_normalise(augment.resample_crops(images, crops, 224)), self.device
                )
            crop.verify_numerics(self.device)
            return time_call(
                lambda: crop.resample_crops(images, crops, 224, self.unit_normalise.affine, self.precision),
                self.device,
            )

        return self._selector.select("crop", {"crop": 0}, measure_seconds)

    def open_loader(self, images: PixelFile | PackStream) -> BatchLoader:
        loader = images.open(self.device)
        if isinstance(loader, CompressedLoader) and self._uses_gpu_kernels:
            select_decoder(loader, self._selector, self.device)
        return loader

    def select_colour_jitter(self, recipe: Recipe) -> JitterSelection:
        is_candidate = self._uses_gpu_kernels and recipe.colour
        return select_jitter(self._selector, recipe, self.device) if is_candidate else EAGER_JITTER

    def build_slots(
        self, step_config: StepConfig, planned_steps: int, max_count: int = 1
    ) -> list[ExecutionSlot]:
        """Build a slot with the fastest verified step, or up to `max_count` if several are faster.

        `planned_steps` is the expected number of steps with `step_config`, over all of the worker's runs.
        """
        builder = StepBuilder(step_config, self.device, self.precision, self._plain)
        if not (planned_steps and self._candidates):
            return [builder.build_slot([])]
        selection = self._select_kernels(step_config, planned_steps)
        candidates, tags = [self._candidates[name] for name in selection.names], self._make_tags(selection)

        def build_slot() -> ExecutionSlot:
            return dataclasses.replace(builder.build_slot(candidates), tags=tags)

        if not (max_count > 1 and "graph" in selection.names):
            return [build_slot()]
        free_bytes = _get_free_memory()
        first_slot = build_slot()
        slot_bytes = 1.2 * (free_bytes - _get_free_memory())
        return allocate_slots(
            first_slot,
            build_slot,
            lambda: _get_free_memory() > slot_bytes + _EVALUATION_BYTES,
            lambda slots: 1 / builder.time_slots(slots),
            max_count,
        )

    def _select_kernels(self, step_config: StepConfig, planned_steps: int) -> KernelSelection:
        builder = StepBuilder(step_config, self.device, self.precision, self._plain)
        _, parts = builder.build_parts()
        min_step_seconds = {
            name: candidate.get_min_seconds(parts) / planned_steps
            for name, candidate in self._candidates.items()
            if candidate.is_applicable(parts)
        }
        del parts, _
        torch.compiler.reset()  # Dynamo stops compiling after eight configurations of one architecture

        def measure_seconds(names: CandidateNames) -> float:
            for name in names:
                if name not in self._verified_names:
                    self._candidates[name].verify(self.device, self.precision)
                    self._verified_names.add(name)
            return builder.benchmark_candidates([self._candidates[name] for name in names])

        fingerprints = list(map(compute_code_fingerprint, step_config.user_components))
        return self._selector.select(f"{step_config} {fingerprints}", min_step_seconds, measure_seconds)

    def _make_tags(self, selection: KernelSelection) -> dict[str, str]:
        dropped = self._crop_selection.rejection_reasons | selection.rejection_reasons
        for name in selection.names:
            replaced = set(self._candidates[name].replaces).intersection(selection.names)
            dropped |= dict.fromkeys(sorted(replaced), f"replaced by {name}")
        names = [name for name in (*self._crop_selection.names, *selection.names) if name not in dropped]
        reasons = "; ".join(f"{name}: {reason}" for name, reason in dropped.items())
        return {"kernels": " ".join(names) or "none"} | ({"kernels_dropped": reasons} if dropped else {})

    def describe_environment(self) -> dict[str, str]:
        return {
            "device": get_device_name(self.device.type),
            "precision": str(self.precision).removeprefix("torch."),
            "fast_path": str(not self._plain).lower(),
            "host": platform.node(),
            **_get_versions(),
        }


def _get_free_memory() -> int:
    release_memory(torch.device("cuda"))
    return torch.cuda.mem_get_info()[0]


def _keep_freed_memory() -> None:
    """Stop glibc from returning freed activations to the OS, which slows a CPU step with page faults."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)


def get_device_name(device_type: str) -> str:
    if device_type == "cuda":
        return torch.cuda.get_device_name()
    return f"CPU ({platform.machine()}, {torch.backends.cpu.get_cpu_capability()})"


@cache
def _get_versions() -> dict[str, str]:
    versions = {"version.python": platform.python_version(), "version.cuda": str(torch.version.cuda)}
    for name in _RECORDED_PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[f"version.{name}"] = metadata.version(name)
    return versions
