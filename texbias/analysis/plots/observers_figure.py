"""Draws the scores of models and people."""

import textwrap

import numpy as np
from matplotlib.figure import Figure

from texbias.analysis.formatting.labels import format_heading
from texbias.analysis.observers import EvaluationResult
from texbias.analysis.people import read_published_hits
from texbias.analysis.plots.drawing import (
    create_figure,
    estimate_label_width,
    get_series_style,
    plot_estimates,
    set_row_labels,
    style_axes,
)
from texbias.config.measures import SUPPRESSION_METRICS
from texbias.errors import InputError

# Each panel's label, and its columns with their names in the legend.
_PANELS = {
    format_heading("shape_bias"): {"shape_bias": ""},
    "Accuracy on the stimuli (%)": {"shape_accuracy": "Shape", "texture_accuracy": "Texture"},
    format_heading("error_consistency"): {"error_consistency": ""},
    format_heading("val_accuracy"): {"val_accuracy": ""},
    "Accuracy without a cue (% of intact)": {
        name: name.partition("_")[0].title() for name in SUPPRESSION_METRICS
    },
}
_REFERENCE_STYLE = {"color": "black", "linestyle": "--", "linewidth": 0.8}


def draw_evaluation(evaluation: EvaluationResult) -> Figure:
    table = evaluation.decision_table
    if table.empty:
        raise InputError("The figure shows decisions on the stimuli, and no model made any. Write a table.")
    names = [
        textwrap.fill(f"{row.model} ({row.shape_hits}:{row.texture_hits})", 48) for row in table.itertuples()
    ]
    panels = {label: columns for label, columns in _PANELS.items() if next(iter(columns)) in table}
    counts = " or ".join(f"{count:,}" for count in sorted(set(table.stimuli_scored)))
    title = f"Bars are 95% intervals. In brackets: shape hits and texture hits among {counts} stimuli"
    row_height = 0.14 + 0.15 * max(name.count("\n") + 1 for name in names)
    width, height = estimate_label_width(names) + 2.8 * len(panels), 1.6 + row_height * len(names)
    figure = create_figure(width, height, title, demo=False)
    axes_row = figure.subplots(1, len(panels), sharey=True)
    for axes, (label, columns) in zip(axes_row, panels.items(), strict=True):
        style_axes(axes)
        axes.set_xlabel(label)
        for index, (column, name) in enumerate(columns.items()):
            positions = np.arange(len(table)) + 0.22 * (index - (len(columns) - 1) / 2)
            plot_estimates(axes, table, column, positions, label=name, **get_series_style(index))
        if "error_consistency" not in columns:
            axes.set_xlim(0, 4 + max(100, 100 * table[list(columns)].max(axis=None)))
        elif evaluation.human_consistency is not None:
            axes.axvline(evaluation.human_consistency, label="Between people", **_REFERENCE_STYLE)
        if "shape_bias" in columns and 1200 in set(table.stimuli_scored):
            hits = read_published_hits().sum()
            human_bias = 100 * hits.shape_hits / (hits.shape_hits + hits.texture_hits)
            axes.axvline(human_bias, label="People in Geirhos et al. (2019)", **_REFERENCE_STYLE)
        if axes.get_legend_handles_labels()[0]:
            axes.legend(
                loc="lower center",
                bbox_to_anchor=(0.5, 1),
                ncols=3,
                handletextpad=0.3,
                columnspacing=0.3,
                handlelength=1.4,
            )
    set_row_labels(axes_row[0], names)
    return figure
