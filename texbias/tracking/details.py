"""Reading the decisions and curves of many runs, which are in their artifacts."""

import csv
import json
import re
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from texbias.config.fields import to_list
from texbias.data.sources.synsets import SUPERCLASS_BY_SYNSET, SYNSET_PATTERN
from texbias.errors import InputError
from texbias.io.files import sanitize_file_name
from texbias.io.paths import resolve_output_directory
from texbias.measures.trials import TrialMatrix
from texbias.storage.result import MetricCurve, check_format_version, is_damaged_json
from texbias.tracking.artifact_checks import is_damaged_csv
from texbias.tracking.results import SweepResults
from texbias.tracking.seed_tags import ADAPTIVE_CELLS_ATTRIBUTE
from texbias.tracking.store import DECISIONS_FILE, RESULT_FILE, TrackingStore
from texbias.tracking.table import SWEEP_COLUMN, is_parent_field, read_runs
from texbias.tracking.trial_cache import TrialCache

# A sweep's name and a run id.
_RunAddress = tuple[str, str]

_RUNS_PER_CHUNK = 250


def read_results(sweeps: str | Sequence[str], out: str | Path | None = None) -> SweepResults:
    """Read one or more sweeps, with every finished run's decision on every stimulus."""
    return add_decisions([read_runs(name, out) for name in dict.fromkeys(to_list(sweeps))], out)


def read_available_results(sweep: str, out: str | Path | None = None) -> SweepResults | pd.DataFrame:
    """Read a sweep with its decisions, or only its table if no run finished or `artifacts` is absent."""
    return add_available_decisions(read_runs(sweep, out), out)


def add_available_decisions(runs: pd.DataFrame, out: str | Path | None) -> SweepResults | pd.DataFrame:
    try:
        return add_decisions([runs], out)
    except InputError:
        return runs


def add_decisions(tables: list[pd.DataFrame], out: str | Path | None) -> SweepResults:
    runs = _concatenate_tables(tables)
    runs = runs[~runs.parent_only].reset_index(drop=True)
    finished = runs[runs.status == "finished"]
    if finished.empty:
        raise InputError(f"No run of {runs.attrs['name']} has finished yet.")
    if finished.stimuli_fingerprint.nunique() > 1:
        raise InputError(
            f"{runs.attrs['name']} were scored on different stimuli, so they are not comparable."
        )

    artifacts = ArtifactReader(resolve_output_directory(out))
    addresses = list(zip(finished.sweep, finished.run_id, strict=True))
    cache_name = sanitize_file_name(runs.attrs["name"])
    cache = TrialCache(resolve_output_directory(out) / "cache" / "trials" / f"{cache_name}.npz")
    labelings = finished.labeling.tolist()
    trials = cache.read_trials(
        finished.run_id.tolist(),
        lambda rows: _read_trials(
            artifacts, [addresses[row] for row in rows], [labelings[row] for row in rows]
        ),
    )

    counts = np.stack([trials.shape_hits, trials.texture_hits, trials.is_scored]).sum(axis=2).T
    logged_counts = finished[["shape_hits", "texture_hits", "stimuli_scored"]].to_numpy()
    if mismatches := finished.run_id[(counts != logged_counts).any(axis=1)].tolist():
        raise InputError(f"The decisions of the run {mismatches[0]} do not give its logged hits.")

    steps = finished.steps.tolist()

    def read_curve(row: int) -> MetricCurve:
        ((points,),) = artifacts.read_result_fields([addresses[row]], "curve")
        return _select_evaluations(points, steps[row])

    return SweepResults(runs, trials, read_curve)


def _read_trials(
    artifacts: ArtifactReader, addresses: list[_RunAddress], labelings: list[str]
) -> TrialMatrix:
    stimuli, matrices = artifacts.read_stimulus_names(addresses), []
    for start in range(0, len(addresses), _RUNS_PER_CHUNK):
        chunk = slice(start, start + _RUNS_PER_CHUNK)
        fields = artifacts.read_result_fields(addresses[chunk], "decisions", "outputs")
        decisions, outputs = zip(*fields, strict=True)
        heads = map(get_output_classes, map(tuple, outputs), labelings[chunk], strict=False)
        classes = [head if row[0] else () for head, row in zip(heads, decisions, strict=True)]
        matrices.append(TrialMatrix.from_decisions(stimuli, decisions, classes))
    return TrialMatrix.concatenate(matrices)


def read_curves(runs: pd.DataFrame, output_directory: str | Path | None = None) -> list[MetricCurve]:
    """Read the evaluations of finished rows of `read_runs`, including those without a shape bias."""
    addresses = [(runs.attrs["name"], run_id) for run_id in runs.run_id]
    artifacts = ArtifactReader(resolve_output_directory(output_directory))
    results = artifacts.read_result_fields(addresses, "curve")
    return [_select_evaluations(points, steps) for (points,), steps in zip(results, runs.steps, strict=True)]


def _select_evaluations(points: MetricCurve, steps: int) -> MetricCurve:
    """Omits the best checkpoint's scores, which are logged a second time after the last step."""
    return [(step, point) for step, point in points if "val_accuracy" in point and step <= steps]


@cache
def get_output_classes(outputs: tuple[str, ...], labeling: str) -> tuple[str, ...]:
    """The object class of each output of a run's head, or "" for a style, or a synset with no superclass."""
    if labeling not in ("fine", "imagenet") and not (outputs and SYNSET_PATTERN.fullmatch(outputs[0])):
        return tuple(name.partition("/")[0].lower() for name in outputs)
    # The demo's substitutes for synsets are named like disc-warm.
    return tuple(
        SUPERCLASS_BY_SYNSET.get(n, "") if SYNSET_PATTERN.fullmatch(n) else n.partition("-")[0]
        for n in outputs
    )


class ArtifactReader:
    def __init__(self, output_directory: Path) -> None:
        self._output_directory, self._store = output_directory, TrackingStore(output_directory)

    def _get_local_path(self, sweep: str, run_id: str, name: str) -> Path:
        return Path(self._output_directory, "artifacts", sanitize_file_name(sweep), run_id, "artifacts", name)

    def read_text(self, sweep: str, run_id: str, name: str) -> str:
        # Reading the file directly is much faster than MLflow, and works in a read-only copy.
        if (path := self._get_local_path(sweep, run_id, name)).exists():
            return path.read_text("utf-8", "replace")
        with tempfile.TemporaryDirectory() as temporary_directory:
            try:
                path = Path(self._store.client.download_artifacts(run_id, name, temporary_directory))
                return path.read_text("utf-8", "replace")
            except Exception:  # each artifact store raises its own exception types
                raise InputError(
                    f"The run {run_id} of {sweep} has lost its {name}. "
                    "Copy the artifacts directory along with mlflow.db."
                ) from None

    def read_stimulus_names(self, addresses: Sequence[_RunAddress]) -> list[str]:
        """Read the first intact `DECISIONS_FILE` of these runs, which must have the same stimuli."""
        ((decisions,),) = self.read_result_fields(addresses[:1], "decisions")
        for address in addresses:
            text = self.read_text(*address, DECISIONS_FILE)
            if not is_damaged_csv(text.encode(), len(decisions)):
                return [row["stimulus"].removeprefix("'") for row in csv.DictReader(text.splitlines())]
        raise self._create_damage_error(*addresses[0], DECISIONS_FILE)

    def _create_damage_error(self, sweep: str, run_id: str, name: str) -> InputError:
        if (path := self._get_local_path(sweep, run_id, name)).exists():
            return InputError(f"{path} is damaged. Repeat the command of the sweep {sweep} to rebuild it.")
        return InputError(
            f"The {name} of the run {run_id} is damaged. Delete that run in MLflow, "
            f"and repeat the command of the sweep {sweep} to rebuild it."
        )

    def read_result_fields(self, addresses: Sequence[_RunAddress], *fields: str) -> list[list[Any]]:
        """Parse only these `fields` of each run's `Result`, since the curve dominates parsing time."""

        def read_fields(address: _RunAddress) -> list[Any]:
            text = self.read_text(*address, RESULT_FILE)
            with suppress(ValueError):
                description = f"The {RESULT_FILE} of the run {address[1]}"
                check_format_version(_parse_field(text, "format"), description)
                if not is_damaged_json(text.encode()):
                    return [_parse_field(text, field) for field in fields]
            raise self._create_damage_error(*address, RESULT_FILE)

        if self._get_local_path(*addresses[0], RESULT_FILE).exists():
            return list(map(read_fields, addresses))
        with ThreadPoolExecutor(8) as pool:  # concurrent requests to the server
            return list(pool.map(read_fields, addresses))


def _parse_field(text: str, field: str) -> Any:
    # Only a key can match, since JSON escapes the quotes inside text. A metric can have a field's name, but
    # its value is a number, whereas every field after the leading "format" is a list or an object.
    key = re.search(rf'"{field}":\s*' + ("" if field == "format" else r"(?=[\[{])"), text)
    return json.JSONDecoder().raw_decode(text, key.end() if key else len(text))[0]


def _concatenate_tables(tables: list[pd.DataFrame]) -> pd.DataFrame:
    labeled_tables = [table.assign(**{SWEEP_COLUMN: table.attrs["name"]}) for table in tables]
    runs = pd.concat(labeled_tables, ignore_index=True)
    parent_columns = list(filter(is_parent_field, runs))
    runs[parent_columns] = runs[parent_columns].astype(object).fillna("none")
    runs.attrs = tables[0].attrs
    if len(tables) > 1:
        runs.attrs = {
            "name": " and ".join(table.attrs["name"] for table in tables),
            "demo": any(table.attrs["demo"] for table in tables),
            # A field that is linked to an axis in one sweep may be independent in another.
            "axes": [fields[:1] for table in tables for fields in table.attrs["axes"]],
            ADAPTIVE_CELLS_ATTRIBUTE: sum(table.attrs.get(ADAPTIVE_CELLS_ATTRIBUTE, 0) for table in tables),
        }
    return runs
