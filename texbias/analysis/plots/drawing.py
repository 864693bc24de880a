"""The drawing functions that the figures share."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from texbias.analysis.formatting.labels import DEMO_WARNING, format_heading, get_display_scale

# Okabe and Ito's palette, which is safe for common colour blindness. The markers encode the series too.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
MARKERS = ("o", "s", "^", "D", "v", "P", "X", "<")


def get_series_style(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)]}


def create_figure(width: float, height: float, title: str, demo: bool, note: str = "") -> Figure:
    figure = Figure(figsize=(width, height), layout="constrained")
    set_title(figure, title, demo, note)
    return figure


def set_title(figure: Figure, title: str, demo: bool, note: str) -> None:
    lines = [textwrap.fill(text, int(11 * figure.get_figwidth())) for text in (title, note) if text]
    figure.suptitle("\n".join(lines + [DEMO_WARNING] * demo))


def style_axes(axes: Axes, x: str | None = None, y: str | None = None) -> None:
    """Draw a light grid, and label the axes with the headings of the columns `x` and `y`."""
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="0.92", linewidth=0.6)
    axes.set_axisbelow(True)
    if x:
        axes.set_xlabel(format_heading(x))
    if y:
        axes.set_ylabel(format_heading(y))


def get_display_values(table: pd.DataFrame, column: str, suffix: str = "") -> np.ndarray:
    """Return a column, or one of its bounds, in the unit of its heading."""
    return table[column + suffix].to_numpy(dtype=float) * get_display_scale(column)


def plot_estimates(axes: Axes, table: pd.DataFrame, column: str, positions: Any, **style: Any) -> None:
    """Plot `column` on the x axis against `positions`, with its intervals if it has any."""
    axes.plot(
        get_display_values(table, column), positions, linestyle="", markersize=4.5, clip_on=False, **style
    )
    if f"{column}_low" in table:
        low, high = (get_display_values(table, column, bound) for bound in ("_low", "_high"))
        axes.hlines(positions, low, high, color=style["color"], linewidth=1.1)


def set_row_labels(axes: Axes, names: Sequence[str]) -> None:
    """Label rows 0, 1… from the top."""
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.5, -0.5)


def estimate_label_width(names: Sequence[str]) -> float:
    """Return the approximate width of the longest line, in inches."""
    return 0.075 * max(len(line) for name in names for line in name.splitlines() or [""])


def add_bottom_legend(
    figure: Figure, handles: Sequence[Any], column_count: int, title: str | None = None
) -> None:
    labels = [textwrap.fill(handle.get_label(), int(12 * figure.get_figwidth())) for handle in handles]
    column_count = max(
        1, min(column_count, int(figure.get_figwidth() / (0.6 + estimate_label_width(labels))))
    )
    figure.legend(handles, labels, loc="outside lower center", ncols=column_count, title=title)
    # Add the legend's height, so that the panels keep theirs.
    line_count = max(label.count("\n") + 1 for label in labels) * -(-len(labels) // column_count)
    figure.set_figheight(figure.get_figheight() + 0.2 * line_count)
