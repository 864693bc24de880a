"""Components' arguments and fingerprints, and a measure's metrics, as columns of every analysis."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from tests.analysis.simulated import make_grid_settings, simulate_sweep
from texbias import InputError
from texbias.analysis.answer import draw_figure, save
from texbias.analysis.curves import aggregate_curves
from texbias.analysis.differences import compare_recipes
from texbias.analysis.effects import estimate_effects
from texbias.analysis.formatting.export import format_columns
from texbias.analysis.heatmap import heatmap_cells
from texbias.analysis.recipes import group_recipes
from texbias.analysis.report.methods import describe_training, find_notable_fields
from texbias.analysis.stats.cells import parse_run_filter, select_runs
from texbias.analysis.tradeoff import tradeoff
from texbias.config.grid import parse_assignments

ERASE = "mine:erase_patch"


def simulate_columns(columns, effects=None):
    """Return three seeds of each recipe. `columns` has a list of values for each column, one per recipe."""
    recipe_count = len(next(iter(columns.values())))
    results = simulate_sweep(
        make_grid_settings(steps=range(1, recipe_count + 1), seed=range(3)),
        effect_fn=lambda recipe: effects[recipe.steps - 1] if effects else 0,
        seed_sd=0,
    )
    values = pd.DataFrame(columns).iloc[results.runs.steps - 1].reset_index(drop=True)
    runs = results.runs.assign(steps=1, **values)
    runs.attrs["axes"] = []
    return replace(results, runs=runs)


@pytest.fixture(scope="module")
def results():
    columns = {"augmentation": ["none", ERASE, ERASE], "augmentation.size": [math.nan, 8, 16]}
    return simulate_columns(columns, effects=[0, 0.5, 1.5])


@pytest.mark.parametrize(
    "columns",
    [
        {"arch.width": [1, 2]},
        {"arch.width": [math.nan, 2]},
        {"arch.bias": [True, False, None]},
        {"arch.norm": ["none", "batch", None]},
        {"arch.groups": [True, 1, "auto"]},
        {"optimiser.beta": [0.5, 0.9]},
        {"init": ["parent"] * 3, "init.arch": ["mine:net"] * 3, "init.arch.width": [1, 2, math.nan]},
        {"layout": ["auto", "mine:read"]},
        {"layout": ["mine:read"] * 2, "data_fingerprint": ["a", "b"], "layout.fold": [0, 1]},
        {"augmentation": [ERASE] * 2, "augmentation_fingerprint": ["aaaaaaaa", "bbbbbbbb"]},
        {"optimiser": ["mine:lion"] * 2, "optimiser_fingerprint": ["aaaaaaaa", "bbbbbbbb"]},
        {"objective": ["mine:Loss"] * 2, "objective_fingerprint": ["aaaaaaaa", "bbbbbbbb"]},
    ],
    ids=lambda columns: list(columns)[-1],
)
def test_runs_that_differ_in_a_component_are_not_averaged(columns):
    results = simulate_columns(columns)
    field, expected_counts = list(columns)[-1].removesuffix("_fingerprint"), [3] * (len(results.runs) // 3)
    recipes, heatmap = group_recipes(results), heatmap_cells(results.runs, "lr", "crop")
    assert recipes.fields == heatmap.panel_fields == [field]
    assert recipes.cells.finished.tolist() == heatmap.cells.finished.tolist() == expected_counts
    assert heatmap_cells(results.runs).cells.finished.tolist() == expected_counts


def test_table_without_newer_fields_gets_their_defaults(results):
    runs = results.runs.drop(columns=["augmentation", "augmentation.size", "layout"])
    cells = heatmap_cells(runs, "augmentation", "layout", where={"layout": "auto"}).cells
    assert cells[["augmentation", "layout", "finished"]].to_numpy().tolist() == [["none", "auto", 9]]


@pytest.mark.parametrize(
    ("text", "expected"),
    [("1", [0]), ("true", [1]), ("0.5,none", [2, 3]), ("(unset)", [4])],
)
def test_where_selects_argument_values_of_each_type(text, expected):
    runs = simulate_columns({"arch.mode": [1, True, 0.5, "none", None]}).runs
    selected = select_runs(runs, parse_assignments([f"arch.mode={text}"]))
    assert (selected.index[::3] // 3).tolist() == expected


def test_unknown_argument_raises_input_error(results):
    for options in ({"x": "augmentation.siz"}, {"where": {"augmentation.siz": 8}}):
        with pytest.raises(InputError, match=r"argument augmentation\.siz\. Did you mean augmentation\.size"):
            heatmap_cells(results.runs, **options)


def test_input_spellings_name_the_stored_fields():
    results = simulate_columns({"optimiser": ["sgd", "adam"], "colour": [0.0, 0.5]})
    where = {"optimizer": "adam", "normalize": "auto", "color": 0.5, "micro_batch_size": "all"}
    heatmap = heatmap_cells(results.runs, "optimizer", "color", ["micro_batch_size"], where)
    assert (heatmap.x, heatmap.y, heatmap.panel_fields) == ("optimiser", "colour", ["part_size"])
    recipes = group_recipes(results)
    assert tradeoff(recipes, "optimizer").colour == "optimiser"
    second = parse_run_filter("optimiser=sgd,color=0")
    assert len(compare_recipes(recipes, {"optimizer": "adam", "colour": 0.5}, second)) == 1


def test_heatmap_draws_arguments_and_a_measures_metric(results, tmp_path):
    runs = results.runs.assign(**{"sparsity/layer.1": results.runs["augmentation.size"] / 64})
    heatmap = heatmap_cells(runs, "augmentation.size", "augmentation", metrics=["sparsity/layer.1"])
    svg = save(heatmap, tmp_path / "figure.svg")[0].read_text()
    assert all(f">{text}<" in svg for text in ("augmentation.size", "8", "(unset)", "0.125", "0.25"))


def test_compare_pairs_a_baseline_with_each_argument_value(results):
    recipes = group_recipes(results)
    table = compare_recipes(recipes, {"augmentation": ERASE}, {"augmentation": "none"})
    assert table["augmentation.size"].tolist() == [8, 16, "mean"]
    expected = (recipes.cells.shape_bias[:2] - recipes.cells.shape_bias[2]).to_numpy()
    assert table.shape_bias.tolist() == pytest.approx([*expected, expected.mean()])
    one = compare_recipes(recipes, {"augmentation": "none"}, {"augmentation": ERASE, "augmentation.size": 16})
    assert one.shape_bias.tolist() == pytest.approx([-expected[1]])
    sizes = compare_recipes(recipes, {"augmentation.size": 16}, {"augmentation.size": 8})
    assert sizes.shape_bias.tolist() == pytest.approx([expected[1] - expected[0]])


def test_effects_separate_a_component_from_its_argument(results):
    log_odds = estimate_effects(group_recipes(results)).log_odds.query("metric == 'shape_bias'")
    expected = {f"none vs {ERASE}": -0.5, "16 vs 8": 1}
    assert log_odds.set_index("term").log_odds.to_dict() == pytest.approx(expected, abs=0.15)


def test_searched_argument_gets_a_slope_and_a_colour_scale():
    sizes = np.geomspace(1, 100, 30)
    results = simulate_columns({"augmentation.size": [math.nan, *sizes]}, [1, *0.5 * np.log10(sizes)])
    recipes = group_recipes(results)
    log_odds = estimate_effects(recipes).log_odds.query("metric == 'shape_bias'").set_index("term").log_odds
    assert log_odds.to_dict() == pytest.approx({"tenfold": 0.5, "(unset) vs 1": 1}, abs=0.15)
    figure = draw_figure(tradeoff(recipes))
    assert figure.axes[-1].get_ylabel() == "augmentation.size"
    assert [text.get_text() for text in figure.legends[-1].get_texts()] == ["(unset)"]


def test_curves_are_labelled_by_argument(results):
    labels = aggregate_curves(group_recipes(results, {"augmentation": ERASE})).table.recipe.unique()
    assert labels.tolist() == ["augmentation.size=8", "augmentation.size=16"]


def test_fixed_argument_is_not_an_axis_but_is_in_the_methods():
    columns = {"optimiser": ["sgd", "mine:lion"], "optimiser.beta": [math.nan, 0.5], "arch.width": [2, 2]}
    recipes = group_recipes(simulate_columns(columns))
    assert recipes.fields == ["optimiser"]
    text = describe_training(recipes.runs, find_notable_fields(recipes.runs))
    assert "We used the optimiser mine:lion or SGD with momentum 0.9 and weight decay" in text
    assert "Further settings were arch.width: 2; optimiser.beta: 0.5 or unset." in text


def test_argument_is_not_formatted_as_a_metric():
    table = pd.DataFrame({"arch.bias": [0.5], "augmentation.noise": [True], "augmentation.noise_sd": [0.1]})
    assert format_columns(table) == dict(zip(table, (["0.5"], ["true"], ["0.1"]), strict=True))
