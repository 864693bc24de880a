"""Draws CKA, with the first network's layers on the x axis and the second's on the y axis."""

import math
import textwrap

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from texbias.analysis.cka import CKAPanel, SimilarityResult
from texbias.analysis.plots.drawing import create_figure, estimate_label_width

_MAX_COLUMNS, _PANEL_INCHES, _MAX_TICKS = 3, 3.3, 24


def draw_similarity(similarity: SimilarityResult) -> Figure:
    panels = similarity.panels
    column_count = 2 if len(panels) == 4 else min(len(panels), _MAX_COLUMNS)
    row_count = math.ceil(len(panels) / column_count)
    layers = [name for panel in panels for name in (*panel.a_layers, *panel.b_layers)]
    panel_size = _PANEL_INCHES + 0.5 + 0.8 * estimate_label_width(layers)
    title = f"Similarity of layers on {similarity.image_count:,} {similarity.image_description}"
    figure = create_figure(
        panel_size * column_count + 0.8, panel_size * row_count + 0.3, title, similarity.demo
    )
    grid = [figure.add_subplot(row_count, column_count, index + 1) for index in range(len(panels))]
    images = [_draw_panel(axes, panel) for axes, panel in zip(grid, panels, strict=True)]
    has_constant_layer = any(np.isnan(panel.cka).any() for panel in panels)
    figure.colorbar(images[0], ax=grid, label="Linear CKA" + " (grey: a constant layer)" * has_constant_layer)
    return figure


def _draw_panel(axes: Axes, panel: CKAPanel) -> AxesImage:
    colormap = matplotlib.colormaps["magma"].with_extremes(bad="0.7")
    image = axes.imshow(
        panel.cka.T, colormap, vmin=0, vmax=1, origin="lower", aspect="auto", interpolation="none"
    )
    for axis, label, layers in (
        (axes.xaxis, panel.model_a, panel.a_layers),
        (axes.yaxis, panel.model_b, panel.b_layers),
    ):
        ticks = range(len(layers) - 1, -1, -math.ceil(len(layers) / _MAX_TICKS))
        axis.set_ticks(ticks, [layers[tick] for tick in ticks], fontsize=7)
        axis.set_label_text(textwrap.fill(label, 48))
    axes.tick_params("x", labelrotation=90)
    return image
