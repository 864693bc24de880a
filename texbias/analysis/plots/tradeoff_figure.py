"""Draws the trade-off between accuracy and shape bias."""

import textwrap
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from texbias.analysis.formatting.labels import format_heading, format_value_labels
from texbias.analysis.plots.drawing import (
    add_bottom_legend,
    create_figure,
    get_display_values,
    get_series_style,
    style_axes,
)
from texbias.analysis.stats.arguments import UNSET_ARGUMENT, drop_unset_arguments
from texbias.analysis.stats.cells import is_logarithmic, is_numeric_column, sort_unique
from texbias.analysis.tradeoff import Tradeoff

_FRONT: dict[str, Any] = {"color": "black", "linewidth": 1, "marker": ".", "markersize": 3}
_SELECTED: dict[str, Any] = {"marker": "o", "markersize": 13, "fillstyle": "none", "color": "black", "ls": ""}
_TOLERANCE: dict[str, Any] = {"color": "#f0e442", "alpha": 0.25, "linewidth": 0}
_INTERVAL: dict[str, Any] = {"color": "0.72", "linewidth": 0.8, "zorder": 0.8}
_EQUAL_BIAS: dict[str, Any] = {"color": "0.6", "linewidth": 0.6, "linestyle": ":", "zorder": 0.7}

# With more recipes than this, intervals are drawn only for the selected one, and for the front's bias.
_MAX_INTERVALS = 12
_MAX_LEGEND_VALUES = 8
_MAX_FRONT_LABELS = 7


def draw_tradeoff(tradeoff: Tradeoff) -> Figure:
    recipes, table = tradeoff.recipes, tradeoff.table
    datasets = table.groupby(recipes.cells.data)
    title = f"{recipes.name}, a point for each recipe. {recipes.mask_note}"
    figure = create_figure(6.8, 0.7 + 2.9 * len(datasets), title, recipes.demo, recipes.outdated_note)
    panels = figure.subplots(len(datasets), 2, squeeze=False)
    palette = _Palette(table, tradeoff.colour)
    front_labels: list[str] = []
    show_all_intervals = (~table.masked).sum() <= _MAX_INTERVALS
    for (left, right), (data, rows) in zip(panels, datasets, strict=True):
        rows = rows[~rows.masked & rows.shape_bias.notna()]
        left.set_title(data if len(datasets) > 1 else "", pad=16, weight="bold")
        right.set_title(left.get_title(), pad=16, weight="bold")
        _draw_points(left, rows, "val_accuracy", "shape_bias", palette, show_all_intervals)
        _draw_points(right, rows, "texture_accuracy", "shape_accuracy", palette, show_all_intervals)
        if not rows.empty:
            front = rows[rows.front].sort_values("val_accuracy")
            accuracy = get_display_values(front, "val_accuracy")
            left.plot(accuracy, get_display_values(front, "shape_bias"), **_FRONT)
            front_labels += _number_front(left, tradeoff, front, len(front_labels) + 1)
            if not show_all_intervals:
                bounds = (get_display_values(front, "shape_bias", bound) for bound in ("_low", "_high"))
                left.vlines(accuracy, *bounds, alpha=0.5, **_INTERVAL)
            left.axvspan(max(0, accuracy[-1] - 100 * tradeoff.within), accuracy[-1], zorder=0.6, **_TOLERANCE)
            _draw_equal_bias_lines(right, get_display_values(rows, "shape_bias"))

    handles = [
        Line2D([], [], label="Pareto front", **_FRONT),
        Patch(label=tradeoff.tolerance_label.capitalize(), **_TOLERANCE),
        Line2D([], [], label="The most shape-biased of those", **_SELECTED),
        Line2D([], [], label="95% intervals", **_INTERVAL),
        Line2D([], [], label="Equal shape bias", **_EQUAL_BIAS),
        *(Patch(label=label, visible=False) for label in front_labels),
    ]
    add_bottom_legend(figure, handles, 2)
    palette.add_legend(figure, panels)
    return figure


def _number_front(axes: Axes, tradeoff: Tradeoff, front: pd.DataFrame, first_number: int) -> list[str]:
    """Number the front's points, or a spread of them around the selected one. Return the legend's labels."""
    points = np.stack([get_display_values(front, name) for name in ("val_accuracy", "shape_bias")], axis=1)
    spans = np.ptp([axes.get_xlim(), axes.get_ylim()], axis=1)
    indices = [int(front.pick.to_numpy().argmax())]
    while len(indices) < min(len(front), _MAX_FRONT_LABELS):
        distances = np.linalg.norm((points[:, None] - points[indices]) / spans, axis=2).min(axis=1)
        if distances.max() < 0.05:  # the numbers would overlap
            break
        indices.append(int(distances.argmax()))
    labels = []
    for number, index in enumerate(sorted(indices), first_number):
        axes.annotate(str(number), points[index], (5, 6), textcoords="offset points", size=8, weight="bold")
        labels.append(f"{number}: {tradeoff.recipes.format_label(front.index[index])}")
    return labels


def _draw_points(
    axes: Axes, rows: pd.DataFrame, x: str, y: str, palette: _Palette, show_all_intervals: bool
) -> None:
    style_axes(axes, x, y)
    axes.locator_params(nbins=5)
    axes.margins(0.08)
    size = 30 if len(rows) < 300 else 9
    for group, style in palette.split_rows(rows):
        x_values, y_values = get_display_values(group, x), get_display_values(group, y)
        axes.scatter(x_values, y_values, size, linewidths=0.3, edgecolors="0.2", **style)
    selected = rows[rows.pick]
    axes.plot(get_display_values(selected, x), get_display_values(selected, y), **_SELECTED)
    interval_rows = rows if show_all_intervals else selected
    for draw_lines, position, extent in ((axes.vlines, x, y), (axes.hlines, y, x)):
        low, high = (get_display_values(interval_rows, extent, suffix) for suffix in ("_low", "_high"))
        draw_lines(get_display_values(interval_rows, position), low, high, **_INTERVAL)


def _draw_equal_bias_lines(axes: Axes, biases: np.ndarray) -> None:
    """Crossing these lines leftwards is a loss of texture accuracy, and upwards a gain of shape accuracy."""
    (left, right), (bottom, top) = axes.get_xlim(), axes.get_ylim()
    axes.set(xlim=(max(left, 0), right), ylim=(max(bottom, 0), top))
    axes.grid(False)
    for bias in MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(biases.min() - 2, biases.max() + 2):
        if 0 < bias < 100:
            slope = bias / (100 - bias)
            x = min(right, top / slope)
            if x > left and slope * x > bottom:
                axes.axline((0, 0), slope=slope, **_EQUAL_BIAS)
                alignment = {"ha": "left", "va": "center"} if x == right else {"ha": "center", "va": "bottom"}
                axes.annotate(
                    f"{bias:g}%",
                    (x, slope * x),
                    (2, 2),
                    textcoords="offset points",
                    size=8,
                    color="0.35",
                    annotation_clip=False,
                    **alignment,  # type: ignore[arg-type]
                )


class _Palette:
    """Styles for the values of one field: a colour scale for many numbers, and otherwise a legend."""

    def __init__(self, table: pd.DataFrame, field: str | None) -> None:
        self._field, self._scale = field, None
        self._styles: dict[Any, dict[str, Any]] = {}
        if field is None:
            return
        column = drop_unset_arguments(table[field])
        values, is_numeric = sort_unique(column), is_numeric_column(column)
        if is_numeric and len(values) > _MAX_LEGEND_VALUES:
            self._scale = (LogNorm if is_logarithmic(column) else Normalize)(values[0], values[-1])
        else:
            for index, value in enumerate(values):
                self._styles[value] = get_series_style(index)
                if is_numeric:
                    self._styles[value]["color"] = colormaps["viridis"](index / max(1, len(values) - 1))
        if len(column) < len(table):
            self._styles[UNSET_ARGUMENT] = {"color": "white", "marker": "*"}

    def split_rows(self, rows: pd.DataFrame) -> Iterator[tuple[pd.DataFrame, dict[str, Any]]]:
        if self._field is None:
            yield rows, get_series_style(0)
            return
        if self._scale:
            values = drop_unset_arguments(rows[self._field]).astype(float)
            yield rows.loc[values.index], {"c": values, "norm": self._scale, "cmap": "viridis"}
        yield from ((rows[rows[self._field] == value], style) for value, style in self._styles.items())

    def add_legend(self, figure: Figure, panels: np.ndarray) -> None:
        if self._field and self._scale:
            mappable = ScalarMappable(self._scale, "viridis")
            colorbar = figure.colorbar(mappable, ax=panels, label=format_heading(self._field))
            colorbar.ax.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
            colorbar.ax.yaxis.set_minor_formatter(NullFormatter())
        if self._field and self._styles:
            handles = [Line2D([], [], linestyle="", mec="0.2", mew=0.3, **s) for s in self._styles.values()]
            labels = format_value_labels(list(self._styles))
            figure.legend(
                handles,
                labels,
                loc="outside right center",
                title=textwrap.fill(format_heading(self._field), 15, break_long_words=False),
                ncols=1 + len(labels) // 17,
            )
