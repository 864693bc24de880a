"""The display of results through the methods that IPython calls."""

import base64
import pkgutil
import re
from html import escape

import numpy as np
import pandas as pd
import pytest

from tests.analysis.simulated import CUES, NAMES, make_grid_settings, remove_shape_bias, simulate_sweep
from texbias import analysis
from texbias.analysis.answer import draw_figure
from texbias.analysis.cka import CKAPanel, SimilarityResult
from texbias.analysis.effects import estimate_effects
from texbias.analysis.heatmap import heatmap_cells
from texbias.analysis.observers import score_observers
from texbias.analysis.plots.registry import import_draw_function
from texbias.analysis.recipes import group_recipes
from texbias.analysis.result import AnalysisResult
from texbias.analysis.tradeoff import tradeoff
from texbias.data.sources.observers import Observer

USER_TEXT = r"<script>$\bad{$&"
RESULTS = simulate_sweep(make_grid_settings(arch=["a", USER_TEXT], seed=range(2)), name=USER_TEXT)


def make_evaluation(decisions):
    return score_observers([Observer(name=USER_TEXT, decisions=decisions)], [{}])


RESULT_FACTORIES = {
    "recipes": lambda: group_recipes(RESULTS),
    "heatmap": lambda: heatmap_cells(RESULTS.runs, metrics=["shape_bias"]),
    "tradeoff": lambda: tradeoff(group_recipes(RESULTS)),
    "effects": lambda: estimate_effects(group_recipes(RESULTS)),
    "evaluation": lambda: make_evaluation(dict(zip(NAMES, CUES.shapes.tolist(), strict=True))),
    "similarity": lambda: SimilarityResult([CKAPanel(USER_TEXT, "b", ["x"], ["y"], np.eye(1))], 1, "images"),
}


@pytest.mark.parametrize("name", RESULT_FACTORIES)
def test_result_displays_as_figure_and_escaped_table(name):
    result = RESULT_FACTORIES[name]()
    html = result._repr_html_()
    (image,) = re.findall(r'src="data:image/png;base64,([^"]*)"', html)
    assert base64.b64decode(image).startswith(b"\x89PNG")
    assert f"<td>{escape(USER_TEXT)}" in html or f"{escape(USER_TEXT)}</td>" in html
    assert "<script>" not in html
    assert repr(result).startswith(f"{type(result).__name__}\n") and USER_TEXT in repr(result)


def test_every_result_type_has_a_draw_function_and_the_table_repr():
    for module in pkgutil.walk_packages(analysis.__path__, f"{analysis.__name__}."):
        pkgutil.resolve_name(module.name)
    for result_type in AnalysisResult.__subclasses__():
        assert result_type in import_draw_function(result_type).__annotations__.values()
        assert result_type.__repr__ is AnalysisResult.__repr__


def test_result_without_figure_displays_table_and_reason():
    html = make_evaluation({})._repr_html_()
    assert "<img" not in html and "no model made any" in html and escape(USER_TEXT) in html


def test_recipes_figure_draws_intervals_and_omits_masked_bias():
    results = simulate_sweep(make_grid_settings(lr=[0.1, 9]), accuracy_fn=lambda r: 0.9 if r.lr < 9 else 0.1)
    recipes = group_recipes(results)
    axes = draw_figure(recipes).axes[-1]
    expected = 100 * recipes.table.loc[0, ["shape_bias", "shape_bias_low", "shape_bias_high"]].astype(float)
    assert axes.lines[0].get_xdata() == pytest.approx([expected.shape_bias, np.nan], nan_ok=True)
    assert axes.collections[0].get_segments()[0][:, 0] == pytest.approx(expected.iloc[1:].tolist())
    assert [text.get_text() for text in axes.texts] == ["masked"]


def test_many_recipes_without_shape_bias_are_truncated():
    results = remove_shape_bias(simulate_sweep(make_grid_settings(lr=range(1, 51))))
    results.runs["task_accuracy"] = results.runs.lr / 100
    recipes = group_recipes(results, needs_bias=False)
    pd.testing.assert_series_equal(recipes.table.task_accuracy, results.runs.task_accuracy)
    (axes,) = draw_figure(recipes).axes
    assert [label.get_text() for label in axes.get_yticklabels()] == [f"lr={lr}" for lr in range(11, 51)]
    assert "50 rows" in recipes._repr_html_()
