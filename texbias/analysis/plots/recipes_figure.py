"""Draws each recipe's main metrics with their intervals."""

import textwrap

from matplotlib.figure import Figure

from texbias.analysis.plots.drawing import (
    COLOURS,
    create_figure,
    estimate_label_width,
    plot_estimates,
    set_row_labels,
    style_axes,
)
from texbias.analysis.recipes import GroupedRecipes
from texbias.analysis.stats.cells import get_cell_accuracy

_MAX_RECIPES = 40


def draw_recipes(recipes: GroupedRecipes) -> Figure:
    table, metrics = recipes.table, recipes.main_metrics
    title = f"{recipes.name}: means over seeds, with 95% intervals"
    if len(table) > _MAX_RECIPES:
        title += f". The {_MAX_RECIPES} most accurate of {len(table):,} recipes"
        ranking = get_cell_accuracy(recipes.cells).sort_values(ascending=False).index
        table = table.loc[sorted(ranking[:_MAX_RECIPES])]
    if recipes.has_bias:
        title += f". {recipes.mask_note}"
        table = table.assign(**table.filter(like="shape_bias").mask(table.masked, axis=0))

    labels = [textwrap.fill(recipes.format_label(index), 60) for index in table.index]
    row_height = 0.12 + 0.15 * max(label.count("\n") + 1 for label in labels)
    width = estimate_label_width(labels) + 2.3 * max(2, len(metrics))
    figure = create_figure(width, 1.5 + row_height * len(labels), title, recipes.demo, recipes.outdated_note)
    (panels,) = figure.subplots(1, len(metrics), sharey=True, squeeze=False)
    for axes, metric in zip(panels, metrics, strict=True):
        style_axes(axes, metric)
        plot_estimates(axes, table, metric, range(len(table)), color=COLOURS[0], marker="o")
        if metric == "shape_bias":
            for row in table.masked.to_numpy().nonzero()[0]:
                axes.text(0.02, row, "masked", transform=axes.get_yaxis_transform(), va="center", size=8)
    set_row_labels(panels[0], labels)
    return figure
