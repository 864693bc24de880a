"""A disposable cache of a sweep's decisions, which are slow to parse from thousands of artifacts.

A finished run never changes: a new result gets a new run id.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from texbias.io.files import stage_atomic_write
from texbias.measures.trials import StimulusLabels, TrialMatrix

# Fewer runs are parsed in a fraction of a second.
MIN_CACHED_RUN_COUNT = 500


@dataclass(frozen=True)
class TrialCache:
    path: Path

    def read_trials(self, run_ids: list[str], read_rows: Callable[[list[int]], TrialMatrix]) -> TrialMatrix:
        """Return a row for each of `run_ids`. `read_rows` takes the indices of those that are not cached."""
        if len(run_ids) < MIN_CACHED_RUN_COUNT:
            return read_rows(list(range(len(run_ids))))
        known_ids, parts = self._load()
        if set(known_ids).isdisjoint(run_ids):  # they may be scored on other stimuli
            known_ids, parts = [], []
        rows = {run_id: row for row, run_id in enumerate(known_ids)}
        missing_rows = [row for row, run_id in enumerate(run_ids) if run_id not in rows]
        if not missing_rows:
            return parts[0][[rows[run_id] for run_id in run_ids]]
        rows |= {run_ids[row]: index for index, row in enumerate(missing_rows, len(known_ids))}
        trials = TrialMatrix.concatenate([*parts, read_rows(missing_rows)])[[rows[name] for name in run_ids]]
        bits = np.packbits([trials.is_known, trials.is_shape_choice, trials.is_texture_choice], axis=2)
        with suppress(OSError), stage_atomic_write(self.path) as temporary_path:  # it may be read-only
            np.savez(temporary_path, run_ids=run_ids, names=trials.cues.names, bits=bits)
        return trials

    def _load(self) -> tuple[list[str], list[TrialMatrix]]:
        try:
            with np.load(self.path) as arrays:
                cues = StimulusLabels.from_names(arrays["names"].tolist())
                bits = np.unpackbits(arrays["bits"], axis=2, count=len(cues.names))
                return arrays["run_ids"].tolist(), [TrialMatrix(cues, *bits.view(bool))]
        except Exception:  # a missing or damaged archive raises many types
            return [], []
