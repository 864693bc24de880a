"""Shape bias on cue-conflict stimuli (Hermann & Kornblith C.3)."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import numpy as np

from texbias.data.sources.stimuli import Stimuli
from texbias.measures.decisions import predict_classes
from texbias.measures.trials import compute_hit_rates, get_known_mask

if TYPE_CHECKING:
    import torch


def get_shared_classes(stimuli: Stimuli, output_classes: Sequence[str | None]) -> set[str]:
    return stimuli.classes & {name.lower() for name in output_classes if name}


def get_scored_mask(stimuli: Stimuli, classes: Collection[str]) -> np.ndarray:
    """Mask of the stimuli whose shape and texture classes differ and are both in `classes`."""
    return get_known_mask(stimuli.shapes, stimuli.textures, classes) & (stimuli.shapes != stimuli.textures)


def score_decisions(stimuli: Stimuli, decisions: np.ndarray, classes: Collection[str]) -> dict[str, float]:
    is_scored = get_scored_mask(stimuli, classes)
    count = int(is_scored.sum())
    shape_hits = int((is_scored & (decisions == stimuli.shapes)).sum())
    texture_hits = int((is_scored & (decisions == stimuli.textures)).sum())
    return {
        **{name: float(rate) for name, rate in compute_hit_rates(shape_hits, texture_hits, count).items()},
        "shape_hits": shape_hits,
        "texture_hits": texture_hits,
        "stimuli_scored": count,
    }


def score_logits(
    logits: "torch.Tensor", output_classes: Sequence[str | None], stimuli: Stimuli, mapping: str = "sum"
) -> tuple[dict[str, float], np.ndarray]:
    """The metrics, and each stimulus's decision: a forced choice among the shared classes."""
    classes = get_shared_classes(stimuli, output_classes)
    if len(classes) < 2:
        decisions = np.full(len(logits), "")
    else:
        decisions = predict_classes(
            logits, [name and name.lower() for name in output_classes], classes, mapping
        )
    return score_decisions(stimuli, decisions, classes), decisions
