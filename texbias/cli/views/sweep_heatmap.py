"""The heatmap that ends a sweep. Drawing takes over a second, so an unchanged one is not drawn again."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import pandas as pd

from texbias.cli.views.console import build_figure_path
from texbias.io.code_cache import CodeCache
from texbias.io.digests import compute_digest, compute_file_digest


def update_heatmap(runs: pd.DataFrame, output_directory: Path, cache_directory: Path) -> Path:
    """Return the figure's path. Raises InputError if `runs` have no heatmap."""
    path = build_figure_path(output_directory, runs.attrs["name"])
    cache = CodeCache(cache_directory / "figures" / f"{path.stem}.json", ["matplotlib", "scipy"])
    runs_digest, entries = (
        compute_digest(f"{runs.attrs}{runs.to_csv()}".encode(errors="replace")),
        cache.load(),
    )
    with suppress(OSError):  # a file was deleted
        if entries and entries == {"runs": runs_digest, "files": _hash_files(path.parent, entries["files"])}:
            return path

    from texbias.analysis.answer import save
    from texbias.analysis.heatmap import heatmap_cells
    from texbias.tracking.details import add_available_decisions

    results = add_available_decisions(runs, output_directory)
    names = [saved_path.name for saved_path in save(heatmap_cells(results), path)]
    if results is not runs:  # otherwise the figure lacks the decisions, which a later command may repair
        cache.save({"runs": runs_digest, "files": _hash_files(path.parent, names)})
    return path


def _hash_files(directory: Path, names: Iterable[str]) -> dict[str, int]:
    return {name: compute_file_digest(directory / name) for name in names}
