"""Finding truncated and zeroed artifacts, fast enough to check every run of a sweep while planning."""

import io
from typing import TYPE_CHECKING
from urllib.parse import unquote

from texbias.storage.result import is_damaged_json
from texbias.tracking.store import DECISIONS_FILE, RESULT_FILE

if TYPE_CHECKING:
    from mlflow.entities import Run


def is_damaged_csv(content: bytes, stimulus_count: int) -> bool:
    return b"\0" in content or content.count(b"\n") <= stimulus_count


def get_artifact_directory(uri: str) -> str:
    """Return "" if a run's artifacts are not on this machine."""
    return unquote(uri.removeprefix("file://")) if uri.startswith("file://") else ""


def list_damaged_artifacts(run: Run, stimulus_count: int) -> list[str]:
    """Only files on this machine are checked, and a missing one is not damaged."""
    if not (directory := get_artifact_directory(run.info.artifact_uri)):
        return []
    damaged_files = []
    for name in (RESULT_FILE, DECISIONS_FILE):
        try:
            with io.FileIO(path := f"{directory}/{name}") as file:
                content = file.readall()
        except OSError:
            continue
        if is_damaged_json(content) if name == RESULT_FILE else is_damaged_csv(content, stimulus_count):
            damaged_files.append(path)
    return damaged_files
