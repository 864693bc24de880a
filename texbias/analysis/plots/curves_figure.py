"""Draws the scores over training."""

from matplotlib.figure import Figure

from texbias.analysis.curves import TrainingCurves
from texbias.analysis.plots.drawing import (
    add_bottom_legend,
    create_figure,
    get_display_values,
    get_series_style,
    style_axes,
)


def draw_curves(curves: TrainingCurves) -> Figure:
    recipes, table = curves.recipes, curves.table
    seed_note = "means over seeds, shaded from minimum to maximum" if table.seeds.max() > 1 else "one seed"
    width, title = 2.75 * max(2, len(curves.metrics)), f"{recipes.name} over training: {seed_note}"
    figure = create_figure(width, 3.3, title, recipes.demo, recipes.outdated_note)
    (panels,) = figure.subplots(1, len(curves.metrics), squeeze=False)
    for axes, metric in zip(panels, curves.metrics, strict=True):
        style_axes(axes, "step", metric)
        axes.locator_params("x", nbins=4)
        for index, (label, rows) in enumerate(table.groupby("recipe", sort=False)):
            style = get_series_style(index)
            mean, low, high = (get_display_values(rows, metric, suffix) for suffix in ("", "_low", "_high"))
            axes.plot(rows.step, mean, markersize=3.5, label=label, **style)
            axes.fill_between(rows.step, low, high, color=style["color"], alpha=0.15, linewidth=0)
    add_bottom_legend(figure, axes.lines, 3)
    return figure
