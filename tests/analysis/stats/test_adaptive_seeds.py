import dataclasses

import numpy as np
import pytest

from tests.analysis.simulated import make_grid_settings, simulate_sweep
from texbias.analysis.differences import compare_recipes
from texbias.analysis.heatmap import heatmap_cells
from texbias.analysis.recipes import group_recipes
from texbias.analysis.stats.adaptive_intervals import estimate_rows
from texbias.analysis.stats.seed_allocation import SeedQuestion, estimate_answer, select_next_cells
from texbias.analysis.stats.seed_model import sample_cell_means
from texbias.analysis.tradeoff import find_pareto_front
from texbias.tracking.seed_tags import ADAPTIVE_CELLS_ATTRIBUTE


def create_question(goal, datasets, min_accuracy=None):
    return SeedQuestion(goal, 0.02, min_accuracy, np.array(datasets), np.full(len(datasets), 16))


def test_sampled_fronts_match_tradeoff():
    accuracy, bias = np.random.default_rng(0).uniform(0.8, 1, (2, 50, 12))
    fronts = create_question("front", [0] * 12).select_cells(accuracy, bias)
    assert (fronts == np.array(list(map(find_pareto_front, accuracy, bias, strict=True)))).all()


@pytest.mark.parametrize(
    ("goal", "expected"), [("front", [0, 1, 3]), ("shape_bias", [1, 3]), ("val_accuracy", [0, 1, 3])]
)
def test_answer_omits_masked_cells_and_separates_datasets(goal, expected):
    means = np.array([[[0.9, 0.89, 0.3, 0.4]], [[0.2, 0.3, 0.9, 0.1]]])
    assert np.flatnonzero(create_question(goal, list("aaab")).select_cells(*means)).tolist() == expected


def test_shared_seed_effect_does_not_favour_cells_with_more_seeds():
    generator = np.random.default_rng(0)
    scores = 0.4 + np.array([0, 0, 0.1, 0.1, 0.1, 0.1]) + generator.normal(0, 0.005, (12, 6))
    scores[6:, 2:] = np.nan
    means = sample_cell_means(scores, 0.03, 1000, generator).means.mean(axis=0)
    assert abs(means[:6].mean() - means[6:].mean()) < 0.02  # the plain means differ by 0.067


def test_seeds_go_to_the_cells_that_decide_the_answer():
    """Cell 0 is certainly selected, but its mean sets the threshold that cell 1 is near."""
    means = np.array([[0.9] * 8, [0.5, 0.48, *[0.2] * 6]])
    scores = means[..., None] + np.array([-0.005, 0, 0.005]) * (-1) ** np.arange(8)[:, None]
    question, is_available = create_question("shape_bias", [0] * 8), np.ones(8, dtype=bool)
    assert set(select_next_cells(question, scores, np.full(8, 3), is_available)) == {0, 1}


def test_cells_without_scores_are_never_selected():
    scores, question = np.full((2, 3, 2), np.nan), create_question("front", [0] * 3)
    assert not estimate_answer(question, scores).probabilities.any()
    assert not select_next_cells(question, scores, np.full(3, 2), np.ones(3, dtype=bool))
    assert estimate_rows(scores[0], 3).isna().all(axis=None)


def test_heatmap_recipes_and_differences_share_the_wider_intervals():
    grid = make_grid_settings(lr=[0.1, 0.2, 0.4], crop=["center", "random"], seed=range(4))
    fixed = simulate_sweep([item for item in grid if item["lr"] < 0.3 or not item["seed"]], seed_sd=0.3)
    adaptive = dataclasses.replace(fixed, runs=fixed.runs.copy())
    adaptive.runs.attrs[ADAPTIVE_CELLS_ATTRIBUTE] = 36
    recipes, columns = group_recipes(adaptive), ["shape_bias_low", "val_accuracy_low"]
    narrow, wide, table = (
        cells.set_index(["lr", "crop"]).sort_index()[columns]
        for cells in (heatmap_cells(fixed).cells, heatmap_cells(adaptive).cells, recipes.table)
    )
    assert (wide < narrow).all(axis=None)
    np.testing.assert_allclose(table, wide, atol=1e-6)
    differences = heatmap_cells(adaptive, difference=("crop", "center", "random")).cells
    pairs = compare_recipes(recipes, {"crop": "center"}, {"crop": "random"})
    np.testing.assert_allclose(pairs[columns][:3], differences[columns], atol=1e-6)
    assert pairs[columns].notna().all(axis=None)
