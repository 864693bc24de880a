"""Draws a heatmap at the width of a paper's column, or of its page if it has several panels.

Positions are computed in inches, because a layout engine takes longer than the rest of the command.
"""

import math
import textwrap
from typing import Any, Literal

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection, QuadMesh
from matplotlib.colors import Colormap, ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from texbias.analysis.formatting.labels import (
    DEMO_WARNING,
    format_heading,
    format_value_labels,
    get_display_scale,
    is_fraction,
)
from texbias.analysis.heatmap import Heatmap
from texbias.analysis.stats.cell_tests import is_minimised
from texbias.analysis.stats.cells import is_numeric_column, sort_unique
from texbias.config.values import format_value

_STATE_STYLES: dict[str, dict[str, Any]] = {
    "masked": {"facecolor": "0.85", "edgecolor": "white"},
    "diverged": {"facecolor": "white", "edgecolor": "#d55e00", "hatch": "xxx"},
    "missing": {"facecolor": "white", "edgecolor": "0.65", "hatch": ".."},
}
_TIE_STYLE: dict[str, Any] = {"marker": "o", "color": "white", "mec": "black", "linestyle": ""}
_CHANCE_METRICS = ("val_accuracy", "best_val_accuracy", "shape_accuracy", "texture_accuracy")

# On a longer axis, cells are too small for numbers, so intervals and seed counts get their own panels.
_MAX_ANNOTATED_VALUES = 8
_MAX_NUMERIC_TICKS = 7

# In inches.
_PANEL_WIDTH, _CELL_WIDTH, _CELL_HEIGHT, _TITLE_HEIGHT = 3.4, 0.36, 0.37, 0.3
_COLOUR_BAR_WIDTH, _LINE_HEIGHT, _CHARACTER_WIDTH = 0.72, 0.16, 0.062

_PanelKind = Literal["mean", "margin", "seeds"]


class _Grid:
    """The ticks and sizes that all panels share."""

    def __init__(self, heatmap: Heatmap) -> None:
        self.heatmap = heatmap
        columns = heatmap.cells[heatmap.x], heatmap.cells[heatmap.y]
        self.x_labels, self.y_labels = (format_value_labels(sort_unique(column)) for column in columns)
        self.shape = y_count, x_count = len(self.y_labels), len(self.x_labels)
        self.is_annotated = max(self.shape) <= _MAX_ANNOTATED_VALUES
        # Every name needs its label, but numbers can be interpolated.
        self.x_stride, self.y_stride = (
            math.ceil(column.nunique() / _MAX_NUMERIC_TICKS)
            if is_numeric_column(column) and not self.is_annotated
            else 1
            for column in columns
        )
        self.panels = _list_panels(heatmap, self.is_annotated)
        self.column_count = min(2, len(self.panels))
        self.left = 0.32 + _CHARACTER_WIDTH * max(map(len, self.y_labels))
        cell_width = _CELL_WIDTH if self.is_annotated else 0.13 / self.x_stride
        full_width = _PANEL_WIDTH - self.left / self.column_count - _COLOUR_BAR_WIDTH
        self.width = max(full_width, cell_width * x_count, 1.5)
        cell_height = _CELL_HEIGHT if self.is_annotated else 0.13 / self.y_stride
        self.height = max(cell_height * y_count, 1.4)
        label_width = _CHARACTER_WIDTH * max(map(len, self.x_labels))
        self.is_rotated = label_width + 0.03 > self.width * self.x_stride / x_count
        self.bottom = 0.46 + self.is_rotated * 0.7 * label_width

    def add_axes(self, figure: Figure, index: int, row_top: float) -> tuple[Axes, Axes]:
        """Add a panel and its colour bar to the row that starts `row_top` inches below the figure's top."""
        size, (line, column) = np.tile(figure.get_size_inches(), 2), divmod(index, self.column_count)
        left = self.left + column * (self.width + _COLOUR_BAR_WIDTH)
        bottom = size[1] - row_top - (line + 1) * (_TITLE_HEIGHT + self.height)
        axes = figure.add_axes(tuple([left, bottom, self.width, self.height] / size))
        colour_axes = figure.add_axes(tuple([left + self.width + 0.06, bottom, 0.09, self.height] / size))
        rotation: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
        axes.xaxis.set_visible(index + self.column_count >= len(self.panels))
        axes.yaxis.set_visible(column == 0)
        for axis, field, labels, stride, style in (
            (axes.xaxis, self.heatmap.x, self.x_labels, self.x_stride, rotation if self.is_rotated else {}),
            (axes.yaxis, self.heatmap.y, self.y_labels, self.y_stride, {}),
        ):
            if axis.get_visible():
                axis.set_ticks(np.arange(0, len(labels), stride) + 0.5, labels[::stride], size=7, **style)
                axis.set_label_text(format_heading(field), size=7.5)
        return axes, colour_axes


def draw_heatmap(heatmap: Heatmap) -> Figure:
    grid, cells = _Grid(heatmap), heatmap.cells
    cell_count = math.prod(grid.shape)
    rows = [cells.iloc[start : start + cell_count] for start in range(0, len(cells), cell_count)]
    width = grid.left + grid.column_count * (grid.width + _COLOUR_BAR_WIDTH)

    def wrap_lines(*texts: str) -> list[str]:
        return [line for text in texts for line in textwrap.wrap(text, int(14 * width))]

    title = wrap_lines(_format_title(heatmap), heatmap.outdated_note, DEMO_WARNING * heatmap.demo)
    row_titles = [wrap_lines(_format_row_title(heatmap, row)) for row in rows]
    row_title_height = _LINE_HEIGHT * max(map(len, row_titles))
    line_count = math.ceil(len(grid.panels) / grid.column_count)
    row_height = row_title_height + line_count * (_TITLE_HEIGHT + grid.height) + grid.bottom
    handles = _create_legend_handles(heatmap, grid.is_annotated)
    labels = [textwrap.fill(str(handle.get_label()), int(17 * (width - 0.5))) for handle in handles]
    legend_height = 0.1 + sum(0.155 + 0.12 * label.count("\n") for label in labels)
    top = 0.1 + _LINE_HEIGHT * len(title)
    height = top + row_height * len(rows) + legend_height

    figure = Figure(figsize=(width, height))
    figure.suptitle("\n".join(title), y=1 - 0.05 / height, size=9)
    for row, row_title in zip(rows, row_titles, strict=True):
        figure.text(0.5, 1 - top / height, "\n".join(row_title), ha="center", va="top", size=8, weight="bold")
        for index, (metric, kind) in enumerate(grid.panels):
            _draw_panel(*grid.add_axes(figure, index, top + row_title_height), grid, row, metric, kind)
        top += row_height
    figure.legend(handles, labels, loc="lower left", fontsize=7)
    return figure


def _list_panels(heatmap: Heatmap, is_annotated: bool) -> list[tuple[str, _PanelKind]]:
    panels: list[tuple[str, _PanelKind]] = []
    for metric in heatmap.metrics:
        panels.append((metric, "mean"))
        if not is_annotated and heatmap.cells[f"{metric}_low"].notna().any():
            panels.append((metric, "margin"))
    if not is_annotated and _has_unequal_seed_counts(heatmap):
        panels.append(("finished", "seeds"))
    return panels


def _has_unequal_seed_counts(heatmap: Heatmap) -> bool:
    return bool(heatmap.cells.finished.between(1, heatmap.seed_count - 1).any())


def _get_margins(cells: pd.DataFrame, metric: str) -> pd.Series:
    """A bound that was clipped to 0 or 1 is the nearer one."""
    return np.maximum(cells[f"{metric}_high"] - cells[metric], cells[metric] - cells[f"{metric}_low"])


def _get_chance_levels(heatmap: Heatmap, cells: pd.DataFrame, metric: str) -> list[float]:
    if heatmap.difference_label or metric not in _CHANCE_METRICS:
        return []
    return sort_unique(1 / cells.classes[cells.classes > 0])


def compute_colour_range(heatmap: Heatmap, metric: str) -> tuple[float, float]:
    """Return a range that contains chance and each shown cell's interval. All rows of panels share it."""
    shown = heatmap.cells[heatmap.cells.state == "shown"]
    values = shown[[metric, f"{metric}_low", f"{metric}_high"]].to_numpy().ravel()
    bounds = [*values[np.isfinite(values)], *_get_chance_levels(heatmap, shown, metric)]
    if is_fraction(metric) and not heatmap.difference_label and shown[f"{metric}_low"].isna().all():
        bounds += [0, 1]  # the noise is unknown
    if heatmap.difference_label:
        bounds += [-bound for bound in bounds]
    low, high = min(bounds, default=0), max(bounds, default=1)
    if low == high:
        low, high = low - 0.01, high + 0.01
    vmin, vmax = heatmap.colour_limits
    if heatmap.difference_label:  # one limit sets both, so that zero stays in the centre
        if vmin is None and vmax is not None and vmax > 0:
            vmin = -vmax
        elif vmax is None and vmin is not None and vmin < 0:
            vmax = -vmin
    # One limit can lie beyond the other's default.
    if vmin is not None:
        low, high = vmin, high if high > vmin else vmin + high - low
    if vmax is not None:
        low, high = low if low < vmax else vmax - high + low, vmax
    return low, high


def _create_diverging_colours(low: float, high: float) -> Colormap:
    """Return the part of a red and blue scale in which zero is white between these limits."""
    positions = 0.5 + np.linspace(low, high, 255) / (2 * max(-low, high))
    return ListedColormap(colormaps["RdBu_r"](positions))


def _draw_panel(
    axes: Axes, colour_axes: Axes, grid: _Grid, row: pd.DataFrame, metric: str, kind: _PanelKind
) -> None:
    heatmap, unit, title = grid.heatmap, get_display_scale(metric), format_heading(metric)
    if kind == "mean":
        values, limits = row[metric], compute_colour_range(heatmap, metric)
        colours = _create_diverging_colours(*limits) if heatmap.difference_label else colormaps["viridis"]
        title = title.replace("(%)", "(points)") if heatmap.difference_label else title
    else:
        all_values = heatmap.cells.finished if kind == "seeds" else _get_margins(heatmap.cells, metric)
        highest = np.nan_to_num(all_values[heatmap.cells.state == "shown"].max())
        values, limits, colours = all_values[row.index], (0, highest or 1), colormaps["Purples"]
        title = "Seeds" if kind == "seeds" else "± for 95%" + ", in points" * (unit == 100)
    values = unit * values.where(row.state == "shown").to_numpy(dtype=float)
    scale = Normalize(unit * limits[0], unit * limits[1])
    line_width = 0.5 * grid.is_annotated
    mesh = axes.pcolormesh(values.reshape(grid.shape), cmap=colours, norm=scale, ec="white", lw=line_width)
    # With `y` set, Matplotlib does not measure the ticks to position the title.
    axes.set_title(title, y=1, pad=4, size=min(8.5, 130 * (grid.width + 1) / len(title)))
    ticks = MaxNLocator(5, steps=[1, 2, 5, 10], integer=kind == "seeds")
    axes.figure.colorbar(mesh, cax=colour_axes, ticks=ticks).ax.tick_params(labelsize=7)

    corners = np.stack(np.divmod(np.arange(len(row)), grid.shape[1])[::-1], axis=1)
    for state, style in _STATE_STYLES.items():
        squares = corners[row.state == state, None] + [[0, 0], [1, 0], [1, 1], [0, 1]]
        axes.add_collection(PolyCollection(squares, linewidth=line_width, **style), autolim=False)
    if kind != "mean":
        return
    _mark_chance(colour_axes, [unit * level for level in _get_chance_levels(heatmap, row, metric)])
    tied_corners = corners[row[f"{metric}_tied"].fillna(False).to_numpy(dtype=bool)]
    cell_size = np.array([grid.width, grid.height]) / grid.shape[::-1]
    offset, size = (1 - 0.045 / cell_size, 3) if grid.is_annotated else (0.5, min(3, 26 * cell_size.min()))
    axes.plot(*(tied_corners + offset).T, markersize=size, mew=size / 6, **_TIE_STYLE)
    if grid.is_annotated:
        _annotate_cells(axes, mesh, heatmap, row, metric, corners)


def _mark_chance(colour_axes: Axes, levels: list[float]) -> None:
    low, high = colour_axes.get_ylim()
    if not (levels := [level for level in levels if low <= level <= high]):
        return
    ticks = [
        tick
        for tick in colour_axes.get_yticks()
        if low <= tick <= high and min(abs(tick - level) for level in levels) > 0.1 * (high - low)
    ]
    colour_axes.set_yticks(ticks + levels, [f"{tick:g}" for tick in ticks] + ["chance"] * len(levels))
    colour_axes.hlines(levels, 0, 1, color="white", linewidth=0.8)


def _annotate_cells(
    axes: Axes, mesh: QuadMesh, heatmap: Heatmap, row: pd.DataFrame, metric: str, corners: np.ndarray
) -> None:
    unit, shows_seeds = get_display_scale(metric), _has_unequal_seed_counts(heatmap)
    value_format = "+" * bool(heatmap.difference_label) + (".1f" if unit == 100 else ".3g")
    columns = row.state, row.finished, unit * row[metric], unit * _get_margins(row, metric)
    for (x, y), state, seed_count, value, margin in zip(corners + 0.5, *columns, strict=True):
        # A masked cell still shows its accuracy.
        if state != "shown" and (state, metric) != ("masked", "val_accuracy"):
            continue
        lines = ["n/a" if math.isnan(value) else format(value, value_format)]
        lines += [] if math.isnan(margin) else [f"±{margin:.1f}" if unit == 100 else f"±{margin:.2g}"]
        lines += [f"n={seed_count}"] * shows_seeds
        is_filled = state == "shown" and not math.isnan(value)
        is_dark = is_filled and np.dot(mesh.cmap(mesh.norm(value))[:3], [0.3, 0.59, 0.11]) < 0.5
        style: dict[str, Any] = {"size": 6.5, "linespacing": 1, "color": "white" if is_dark else "black"}
        axes.text(x, y, "\n".join(lines), ha="center", va="center", **style)


def _format_title(heatmap: Heatmap) -> str:
    seed_note = "one seed"
    if heatmap.seed_count > 1:
        seed_note = f"mean of {'up to ' * _has_unequal_seed_counts(heatmap)}{heatmap.seed_count} seeds"
    return f"{heatmap.name}: {seed_note}" + (heatmap.difference_label and f". {heatmap.difference_label}")


def _format_row_title(heatmap: Heatmap, row: pd.DataFrame) -> str:
    return ", ".join(f"{field} = {format_value(row[field].tolist()[0])}" for field in heatmap.panel_fields)


def _create_legend_handles(heatmap: Heatmap, is_annotated: bool) -> list[Line2D | Patch]:
    cells, handles = heatmap.cells, list[Line2D | Patch]()
    has_seed_variance = cells.finished.max() > 1
    if cells[[f"{metric}_tied" for metric in heatmap.metrics]].any(axis=None):
        directions = {"lowest" if is_minimised(metric) else "highest" for metric in heatmap.metrics}
        reference = "the best" if len(directions) > 1 else f"the {directions.pop()}"
        label = f"Not distinguishable from {'0' if heatmap.difference_label else reference}"
        handles.append(
            Line2D([], [], label=f"{label} (paired, corrected)", markersize=3, mew=0.5, **_TIE_STYLE)
        )
    notes = {
        (True, True): "±: 95% interval over seeds and, for cue conflict, stimuli",
        (True, False): "±: 95% interval over seeds only",
        (False, True): "±: 95% interval over stimuli only: it omits the variance between seeds",
        (False, False): "No intervals: they need a second seed",
    }
    handles.append(Patch(label=notes[has_seed_variance, heatmap.has_stimulus_variance], visible=False))
    if is_annotated and _has_unequal_seed_counts(heatmap):
        handles.append(Patch(label="n: the cell's finished seeds", visible=False))

    datasets = cells.dropna(subset="min_accuracy").drop_duplicates(
        "data" if "data" in cells else "min_accuracy"
    )
    thresholds = f"{datasets.min_accuracy.max():.1%}"
    if "data" in cells and datasets.min_accuracy.nunique() > 1:
        thresholds = ", ".join(f"{cell.min_accuracy:.1%} on {cell.data}" for cell in datasets.itertuples())
    labels = {
        "masked": f"Masked: accuracy under {thresholds}",
        "diverged": "Diverged",
        "missing": "No result",
    }
    states = [state for state in labels if (cells.state == state).any()]
    return handles + [Patch(label=labels[state], **_STATE_STYLES[state]) for state in states]
