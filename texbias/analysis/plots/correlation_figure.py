"""Draws the correlations with accuracy."""

from matplotlib.figure import Figure

from texbias.analysis.correlation import METRICS, CorrelationResult
from texbias.analysis.plots.drawing import COLOURS, create_figure, get_display_values, style_axes


def draw_correlations(correlation: CorrelationResult) -> Figure:
    recipes, fits, dataset_count = correlation.recipes, correlation.fits, correlation.fits.data.nunique()
    title = f"{recipes.name}: least-squares lines with 95% bootstrap bands. {recipes.mask_note}"
    figure = create_figure(10, 0.6 + 3 * dataset_count, title, recipes.demo, recipes.outdated_note)
    for axes, fit in zip(figure.subplots(dataset_count, len(METRICS)).flat, fits.itertuples(), strict=True):
        points, bands = correlation.points[correlation.points.data == fit.data], correlation.bands
        band = bands[(bands.data == fit.data) & (bands.metric == fit.metric)]
        style_axes(axes, correlation.accuracy_metric, fit.metric)
        size, colour = (14, "0.2") if len(points) < 300 else (3, "0.6")
        x, y = (get_display_values(points, name) for name in (correlation.accuracy_metric, fit.metric))
        axes.scatter(x, y, size, colour, linewidths=0)
        x = get_display_values(band, correlation.accuracy_metric)
        axes.fill_between(
            x, 100 * band.fitted_low, 100 * band.fitted_high, color=COLOURS[0], alpha=0.25, lw=0
        )
        axes.plot(x, 100 * band.fitted, color=COLOURS[0])
        low, high = axes.get_ylim()
        axes.set_ylim(max(low, -2), min(high, 102))  # with few points, the band extends far outside 0 to 100
        p_text = "p < 0.001" if fit.p < 0.001 else f"p = {fit.p:.2g}"
        dataset_line = f"{fit.data}\n" if dataset_count > 1 else ""
        r_text = f"r = {fit.r:.2f} [{fit.r_low:.2f}, {fit.r_high:.2f}]"
        axes.set_title(f"{dataset_line}{r_text}, {p_text}, n = {fit.recipes:,}", size=9)
    return figure
