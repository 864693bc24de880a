"""Draws data efficiency above learning dynamics."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from texbias.analysis.formatting.labels import format_recipe_label
from texbias.analysis.papers.learning import TASKS, LearningResult
from texbias.analysis.plots.drawing import (
    add_bottom_legend,
    create_figure,
    get_display_values,
    get_series_style,
    style_axes,
)

_MAX_COLUMNS = 6


def draw_learning(learning: LearningResult) -> Figure:
    panels = learning.efficiency.groupby(learning.panel_fields, sort=False)
    dynamics = dict(iter(learning.dynamics.groupby(learning.panel_fields)))
    column_count, block_count = min(len(panels), _MAX_COLUMNS), -(-len(panels) // _MAX_COLUMNS)
    title = f"{learning.name}: validation accuracy, mean ± SD over splits"
    width, height = max(5.5, 0.6 + 2.5 * column_count), 0.6 + 4.8 * block_count
    figure = create_figure(width, height, title, learning.demo, learning.outdated_note)
    grid = figure.add_gridspec(2 * block_count, column_count)
    for index, (key, efficiency) in enumerate(panels):
        block, column = divmod(index, column_count)
        top, bottom = (figure.add_subplot(grid[2 * block + row, column]) for row in (0, 1))
        settings = dict(zip(learning.panel_fields, key, strict=True))
        field_labels = [format_recipe_label(settings, [field]) for field in learning.panel_fields[2:]]
        top.set_title("\n".join([settings["arch"], settings["data"], *field_labels]), size=9)
        top.set_xlabel("Training data (%)")
        bottom.set_xlabel(f"Epoch, on {100 * efficiency.train_fraction.max():g}% of the data")
        _plot_tasks(top, efficiency.assign(x=100 * efficiency.train_fraction), "best_task_accuracy")
        _plot_tasks(bottom, dynamics[key].assign(x=dynamics[key].epoch), "task_accuracy")
        for axes, label in ((top, "Best accuracy over training (%)"), (bottom, "Accuracy (%)")):
            style_axes(axes)
            axes.set(ylim=(0, 102), xlim=(0, None), ylabel="" if column else label)
            chances = 100 * efficiency.groupby("labeling").chance_accuracy.mean()
            chances_differ = chances.round(6).nunique() > 1
            for task, chance in chances.items():
                colour = get_series_style(TASKS.index(task))["color"] if chances_differ else "0.4"
                axes.axhline(chance, color=colour, linestyle="--", linewidth=0.9)
    handles = [
        Line2D([], [], label=f"{task.capitalize()} task", **get_series_style(n))
        for n, task in enumerate(TASKS)
    ]
    add_bottom_legend(figure, [*handles, Line2D([], [], color="0.4", linestyle="--", label="Chance")], 3)
    return figure


def _plot_tasks(axes: Axes, table: pd.DataFrame, metric: str) -> None:
    for task, rows in table.groupby("labeling"):
        style = get_series_style(TASKS.index(task))
        mean, sd = get_display_values(rows, metric), get_display_values(rows, metric, "_sd")
        if len(rows) > 20:
            axes.plot(rows.x, mean, color=style["color"], linewidth=1.2)
            axes.fill_between(rows.x, mean - sd, mean + sd, color=style["color"], alpha=0.2, linewidth=0)
        else:
            axes.errorbar(rows.x, mean, sd, markersize=3.5, linewidth=1.2, **style)
