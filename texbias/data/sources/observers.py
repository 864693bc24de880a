"""Observers' decisions in the CSV format of Geirhos et al. (2019): one row per trial."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from texbias.data.sources.stimulus_names import StimulusName, parse_stimulus_name
from texbias.data.sources.synsets import SUPERCLASSES
from texbias.errors import InputError, suggest_names
from texbias.io.files import sanitize_file_name, stage_atomic_write
from texbias.io.spreadsheet import format_csv_rows
from texbias.io.tables import read_csv_rows

OBSERVER_COLUMNS = ("subj", "session", "trial", "rt", "object_response", "category", "condition", "imagename")
OBSERVER_FILE_SUFFIXES = (".csv", ".tsv")
_REQUIRED_COLUMNS = ("subj", "object_response", "category", "imagename")
MISSING_RESPONSES = ("na", "", "nan", "n/a")


@dataclass(frozen=True)
class Observer:
    name: str
    decisions: dict[str, str]  # by stimulus name. A missing response is `na`
    session: int = 1

    @property
    def is_human(self) -> bool:
        """Geirhos's files name humans subject-01, subject-02 and so on, and networks by architecture."""
        return self.name.lower().startswith("subject")


def read_observers(path: Path) -> list[Observer]:
    """Return one observer per subject and session."""
    sessions: dict[tuple[str, int], dict[str, str]] = {}
    classes, first_line_numbers = set(SUPERCLASSES), dict[str, int]()
    for line_number, row in read_csv_rows(path, _REQUIRED_COLUMNS, OBSERVER_COLUMNS):
        location, shape = f"{path}, line {line_number}", row["category"].lower()
        parsed_name = _parse_image_name(row["imagename"].lower(), shape)
        if not parsed_name:
            raise InputError(
                f"{location}: the imagename {row['imagename']!r} is not a stimulus of the category "
                f"{shape!r}. For the category cat, expected a name such as cat3-clock1.png."
            )
        if not row["subj"]:
            raise InputError(f"{location}: subj is empty.")
        session = parse_session(row.get("session", "1"), location)
        decisions = sessions.setdefault((row["subj"], session), {})
        stimulus = f"{parsed_name.shape_exemplar}-{parsed_name.texture_exemplar}"
        if stimulus in decisions:
            raise InputError(f"{location}: {row['subj']} has a duplicate trial of {stimulus} in one session.")
        response = row["object_response"].lower()
        decisions[stimulus] = "na" if response in MISSING_RESPONSES else response
        classes |= {shape, parsed_name.texture}
        first_line_numbers.setdefault(decisions[stimulus], line_number)
    if not sessions:
        raise InputError(f"{path} has no trials.")
    if set(first_line_numbers) == {"na"}:
        raise InputError(f"{path} has no responses: every object_response is empty or na.")
    for response, line_number in first_line_numbers.items():
        if response != "na" and response not in classes:
            raise InputError(
                f"{path}, line {line_number}: the response {response!r} is neither a class nor na."
                + suggest_names(response, sorted(classes))
            )
    return [
        Observer(name, dict(sorted(decisions.items())), session)
        for (name, session), decisions in sessions.items()
    ]


def _parse_image_name(image_name: str, shape: str) -> StimulusName | None:
    """Parse the stimulus of `shape` at the end of `image_name`, after a directory or a trial prefix."""
    suffixes = re.findall(rf"(?<![^_/\\])(?=({re.escape(shape)}[^/\\]+)\.[a-z]+$)", image_name)
    return next((name for name in map(parse_stimulus_name, suffixes) if name and name.shape == shape), None)


def parse_session(text: str, location: str) -> int:
    """Parse `text` as a number, so that 1 and 1.0 are the same session."""
    with suppress(ValueError):
        if (number := float(text.replace(",", "."))).is_integer():
            return int(number)
    raise InputError(f"{location}: the session {text!r} is not an integer.")


def get_observer_path(observer: Observer, directory: Path) -> Path:
    return directory / f"cue-conflict_{sanitize_file_name(observer.name)}_session-{observer.session}.csv"


def write_observer(observer: Observer, output_directory: Path) -> Path:
    """Write a file for `read_observers`, with the name and columns of Geirhos's files."""
    rows: list[tuple[object, ...]] = [OBSERVER_COLUMNS]
    for trial, (stimulus, response) in enumerate(observer.decisions.items(), start=1):
        shape = cast(StimulusName, parse_stimulus_name(stimulus)).shape
        image_name = f"{trial:04}_s5n_dnn_0_{shape}_00_{stimulus}.png"
        rows.append((observer.name, observer.session, trial, "NaN", response, shape, 0, image_name))
    path = get_observer_path(observer, output_directory)
    with stage_atomic_write(path) as temporary_path:
        temporary_path.write_text(format_csv_rows(rows), encoding="utf-8")
    return path
