"""The tables of the labeling schemes and of their transfer, and which runs their figures compare."""

import math
import runpy

import pandas as pd
import pytest

from tests.support import REPOSITORY_ROOT
from texbias import InputError, Recipe
from texbias.analysis.formatting.export import format_latex
from texbias.analysis.papers.scheme_pairs import pair_schemes, pair_with_parents
from texbias.analysis.papers.schemes import build_scheme_table, format_scheme_tables
from texbias.analysis.papers.transfer import build_transfer_table, format_transfer_table
from texbias.storage.result import METRIC_NAMES

PUBLISHED = runpy.run_path(str(REPOSITORY_ROOT / "analysis" / "sp_transfer.py"))["PUBLISHED"]
BASELINE = {"readout": "linear", "init": {"data": "baseline", "labeling": "imagenet"}}


def make_run(labeling, fields=None, **logged):
    recipe = Recipe(**{"data": "set1", "labeling": labeling} | (fields or {}))
    return {
        **dict.fromkeys(METRIC_NAMES, math.nan),
        **recipe.to_params(),
        "status": "finished",
        "key": recipe.compute_key(recipe.data, "", str(recipe.parent)),
        "init_key": str(recipe.parent or ""),
        **{"data_fingerprint": recipe.data, "arch_fingerprint": "", "protocol": 1},
        **{"weights": "kept", "parent_only": False, "shape_task_accuracy": 0.5},
        **{"shape_task_readout": labeling == "texture", "texture_task_readout": labeling == "shape"},
        **logged,
    }


def make_table(*rows):
    no_parent = {name: "none" for row in rows for name in row if name.startswith("init.")}
    runs = pd.DataFrame([no_parent | row for row in rows])
    runs.attrs = {"name": "schemes", "demo": False, "axes": []}
    return runs


def make_child_run(task, scheme, source="set1", seed=0, **logged):
    fields = {"data": "cifar100", "seed": seed, "init": {"data": source, "labeling": scheme}}
    return make_run(task, fields, **logged)


def test_schemes_are_averaged_over_seeds_and_readouts_are_starred():
    scores = {"texture_task_accuracy": 0.9, "granular_task_accuracy": 0.4, "ood_auroc": 0.6}
    hits = {"stimuli_scored": 100, "shape_hits": 30, "texture_hits": 10, "shape_bias": 0.75}
    table = build_scheme_table(
        make_table(
            make_run("shape", BASELINE, **scores, **hits),
            make_run("imagenet", {"data": "baseline"}, parent_only=True, shape_task_accuracy=math.nan),
            make_run("granular", **scores, **hits),
            make_run("texture", **scores, stimuli_scored=0, shape_hits=0, texture_hits=0),
            make_run("shape", **scores, **hits, shape_task_accuracy=0.6),
            make_run("shape", {"seed": 1}, **scores, **hits, shape_task_accuracy=0.8),
            make_run("shape", {"seed": 2}, status="diverged", shape_task_accuracy=0.1),
        )
    )
    assert table.runs.tolist() == [2, 1, 1, 1]
    parts = format_scheme_tables(table)
    assert list(parts) == ["tasks", "bias"]
    assert parts["tasks"].drop(columns=["source", "data", "runs"]).to_numpy().tolist() == [
        ["shape", "70.0 ± 14.1", "90.0 ± 0.0*", "40.0 ± 0.0*"],
        ["texture", "50.0*", "90.0", "40.0*"],
        ["granular", "50.0", "90.0", "40.0"],
        ["baseline", "50.0*", "90.0*", "40.0*"],
    ]
    assert parts["bias"]["shape_bias (%)"].tolist() == ["75.0 ± 0.0", "-", "75.0", "75.0*"]
    assert parts["bias"]["ood_auroc (%)"].tolist() == ["60.0 ± 0.0", "60.0", "60.0", "60.0*"]
    assert parts["bias"].shape_hits.tolist() == ["30.0 ± 0.0", "-", "30", "30"]
    assert r"70.0 $\pm$ 14.1" in format_latex(parts["tasks"])


def test_extra_axis_is_not_averaged_over():
    table = build_scheme_table(
        make_table(*(make_run("shape", {"lr": lr}, shape_task_accuracy=lr) for lr in (0.1, 0.3)))
    )
    assert table[["lr", "shape_task_accuracy"]].to_numpy().tolist() == [[0.1, 0.1], [0.3, 0.3]]


def test_unrelated_sweep_raises_input_error():
    runs = make_table(make_run("superclass", shape_task_accuracy=math.nan))
    with pytest.raises(InputError, match="has a labeling scheme"):
        build_scheme_table(runs)
    with pytest.raises(InputError, match="starts from a parent"):
        build_transfer_table(runs, PUBLISHED)
    with pytest.raises(InputError, match="has finished yet"):
        build_scheme_table(runs.assign(status="running"))


def test_transfer_table_has_each_tasks_score_and_published_value():
    scores = {"shape_task_f1": 0.1, "texture_task_f1": 0.2, "granular_task_f1": 0.3, "task_accuracy": 0.5}
    runs = make_table(
        make_child_run("granular", "texture", "set3", **scores),
        make_child_run("texture", "multilabel", **scores),
        make_child_run("shape", "granular", **scores),
        make_child_run("shape", "granular", "set3", **scores),
        make_run("shape", parent_only=True, **scores),
    )
    table = build_transfer_table(runs, PUBLISHED)
    assert (table.source == "paper").sum() == 54 - 3
    columns = ["labeling", "set1 f1 (%)", "set1 paper_f1 (%)", "set3 f1 (%)", "set3 paper_accuracy (%)"]
    assert format_transfer_table(table)[columns].to_numpy().tolist() == [
        ["shape", "10.0", "53.9", "10.0", "39.2"],
        ["texture", "20.0", "-", "-", "-"],
        ["granular", "-", "-", "30.0", "11.6"],
    ]


def test_figure_1_compares_schemes_within_the_most_complete_seed():
    seed_1_runs = [make_run(scheme, {"seed": 1}) for scheme in ("granular", "shape", "texture")]
    runs = make_table(
        make_run("shape"), make_run("texture"), make_run("granular", status="running"), *seed_1_runs
    )
    comparison = pair_schemes(
        pd.concat([runs, make_table(make_run("shape", BASELINE | {"seed": 1}))]).reset_index()
    )
    assert comparison.recipe_description == "seed=1" and set(comparison.run_keys.values()) == {
        row["key"] for row in seed_1_runs
    }
    assert [(a[0], b[0]) for a, b in comparison.pairs] == [("s", "t"), ("s", "g"), ("t", "g")]
    assert not pair_schemes(runs.assign(weights=None)).pairs


def test_figure_4_pairs_each_child_with_its_own_parent():
    children = [
        make_child_run(task, scheme) for scheme in ("shape", "texture") for task in ("shape", "granular")
    ]
    comparison = pair_with_parents(make_table(make_child_run("shape", "shape", "set2"), *children))
    assert comparison.recipe_description == "init.data=set1, seed=0"
    assert [(comparison.run_keys[a], comparison.run_keys[b]) for a, b in comparison.pairs] == [
        (row["init_key"], row["key"]) for row in children
    ]
