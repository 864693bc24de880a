"""Draws the scores of each class."""

from matplotlib.figure import Figure

from texbias.analysis.classes import POOLED_PEOPLE_LABEL, ClassScores
from texbias.analysis.people import PUBLISHED_PEOPLE_LABEL
from texbias.analysis.plots.drawing import (
    add_bottom_legend,
    create_figure,
    estimate_label_width,
    get_series_style,
    plot_estimates,
    set_row_labels,
    style_axes,
)

_PANELS = {"shape_accuracy": "shape", "texture_accuracy": "texture", "shape_bias": "shape"}


def draw_class_scores(classes: ClassScores) -> Figure:
    recipes, names = classes.recipes, classes.table["class"].unique().tolist()
    observers = classes.table.groupby("observer", sort=False)
    height = 1.3 + len(names) * (0.12 + 0.075 * len(observers))
    title = f"{recipes.name} by class, with 95% intervals"
    width = 9 + estimate_label_width(names)
    figure = create_figure(width, height, title, recipes.demo, recipes.outdated_note)
    panels = figure.subplots(1, len(_PANELS), sharey=True)
    for axes, (metric, cue) in zip(panels, _PANELS.items(), strict=True):
        style_axes(axes, metric)
        axes.set(title=f"By the {cue}'s class", xlim=(-2, 102))
        axes.grid(False, axis="y")
        for row in range(0, len(names), 2):
            axes.axhspan(row - 0.5, row + 0.5, color="0.96", zorder=0, linewidth=0)
        for index, (observer, rows) in enumerate(observers):
            is_human = observer in (POOLED_PEOPLE_LABEL, PUBLISHED_PEOPLE_LABEL)
            style = {"color": "black", "marker": "*"} if is_human else get_series_style(index)
            positions = rows["class"].map(names.index) + 0.8 * ((index + 0.5) / len(observers) - 0.5)
            plot_estimates(axes, rows, metric, positions, label=observer, **style)
    set_row_labels(panels[0], names)
    add_bottom_legend(figure, axes.lines, 2)
    return figure
