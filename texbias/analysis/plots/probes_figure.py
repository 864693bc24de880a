"""Draws the probes' accuracy by layer."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from texbias.analysis.formatting.labels import format_recipe_label
from texbias.analysis.papers.probes import METRICS, ProbeSummary
from texbias.analysis.plots.drawing import (
    COLOURS,
    add_bottom_legend,
    create_figure,
    get_display_values,
    style_axes,
)

_MAX_COLUMNS, _BAR_WIDTH = 4, 0.38


def draw_probes(probes: ProbeSummary) -> Figure:
    networks = probes.table.groupby(probes.fields, sort=False, dropna=False)
    column_count, row_count = min(len(networks), _MAX_COLUMNS), -(-len(networks) // _MAX_COLUMNS)
    title = f"{probes.name}: linear probes by layer, mean ± SD over splits"
    width = max(5.5, 0.6 + column_count * (1.4 + 0.6 * networks.size().max()))
    figure = create_figure(width, 0.6 + 3 * row_count, title, probes.demo, probes.outdated_note)
    for index, (_, rows) in enumerate(networks):
        axes, settings = figure.add_subplot(row_count, column_count, index + 1), rows.to_dict("records")[0]
        style_axes(axes)
        axes.grid(False, axis="x")
        for cue_index, metric in enumerate(METRICS):
            x = np.arange(len(rows)) + _BAR_WIDTH * (cue_index - 0.5)
            mean, sd = get_display_values(rows, metric), get_display_values(rows, metric, "_sd")
            axes.bar(x, mean, _BAR_WIDTH, yerr=sd, color=COLOURS[cue_index])
            published = get_display_values(rows, f"paper_{metric}")
            axes.plot(x, published, "D", color=COLOURS[cue_index], markeredgecolor="black")
        if (rows.source == "paper").all():
            subtitles = ["(the paper only)"]
        else:
            subtitles = [format_recipe_label(settings, [field]) for field in probes.fields[1:]]
        axes.set_title("\n".join([settings["arch"], *subtitles]), size=9)
        axes.set_xticks(range(len(rows)), rows.layer)
        y_label = "" if index % column_count else "Accuracy (%)"
        axes.set(xlim=(-0.6, len(rows) - 0.4), ylim=(0, 102), ylabel=y_label)
    paper_handle = Line2D([], [], linestyle="", marker="D", color="white", markeredgecolor="black")
    paper_handle.set_label("Hermann & Kornblith (2019)")
    cue_handles = [
        Patch(color=colour, label=cue) for cue, colour in zip(("Shape", "Texture"), COLOURS, strict=False)
    ]
    add_bottom_legend(figure, [*cue_handles, paper_handle], 3)
    return figure
