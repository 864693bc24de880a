"""Draws the benchmarks: the ranking, accuracy against the distortion level, and the other scores."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from texbias.analysis.benchmark_scores import BenchmarkScores
from texbias.analysis.formatting.labels import format_heading, get_display_scale
from texbias.analysis.human_benchmark import PEOPLE_NAME, DistortionCurves, HumanBenchmarkResult
from texbias.analysis.plots.drawing import (
    add_bottom_legend,
    create_figure,
    estimate_label_width,
    get_series_style,
    plot_estimates,
    set_row_labels,
    style_axes,
)
from texbias.data.sources.human_benchmark import CATEGORIES, DATASETS, ONLY_CONDITION
from texbias.measures.human_scores import SCORE_NAMES

_HEADINGS = {
    "ood_accuracy": "Out-of-distribution accuracy (%)",
    "accuracy_difference": "Accuracy difference (lower is closer)",
}
_PEOPLE_STYLE = {"color": "black", "marker": "D"}
_RANGE_COLOUR, _EXCLUDED_COLOUR = "0.72", "#f7efdc"


def draw_ranking(result: HumanBenchmarkResult) -> Figure:
    names = [
        textwrap.fill(("" if pd.isna(row["rank"]) else f"{row['rank']:.0f}. ") + row["model"], 48)
        + (f"\npartial: {row['partial']}" if row["partial"] else "")
        for row in result.table.to_dict("records")
    ]
    title = "The human benchmark: models ranked by their similarity to people. Bars are 95% intervals"
    is_people = (result.table.model == PEOPLE_NAME).to_numpy()
    figure = _draw_rows(title, result.table, names, SCORE_NAMES, is_people)
    for axes in figure.axes:
        for row in np.flatnonzero(is_people)[1:]:  # each starts a ranking on other datasets
            axes.axhline(row - 0.5, color="0.5", linewidth=0.8)
    return figure


def _draw_rows(
    title: str, table: pd.DataFrame, names: Sequence[str], columns: Sequence[str], is_people: np.ndarray
) -> Figure:
    """Draw a panel for each of `columns`, with a row for each of `names`."""
    row_height = 0.14 + 0.15 * max(name.count("\n") + 1 for name in names)
    width, height = 0.4 + estimate_label_width(names) + 2.6 * len(columns), 1.3 + row_height * len(names)
    figure = create_figure(width, height, title, demo=False)
    for axes, column in zip(figure.subplots(1, len(columns), sharey=True), columns, strict=True):
        style_axes(axes)
        axes.set_xlabel(_HEADINGS.get(column) or format_heading(column))
        for mask, style in ((is_people, _PEOPLE_STYLE), (~is_people, get_series_style(0))):
            if mask.any():  # an empty line that is not clipped distorts the layout
                plot_estimates(axes, table[mask], column, np.flatnonzero(mask), **style)
    set_row_labels(figure.axes[0], names)
    return figure


def draw_distortion_curves(curves: DistortionCurves) -> Figure:
    """Draw a panel for each dataset that has levels, and one for all the other datasets."""
    table = curves.conditions
    is_single = table.condition == ONLY_CONDITION
    table = table.assign(
        panel=table.dataset.mask(is_single, "Without levels"),
        level=table.condition.str.replace(r"^c0?(?=\d)|-\d+-10$", "", regex=True).mask(
            is_single, table.dataset
        ),
    )
    panels, models = table.groupby("panel", sort=False), table.model.unique()[1:]
    styles = {name: get_series_style(index) for index, name in enumerate(models)} | {
        PEOPLE_NAME: _PEOPLE_STYLE
    }
    column_count = min(4, len(panels))
    row_count = -(-len(panels) // column_count)
    title = "Accuracy on the human benchmark. Bars are 95% intervals, and the dotted line is chance"
    figure = create_figure(max(6, 3 * column_count), 0.8 + 2.4 * row_count, title, demo=False)
    for index, (name, rows) in enumerate(panels):
        last_cell = (
            1 + index if name in DATASETS else row_count * column_count
        )  # the last panel fills its row
        axes = figure.add_subplot(row_count, column_count, (1 + index, last_cell))
        axes.set_title(name)
        axes.set_ylabel("Accuracy (%)" if index % column_count == 0 else "")
        _draw_levels(axes, rows, DATASETS[name].level_name if name in DATASETS else "", styles)
    handles: list[Line2D | Patch] = [Line2D([], [], label=name, **style) for name, style in styles.items()]
    handles.append(Patch(color=_RANGE_COLOUR, label="Range of the people"))
    if not table.scored.all():
        handles.append(Patch(color=_EXCLUDED_COLOUR, label="Not in the score"))
    add_bottom_legend(figure, handles, 6)
    return figure


def _draw_levels(
    axes: Axes, rows: pd.DataFrame, level_name: str, styles: Mapping[str, Mapping[str, str]]
) -> None:
    style_axes(axes)
    people = rows[rows.model == PEOPLE_NAME]
    levels = people.level.tolist()
    low, high = 100 * people.people_min_accuracy, 100 * people.people_max_accuracy
    for position in np.flatnonzero(~people.scored):
        axes.axvspan(position - 0.5, position + 0.5, color=_EXCLUDED_COLOUR, linewidth=0, zorder=0)
    if level_name:
        axes.fill_between(range(len(levels)), low, high, color=_RANGE_COLOUR, linewidth=0)
    else:
        axes.bar(range(len(levels)), high - low, 0.6, low, color=_RANGE_COLOUR)
    for index, (name, style) in enumerate(styles.items()):
        own_rows = rows[rows.model == name]
        offset = 0.4 * ((index + 0.5) / len(styles) - 0.5) * (not level_name)
        positions = np.array(list(map(levels.index, own_rows.level))) + offset
        values = own_rows[["ood_accuracy", "ood_accuracy_low", "ood_accuracy_high"]].to_numpy()
        _plot_series(axes, positions, 100 * values, linestyle="-" if level_name else "", **style)
    axes.axhline(100 / len(CATEGORIES), color="0.4", linestyle=":", linewidth=0.8)
    axes.set(xlabel=level_name, xlim=(-0.5, len(levels) - 0.5), ylim=(0, 103))
    axes.set_xticks(range(len(levels)), levels, rotation=0 if level_name else 20)


def _plot_series(axes: Axes, positions: np.ndarray, values: np.ndarray, **style: Any) -> Line2D:
    """`values` has the columns estimate, lower bound and upper bound."""
    axes.vlines(positions, values[:, 1], values[:, 2], color=style["color"], linewidth=0.9)
    return axes.plot(positions, values[:, 0], markersize=3.5, linewidth=1.1, **style)[0]


def draw_benchmark_scores(result: BenchmarkScores) -> Figure:
    title = f"{result.description}. Bars are 95% intervals"
    if any("/" in name for name in result.score_names):
        return _draw_series(title, result)
    names = [textwrap.fill(name, 48) for name in result.table.model]
    title += ", and dashed lines are their people, on their images" * bool(result.human_scores)
    figure = _draw_rows(title, result.table, names, result.score_names, np.zeros(len(names), dtype=bool))
    for axes, name in zip(figure.axes, result.score_names, strict=True):
        if name in result.human_scores:
            value = result.human_scores[name] * get_display_scale(name)
            axes.axvline(value, color="black", linestyle="--", linewidth=0.8)
    return figure


def _draw_series(title: str, result: BenchmarkScores) -> Figure:
    """Draw a panel for each SERIES of the scores named SERIES/LEVEL."""
    series: dict[str, list[str]] = {}
    for name in filter(lambda name: "/" in name, result.score_names):
        series.setdefault(name.partition("/")[0], []).append(name)
    figure = create_figure(3.2 * len(series), 3.2, title, demo=False)
    for axes, (label, names) in zip(
        figure.subplots(1, len(series), sharey=True), series.items(), strict=True
    ):
        style_axes(axes, x=label)
        levels, handles = np.array([float(name.partition("/")[2]) for name in names]), []
        axes.set_xticks(levels)
        for index, row in enumerate(result.table.to_dict("records")):
            values = np.array([[row[name + suffix] for suffix in ("", "_low", "_high")] for name in names])
            handles.append(_plot_series(axes, levels, values, label=row["model"], **get_series_style(index)))
    figure.axes[0].set_ylabel("Accuracy (chance = 0, intact = 1)")
    add_bottom_legend(figure, handles, 4)
    return figure
