"""The decisions of runs, models or people on each cue-conflict stimulus: the input of every statistic."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from texbias.data.sources.stimulus_names import parse_stimulus_name


def compute_ratio(numerator: Any, denominator: Any) -> np.ndarray:
    """NaN where both are 0."""
    with np.errstate(invalid="ignore"):
        return np.true_divide(numerator, denominator, dtype=float)


def compute_hit_rates(shape_hits: Any, texture_hits: Any, scored: Any) -> dict[str, np.ndarray]:
    return {
        "shape_bias": compute_ratio(shape_hits, shape_hits + texture_hits),
        "shape_accuracy": compute_ratio(shape_hits, scored),
        "texture_accuracy": compute_ratio(texture_hits, scored),
    }


def compute_corrected_bias(shape_bias: Any, shape_accuracy: Any) -> np.ndarray:
    """Doshi et al. (2025). Unlike shape bias, it is high only if shape accuracy is."""
    return np.sqrt(shape_bias * shape_accuracy)


def get_known_mask(shapes: np.ndarray, textures: np.ndarray, classes: Collection[str]) -> np.ndarray:
    return np.isin(shapes, list(classes)) & np.isin(textures, list(classes))


@dataclass(frozen=True)
class StimulusLabels:
    """The classes and exemplars that are parsed from the stimuli's names."""

    names: np.ndarray
    shape_exemplars: np.ndarray
    shapes: np.ndarray
    texture_exemplars: np.ndarray
    textures: np.ndarray

    @staticmethod
    def from_names(names: Collection[str]) -> "StimulusLabels":
        parts = [(name, *labels) for name in names if (labels := parse_stimulus_name(name))]
        return StimulusLabels(*np.array(parts, dtype=str).reshape(len(names), 5).T)


@dataclass(frozen=True)
class TrialMatrix:
    """Each array has a row for each observer, and a column for each stimulus."""

    cues: StimulusLabels
    is_known: np.ndarray  # the observer saw the stimulus, and has both of its classes
    is_shape_choice: np.ndarray  # the decision is the shape's class
    is_texture_choice: np.ndarray

    @staticmethod
    def from_decisions(
        names: Collection[str],
        decisions: Sequence[Sequence[str]],
        classes: Sequence[Collection[str]] | None = None,
    ) -> "TrialMatrix":
        """`decisions` has a row for each observer, and `classes` its candidates (default: all classes)."""
        cues = StimulusLabels.from_names(names)
        choices = np.array(decisions, dtype=object).reshape(len(decisions), len(names))
        known = np.ones(choices.shape, dtype=bool)
        if classes is not None:
            keys = list(map(frozenset, classes))
            masks = {key: get_known_mask(cues.shapes, cues.textures, key) for key in set(keys)}
            known = np.array([masks[key] for key in keys], dtype=bool).reshape(choices.shape)
        shape, texture = (known & (choices == cue.astype(object)) for cue in (cues.shapes, cues.textures))
        return TrialMatrix(cues, known, shape, texture)

    @staticmethod
    def concatenate(parts: Sequence["TrialMatrix"]) -> "TrialMatrix":
        """The observers of all `parts`, on the union of their stimuli."""
        names = sorted({name for part in parts for name in part.cues.names.tolist()})
        cues = StimulusLabels.from_names(names)
        arrays = zip(*(part.reindex_stimuli(cues)._arrays for part in parts), strict=True)
        return TrialMatrix(cues, *map(np.concatenate, arrays))

    @property
    def _arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.is_known, self.is_shape_choice, self.is_texture_choice

    def __len__(self) -> int:
        return len(self.is_known)

    def __getitem__(self, rows: Any) -> "TrialMatrix":
        return TrialMatrix(self.cues, *(array[rows] for array in self._arrays))

    def reindex_stimuli(self, cues: StimulusLabels) -> "TrialMatrix":
        """The same observers on the stimuli `cues`. `is_known` is False for new stimuli."""
        column_by_name = {name: column for column, name in enumerate(self.cues.names.tolist())}
        columns = np.array([column_by_name.get(name, -1) for name in cues.names.tolist()], dtype=np.int64)
        return TrialMatrix(cues, *(array.take(columns, axis=1) & (columns >= 0) for array in self._arrays))

    def select_stimuli(self, stimuli: np.ndarray) -> "TrialMatrix":
        """Keep the columns where the mask `stimuli` is True."""
        if stimuli.all():
            return self
        return self.reindex_stimuli(StimulusLabels.from_names(self.cues.names[stimuli].tolist()))

    @cached_property
    def is_scored(self) -> np.ndarray:
        return self.is_known & (self.cues.shapes != self.cues.textures)

    @cached_property
    def shape_hits(self) -> np.ndarray:
        return self.is_scored & self.is_shape_choice

    @cached_property
    def texture_hits(self) -> np.ndarray:
        return self.is_scored & self.is_texture_choice
