import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import cohen_kappa_score

from tests.analysis.simulated import (
    CUES,
    compute_true_bias,
    make_grid_settings,
    sample_stimulus_effects,
    sample_trials,
    simulate_sweep,
)
from texbias import InputError
from texbias.analysis.differences import compare_recipes
from texbias.analysis.recipes import group_recipes
from texbias.analysis.stats.bootstrap import ExemplarBootstrap, compute_intervals, resample_seeds

CROPS = ["center", "random"]
CENTER, RANDOM = {"crop": "center"}, {"crop": "random"}


def compute_coverage(seeds, seed_sd, repeats=500):
    """Return how often each interval contains the true value, over samples of exemplars and seeds."""
    generator, bootstrap, is_covered = np.random.default_rng(seeds), ExemplarBootstrap(CUES, 400), []
    truth = compute_true_bias(0, seed_sd)
    truths = np.array([truth, compute_true_bias(0.5, seed_sd) - truth, truth])
    for _ in range(repeats):
        effects = np.repeat([0, 0.5], seeds) + generator.normal(0, seed_sd, 2 * seeds)
        trials = sample_trials(generator, effects[:, None] + sample_stimulus_effects(generator))
        runs = {"bias": bootstrap.compute_scores(trials)["shape_bias"]}
        first, second = resample_seeds(runs, [0] * seeds + [1] * seeds, [*range(seeds)] * 2)["bias"]
        table = compute_intervals({"bias": np.stack([first, second - first])})
        hits = (trials.shape_hits | trials.texture_hits)[:seeds].sum()
        margin = 1.96 * np.sqrt(first[0] * (1 - first[0]) / hits)
        low, high = [*table.bias_low, first[0] - margin], [*table.bias_high, first[0] + margin]
        is_covered.append((low <= truths) & (truths <= high))
    return dict(
        zip(("bias", "difference", "images as independent"), np.mean(is_covered, axis=0), strict=True)
    )


@pytest.mark.parametrize(("seeds", "seed_sd"), [(1, 0), (3, 0.1), (3, 0.4)])
def test_the_95_percent_interval_covers_about_95_percent(seeds, seed_sd):
    coverage = compute_coverage(seeds, seed_sd)
    print(coverage)  # docs/analysis.md quotes these
    assert 0.93 <= coverage["bias"] <= 0.99
    assert coverage["difference"] >= 0.9
    assert coverage["images as independent"] < 0.7


def test_resampled_seeds_have_the_variance_of_their_mean():
    values = np.array([0.1, 0.2, 0.6])
    means = resample_seeds({"x": np.repeat(values[:, None], 20_001, axis=1)}, [0, 0, 0], [0, 1, 2])["x"][0]
    assert means[0] == pytest.approx(0.3)
    assert means[1:].std() == pytest.approx(stats.sem(values), rel=0.03)


def test_nan_seed_is_ignored_and_all_nan_recipe_has_no_interval():
    runs = np.array([[0.4] * 50, [np.nan] * 50, [np.nan] * 50])
    table = compute_intervals(resample_seeds({"x": runs}, [0, 0, 1], [0, 1, 0]))
    assert table.loc[0].tolist() == [0.4] * 3 and table.loc[1].isna().all()


def test_error_consistency_is_cohens_kappa():
    generator = np.random.default_rng(0)
    trials = sample_trials(generator, np.tile(sample_stimulus_effects(generator) + 2, (3, 1)))
    expected = np.mean(
        [cohen_kappa_score(trials.is_shape_choice[0], other) for other in trials.is_shape_choice[1:]]
    )
    assert ExemplarBootstrap(CUES, 0).compute_error_consistency(trials[:1], trials[1:])[
        0, 0
    ] == pytest.approx(expected)


def test_the_table_has_the_logged_means_and_students_interval_of_accuracy():
    results = simulate_sweep(
        make_grid_settings(seed=range(3), crop=CROPS[::-1]), effect_fn=lambda r: r.crop == "center"
    )
    row, runs = group_recipes(results).table.loc[0], results.runs[results.runs.crop == "center"]
    assert (row.crop, row.finished) == ("center", 3)
    assert row.shape_bias == pytest.approx(runs.shape_bias.mean())
    assert row.corrected_bias == pytest.approx(np.sqrt(runs.shape_bias * runs.shape_accuracy).mean())
    interval = stats.ttest_1samp(runs.val_accuracy, 0).confidence_interval()
    assert (row.val_accuracy_low, row.val_accuracy_high) == pytest.approx(interval)


def test_paired_difference_is_significant_where_separate_intervals_overlap():
    settings = make_grid_settings(lr=[0.1, 0.2, 0.4, 0.8], crop=CROPS, seed=range(3))
    results = simulate_sweep(settings, effect_fn=lambda r: 0.6 * (r.crop == "center"))
    recipes = group_recipes(results)
    table = compare_recipes(recipes, CENTER, RANDOM)
    assert table.lr.tolist() == [0.1, 0.2, 0.4, 0.8, "mean"] and table.pairs.tolist() == [1, 1, 1, 1, 4]
    mean = table.iloc[-1]
    assert 0 < mean.shape_bias_low < compute_true_bias(0.6) - compute_true_bias(0) < mean.shape_bias_high
    by_crop = recipes.table.groupby("crop")
    assert by_crop.shape_bias_low.mean()["center"] < by_crop.shape_bias_high.mean()["random"]
    first = results.runs[results.runs.lr == 0.1]
    paired = stats.ttest_rel(*(first.val_accuracy[first.crop == crop] for crop in CROPS))
    assert tuple(table.loc[0, ["val_accuracy_low", "val_accuracy_high"]]) == pytest.approx(
        paired.confidence_interval()
    )
    null_effect = compare_recipes(recipes, {"lr": 0.1}, {"lr": 0.8}).iloc[-1]
    assert null_effect.shape_bias_low < 0 < null_effect.shape_bias_high


def test_unmatched_seeds_get_welch_interval():
    results = simulate_sweep(
        make_grid_settings(crop=["center"], seed=range(4)) + make_grid_settings(crop=["random"], seed=[0, 7])
    )
    row = compare_recipes(group_recipes(results), CENTER, RANDOM).loc[0]
    welch = stats.ttest_ind(results.runs.val_accuracy[:4], results.runs.val_accuracy[4:], equal_var=False)
    assert (row.val_accuracy_low, row.val_accuracy_high) == pytest.approx(welch.confidence_interval())


def test_masked_pair_is_excluded_from_mean():
    results = simulate_sweep(
        make_grid_settings(lr=[0.1, 0.2, 9], crop=CROPS), accuracy_fn=lambda r: 0.9 if r.lr < 9 else 0.1
    )
    table = compare_recipes(group_recipes(results), CENTER, RANDOM)
    assert table.masked.tolist() == [False, False, True, False]
    assert table.shape_bias[3] == pytest.approx(table.shape_bias[:2].mean())
    assert pd.isna(table.val_accuracy_low).all()  # one seed


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (CENTER, {"lr": 0.1}, "same fields"),
        (CENTER, CENTER, "same runs"),
        (CENTER, {"crop": "mild"}, "No run has crop=mild"),
        (CENTER, RANDOM, "Also set lr"),
    ],
)
def test_invalid_comparison_raises_input_error(first, second, message):
    recipes = group_recipes(simulate_sweep([CENTER | {"lr": 0.1}, RANDOM | {"lr": 0.2}]))
    with pytest.raises(InputError, match=message):
        compare_recipes(recipes, first, second)
