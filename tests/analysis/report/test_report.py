import base64
import re
import sys
from html import unescape

import numpy as np
import pandas as pd
import pytest

from tests.analysis.simulated import (
    CUES,
    make_grid_settings,
    remove_shape_bias,
    sample_search_settings,
    sample_trials,
    simulate_sweep,
)
from tests.support import parse_csv, run_command
from texbias import InputError, Recipe
from texbias.analysis.classes import POOLED_PEOPLE_LABEL, compute_class_scores, count_class_hits
from texbias.analysis.curves import aggregate_curves
from texbias.analysis.people import PUBLISHED_PEOPLE_LABEL, read_human_trials, read_published_hits
from texbias.analysis.recipes import group_recipes
from texbias.analysis.report.methods import describe_training, find_notable_fields
from texbias.analysis.report.page import build_report
from texbias.analysis.stats.bootstrap import ExemplarBootstrap
from texbias.data.sources.fetch import GEIRHOS_FINGERPRINT


def test_curves_are_means_over_seeds_of_each_recipe():
    results = simulate_sweep(make_grid_settings(crop=["random", "center"], seed=range(3)))
    table, biases = aggregate_curves(group_recipes(results)).table, results.runs.shape_bias[3:]
    assert table.recipe.tolist() == ["crop=center"] * 2 + ["crop=random"] * 2
    assert table.shape_bias[:2].tolist() == pytest.approx([biases.mean() / 2, biases.mean()])
    assert table.loc[1, ["shape_bias_low", "shape_bias_high"]].tolist() == [biases.min(), biases.max()]


def test_curves_select_extremes_of_many_recipes():
    results = simulate_sweep(
        make_grid_settings(lr=range(1, 11)), effect_fn=lambda r: r.lr / 2, accuracy_fn=lambda r: 1 - r.lr / 50
    )
    assert aggregate_curves(group_recipes(results)).table.recipe.unique().tolist() == [
        "lr=1 (most accurate and least shape-biased)",
        "lr=10 (most shape-biased)",
    ]


def test_class_scores_group_by_shape_except_texture_accuracy():
    results = simulate_sweep(make_grid_settings(crop=["random", "center"]))
    people = sample_trials(np.random.default_rng(1), np.full((2, 1280), 4.0))
    table = compute_class_scores(group_recipes(results, people=people)).table.set_index(["observer", "class"])
    has_shape, has_texture = CUES.shapes == "cat", CUES.textures == "cat"
    shape, texture = results.trials.shape_hits[1], results.trials.texture_hits[1]
    assert table.loc[
        ("crop=center", "cat"), ["shape_accuracy", "texture_accuracy", "shape_bias"]
    ].tolist() == [
        shape[has_shape].sum() / 75,
        texture[has_texture].sum() / 75,
        shape[has_shape].sum() / (shape | texture)[has_shape].sum(),
    ]
    assert table.shape_accuracy[POOLED_PEOPLE_LABEL, "cat"] == people.shape_hits[:, has_shape].sum() / 150


def test_published_people_require_geirhos_stimuli():
    results = simulate_sweep(make_grid_settings(lr=[0.1]))
    assert PUBLISHED_PEOPLE_LABEL not in set(compute_class_scores(group_recipes(results)).table.observer)
    results.runs["stimuli_fingerprint"] = GEIRHOS_FINGERPRINT
    assert (compute_class_scores(group_recipes(results)).table.observer == PUBLISHED_PEOPLE_LABEL).sum() == 16


def test_published_totals_match_observer_files(real_data):
    people = read_human_trials([real_data / "observers"])
    for name, totals in read_published_hits().iterrows():
        counts = count_class_hits(people, name, ExemplarBootstrap(people.cues, 0))
        assert {column: count.sum() for column, count in counts.items()} == totals.to_dict()


def test_report_of_search_is_self_contained_and_escapes_names():
    name = "<script>alert(1)</script>{{ 7 * 7 }}"
    settings = [fields | {"data": "=<img src=x>"} for fields in sample_search_settings(70)]
    results = simulate_sweep(settings, name=name, status_fn=lambda r: "pruned" if r.lr < 0.02 else "finished")
    report = build_report(group_recipes(results))
    html = report.html
    assert (
        unescape(re.fullmatch(r'<iframe [^<]*srcdoc="([^"<]*)"></iframe>', report._repr_html_())[1]) == html
    )
    assert html.count("<script>") == 1 and "<img src=x" not in html
    assert "<h1>&lt;script&gt;alert(1)&lt;/script&gt;{{ 7 * 7 }}</h1>" in html
    assert all(link.startswith(("#", "data:")) for link in re.findall(r'(?:src|href)="([^"]*)', html))
    assert html.count("data:image/png") == 5 and html.count("No figure.") == 1  # a search has no heatmap
    assert html.index("<li>Not tested: lr, lr_wd.") < html.index("The most shape-biased recipe")
    assert "<td>pruned<td>-<td>-" in html
    for phrase in ("for 40000 steps at batch size 256", "scored the 1200 whose", "accuracy under 70.0%"):
        assert phrase in html
    runs = parse_csv(base64.b64decode(re.search(r'"runs.csv" href="[^,]*,([^"]*)', html)[1]).decode())
    assert sorted(run["key"] for run in runs) == sorted(results.runs.key)
    assert runs[0]["data"] == "'=<img src=x>"


@pytest.mark.parametrize("accuracy_names", [["task_accuracy"], []])
def test_report_without_shape_bias_shows_available_metrics(accuracy_names):
    results = simulate_sweep(make_grid_settings(lr=range(1, 9), seed=range(2)))
    results = remove_shape_bias(results, train_loss=2.5, **dict.fromkeys(accuracy_names, 0.25))
    with pytest.raises(InputError, match="no shape bias"):
        group_recipes(results)
    page = build_report(group_recipes(results, needs_bias=False))
    assert (page.front_run_ids, page.metrics) == ([], {})
    assert page.html.count("<td>2.500 ± 0.000") == 8 and page.html.count("<td>25.0 ± 0.0") == 8 * len(
        accuracy_names
    )
    assert page.html.count("data:image/png") == 1 + len(accuracy_names)
    assert not re.search("Pareto|bootstrap|masked", page.html)


def test_report_and_evaluation_import_no_torch_mlflow_or_ray():
    code = "import sys, texbias.analysis.report.page, texbias.evaluation; print(*sys.modules)"
    assert not {"torch", "mlflow", "ray"} & set(run_command([sys.executable, "-c", code]).stdout.split())


def test_methods_describe_trained_and_untrained_runs():
    recipes = [
        Recipe(optimiser="adam", beta2=0.95, schedule="step", warmup=0, blur=0.5),
        Recipe(arch="vgg16", init="pretrained", steps=0),
    ]
    runs = pd.DataFrame([recipe.to_params() for recipe in recipes]).assign(data="photos", classes=16)
    text = describe_training(runs, find_notable_fields(runs))
    assert "We scored vgg16 at 224 px without training (weights: pretrained)" in text
    assert "We trained resnet50 on photos" in text and "blur: 0.5" in text and "(betas 0.9 and 0.95)" in text
    assert "with a tenfold drop at 1/3:2/3 of the steps" in text and "SGD" not in text
