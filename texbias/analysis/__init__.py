"""Computes statistics and figures from a table of runs. No module here imports torch."""

from texbias.analysis.result import AnalysisResult


def _render_html(result: AnalysisResult) -> str:
    # Imported on first display, because it imports every analysis and matplotlib.
    from texbias.analysis.notebook import render_html

    return render_html(result)


AnalysisResult.html_renderer = _render_html
