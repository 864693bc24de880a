"""Renders an analysis result as HTML for a notebook."""

import base64
from html import escape

from texbias.analysis.answer import render_figure
from texbias.analysis.result import MAX_DISPLAY_ROWS, AnalysisResult
from texbias.errors import InputError

_DPI, _MAX_PIXELS = 100, 2400


def render_html(result: AnalysisResult) -> str:
    """Return the figure above the table. If the result has no figure, the reason replaces it."""
    try:
        image = base64.b64encode(render_figure(result, "png", _DPI, _MAX_PIXELS)).decode()
        figure = f'<img alt="{type(result).__name__}" src="data:image/png;base64,{image}">'
    except InputError as error:
        figure = f"<p>{escape(str(error))}</p>"
    table = result.format_table().to_html(index=False, max_rows=MAX_DISPLAY_ROWS, show_dimensions="truncate")
    # These classes stop Jupyter from typesetting a name that contains `$` as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{figure}{table}</div>'
