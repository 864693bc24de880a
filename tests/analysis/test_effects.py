import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats

from tests.analysis.simulated import (
    CUES,
    make_grid_settings,
    sample_search_settings,
    sample_stimulus_effects,
    sample_trials,
    simulate_sweep,
)
from texbias import InputError
from texbias.analysis.correlation import compute_correlations, fit_line
from texbias.analysis.effects import estimate_effects
from texbias.analysis.recipes import group_recipes
from texbias.analysis.stats.logistic import fit_log_odds

GRID = make_grid_settings(lr=[0.01, 0.1, 1], lr_wd=[1e-4, 1e-3], crop=["center", "random"], seed=range(4))


def make_factorial_design(runs):
    return np.array([[run % 2, run // 2 % 2] for run in range(runs)], dtype=float)


def test_paper_estimate_matches_statsmodels_glm_with_stimulus_dummies():
    generator, design = np.random.default_rng(0), make_factorial_design(8)
    trials = sample_trials(
        generator, (design @ [0.8, -0.3])[:, None] + sample_stimulus_effects(generator) + 1
    )
    trials = trials.select_stimuli(np.arange(1280) % 8 == 0)
    actual = fit_log_odds(design, trials.shape_hits, trials.is_scored, trials.cues)

    hits = trials.shape_hits[:, trials.shape_hits.any(0) & ~trials.shape_hits.all(0)]
    count = hits.shape[1]
    dummy_design = np.hstack([np.repeat(design, count, axis=0), np.tile(np.eye(count), (8, 1))])
    expected = sm.GLM(hits.ravel().astype(float), dummy_design, sm.families.Binomial()).fit()
    assert actual.paper_log_odds.to_numpy() == pytest.approx(expected.params[:2], abs=1e-5)
    bounds = actual[["paper_log_odds_low", "paper_log_odds_high"]].to_numpy()
    assert bounds == pytest.approx(expected.conf_int()[:2], abs=1e-4)


def test_log_odds_are_unbiased_with_nominal_coverage_unlike_wald_intervals():
    """The second axis has no mean effect, but helps on some exemplars and hurts on others."""
    generator, design, truth, fits = (
        np.random.default_rng(0),
        make_factorial_design(24),
        np.array([0.5, 0]),
        [],
    )
    for _ in range(200):
        logits = (design @ truth + generator.normal(0, 0.2, 24))[:, None] + sample_stimulus_effects(generator)
        trials = sample_trials(
            generator, logits + (design[:, 1:] - 0.5) * sample_stimulus_effects(generator, 0.3)
        )
        fits.append(fit_log_odds(design, trials.shape_hits, trials.shape_hits | trials.texture_hits, CUES))
    estimate, low, high, paper, paper_low, paper_high = np.moveaxis(np.array(fits), 2, 0)
    covered, paper_covered = (
        ((a < truth) & (truth < b)).mean(0) for a, b in ((low, high), (paper_low, paper_high))
    )
    print(estimate.mean(0), covered, paper.mean(0), paper_covered)  # docs/analysis.md quotes these
    assert estimate.mean(0) == pytest.approx(truth, abs=0.03)
    assert (covered >= 0.92).all() and (covered <= 0.99).all() and (paper_covered < 0.7).all()


def test_simulated_effects_are_recovered_without_false_positives():
    results = simulate_sweep(
        GRID,
        effect_fn=lambda r: 0.3 * np.log10(r.lr / 0.01) - 0.4 * (r.crop == "random"),
        accuracy_fn=lambda r: 0.9 - 0.05 * (r.lr_wd == 1e-3),
    )
    effects = estimate_effects(group_recipes(results))
    log_odds = effects.log_odds.set_index(["metric", "term"])
    expected = {"0.1 vs 0.01": 0.3, "1 vs 0.01": 0.6, "1e-3 vs 1e-4": 0, "random vs center": -0.4}
    bias = log_odds.loc["shape_bias"]
    print(bias)
    assert bias.log_odds.to_dict() == pytest.approx(expected, abs=0.1)
    assert (bias.log_odds_low * bias.log_odds_high > 0).tolist() == [True, True, False, True]
    assert (
        log_odds.log_odds_low["shape_accuracy", "1 vs 0.01"]
        > 0
        > log_odds.log_odds_high["texture_accuracy", "1 vs 0.01"]
    )

    importances = effects.importances.set_index(["metric", "field"])
    assert importances.explained["val_accuracy", "lr_wd"] > 0.9
    assert importances.spread["val_accuracy", "lr_wd"] == pytest.approx(0.05, abs=0.003)
    explained = importances.explained["shape_bias"]
    assert explained["lr"] > explained["crop"] > 0.15 and explained["lr_wd"] < 0.03


def test_false_positive_rate_on_noise_matches_95_percent_intervals():
    effects = [
        estimate_effects(group_recipes(simulate_sweep(GRID, seed=seed, seed_sd=0.3))) for seed in range(10)
    ]
    log_odds = pd.concat([item.log_odds for item in effects])
    explained = pd.concat([item.importances.explained for item in effects])
    print(
        (log_odds.log_odds_low * log_odds.log_odds_high > 0).sum(),
        len(log_odds),
        explained.mean(),
        explained.max(),
    )
    assert (
        len(log_odds) == 120 and ((log_odds.log_odds_low < 0) & (log_odds.log_odds_high > 0)).mean() >= 0.92
    )
    assert explained.mean() < 0.01 and explained.max() < 0.15


def test_continuous_axis_gets_slope_and_pruned_runs_are_excluded():
    results = simulate_sweep(
        sample_search_settings(60),
        effect_fn=lambda r: 0.5 * np.log10(r.lr),
        status_fn=lambda r: "pruned" if r.lr < 0.02 else "finished",
    )
    log_odds = estimate_effects(group_recipes(results)).log_odds.query("metric == 'shape_bias'")
    assert (
        log_odds.term.tolist() == ["tenfold"] * 2
        and log_odds.runs.iloc[0] == (results.runs.lr >= 0.02).sum() < 60
    )
    assert log_odds.log_odds.tolist() == pytest.approx([0.5, 0], abs=0.1)


def test_confounded_fields_are_nan_and_do_not_affect_other_estimates():
    linked = [{"arch": "a", "steps": 1}, {"arch": "b", "steps": 2}]
    settings = [
        item | other_fields
        for item in linked
        for other_fields in make_grid_settings(crop=["center", "random"], seed=range(3))
    ]
    results = simulate_sweep(
        settings, effect_fn=lambda r: (r.arch == "b") + 0.5 * (r.crop == "random"), seed_sd=0
    )
    log_odds = (
        estimate_effects(group_recipes(results))
        .log_odds.query("metric == 'shape_bias'")
        .set_index("field")
        .log_odds
    )
    assert log_odds[["arch", "steps"]].isna().all() and log_odds["crop"] == pytest.approx(0.5, abs=0.15)


def test_estimate_is_nan_for_value_without_hits():
    generator, design = np.random.default_rng(0), make_factorial_design(12)
    trials = sample_trials(generator, (design @ [0.5, -99])[:, None] + sample_stimulus_effects(generator))
    log_odds = fit_log_odds(design, trials.shape_hits, trials.shape_hits | trials.texture_hits, CUES).log_odds
    assert log_odds[0] == pytest.approx(0.5, abs=0.25) and np.isnan(log_odds[1])


def test_seed_only_sweep_raises_input_error():
    with pytest.raises(InputError, match="only in their seed"):
        estimate_effects(group_recipes(simulate_sweep(make_grid_settings(seed=range(3)))))


def test_fitted_line_matches_scipy_and_band_matches_ols():
    generator = np.random.default_rng(0)
    x = generator.uniform(0.7, 0.9, 200)
    y = 0.2 * x + generator.normal(0, 0.05, 200)
    fit, band = fit_line(x, y)
    line = stats.linregress(x, y)
    assert fit.loc[0, ["r", "slope", "p"]].tolist() == pytest.approx([line.rvalue, line.slope, line.pvalue])
    expected = sm.OLS(y, sm.add_constant(x)).fit().get_prediction(sm.add_constant(band.val_accuracy))
    assert band.fitted.to_numpy() == pytest.approx(expected.predicted_mean)
    assert (band.fitted_high - band.fitted_low).to_numpy() == pytest.approx(
        np.ptp(expected.conf_int(), 1), rel=0.2
    )


def test_correlation_excludes_masked_recipes():
    results = simulate_sweep(
        make_grid_settings(lr=[0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 9], seed=range(2)),
        effect_fn=lambda r: 3 * r.lr,
        accuracy_fn=lambda r: 0.8 + r.lr / 5 if r.lr < 9 else 0.1,
    )
    fits = compute_correlations(group_recipes(results)).fits.set_index("metric")
    assert fits.recipes.tolist() == [6] * 3 and fits.r["shape_bias"] > 0.9 > -0.9 > fits.r["texture_accuracy"]
    with pytest.raises(InputError, match="needs 5"):
        compute_correlations(group_recipes(results, {"lr": [0.1, 0.2]}))
