"""The options of a sweep, shared by the command line and `Sweep.run`."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from texbias.config.fields import parse_field, to_list
from texbias.errors import InputError
from texbias.io.paths import StoragePath, get_default_output_directory, is_remote_uri, parse_storage_path


@dataclass(frozen=True, kw_only=True)
class Options:
    data: Sequence[str | Path] | str | Path = ()
    stimuli: str | Path | None = None
    stimulus_layout: Any = None  # a component
    set: Mapping[str, object] | None = None
    name: str | None = None
    out: str | Path = field(default_factory=get_default_output_directory)
    storage: str | Path | None = None
    dry_run: bool = False
    max_gpus: int | None = None
    rerun: bool = False
    weights: bool = True
    stream: bool = False
    plain: bool = False
    checkpoint_seconds: float = 300
    stuck_seconds: float = 900
    trials: int | None = None
    min_accuracy: float | None = None
    prune: bool = False
    maximise: str | None = None
    seeds: str | None = None  # "auto" or "fixed"
    budget: int | None = None
    goal: str | None = None
    within: float | None = None
    suppression: bool = False
    measures: Any = ()  # one or several
    ood: str | Path | None = None
    local: bool = False

    @property
    def output_directory(self) -> Path:
        if is_remote_uri(str(self.out)):
            raise InputError(f"--out must be a local directory, not {self.out}. Use --storage for a URI.")
        return _validate_directory("--out", Path(self.out).expanduser())

    @property
    def cache_directory(self) -> Path:
        return self.output_directory / "cache"

    @property
    def storage_root(self) -> StoragePath:
        root = parse_storage_path(
            self.storage or os.environ.get("TEXBIAS_STORAGE") or self.output_directory / "runs"
        )
        return _validate_directory("--storage", root).absolute() if isinstance(root, Path) else root

    def resolve_data_paths(self) -> dict[str, StoragePath]:
        """Return each dataset's path by name, which defaults to the path's last part. Empty for the demo."""
        specs = to_list(self.data)
        if not specs and os.environ.get("TEXBIAS_DATA"):
            specs = [os.environ["TEXBIAS_DATA"]]
        paths: dict[str, StoragePath] = {}
        for explicit_name, location in map(split_data_option, map(str, specs)):
            if not location.strip():
                raise InputError("--data was given an empty path.")
            path = parse_storage_path(location)
            name = explicit_name or (path.resolve() if isinstance(path, Path) else path).name or path.drive
            name = parse_field("data", name)
            if name in paths:
                raise InputError(f"Two datasets have the name {name}. Name each with --data NAME=PATH.")
            paths[name] = path
        return paths


def split_data_option(text: str) -> tuple[str | None, str]:
    """Split `[NAME=]PATH` into the name, or None, and the path."""
    match = None if Path(text).exists() else re.fullmatch(r"([^/=]+)=(.*)", text)
    return (match[1], match[2]) if match else (None, text)


def _validate_directory(option: str, path: Path) -> Path:
    if not next(filter(Path.exists, (path, *path.absolute().parents))).is_dir():
        raise InputError(f"{option} must be a directory, but {path} or one of its parents is a file.")
    return path
