"""Running a sweep in this process, and printing its outcome."""

import os
import shlex
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from texbias.cli.views.console import console, format_count
from texbias.cli.views.progress import ConsoleCallback
from texbias.config.grid import COMPARISON_SCRIPT, Grid
from texbias.config.options import Options
from texbias.errors import InputError
from texbias.execution.launch_state import find_launched_clusters
from texbias.sweep.run import run_sweep

if TYPE_CHECKING:
    import pandas as pd

    from texbias.planning.plan import SweepPlan


def run_locally(grid: Grid, default_name: str, options: Options) -> None:
    try:
        with ConsoleCallback(console) as callback:
            outcome = run_sweep(grid, default_name, options, callback)
    except KeyboardInterrupt:
        console.print(
            "\nInterrupted. Results and checkpoints are kept, and the same command resumes the sweep."
        )
        raise typer.Exit(130) from None
    if outcome.runs is None:
        return
    _print_results(outcome.plan, outcome.runs, outcome.cells)
    if outcome.failures:
        print_failures(outcome.failures)
        raise typer.Exit(1)


def print_failures(tracebacks: Mapping[str, str]) -> None:
    """Print the first traceback and the number of failed runs to stderr."""
    print(
        f"\n{next(iter(tracebacks.values())).strip()}\nError: {format_count(len(tracebacks), 'run')} failed. "
        "MLflow has each traceback, and running the sweep again retries the failed runs.",
        file=sys.stderr,
    )


def _print_results(plan: SweepPlan, runs: pd.DataFrame, cells: pd.DataFrame | None) -> None:
    from texbias.cli.views.summary import format_status_line, print_recipe_table, print_summary
    from texbias.cli.views.sweep_heatmap import update_heatmap

    output_directory = plan.options.output_directory
    # After `ray up`, the suggested commands would read the cluster's results unless they have --out.
    is_default = output_directory == Path("results") and not find_launched_clusters()
    out_arguments = [] if is_default else ["--out", str(output_directory)]
    console.print()
    if plan.search:
        front = plan.search.get_pareto_front()
        console.print(format_status_line(runs), style="bold")
        title = "The best trade-offs:" if cells is None else "The best trade-offs, before confirmation:"
        console.print(title if front else "No run reached the floor on accuracy: see --min-accuracy.")
        print_recipe_table(runs, front, plan.search.metric)
        if plan.search.metric == "shape_bias":
            console.print(f"\n`{shlex.join(['texbias', 'tradeoff', plan.name, *out_arguments])}` draws them.")
    elif plan.grid.figure == COMPARISON_SCRIPT:
        from texbias.cli.comparison_report import report_comparison

        print_summary(runs, shows_recipes=False)
        try:
            report_comparison(plan.name, output_directory)
        except InputError as error:
            console.print(f"\nNo comparison yet. {error}")
    elif plan.grid.figure:
        print_summary(runs)
        command = ["python", plan.grid.figure, "--sweep", plan.name, *out_arguments]
        console.print(f"\nThe experiment's table or figure, in a checkout: {shlex.join(command)}")
    else:
        print_summary(runs)
        try:
            figure_path = update_heatmap(runs, output_directory, plan.options.cache_directory)
            console.print(f"\nHeatmap: {figure_path}")
        except InputError as error:
            console.print(f"\nNo heatmap yet; draw one with `texbias heatmap`. {error}")
    if plan.seed_allocator and cells is not None:
        from texbias.cli.views.seed_answer import print_seed_answer

        console.print()
        print_seed_answer(plan.seed_allocator, cells)
        console.print()
    console.print(f"Browse the runs: {shlex.join([_find_executable(), 'ui', *out_arguments])}")


def _find_executable() -> str:
    """Return `texbias`, or its path in this virtual environment if it is not on `PATH`."""
    path = Path(sys.executable).with_name("texbias")
    return "texbias" if shutil.which("texbias") or not path.exists() else os.path.relpath(path)
