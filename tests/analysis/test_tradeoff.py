import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.analysis.simulated import make_grid_settings, sample_search_settings, simulate_sweep
from tests.support import parse_csv
from texbias import InputError
from texbias.analysis.answer import render_figure, save
from texbias.analysis.recipes import group_recipes
from texbias.analysis.tradeoff import find_pareto_front, tradeoff

# By learning rate: accuracy, and the log odds of shape.
EFFECTS_BY_LR = {0.1: (0.90, 0), 0.2: (0.89, 1), 0.3: (0.895, -1), 0.4: (0.8, 2), 0.5: (0.1, 4)}


def simulate_lr_sweep(**options):
    settings = make_grid_settings(lr=list(EFFECTS_BY_LR), seed=range(2))
    return simulate_sweep(
        settings, lambda r: EFFECTS_BY_LR[r.lr][1], lambda r: EFFECTS_BY_LR[r.lr][0], accuracy_sd=0, **options
    )


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1, max_size=20))
def test_front_is_the_non_dominated_points(points):
    is_dominated = [any(q != p and q[0] >= p[0] and q[1] >= p[1] for q in points) for p in points]
    assert (~find_pareto_front(*np.array(points, dtype=float).T)).tolist() == is_dominated


def test_selection_is_most_shape_biased_unmasked_recipe_within_tolerance():
    recipes = group_recipes(simulate_lr_sweep())
    result = tradeoff(recipes)
    assert result.table.front.tolist() == [True, True, False, True, False]
    assert result.table.lr[result.table.pick].tolist() == [0.2]
    assert result.selections[0].difference["shape_bias_low"] > 0
    assert (
        "is lr=0.2: shape bias" in result.describe_selections()[0]
        and "(lr=0.1)" in result.describe_selections()[1]
    )
    assert [tradeoff(recipes, within=within).selections[0].recipe_index for within in (0, 0.9)] == [0, 3]


def test_unfinished_runs_are_excluded():
    states = {(0.1, 0): "pruned", (0.1, 1): "failed", (0.2, 0): "diverged"}
    results = simulate_lr_sweep(status_fn=lambda r: states.get((r.lr, r.seed), "finished"))
    table = tradeoff(group_recipes(results)).table
    assert table[["lr", "finished", "diverged"]].iloc[0].tolist() == [0.2, 1, 1]
    assert table.shape_bias[0] == pytest.approx(results.runs.shape_bias[3])


def test_diverged_run_is_not_counted_with_another_recipe():
    settings = make_grid_settings(crop=["center", "random"], lr=[0.1, 0.2])
    results = simulate_sweep(settings, status_fn=lambda r: "finished" if r.crop == "center" else "diverged")
    recipes = group_recipes(results)
    assert recipes.fields == ["lr"] and recipes.table.diverged.tolist() == [0, 0]


def test_where_keeps_runs_and_trials_aligned():
    results = simulate_lr_sweep(status_fn=lambda r: "failed" if r.lr == 0.1 else "finished")
    table = group_recipes(results, {"lr": [0.4, 0.2], "seed": 1}).table
    assert table.shape_bias.tolist() == pytest.approx(results.runs.shape_bias[[3, 7]].tolist())


def test_each_dataset_has_its_own_front_and_mask():
    results = simulate_sweep(
        make_grid_settings(data=["easy", "hard"], lr=[0.1, 0.2]),
        accuracy_fn=lambda r: 0.9 if r.data == "easy" else 0.4,
    )
    result = tradeoff(group_recipes(results))
    assert [selection.data for selection in result.selections] == [
        "easy",
        "hard",
    ] and not result.table.masked.any()
    assert b">hard<" in render_figure(result, "svg")


def test_fully_masked_sweep_has_no_selection():
    result = tradeoff(
        group_recipes(simulate_sweep(make_grid_settings(lr=[0.1, 0.2]), accuracy_fn=lambda r: 0.06))
    )
    assert not result.selections and "No recipe" in result.describe_selections()[0]
    assert b"2 of 2 recipes masked" in render_figure(result, "svg")


def test_save_writes_table_and_figure_with_literal_names(tmp_path):
    results = simulate_sweep(sample_search_settings(30), name=r"$\bad{$ <b>")
    figure, table_path = save(tradeoff(group_recipes(results), "weight_decay"), tmp_path / "figure.svg")
    assert r"$\bad{$ &lt;b&gt;" in figure.read_text() and "mathdefault" not in figure.read_text()
    rows = parse_csv(table_path.read_text())
    assert sorted(float(row["weight_decay"]) for row in rows) == sorted(results.runs.weight_decay)


@pytest.mark.parametrize(
    ("options", "message"), [({"colour": "lrr"}, "Did you mean lr"), ({"within": 1}, "0.01")]
)
def test_invalid_option_raises_input_error(options, message):
    with pytest.raises(InputError, match=message):
        tradeoff(group_recipes(simulate_lr_sweep()), **options)
