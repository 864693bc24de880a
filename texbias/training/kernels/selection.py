"""Selection of the optimisations that are correct and fast on this device, with timings cached on disk."""

import hashlib
import json
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from texbias.io.files import stage_atomic_write

# A slowdown under this factor is within the noise of `time_call`.
_TIMING_TOLERANCE = 1.01

_ROUND_SECONDS, _ROUND_COUNT = 0.1, 3

_TOO_FEW_STEPS = "not tried, too few planned steps to amortise its start-up time"

type CandidateNames = tuple[str, ...]

# Builds the work with the named candidates, compares it with plain torch, and returns its seconds per call.
type BenchmarkFunction = Callable[[CandidateNames], float]


class MismatchError(Exception):
    """A candidate's result differs from plain torch's."""


@dataclass(frozen=True)
class KernelSelection:
    names: CandidateNames
    rejection_reasons: dict[str, str]  # the reason for each candidate that was rejected


class KernelSelector:
    """One per worker. `environment` identifies the device and the library versions."""

    def __init__(self, environment: dict[str, str], device: torch.device) -> None:
        self._environment, self._device = environment, device
        cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        self._cache_directory = cache_home / "texbias" / "kernels"
        # What this worker measured itself: seconds per call, or the reason for a failure.
        self._measured: dict[Path, float | str] = {}

    def select(
        self, shape: str, candidates: Mapping[str, float], measure: BenchmarkFunction
    ) -> KernelSelection:
        """Add each candidate in turn, unless it raises, disagrees with plain torch or is slower.

        `candidates` maps each name to the baseline seconds per call below which it is skipped.
        The cache avoids timing the alternatives again. Every worker verifies the selected combination.
        """
        while True:
            selection = self._select_greedily(shape, candidates, measure)
            if not selection.names or self._get_cache_path(shape, selection.names) in self._measured:
                return selection
            self._measure_and_cache(shape, selection.names, measure)

    def _select_greedily(
        self, shape: str, candidates: Mapping[str, float], measure: BenchmarkFunction
    ) -> KernelSelection:
        def get_outcome(names: CandidateNames) -> float | str:
            path = self._get_cache_path(shape, names)
            # A cached time takes precedence, so that all workers of a machine select the same kernels.
            measured, cached = self._measured.get(path), _read_outcome(path)
            if isinstance(measured, str) or (measured and not isinstance(cached, float)):
                return measured
            return cached or self._measure_and_cache(shape, names, measure)

        selected, rejection_reasons = tuple[str, ...](), {}
        best_seconds = float(get_outcome(())) if candidates else 0
        for name, min_seconds in candidates.items():
            outcome = get_outcome((*selected, name)) if best_seconds >= min_seconds else _TOO_FEW_STEPS
            if isinstance(outcome, str):
                rejection_reasons[name] = outcome
            elif outcome > _TIMING_TOLERANCE * best_seconds:
                timings = f"{1000 * outcome:,.2f} ms against {1000 * best_seconds:,.2f} ms"
                rejection_reasons[name] = f"slower, {timings}"
            else:
                selected, best_seconds = (*selected, name), outcome
        return KernelSelection(selected, rejection_reasons)

    def _measure_and_cache(
        self, shape: str, names: CandidateNames, measure: BenchmarkFunction
    ) -> float | str:
        path = self._get_cache_path(shape, names)
        outcome: float | str
        try:
            outcome = measure(names)
        except Exception as error:
            if not names:  # plain torch failed, so there is nothing to fall back to
                raise
            outcome = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
            try:
                synchronize(self._device)
            except RuntimeError:  # the CUDA context is lost: the retry's new process must skip `names`
                _write_outcome(path, outcome)
                raise error from None
            # Other errors, such as running out of GPU memory or a missing C compiler, may be transient.
            if isinstance(error, MismatchError):
                _write_outcome(path, outcome)
        else:
            if _read_outcome(path) is None:
                _write_outcome(path, outcome)
        self._measured[path] = outcome
        return outcome

    def _get_cache_path(self, shape: str, names: CandidateNames) -> Path:
        key = json.dumps([self._environment, shape, names], sort_keys=True)
        return self._cache_directory / f"{hashlib.sha256(key.encode()).hexdigest()[:20]}.json"


def _read_outcome(path: Path) -> float | str | None:
    with suppress(OSError, ValueError):  # a missing or damaged entry is measured again
        if isinstance(outcome := json.loads(path.read_bytes()), float | str):
            return outcome
    return None


def _write_outcome(path: Path, outcome: float | str) -> None:
    # With a read-only cache directory, the next worker measures again.
    with suppress(OSError), stage_atomic_write(path) as temporary_path:
        temporary_path.write_text(json.dumps(outcome))


def synchronize(device: torch.device) -> None:
    torch.get_device_module(device).synchronize(device)


def time_call(function: Callable[[], object], device: torch.device) -> float:
    """Return the seconds per call in the fastest of several rounds, after a warm-up."""

    def time_round(call_count: int) -> float:
        synchronize(device)
        start_time = time.perf_counter()
        for _ in range(call_count):
            function()
        synchronize(device)
        return (time.perf_counter() - start_time) / call_count

    call_count = max(1, int(_ROUND_SECONDS / time_round(2)))
    return min(time_round(call_count) for _ in range(_ROUND_COUNT))
