"""Reads the decisions of human observers, for comparison with a model's."""

from collections.abc import Sequence
from importlib import resources
from pathlib import Path

import pandas as pd

from texbias.data.sources.observers import OBSERVER_FILE_SUFFIXES, Observer, read_observers
from texbias.errors import InputError
from texbias.measures.trials import TrialMatrix

PUBLISHED_PEOPLE_LABEL = "People (Geirhos et al. 2019, all 1,200 stimuli)"


def read_published_hits() -> pd.DataFrame:
    """Return the hits of Geirhos et al.'s ten people by class, with the columns of `count_class_hits`."""
    with (resources.files(__package__) / "people.csv").open() as file:
        return pd.read_csv(file, comment="#", index_col="class")


def build_observer_trials(observers: Sequence[Observer]) -> TrialMatrix:
    decisions = [observer.decisions for observer in observers]
    return TrialMatrix.concatenate(
        [TrialMatrix.from_decisions(row, [list(row.values())]) for row in decisions]
    )


def read_human_observers(paths: Sequence[str | Path]) -> list[Observer]:
    """Read all observers of a file, but only the humans of a directory: Geirhos's includes networks."""
    people = []
    for path in (Path(path).expanduser() for path in paths):
        if path.is_dir():
            files = sorted(
                f for f in path.iterdir() if f.suffix.lower() in OBSERVER_FILE_SUFFIXES and f.name[0] != "."
            )
            humans = [observer for file in files for observer in read_observers(file) if observer.is_human]
            if not humans:
                raise InputError(f"{path} has no CSV file of a person, with a subj such as subject-01.")
            people += humans
        else:
            people += read_observers(path)
    return people


def read_human_trials(paths: Sequence[str | Path]) -> TrialMatrix | None:
    return build_observer_trials(read_human_observers(paths)) if paths else None
