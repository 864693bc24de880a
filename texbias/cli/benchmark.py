"""The output of `texbias eval --benchmark`."""

import json
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from texbias.analysis.answer import FIGURE_FORMATS
from texbias.analysis.benchmark_scores import BenchmarkScores
from texbias.analysis.formatting.labels import format_estimate
from texbias.analysis.human_benchmark import OVERALL_NAME, HumanBenchmarkResult
from texbias.cli.answers import write_outputs
from texbias.cli.input_guard import InputGuard
from texbias.cli.views.console import console, print_table
from texbias.data.sources.benchmark_decisions import (
    get_decisions_path,
    list_decision_files,
    list_people_files,
    write_decisions,
)
from texbias.data.sources.human_benchmark import find_image_directories, get_default_directory
from texbias.errors import InputError
from texbias.measures.human_scores import SCORE_NAMES

# More rows than these are only in the JSON and the saved tables.
_MAX_DATASET_ROWS, _MAX_DIFFERENCE_ROWS = 70, 45


def list_benchmark_inputs(models: Sequence[str], stimuli: str | None, people: Sequence[Path]) -> list[Path]:
    """Return the decisions and images of the human benchmark that the command may read."""
    model_paths = [Path(model).expanduser() for model in models]
    roots = [*(Path(path).expanduser() for path in (*people, stimuli) if path), get_default_directory()]
    return [
        *(file for path in model_paths for file in list_decision_files(path)),
        *(file for root in roots for file in list_people_files(root)),
        *(directory for root in model_paths + roots for directory in find_image_directories(root).values()),
    ]


def print_json(result: HumanBenchmarkResult | BenchmarkScores) -> None:
    tables = {name: table.astype(object).where(table.notna(), None) for name, table in result.tables.items()}
    print(json.dumps({name: table.to_dict("records") for name, table in tables.items()}, indent=2))


def print_result(result: HumanBenchmarkResult | BenchmarkScores) -> None:
    differences = result.differences
    if isinstance(result, BenchmarkScores):
        score_names = result.score_names
        _print_scores(f"{result.description}, with 95% intervals", result.table, score_names)
    else:
        score_names = list(SCORE_NAMES)
        if len(result.datasets) <= _MAX_DATASET_ROWS:
            _print_scores(
                "By dataset",
                result.datasets[["dataset", *result.datasets.columns.drop("dataset")]],
                score_names,
            )
            console.print()
        table = result.table.drop(columns=["dataset_count", *["partial"] * (not result.table.partial.any())])
        _print_scores("The human benchmark (Geirhos et al. 2021), with 95% intervals", table, score_names)
        if "partial" in table:
            console.print(
                "A partial score is not the benchmark's score, and is not comparable with published ones."
            )
        if len(differences):
            differences = differences[differences.dataset == OVERALL_NAME].drop(columns="dataset")
    if len(differences) > _MAX_DIFFERENCE_ROWS:
        console.print(f"\n--json and -o FIGURE give the {len(differences):,} paired differences.")
    elif len(differences):
        console.print()
        _print_scores("Paired differences", differences, score_names)


def _print_scores(title: str, table: pd.DataFrame, score_names: Sequence[str]) -> None:
    """Print the scores as fractions, as the papers do."""
    bounds, columns = {f"{name}_{bound}" for name in score_names for bound in ("low", "high")}, {}
    for name in (name for name in table if name not in bounds):
        if name in score_names:
            estimates = table[[name, f"{name}_low", f"{name}_high"]].itertuples(index=False)
            columns[name] = [format_estimate(value, low, high, False) for value, low, high in estimates]
        else:
            columns[name] = [_format_label(value) for value in table[name]]
    console.print(title, style="bold")
    if len(score_names) > 8:
        header, *rows = ([name, *cells] for name, cells in columns.items())
        print_table(header, rows)
    else:
        print_table([name.replace("_", "\n") for name in columns], zip(*columns.values(), strict=True))


def _format_label(value: object) -> str:
    return "-" if pd.isna(value) or value == "" else f"{value:g}" if isinstance(value, float) else str(value)


def write_result(
    result: HumanBenchmarkResult | BenchmarkScores,
    outputs: Sequence[Path],
    decisions: Path | None,
    guard: InputGuard,
) -> None:
    """For the human benchmark, FIGURE.SUFFIX is the ranking, and FIGURE.curves.SUFFIX the accuracy curves."""
    write_outputs(result, outputs, guard)
    if isinstance(result, BenchmarkScores):
        return
    figure_paths = [path for path in outputs if path.suffix.lower()[1:] in FIGURE_FORMATS]
    write_outputs(result.curves, [path.with_suffix(f".curves{path.suffix}") for path in figure_paths], guard)
    if decisions:
        files = [
            (get_decisions_path(decisions.expanduser(), model.name, dataset), model.name, trials)
            for model in result.models
            for dataset, trials in model.trials.items()
        ]
        if len(paths := {path for path, _, _ in files}) < len(files):
            raise InputError("Two models' names differ only in _ and -, so their files have the same name.")
        guard.check_output_paths(paths)
        for file in files:
            write_decisions(*file)
