"""Draws each intervention's change against the baseline, and its cost."""

import textwrap
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from texbias.analysis.papers.interventions import InterventionEffects
from texbias.analysis.plots.drawing import (
    COLOURS,
    add_bottom_legend,
    create_figure,
    estimate_label_width,
    get_display_values,
    plot_estimates,
    set_row_labels,
    style_axes,
)

_HEADINGS = {"change_shape_bias": "shape bias", "change_task_accuracy": "top-1 accuracy"}
_DEVICES = {"gpu_hours": "GPU", "cpu_hours": "CPU", "device_hours": "Device"}
_MEASURED_STYLE: dict[str, Any] = {"color": COLOURS[0], "marker": "o"}
_PUBLISHED_STYLE: dict[str, Any] = {
    "color": COLOURS[1],
    "marker": "D",
    "markerfacecolor": "none",
    "linestyle": "",
}


def draw_interventions(effects: InterventionEffects) -> Figure:
    table, scores, rows = effects.changes, effects.scores, np.arange(len(effects.changes))
    notes = np.select([scores.finished == 0, scores.near_chance], [" (no result)", " (near chance)"], "")
    labels = [textwrap.fill(label, 50) for label in table.recipe + notes]
    row_height = 0.1 + 0.15 * max(label.count("\n") + 1 for label in labels)
    title = f"{effects.name}: changes against the baseline, paired by seed, with 95% intervals"
    width, height = estimate_label_width(labels) + 8, 1.4 + row_height * len(labels)
    figure = create_figure(width, height, title, effects.demo, effects.outdated_note)
    *panels, cost_axes = figure.subplots(1, 3, sharey=True, width_ratios=(3, 3, 2))
    for axes, (column, heading) in zip(panels, _HEADINGS.items(), strict=True):
        style_axes(axes)
        axes.axvline(0, color="0.4", linewidth=0.8)
        axes.plot(get_display_values(table, f"paper_{column}"), rows, markersize=5, **_PUBLISHED_STYLE)
        plot_estimates(axes, table, column, rows, **_MEASURED_STYLE)
        axes.set_xlabel(f"Change in {heading} (points)")
    style_axes(cost_axes)
    cost_axes.barh(rows, table[effects.hours_column], 0.6, color="0.6")
    cost_axes.set_xlabel(f"{_DEVICES[effects.hours_column]}-hours per seed")
    cost_axes.locator_params("x", nbins=3)
    set_row_labels(panels[0], labels)
    if table.paper_change_shape_bias.notna().any():
        published_label = "Published: ResNet-50 on ImageNet, with each paper's own recipe"
        handles = [
            Line2D([], [], label="This sweep", **_MEASURED_STYLE),
            Line2D([], [], label=published_label, **_PUBLISHED_STYLE),
        ]
        add_bottom_legend(figure, handles, 2)
    return figure
