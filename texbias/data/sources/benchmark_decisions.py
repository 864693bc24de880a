"""Decisions on the human benchmark, in the CSV files of the model-vs-human toolbox."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from texbias.data.sources.human_benchmark import (
    CATEGORIES,
    DATASETS,
    DECISIONS_DIRECTORY,
    ONLY_CONDITION,
    parse_image_id,
    require_image_ids,
)
from texbias.data.sources.observers import (
    MISSING_RESPONSES,
    OBSERVER_COLUMNS,
    OBSERVER_FILE_SUFFIXES,
    parse_session,
)
from texbias.errors import InputError, suggest_names
from texbias.io.digests import compute_fingerprint
from texbias.io.files import list_visible_entries, sanitize_file_name, stage_atomic_write
from texbias.io.spreadsheet import format_csv_rows
from texbias.io.tables import read_csv_rows

_REQUIRED_COLUMNS = ("subj", "object_response", "category", "condition", "imagename")


@dataclass(frozen=True)
class Trials:
    """One observer's trials on one dataset, sorted by image ID."""

    image_ids: np.ndarray
    image_names: np.ndarray
    categories: np.ndarray
    conditions: np.ndarray
    responses: np.ndarray  # a category, or `na`

    @property
    def is_correct(self) -> np.ndarray:
        return self.responses == self.categories


# One observer's trials, by dataset.
type ObserverTrials = dict[str, Trials]


@dataclass(frozen=True)
class PeopleTrials:
    """The people's trials on one dataset, of which they all saw the same images."""

    reference: Trials  # the first person's
    is_correct: np.ndarray  # (people, images)
    fingerprint: str


def is_person(name: str) -> bool:
    return bool(re.match(r"subject[-_]?\d", name, re.IGNORECASE))


def list_decision_files(path: Path) -> list[Path]:
    """List the files of a toolbox checkout, of its raw-data/ or of one dataset's directory, or the file."""
    if not path.is_dir():
        return [path] if path.suffix.lower() in OBSERVER_FILE_SUFFIXES else []
    root = path / DECISIONS_DIRECTORY if (path / DECISIONS_DIRECTORY).is_dir() else path
    directories = filter(Path.is_dir, [root, *(root / name for name in DATASETS)])
    files = (Path(entry.path) for directory in directories for entry in list_visible_entries(directory))
    return [file for file in files if file.suffix.lower() in OBSERVER_FILE_SUFFIXES and _find_dataset(file)]


def _find_dataset(file: Path) -> str | None:
    candidates = file.name.partition("_")[0], file.absolute().parent.name
    return next((name for name in candidates if name in DATASETS), None)


def read_decisions(files: Iterable[Path], datasets: Sequence[str] = ()) -> dict[str, ObserverTrials]:
    """Return the trials by observer, on `datasets` or else on all. Each later session is another observer."""
    observers: dict[str, ObserverTrials] = {}
    origins: dict[tuple[str, str], Path] = {}
    for file in {file.resolve(): file for file in files}.values():
        if not (dataset := _find_dataset(file)):
            raise InputError(
                f"Cannot determine the dataset of {file}. Name it DATASET_MODEL_session-1.csv, "
                "or put it in a directory named after the dataset."
            )
        if datasets and dataset not in datasets:
            continue
        for name, trials in _read_file(file, dataset).items():
            if (other_file := origins.setdefault((name, dataset), file)) != file:
                raise InputError(f"{other_file} and {file} both have the decisions of {name} on {dataset}.")
            observers.setdefault(name, {})[dataset] = trials
    return observers


def _read_file(file: Path, dataset: str) -> dict[str, Trials]:
    rows: dict[str, dict[str, tuple[str, ...]]] = {}
    for line_number, row in read_csv_rows(file, _REQUIRED_COLUMNS, OBSERVER_COLUMNS):
        try:
            name, image_id = _get_observer_name(row), parse_image_id(row["imagename"])
            if image_id in (trials := rows.setdefault(name, {})):
                raise InputError(f"{name} has a second trial of the image {image_id}.")
            response = row["object_response"].lower()
            trials[image_id] = (
                image_id,
                row["imagename"],
                _parse_category("category", row["category"].lower()),
                _parse_condition(dataset, row["condition"]),
                "na" if response in MISSING_RESPONSES else _parse_category("object_response", response),
            )
        except InputError as error:
            raise InputError(f"{file}, line {line_number}: {error}") from None
    if not rows:
        raise InputError(f"{file} has no trials.")
    return {
        name: Trials(*map(np.array, zip(*sorted(trials.values()), strict=True)))
        for name, trials in rows.items()
    }


def _get_observer_name(row: Mapping[str, str]) -> str:
    if not row["subj"]:
        raise InputError("subj is empty.")
    session = 1 if row.get("session", "1") == "1" else parse_session(row["session"], "session")
    return row["subj"] if session == 1 else f"{row['subj']}, session {session}"


def _parse_category(column: str, text: str) -> str:
    if text not in CATEGORIES:
        raise InputError(f"the {column} {text!r} is not a category.{suggest_names(text, CATEGORIES)}")
    return text


@cache
def _parse_condition(dataset: str, text: str) -> str:
    """Accept what pandas and spreadsheets make of a condition, such as `True` for true and 0.1 for 0.10."""
    conditions = DATASETS[dataset].conditions
    for condition in conditions:
        with suppress(ValueError):
            if condition in (ONLY_CONDITION, text.lower()) or float(condition) == float(text):
                return condition
    raise InputError(f"{dataset} has no condition {text!r}. Its conditions are {', '.join(conditions)}.")


def check_trials(name: str, dataset: str, trials: Trials, reference: Trials) -> None:
    """Raise unless `trials` has the images of `reference`, with the same categories and conditions."""
    require_image_ids(f"On {dataset}, {name}", trials.image_ids.tolist(), reference.image_ids.tolist())
    if len(extra_ids := np.setdiff1d(trials.image_ids, reference.image_ids)):
        raise InputError(f"On {dataset}, {name} has an image that other observers lack: {extra_ids[0]}.")
    differs = (trials.categories != reference.categories) | (trials.conditions != reference.conditions)
    if differs.any():
        raise InputError(
            f"On {dataset}, {name} has another category or condition than the people for the image "
            f"{trials.image_ids[differs][0]}."
        )


def group_people(observers: Mapping[str, ObserverTrials]) -> dict[str, PeopleTrials]:
    """Return the trials of the people among `observers`, by dataset."""
    people, names = {}, sorted(filter(is_person, observers))
    for dataset in DATASETS:
        if group := {name: observers[name][dataset] for name in names if dataset in observers[name]}:
            reference = max(group.values(), key=lambda trials: len(trials.image_ids))
            for name, trials in group.items():
                check_trials(name, dataset, trials, reference)
            if missing := sorted(set(DATASETS[dataset].scored_conditions).difference(reference.conditions)):
                raise InputError(f"On {dataset}, the people have no trial of the condition {missing[0]}.")
            is_correct = np.stack([trials.is_correct for trials in group.values()])
            labels = reference.image_ids, reference.categories, reference.conditions
            fingerprint = compute_fingerprint(is_correct, *(array.tolist() for array in labels))
            people[dataset] = PeopleTrials(reference, is_correct, fingerprint)
    return people


def list_people_files(path: Path) -> list[Path]:
    """List the files under `path` that are named after people, or `path` itself if it is a file."""
    return [file for file in list_decision_files(path) if file == path or "subject" in file.name.lower()]


def read_people(paths: Iterable[Path], datasets: Sequence[str] = ()) -> dict[str, PeopleTrials]:
    return group_people(
        read_decisions((file for path in paths for file in list_people_files(path)), datasets)
    )


def get_decisions_path(directory: Path, name: str, dataset: str) -> Path:
    return directory / dataset / f"{dataset}_{sanitize_file_name(name.replace('_', '-'))}_session-1.csv"


def write_decisions(path: Path, name: str, trials: Trials) -> None:
    conditions = np.where(trials.conditions == ONLY_CONDITION, "0", trials.conditions)
    columns = trials.responses, trials.categories, conditions, trials.image_names
    cells = sorted(zip(*(column.tolist() for column in columns), strict=True), key=lambda row: row[-1])
    rows = [OBSERVER_COLUMNS, *((name, 1, trial, "NaN", *row) for trial, row in enumerate(cells, start=1))]
    with stage_atomic_write(path) as temporary_path:
        temporary_path.write_text(format_csv_rows(rows), encoding="utf-8")
