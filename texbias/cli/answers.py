"""The commands that analyse a sweep's results."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from texbias.cli.input_guard import InputGuard
from texbias.cli.result_source import ResultSource, add_source_options
from texbias.cli.views.console import console, print_table
from texbias.config.grid import parse_assignments
from texbias.io.files import stage_atomic_write

if TYPE_CHECKING:
    import pandas as pd

    from texbias.analysis.recipes import GroupedRecipes
    from texbias.analysis.result import AnalysisResult

_MAX_ROWS = 40

SweepArgument = Annotated[str, typer.Argument(metavar="SWEEP", help="The sweep's name.")]
SweepsArgument = Annotated[list[str], typer.Argument(metavar="SWEEP...", help="One sweep or several.")]
WhereOption = Annotated[
    list[str] | None, typer.Option(metavar="KEY=V[,V…]", help="Only these runs; repeatable.")
]
MinAccuracyOption = Annotated[float | None, typer.Option(help="Mask recipes under this fraction.")]
WithinOption = Annotated[
    float, typer.Option(help="The accuracy tolerance for selecting a recipe; 0.01 is one point.")
]
PeopleOption = Annotated[
    list[Path] | None,
    typer.Option(metavar="PATH", help="People's CSV files, or their directory, to compare with; repeatable."),
]
OutputsOption = Annotated[
    list[Path] | None,
    typer.Option(
        "-o", "--output", help="A figure (.png, .pdf, .svg) or a table (.csv, .parquet, .tex); repeatable."
    ),
]


@add_source_options
def plot_tradeoff(
    source: ResultSource,
    sweeps: SweepsArgument,
    colour: Annotated[
        str | None, typer.Option("--colour", "--color", metavar="FIELD", help="Default: the first axis.")
    ] = None,
    within: WithinOption = 0.01,
    where: WhereOption = None,
    min_accuracy: MinAccuracyOption = None,
    people: PeopleOption = None,
    outputs: OutputsOption = None,
) -> None:
    """Draw accuracy against shape bias, and select a recipe from the Pareto front."""
    from texbias.analysis.tradeoff import tradeoff

    guard = InputGuard(source.local_directory, people_paths=people)
    check_outputs(outputs, guard)
    result = tradeoff(_read_recipes(sweeps, source, where, min_accuracy, people), colour, within)
    console.print(f"The Pareto front, with 95% intervals. {result.recipes.mask_note}.")
    print_dataframe(result.front_table)
    console.print("", *result.describe_selections(), sep="\n")
    write_outputs(result, outputs or [source.get_figure_path("-".join(sweeps), "tradeoff.png")], guard)


@add_source_options
def show_effects(
    source: ResultSource,
    sweep: SweepArgument,
    where: WhereOption = None,
    min_accuracy: MinAccuracyOption = None,
    outputs: OutputsOption = None,
) -> None:
    """Show each axis's importance and log odds for each metric."""
    from texbias.analysis.effects import estimate_effects

    guard = InputGuard(source.local_directory)
    check_outputs(outputs, guard)
    result = estimate_effects(_read_recipes([sweep], source, where, min_accuracy))
    for table in result.tables.values():
        print_dataframe(table)
        console.print()
    write_outputs(result, outputs or [source.get_figure_path(sweep, "effects.png")], guard)


@add_source_options
def plot_correlation(
    source: ResultSource,
    sweeps: SweepsArgument,
    where: WhereOption = None,
    min_accuracy: MinAccuracyOption = None,
    outputs: OutputsOption = None,
) -> None:
    """Draw the correlation of shape bias with accuracy across recipes."""
    from texbias.analysis.correlation import compute_correlations

    guard = InputGuard(source.local_directory)
    check_outputs(outputs, guard)
    result = compute_correlations(_read_recipes(sweeps, source, where, min_accuracy))
    print_dataframe(result.fits)
    write_outputs(result, outputs or [source.get_figure_path("-".join(sweeps), "correlation.png")], guard)


@add_source_options
def plot_curves(
    source: ResultSource, sweep: SweepArgument, where: WhereOption = None, outputs: OutputsOption = None
) -> None:
    """Draw accuracy and shape bias over training."""
    from texbias.analysis.curves import aggregate_curves

    guard = InputGuard(source.local_directory)
    check_outputs(outputs, guard)
    result = aggregate_curves(_read_recipes([sweep], source, where, needs_bias=False))
    write_outputs(result, outputs or [source.get_figure_path(sweep, "curves.png")], guard)


@add_source_options
def plot_classes(
    source: ResultSource,
    sweep: SweepArgument,
    where: WhereOption = None,
    people: PeopleOption = None,
    outputs: OutputsOption = None,
) -> None:
    """Draw the scores of each class, with people's for comparison."""
    from texbias.analysis.classes import compute_class_scores

    guard = InputGuard(source.local_directory, people_paths=people)
    check_outputs(outputs, guard)
    result = compute_class_scores(_read_recipes([sweep], source, where, people=people))
    write_outputs(result, outputs or [source.get_figure_path(sweep, "classes.png")], guard)


@add_source_options
def compare_settings(
    source: ResultSource,
    sweep: SweepArgument,
    first: Annotated[str, typer.Argument(metavar="FIELD=V[,FIELD=V…]", help="Such as crop=center.")],
    second: Annotated[str, typer.Argument(metavar="FIELD=V[,FIELD=V…]", help="Such as crop=random.")],
    where: WhereOption = None,
    min_accuracy: MinAccuracyOption = None,
    people: PeopleOption = None,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", help="A .csv, .parquet or .tex file.")
    ] = None,
) -> None:
    """Show the paired difference between two settings, with all other fields equal."""
    from texbias.analysis.differences import compare_recipes
    from texbias.analysis.formatting.export import save_table
    from texbias.analysis.stats.cells import parse_run_filter

    InputGuard(source.local_directory, people_paths=people).check_output_paths([output] if output else [])
    recipes = _read_recipes([sweep], source, where, min_accuracy, people)
    table = compare_recipes(recipes, parse_run_filter(first), parse_run_filter(second))
    console.print(f"{first} minus {second}, in points, with 95% intervals. {recipes.mask_note}.")
    print_dataframe(table)
    if output:
        _print_paths(save_table(table, output))


@add_source_options
def write_report(
    source: ResultSource,
    sweep: SweepArgument,
    within: WithinOption = 0.01,
    where: WhereOption = None,
    min_accuracy: MinAccuracyOption = None,
    people: PeopleOption = None,
    output: Annotated[Path | None, typer.Option("-o", "--output", help="An .html file.")] = None,
    log: Annotated[bool, typer.Option(help="Also log it to MLflow, as the sweep's run `report`.")] = True,
) -> None:
    """Write a sweep's figures, runs, recipe and methods as one page."""
    from texbias.analysis.formatting.export import check_suffix
    from texbias.analysis.report.page import build_report

    path = (output or source.get_figure_path(sweep, "report.html")).expanduser()
    check_suffix(path, ("html", "htm"))
    InputGuard(source.local_directory, people_paths=people).check_output_paths([path])
    recipes = _read_recipes([sweep], source, where, min_accuracy, people, needs_bias=False)
    page = build_report(recipes, within, min_accuracy)
    with stage_atomic_write(path) as temporary_path:
        temporary_path.write_text(page.html, encoding="utf-8")
    console.print(*page.summary_sentences, sep="\n")
    _print_paths(path)
    if log:
        source.log_report(sweep, page.html, page.metrics, page.front_run_ids)


def _read_recipes(
    sweeps: list[str],
    source: ResultSource,
    where: list[str] | None,
    min_accuracy: float | None = None,
    people: list[Path] | None = None,
    needs_bias: bool = True,
) -> GroupedRecipes:
    from texbias.analysis.people import read_human_trials
    from texbias.analysis.recipes import group_recipes

    run_filter, human_trials = parse_assignments(where or []), read_human_trials(people or [])
    return group_recipes(source.read_results(sweeps), run_filter, min_accuracy, human_trials, needs_bias)


def check_outputs(outputs: Sequence[Path] | None, guard: InputGuard) -> None:
    from texbias.analysis.answer import FIGURE_FORMATS
    from texbias.analysis.formatting.export import TABLE_FORMATS, check_suffix

    for path in outputs or []:
        check_suffix(path, FIGURE_FORMATS + TABLE_FORMATS)
    guard.check_output_paths(outputs or [])


def write_outputs(result: AnalysisResult, outputs: Sequence[Path], guard: InputGuard) -> None:
    from texbias.analysis.answer import list_saved_paths, save

    guard.check_output_paths(path for output in outputs for path in list_saved_paths(result, output))
    for path in outputs:
        _print_paths(*save(result, path))


def _print_paths(*paths: Path) -> None:
    # Not on standard output, which may be JSON.
    print("Wrote", ", ".join(map(str, paths)), file=sys.stderr)


def print_dataframe(table: pd.DataFrame) -> None:
    from texbias.analysis.formatting.export import format_columns

    edge_count = _MAX_ROWS // 2
    if len(table) > 3 * _MAX_ROWS:
        console.print(f"The first and last {edge_count} of {len(table):,} rows; -o FILE.csv gives them all.")
        table = table.iloc[[*range(edge_count), *range(-edge_count, 0)]]
    columns = format_columns(table)
    headers = [name.replace("_", "\n").replace(" ", "\n") for name in columns]
    print_table(headers, zip(*columns.values(), strict=True))
