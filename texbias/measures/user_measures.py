"""Calling a user's measure in isolation, and validating its result."""

import copy
import numbers
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from texbias.config.components import Component
from texbias.errors import InputError
from texbias.measures.context import MeasureContext
from texbias.measures.metric_names import build_metric_name
from texbias.models.random_state import seed_global_generators


class MeasureExecutionError(InputError):
    """A user's measure raised an exception."""


def call_user_measure(
    measure: Component, function: Callable[[MeasureContext], object], context: MeasureContext
) -> dict[str, float]:
    """Return the metrics of `function`, which is the bound `measure`. `context` stays unchanged."""
    context = _copy_context(context)
    try:
        with (
            seed_global_generators(0, next(context.model.parameters(), torch.zeros(0)).device),
            torch.no_grad(),
        ):
            result = function(context)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        location = f" at {frames[1].filename}:{frames[1].lineno}" if len(frames) > 1 else ""
        raise MeasureExecutionError(
            f"The measure {measure} raised {type(error).__name__}{location}: {error}"
        ) from error
    if not isinstance(result, Mapping) or not result:
        actual = "an empty dict" if isinstance(result, Mapping) else type(result).__name__
        raise InputError(f"The measure {measure} must return a dict of numbers by metric name, not {actual}.")
    return {build_metric_name(key, measure): _to_float(value, key, measure) for key, value in result.items()}


def _to_float(value: object, key: str, measure: Component) -> float:
    description = type(value).__name__
    if isinstance(value, Tensor | np.ndarray | np.generic):
        description += f" of shape {tuple(value.shape)}"
        value = value.item() if value.ndim == 0 else value
    if not isinstance(value, numbers.Real):
        raise InputError(f"The measure {measure} must return one number for {key!r}, not {description}.")
    return float(value)


@dataclass(frozen=True)
class _CopiedBatches:
    batches: Iterable[Tensor]

    def __iter__(self) -> Iterator[Tensor]:
        return (batch.clone() for batch in self.batches)


def _copy_context(context: MeasureContext) -> MeasureContext:
    """Copy what a measure could modify: a worker reuses the model and the cached batches in later runs."""
    pairs, val_labels, model = context.pairs, context.val_labels, copy.deepcopy(context.model).eval()
    output_classes = [name.lower() if name else None for name in context.output_classes]
    if not output_classes:
        with torch.no_grad():
            logits = model(context.normalise(next(iter(context.stimulus_pixels))[:1]))
        output_classes = [None] * logits.shape[1]
    if pairs:
        pairs = replace(copy.deepcopy(replace(pairs, pixels=())), pixels=_CopiedBatches(pairs.pixels))
    return replace(
        context,
        model=model,
        normalise=lambda pixels: context.normalise(pixels.clone()),  # it would overwrite floats
        stimuli=copy.deepcopy(context.stimuli),
        stimulus_pixels=_CopiedBatches(context.stimulus_pixels),
        output_classes=output_classes,
        val_pixels=None if context.val_pixels is None else _CopiedBatches(context.val_pixels),
        val_labels=None if val_labels is None else np.strings.lower(val_labels),
        pairs=pairs,
    )
