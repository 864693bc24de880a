"""The `heatmap` command."""

from pathlib import Path
from typing import Annotated

import typer

from texbias.cli.answers import SweepArgument, WhereOption
from texbias.cli.input_guard import InputGuard
from texbias.cli.result_source import ResultSource, add_source_options
from texbias.cli.views.console import console
from texbias.config.grid import parse_assignments
from texbias.errors import InputError


@add_source_options
def plot_heatmap(
    source: ResultSource,
    sweep: SweepArgument,
    x: Annotated[str | None, typer.Option("-x", metavar="FIELD", help="Default: the first axis.")] = None,
    y: Annotated[str | None, typer.Option("-y", metavar="FIELD", help="Default: the second axis.")] = None,
    by: Annotated[
        list[str] | None, typer.Option(metavar="FIELD", help="A row of panels for each value; repeatable.")
    ] = None,
    where: WhereOption = None,
    metric: Annotated[
        list[str] | None, typer.Option(help="A panel to draw; repeatable. Default: the four of Figure 6.")
    ] = None,
    difference: Annotated[
        str | None, typer.Option(metavar="FIELD=A,B", help="Draw the paired difference A minus B.")
    ] = None,
    vmin: Annotated[
        float | None,
        typer.Option(help="The colour scale's lower limit; 0.2 is 20%. Default: from the noise."),
    ] = None,
    vmax: Annotated[float | None, typer.Option(help="The colour scale's upper limit.")] = None,
    min_accuracy: Annotated[
        float | None, typer.Option(help="Mask cells whose accuracy is below this fraction.")
    ] = None,
    output: Annotated[Path | None, typer.Option("-o", "--output", help="A .png, .pdf or .svg file.")] = None,
) -> None:
    """Draw accuracy and shape bias over two axes, averaged over seeds, with their intervals."""
    from texbias.analysis.answer import check_figure_format, list_saved_paths, save
    from texbias.analysis.heatmap import FIGURE_6_METRICS, heatmap_cells

    output = output or source.get_figure_path(sweep, "difference.png" if difference else "png")
    check_figure_format(output)
    panel_fields = [field.strip() for fields in by or [] for field in fields.split(",")]
    filters, sides = parse_assignments(where or []), _parse_difference(difference) if difference else None
    results, metrics = source.read_available_results(sweep), metric or FIGURE_6_METRICS
    cells = heatmap_cells(results, x, y, panel_fields, filters, metrics, min_accuracy, sides, vmin, vmax)
    InputGuard(source.local_directory).check_output_paths(list_saved_paths(cells, output))
    _, table_path = save(cells, output)
    if added_fields := ", ".join(cells.panel_fields[len(panel_fields) :]):
        console.print(f"The runs also differ in {added_fields}, so each value has its own panels.")
    console.print(f"Heatmap: {output}\nTable: {table_path}")


def _parse_difference(text: str) -> tuple[str, str, str]:
    match list(parse_assignments([text]).items()):
        case [(field, [first, second])]:
            return field, first, second
    raise InputError(f"--difference takes a field and two values, as in crop=center,random, not {text!r}.")
