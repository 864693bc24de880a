"""The optimisations of a GPU training step, in the order in which a worker benchmarks them."""

from collections.abc import Callable

import torch

from texbias.training.kernels import norm, pool, stem, update, widen, widen_check
from texbias.training.runtime.step_parts import Candidate, StepParts

# A cold torch.compile takes up to 60 s, and saves about a quarter of a step that has no fused layers.
_COMPILE_MIN_SECONDS = 60 / 0.25
# It is rarely faster than the fused layers, so with them the attempt may cost at most 2% of the training.
_COMPILE_MIN_SECONDS_WITH_FUSION = 60 / 0.02


def _make_fusion(name: str, verify: Callable[[torch.device, torch.dtype], None]) -> Candidate:
    return Candidate(
        name, lambda parts: parts.fusions.add(name), lambda parts: _can_fuse(parts, name), verify
    )


def _can_fuse(parts: StepParts, name: str) -> bool:
    return (
        parts.is_stateless
        and parts.traced_network is not None
        and name in parts.traced_network.find_fusions()
    )


def _compile_forward(parts: StepParts) -> None:
    # With torch's own random kernels, a seed gives the same dropout masks whatever is selected.
    parts.forward = torch.compile(parts.model, dynamic=False, options={"fallback_random": True})
    parts.fusions.clear()


_FUSIONS = (
    _make_fusion("norm", norm.verify_numerics),
    _make_fusion("pool", pool.verify_numerics),
    _make_fusion("widen", widen.verify_numerics),
    _make_fusion("shortcut", widen_check.verify_shortcut),
    _make_fusion("prologue", widen_check.verify_prologue),
    _make_fusion("narrow", widen_check.verify_narrow),
    _make_fusion("narrow256", widen_check.verify_narrow256),
)

CANDIDATES = (
    Candidate(
        "graph", lambda parts: setattr(parts, "uses_cuda_graph", True), lambda parts: parts.is_capturable
    ),
    Candidate(
        "update",
        lambda parts: setattr(parts, "optimiser_type", update.FusedSGD),
        lambda parts: update.is_supported(parts.step_config),
        update.verify_numerics,
    ),
    Candidate(
        "stem", lambda parts: stem.fold_stems(parts.model), lambda parts: bool(stem.find_stems(parts.model))
    ),
    *_FUSIONS,
    Candidate(
        "compile",
        _compile_forward,
        lambda parts: parts.is_stateless,
        get_min_seconds=lambda parts: (
            _COMPILE_MIN_SECONDS_WITH_FUSION if _can_fuse(parts, "norm") else _COMPILE_MIN_SECONDS
        ),
        replaces=tuple(candidate.name for candidate in _FUSIONS),
    ),
)
