"""The console, the options and the formatting that all commands share."""

import atexit
import gc
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from texbias.errors import InputError
from texbias.io.files import sanitize_file_name


def create_console(**options: Any) -> Console:
    # Markup would interpret brackets in users' names, and wrapping would split paths.
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True, **options)


console = create_console()

OutOption = Annotated[Path, typer.Option(metavar="DIR", envvar="TEXBIAS_OUT", help="The results directory.")]
ClusterOption = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help="Use the cluster of `ray up FILE`. Default: the one started from this checkout.",
    ),
]
AddressOption = Annotated[
    str | None, typer.Option(metavar="URL", help="Use the cluster whose dashboard is forwarded to URL.")
]
LocalOption = Annotated[
    bool, typer.Option("--local", help="Use this machine, even if `ray up` has started a cluster.")
]
StimuliOption = Annotated[
    str | None,
    typer.Option(
        metavar="PATH",
        help="Cue-conflict images. Default: TEXBIAS_STIMULI, or else Geirhos's, downloaded once.",
    ),
]


def create_app(help: str | None = None) -> typer.Typer:
    return typer.Typer(help=help, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def run_app(app: typer.Typer) -> None:
    # Imports and large tables make millions of long-lived objects, and scanning them takes seconds.
    gc.set_threshold(200_000)
    atexit.register(_skip_final_collection)
    try:
        app()
    except (InputError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)


def _skip_final_collection() -> None:
    """Exit without the interpreter's final garbage collection, which takes 1 to 3 s."""
    gc.freeze()
    # Triton's nanobind then reports its uncollected types as leaks, on file descriptor 2, and has no switch
    # in Python. `sys.stderr` moves to a duplicate, so that the remaining exit handlers can report errors.
    sys.stderr.flush()
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace", closefd=False)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def build_figure_path(output_directory: Path, name: str, suffix: str = "png") -> Path:
    return output_directory / "figures" / f"{sanitize_file_name(name)}.{suffix}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for name in header:
        table.add_column(name, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*row)
    create_console(width=10_000).print(table)  # the terminal's width would truncate numbers


def format_percent(fraction: float) -> str:
    return f"{fraction:.1%}" if fraction == fraction else "-"


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:,.1f} h"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
