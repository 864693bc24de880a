import numpy as np
import pandas as pd
import pytest
from scipy import stats

from analysis.table1 import PUBLISHED, PUBLISHED_VOTES, build_tables
from sweeps.objectives import sweep
from texbias.analysis.formatting.export import format_columns


def make_runs(**changes):
    """Return the sweep's runs, each with the paper's scores, or with 0.1 if it has none."""
    rows = []
    for recipe in sweep.apply_overrides({"data": "photos", **changes}).list_recipes():
        key = recipe.arch, recipe.readout, recipe.get_lineage()[-1].objective
        names = ["shape_bias", "shape_accuracy", "texture_accuracy", "task_accuracy"]
        scores = dict(zip(names, PUBLISHED[key] if recipe.init == "parent" else [0.1] * 4, strict=True))
        layer = "pool3" if recipe.arch == "alexnet" else "features"
        votes = ("shape_match", "texture_match", "both_match", "other")
        scores |= {
            f"neighbour_{vote}/{layer}": fraction
            for vote, fraction in zip(votes, PUBLISHED_VOTES.get(key, [0] * 4), strict=True)
        }
        rows.append(recipe.to_params() | scores)
    runs = pd.DataFrame(rows).drop_duplicates()
    runs = runs.assign(**runs.filter(like="init.").astype(object).fillna("none"))
    runs = runs.assign(status="finished", data_fingerprint="d", arch_fingerprint="", protocol=1)
    runs.attrs = {"name": "objectives", "demo": False, "axes": sweep.list_axis_fields()}
    return runs.reset_index(drop=True)


def test_published_values_are_consistent():
    for bias, shape, texture, _ in PUBLISHED.values():
        assert bias == pytest.approx(shape / (shape + texture), abs=0.0015)
    assert list(map(sum, PUBLISHED_VOTES.values())) == pytest.approx([1] * 7, abs=0.0015)


def test_every_run_is_merged_with_its_published_row():
    tables = build_tables(make_runs())
    assert {name: len(table) for name, table in tables.items()} == {"table1": 7, "table_b1": 6, "table_b2": 7}
    assert set(tables["table1"].readout[tables["table1"].arch == "alexnet"]) == {"mlp"}
    for table in tables.values():
        assert set(table.source) == {"sweep"}
        published = table.filter(like="paper_")
        assert [name[-3:] for name in format_columns(published)] == ["(%)"] * 4
        np.testing.assert_allclose(table[published.columns.str.removeprefix("paper_")], published)


def test_partial_sweep_keeps_unmatched_published_rows():
    runs = make_runs()
    runs.loc[runs.arch != "alexnet", "status"] = "running"
    assert build_tables(runs)["table1"].source.tolist() == ["sweep"] * 3 + ["paper"] * 4


def test_a_run_is_paired_with_the_control_of_its_own_recipe_and_seed():
    runs = make_runs(init=["parent", "none"], seed=[0, 1, 2])
    untrained = runs.init == "none"
    runs.loc[untrained, "task_accuracy"] = 0.01 * runs.seed**2 + 100 * runs.weight_decay
    runs.loc[untrained & (runs.seed == 2) & (runs.arch != "alexnet"), "status"] = "failed"
    runs.loc[untrained, "lr_decay"] = 0.5  # of no effect on a step schedule
    gains = build_tables(runs.sample(frac=1, random_state=0))["table1_control"]

    rows = gains[(gains.readout == "mlp") & (gains.objective == "rotation")]
    added = 0.448 - np.array([0.01, 0.02, 0.05])
    assert rows.seed.tolist() == [0, 1, 2, "mean"]
    np.testing.assert_allclose(rows.added_accuracy, [*added, added.mean()])
    interval = stats.ttest_1samp(added, 0).confidence_interval()
    np.testing.assert_allclose(rows[["added_accuracy_low", "added_accuracy_high"]].iloc[-1], interval)
    assert gains.seed[gains.objective == "bigbigan"].tolist() == [0, 1, "mean"]


@pytest.mark.parametrize("column", ["augmentation.size", "augmentation_fingerprint"])
def test_control_with_another_augmentation_is_not_paired(column):
    runs = make_runs(init=["parent", "none"], augmentation="mine:erase_patch")
    runs[column] = np.where((runs.init == "none") & (runs.arch != "alexnet"), "other", "same")
    assert set(build_tables(runs)["table1_control"].arch) == {"alexnet"}


def test_controls_alone_produce_no_control_table():
    tables = build_tables(make_runs(init="none"))
    assert "table1_control" not in tables
    assert set(tables["table1"].objective[tables["table1"].source == "sweep"]) == {"untrained"}
