"""Refusing an output path that is one of the command's inputs."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from texbias.errors import InputError

# The entries that commands read in a results directory. Users keep figures and exports beside these.
_RESULT_ENTRIES = ("mlflow.db", "artifacts", "runs")


@dataclass(frozen=True)
class InputGuard:
    """The inputs of a command. A directory stands for every file under it."""

    results_directory: Path
    input_paths: Sequence[Path] = ()
    people_paths: Sequence[Path] | None = None  # the values of --people

    def check_output_paths(self, outputs: Iterable[Path]) -> None:
        """Raise if one of `outputs` is an input, by any path, symbolic link or hard link."""
        for output in filter(Path.is_file, (path.expanduser() for path in outputs)):
            result_paths = [self.results_directory / name for name in _RESULT_ENTRIES]
            for path in (*result_paths, *self.input_paths, *self._iterate_people_files()):
                # Results hold no symbolic links, and searching those of a large sweep takes seconds.
                if _contains_file(path.expanduser(), output, has_symlinks=path not in result_paths):
                    raise InputError(
                        f"The output {output} would overwrite input of this command, from {path}. "
                        "Choose another path."
                    )

    def _iterate_people_files(self) -> Iterator[Path]:
        from texbias.data.sources.observers import OBSERVER_FILE_SUFFIXES

        for path in map(Path.expanduser, self.people_paths or ()):
            if path.is_dir():
                yield from (file for file in path.iterdir() if file.suffix.lower() in OBSERVER_FILE_SUFFIXES)
            else:
                yield path


def list_scoring_inputs(
    models: Sequence[str], stimuli: str | None, data: Path | None, pairs: Path | None = None
) -> list[Path]:
    """Return the files and directories that `eval` and `cka` read."""
    from texbias.data.sources.fetch import get_stimuli_path
    from texbias.data.sources.image_directory import VAL_SPLIT_NAMES, find_validation_splits
    from texbias.data.sources.label_tables import list_label_tables
    from texbias.data.stylize_record import RECORD_FILENAME
    from texbias.models.checkpoint_name import parse_checkpoint_name
    from texbias.models.model_name import list_model_files

    paths = [parsed[0] for parsed in map(parse_checkpoint_name, models) if parsed]
    paths += [file for model in models for file in list_model_files(model)]
    paths += [get_stimuli_path(stimuli), *([pairs] if pairs else [])]
    if data:
        # Not the dataset's root, which may be the working directory.
        splits = find_validation_splits(data.expanduser())
        paths += [splits[name] for name in ("train", *VAL_SPLIT_NAMES) if name in splits] or [data]
        paths += [
            table for name in VAL_SPLIT_NAMES if name in splits for table in list_label_tables(splits[name])
        ]
        paths.append(data / RECORD_FILENAME)
    return paths


def _contains_file(path: Path, file: Path, has_symlinks: bool) -> bool:
    """Return whether `path` is `file`, or a directory that contains `file` or a link to it."""
    # An output that is a symbolic link is inside both its own directory and its target's.
    enclosing_paths = (file, *file.resolve().parents, *(file.parent.resolve() / file.name).parents)
    identities, has_hard_links = set(map(_get_identity, enclosing_paths)), file.stat().st_nlink > 1
    pending, visited = [str(path)], set[tuple[int, int] | None]([None])
    while pending:
        if (identity := _get_identity(current := pending.pop())) in identities:
            return True
        if identity not in visited and (has_symlinks or has_hard_links):
            visited.add(identity)
            with suppress(NotADirectoryError, PermissionError), os.scandir(current) as entries:
                pending += (
                    entry.path for entry in entries if has_hard_links or entry.is_symlink() or entry.is_dir()
                )
    return False


def _get_identity(path: str | Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = Path(path).stat()
        return status.st_dev, status.st_ino
    return None
