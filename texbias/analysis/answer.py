"""Draws an analysis result, and saves its figure and tables."""

import io
from pathlib import Path
from typing import TYPE_CHECKING, Any

from texbias.analysis.formatting.export import TABLE_FORMATS, check_suffix, save_table
from texbias.analysis.result import AnalysisResult
from texbias.io.files import stage_atomic_write

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FIGURE_FORMATS = ("png", "pdf", "svg")

_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a user's name may contain `$`
    "text.usetex": False,
    "font.size": 9,
    "pdf.fonttype": 42,  # journals reject Type 3 fonts
    "svg.fonttype": "none",
    "hatch.linewidth": 0.6,
    "legend.frameon": False,
}


def check_figure_format(path: Path) -> None:
    check_suffix(path, FIGURE_FORMATS)


def draw_figure(result: AnalysisResult) -> Figure:
    # Imported here, so that saving a table does not import matplotlib.
    import matplotlib

    from texbias.analysis.plots.registry import import_draw_function

    with matplotlib.rc_context(_STYLE):
        return import_draw_function(type(result))(result)


def render_figure(
    result: AnalysisResult, file_format: str = "png", dpi: float = 200, max_pixels: int = 16_000
) -> bytes:
    import matplotlib

    figure, image = draw_figure(result), io.BytesIO()
    with matplotlib.rc_context(_STYLE):
        # With a layout engine set, savefig would render the figure twice.
        if engine := figure.get_layout_engine():
            engine.execute(figure)
            figure.set_layout_engine(None)
        figure.savefig(image, format=file_format, dpi=min(dpi, max_pixels / max(figure.get_size_inches())))
    return image.getvalue()


def get_table_path(figure_path: Path, table_name: str) -> Path:
    # Not FIGURE.csv, which may be the user's export of the runs.
    return figure_path.with_suffix(f".{table_name}.csv")


def list_saved_paths(result: AnalysisResult, path: Path) -> list[Path]:
    """Return the paths that `save` writes."""
    is_figure = path.suffix.lower()[1:] in FIGURE_FORMATS
    return [path, *(get_table_path(path, name) for name in (result.tables if is_figure else ()))]


def save(answer: AnalysisResult, path: str | Path) -> list[Path]:
    """Write the figure and a CSV file of each table, or only the main table, by the suffix of `path`."""
    path = Path(path).expanduser()
    file_format = check_suffix(path, FIGURE_FORMATS + TABLE_FORMATS)
    if file_format in TABLE_FORMATS:
        return [save_table(answer.main_table, path)]
    with stage_atomic_write(path) as temporary_path:
        temporary_path.write_bytes(render_figure(answer, file_format))
        table_paths = [save_table(table, get_table_path(path, name)) for name, table in answer.tables.items()]
    return [path, *table_paths]
