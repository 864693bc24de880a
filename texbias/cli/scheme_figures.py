"""The CKA figures of a sweep's runs, for analysis/sp_labeling.py and analysis/sp_transfer.py."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated

import pandas as pd
import typer

from texbias.analysis.answer import save
from texbias.analysis.papers.scheme_pairs import SchemeComparison
from texbias.cli.views.console import build_figure_path, console
from texbias.config.options import Options
from texbias.errors import InputError, suggest_names
from texbias.synthetic.demo import load_demo_data

DataOption = Annotated[
    list[str] | None,
    typer.Option(metavar="[NAME=]PATH", help="Draw CKA on this dataset, named as in the sweep; repeatable."),
]


def resolve_dataset_paths(
    runs: pd.DataFrame, data: Sequence[str] | None, output_directory: Path
) -> dict[str, Path]:
    """Return the paths of the datasets for CKA. A run records its dataset's name, not its path."""
    options, dataset_names = (
        Options(data=data or (), out=output_directory),
        sorted(set(runs.data[~runs.parent_only])),
    )
    if runs.attrs["demo"] and not data:
        return {name: load_demo_data(options.cache_directory, name)[0].path for name in dataset_names[:1]}
    paths = options.resolve_data_paths() if data else {}
    for name in paths.keys() - dataset_names:
        raise InputError(
            f"No run of {runs.attrs['name']} has data={name}.{suggest_names(name, dataset_names)}"
        )
    return {name: Path(str(path)) for name, path in paths.items()}


def save_cka_figures(
    runs: pd.DataFrame,
    select_pairs: Callable[[pd.DataFrame], SchemeComparison],
    dataset_paths: dict[str, Path],
    output_directory: Path,
) -> Iterator[Path]:
    """Save a figure for each dataset, comparing the runs that trained on it, and yield the paths."""
    sweep = runs.attrs["name"]
    if not dataset_paths:
        console.print("The figure of CKA needs images: add --data NAME=PATH, as in the sweep.")
    for name, dataset_path in dataset_paths.items():
        comparison = select_pairs(runs[runs.data == name])
        if not comparison.pairs:
            console.print(f"{name} has no two finished runs with weights to compare by CKA.")
            continue
        from texbias.similarity import similarity

        networks = {label: f"run:{sweep}/{key}" for label, key in comparison.run_keys.items()}
        result = similarity(comparison.pairs, dataset_path, names=networks, out=output_directory)
        description = f"{result.image_description} of {name} ({comparison.recipe_description})"
        result = dataclasses.replace(result, image_description=description, demo=runs.attrs["demo"])
        yield from save(result, build_figure_path(output_directory, f"{sweep}-{name}"))
