"""The heatmap's intervals and tests, and the report's findings, on simulated sweeps with known truth."""

import math

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from tests.analysis.simulated import (
    compute_true_bias,
    make_grid_settings,
    sample_search_settings,
    sample_stimulus_effects,
    sample_trials,
    simulate_sweep,
)
from texbias import InputError, Recipe
from texbias.analysis.answer import draw_figure, save
from texbias.analysis.findings import compute_findings
from texbias.analysis.heatmap import heatmap_cells
from texbias.analysis.plots.heatmap_figure import compute_colour_range
from texbias.analysis.recipes import group_recipes
from texbias.analysis.stats.cells import find_varying_fields
from texbias.analysis.stats.variance import collect_samples, compute_margins
from texbias.analysis.tradeoff import tradeoff
from texbias.config.grid import Grid

GRID = make_grid_settings(lr=[0.01, 0.1], lr_wd=[1e-5, 1e-4], crop=["random", "center"], seed=range(3))


@pytest.fixture(scope="module")
def results():
    return simulate_sweep(
        GRID,
        effect_fn=lambda r: 1.0 * (r.crop == "center"),
        accuracy_fn=lambda r: 0.9 - r.lr / 2,
        seed_sd=0.2,
    )


def make_samples(values, trials=None):
    cells, seeds = (indices.ravel() for indices in np.indices(values.shape))
    runs = pd.DataFrame({"seed": seeds, "shape_bias": values.ravel()})
    return collect_samples(runs, pd.Series(cells), ["shape_bias"], trials)["shape_bias"]


def test_two_cells_give_students_paired_interval():
    values = np.random.default_rng(0).normal(size=(2, 5))
    estimate = make_samples(values).estimate_differences([0], [1])
    low, high = stats.ttest_rel(*values).confidence_interval()
    assert [estimate["mean"][0], compute_margins(estimate)[0]] == pytest.approx(
        [(low + high) / 2, (high - low) / 2]
    )


@pytest.mark.parametrize(("cell_count", "seed_count"), [(4, 2), (100, 3)])
def test_true_best_is_tied_despite_unequal_variances_and_a_shared_seed_effect(cell_count, seed_count):
    generator, errors = np.random.default_rng(1), []
    for _ in range(60):
        scales = np.exp(generator.normal(0, 0.4, (cell_count, 1)))
        values = scales * generator.normal(size=(cell_count, seed_count)) + generator.normal(size=seed_count)
        # All cells are equal, which is the hardest case, so each in turn represents the true best.
        best_cells = [values.mean(1).argmax()] * cell_count
        estimates = make_samples(values).estimate_differences(best_cells, range(cell_count))
        errors.append((estimates["mean"] > compute_margins(estimates, cell_count - 1)).mean())
    print(f"error rate {np.mean(errors):.1%}")
    assert np.mean(errors) <= 0.08  # 5%, and the error of 60 draws


def test_intervals_cover_the_truth_and_split_the_variance():
    generator, rows = np.random.default_rng(2), []
    for _ in range(50):
        seed_effects = generator.normal(0, 0.3, (12, 1))
        trials = sample_trials(generator, seed_effects + sample_stimulus_effects(generator))
        estimates = make_samples(np.zeros((4, 3)), trials).estimate_cells()
        rows.append(estimates.assign(margin=compute_margins(estimates)))
    table = pd.concat(rows)
    coverage = ((table["mean"] - compute_true_bias(0, 0.3)).abs() < table.margin).mean()
    print(f"coverage {coverage:.1%}")
    assert coverage >= 0.93
    # The estimated parts must add up to the variance of the means over the experiments.
    assert (table.standard_error**2).mean() == pytest.approx(table["mean"].var(), rel=0.5)
    assert table.stimulus_variance.mean() > 0.3 * table["mean"].var()


def test_colour_range_contains_every_interval_and_chance(results):
    heatmap = heatmap_cells(results, "lr", "lr_wd", where={"crop": "random"})
    cells = heatmap.cells
    low, high = compute_colour_range(heatmap, "shape_bias")
    assert (low, high) == (cells.shape_bias_low.min(), cells.shape_bias_high.max())
    assert high - low > 2 * np.ptp(cells.shape_bias)
    assert compute_colour_range(heatmap, "val_accuracy")[0] == 1 / 16
    assert compute_colour_range(heatmap_cells(results.runs, vmin=0.1, vmax=0.5), "shape_bias") == (0.1, 0.5)
    low, high = compute_colour_range(heatmap_cells(results.runs, vmin=0.9), "shape_bias")
    assert low == 0.9 < high


def test_unknown_noise_gives_the_full_colour_range_and_no_test(results):
    heatmap = heatmap_cells(results.runs, where={"seed": 0})
    assert compute_colour_range(heatmap, "shape_bias") == (0, 1)
    assert heatmap.cells.shape_bias_tied.isna().all()


def test_only_cells_without_a_true_difference_are_tied_with_the_best(results):
    cells = heatmap_cells(results).cells
    assert cells.shape_bias_tied.tolist() == (cells.crop == "center").tolist()
    assert cells.val_accuracy_tied.tolist() == (cells.lr == 0.01).tolist()


def test_difference_map_subtracts_on_common_seeds(results, tmp_path):
    runs = results.runs.copy()
    runs.loc[0, "status"] = "diverged"
    heatmap = heatmap_cells(runs, difference=("crop", "center", "random"))
    assert (heatmap.panel_fields, heatmap.cells.finished.tolist()) == ([], [2, 3, 3, 3])
    expected = runs.shape_bias[4:6].mean() - runs.shape_bias[1:3].mean()
    assert heatmap.cells.shape_bias[0] == pytest.approx(expected)
    assert heatmap.cells.val_accuracy_tied.all() and not heatmap.cells.shape_bias_tied[1:].any()
    low, high = compute_colour_range(heatmap, "shape_bias")
    assert low == -high
    save(heatmap, tmp_path / "difference.svg")
    assert "crop: center minus random" in (tmp_path / "difference.svg").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vmin": 20}, "fraction, such as 0.4"),
        ({"vmax": math.nan}, "finite"),
        ({"vmin": 0.5, "vmax": 0.2}, "less than --vmax"),
        ({"difference": ("crop", "center", "mild")}, "No run has crop=mild"),
        ({"difference": ("seed", 0, 1)}, "other than seed"),
        ({"difference": ("lr", 0.1, "1e-1")}, "two values"),
        ({"difference": ("lr", 0.1, 0.01), "x": "lr"}, "different field"),
    ],
)
def test_invalid_heatmap_option_raises_input_error(results, options, message):
    with pytest.raises(InputError, match=message):
        heatmap_cells(results, **options)


def simulate_grid(base, **axes):
    results = simulate_sweep([base | item for item in make_grid_settings(**axes, seed=[0, 1])])
    results.runs.attrs["axes"] = Grid(Recipe(**base), axes).list_axis_fields()
    return results


@pytest.mark.parametrize(
    ("base", "field", "values"),
    [
        ({"steps": 10}, "preset", ["deit", "none"]),
        ({"init": "parent", "init.steps": 10}, "init.preset", ["deit", "none"]),
        ({}, "gpus", [2, 1]),
    ],
)
def test_fields_that_an_axis_determines_do_not_split_its_cells(base, field, values):
    results = simulate_grid(base, **{field: values})
    assert heatmap_cells(results.runs).cells.state.tolist() == ["shown"] * 2
    assert heatmap_cells(results.runs, difference=(field, *values)).cells.finished.tolist() == [2]
    assert find_varying_fields(results.runs) == [field]


def test_difference_repeats_a_side_that_lacks_an_argument():
    attacks = make_grid_settings(objective=["adversarial"], **{"objective.steps": [1, 3]}, seed=[0, 1])
    runs = simulate_sweep(attacks + make_grid_settings(seed=[0, 1])).runs
    cells = heatmap_cells(runs, difference=("objective", "adversarial", "supervised")).cells
    means = runs.shape_bias.to_numpy().reshape(3, 2).mean(axis=1)
    assert cells["objective.steps"].tolist() == [1, 3]
    assert cells.shape_bias.tolist() == pytest.approx(means[:2] - means[2])


@pytest.mark.parametrize(("vmin", "expected"), [(None, (-30, 30)), (-0.1, (-10, 30))])
def test_zero_difference_is_white_within_any_limits(results, vmin, expected):
    options = {"metrics": ["shape_bias"], "difference": ("crop", "center", "random")}
    mesh = draw_figure(heatmap_cells(results.runs, vmin=vmin, vmax=0.3, **options)).axes[0].collections[0]
    assert mesh.get_clim() == pytest.approx(expected) and min(mesh.to_rgba(0)) > 0.95


def test_tradeoff_labels_its_front_and_contains_its_intervals(results):
    result = tradeoff(group_recipes(results, where={"seed": [0, 1]}))
    figure = draw_figure(result)
    axes, table = figure.axes[0], result.table
    for (low, high), name in ((axes.get_xlim(), "val_accuracy"), (axes.get_ylim(), "shape_bias")):
        assert low <= 100 * table[f"{name}_low"].min() and 100 * table[f"{name}_high"].max() <= high
    label = result.recipes.format_label(result.selections[0].recipe_index)
    assert any(text.get_text().endswith(f": {label}") for text in figure.legends[0].texts)


def test_findings_separate_true_effects_from_absent_ones(results):
    recipes = group_recipes(results)
    findings = compute_findings(recipes)
    effects = findings.effects.set_index(["field", "metric"])
    established = effects.index[effects.verdict == "established"].tolist()
    assert established == [("crop", "shape_bias"), ("lr", "val_accuracy")]
    assert effects.verdict["crop", "val_accuracy"] == "negligible"
    assert effects.more_seeds["lr", "shape_bias"] > 3
    means = results.runs.groupby("crop").shape_bias.mean()
    assert effects.difference["crop", "shape_bias"] == pytest.approx(means["random"] - means["center"])
    assert findings.describe_effects()[0].startswith("Established: crop=random against center")


def test_recommended_seeds_give_the_power_of_a_paired_t_test():
    results = simulate_sweep(make_grid_settings(lr=[0.01, 0.1], seed=[0, 1]))
    results.runs["val_accuracy"] = [0.9, 0.9, 0.91, 0.93]
    effect = compute_findings(group_recipes(results)).effects.set_index("metric").loc["val_accuracy"]

    def compute_power(seed_count):
        threshold = stats.t.isf(0.05 / 4, seed_count - 1)  # two tails for each of two metrics
        return stats.nct.sf(threshold, seed_count - 1, 0.02 / np.std([0.01, 0.03], ddof=1) * seed_count**0.5)

    assert compute_power(1 + effect.more_seeds) < 0.8 <= compute_power(2 + effect.more_seeds)


def test_findings_need_a_second_seed_and_paired_recipes(results):
    findings = compute_findings(group_recipes(results, where={"seed": 0}))
    assert all(sentence.endswith("A test needs a second seed.") for sentence in findings.describe_effects())
    search = compute_findings(group_recipes(simulate_sweep(sample_search_settings(6))))
    assert search.effects.empty and search.unpaired_fields == ["lr", "lr_wd"]
