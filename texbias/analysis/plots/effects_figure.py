"""Draws the importances and the log odds of the axes."""

from matplotlib.figure import Figure

from texbias.analysis.effects import AxisEffects
from texbias.analysis.formatting.labels import format_heading
from texbias.analysis.plots.drawing import (
    COLOURS,
    create_figure,
    estimate_label_width,
    plot_estimates,
    set_row_labels,
    style_axes,
)


def draw_effects(effects: AxisEffects) -> Figure:
    recipes = effects.recipes
    log_odds = effects.log_odds.assign(name=lambda table: table.field + ": " + table.term)
    names = sorted(log_odds.name.unique(), key=lambda name: recipes.fields.index(name.partition(":")[0]))
    heights = [1 + 0.25 * len(recipes.fields), 1.1 + 0.22 * len(names)]
    title = f"{recipes.name}: effects of each axis. For shape bias, {recipes.mask_note}"
    width = 8.5 + estimate_label_width(names)
    figure = create_figure(width, 0.6 + sum(heights), title, recipes.demo, recipes.outdated_note)
    top, bottom = figure.subfigures(2, squeeze=False, height_ratios=heights)[:, 0]

    panels = top.subplots(1, effects.importances.metric.nunique(), sharey=True)
    for axes, (metric, rows) in zip(panels, effects.importances.groupby("metric", sort=False), strict=True):
        style_axes(axes)
        axes.grid(False)
        bars = axes.barh(range(len(rows)), 100 * rows.explained.fillna(0), color=COLOURS[0])
        labels = [f"{share:.0%}" if share == share else "n/a" for share in rows.explained]
        axes.bar_label(bars, labels, padding=2, size=8)
        axes.set(title=_format_title(metric), xlim=(0, 119), xlabel="Variance explained (%)")
    set_row_labels(panels[0], recipes.fields)

    panels = bottom.subplots(1, log_odds.metric.nunique(), sharey=True, sharex=True, squeeze=False)[0]
    for axes, (metric, rows) in zip(panels, log_odds.groupby("metric", sort=False), strict=True):
        style_axes(axes)
        axes.axvline(0, color="0.4", linewidth=0.8)
        positions = rows.name.map(names.index)
        plot_estimates(axes, rows, "log_odds", positions, color=COLOURS[0], marker="o")
        for position in set(range(len(names))) - set(positions[rows.log_odds.notna()]):
            axes.text(0.02, position, "n/a", transform=axes.get_yaxis_transform(), va="center", size=8)
        axes.set(title=_format_title(metric), xlabel="Log odds, with 95% interval")
    set_row_labels(panels[0], names)
    return figure


def _format_title(metric: str) -> str:
    return format_heading(metric).removesuffix(" (%)")
