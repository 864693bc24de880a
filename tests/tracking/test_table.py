import math

import pandas as pd
import pytest

from texbias import InputError, Recipe
from texbias.analysis.formatting.export import save_table
from texbias.storage.result import Result
from texbias.tracking.details import ArtifactReader, read_results
from texbias.tracking.outdated import EDITED_INPUT_TAG
from texbias.tracking.run_writer import RunMetadata, RunOutcome, RunRecord, RunWriter
from texbias.tracking.serialization import decode_tables, encode_tables
from texbias.tracking.table import read_runs

METRICS = {"val_accuracy": 0.5, "shape_hits": 1, "texture_hits": 0, "stimuli_scored": 1}
LONG_INTEGER = 2**60 + 1
ARGUMENTS = {"width": 32, "rate": 1e-5, "bias": True, "mode": "fast", "norm": None, "seed": LONG_INTEGER}


def get_params(**fields):
    return Recipe(data="d", **fields).to_params() | {"stimuli_fingerprint": "s"}


def log_run(store, sweep, key, params, metrics=(), tags=(), status="finished"):
    experiment_id = store.ensure_experiment(sweep, "s", False, "[]")
    writer = RunWriter(store, experiment_id, "other-host:", [("cat1-dog1", "cat", "dog")])
    result = Result("finished", [(1, METRICS | dict(metrics))], ["cat"], ["cat", "dog"], {"device": "CPU"})
    outcome = RunOutcome(status, dict(tags), result)
    writer.write(RunRecord(RunMetadata(key, key, params)), result.curve, outcome)


def read_by_key(store, sweep):
    return read_runs(sweep, store.output_directory).set_index("key")


@pytest.fixture(scope="module")
def runs(store):
    """A run with arguments and a parent that inherits them, and a run with neither."""
    arguments = {f"arch.{name}": value for name, value in ARGUMENTS.items()}
    params = get_params(arch="mine:net", augmentation="mine:erase", init={"lr": 1}, **arguments)
    log_run(store, "arguments", "custom", params | {"augmentation_fingerprint": "0123"})
    log_run(store, "arguments", "builtin", get_params())
    return read_by_key(store, "arguments")


@pytest.mark.parametrize("prefix", ["arch.", "init.arch."])
def test_argument_columns_keep_their_types_in_table_parquet_and_transfer(runs, tmp_path, prefix):
    parquet_path = save_table(runs.reset_index(), tmp_path / "runs.parquet")
    (decoded,) = decode_tables(encode_tables([runs.reset_index()]))
    columns = [prefix + name for name in ARGUMENTS]
    from_parquet = pd.read_parquet(parquet_path, to_pandas_kwargs={"integer_object_nulls": True})
    for table in (runs.reset_index(), decoded, from_parquet):
        arguments = table.set_index("key")[columns]
        assert arguments.loc["custom"].tolist() == [32, 1e-5, True, "fast", "none", LONG_INTEGER]
        assert arguments.loc["custom", prefix + "bias"] is True
        assert arguments.loc["builtin"].isna().all()
        assert pd.api.types.is_numeric_dtype(arguments[prefix + "width"])


def test_csv_has_integers_and_empty_cells_for_arguments(runs, tmp_path):
    table = runs.loc[["custom", "builtin"], ["arch.width", "arch.bias", "arch.seed"]]
    lines = save_table(table, tmp_path / "runs.csv").read_text().splitlines()
    assert lines[1:] == [f"32,True,{LONG_INTEGER}", ",,"]


def test_fingerprints_are_text_and_empty_for_builtin_components(runs):
    assert runs.augmentation_fingerprint.to_dict() == {"custom": "0123", "builtin": ""}
    assert set(runs.optimiser_fingerprint) == set(runs.objective_fingerprint) == {""}


def test_arguments_stay_missing_when_sweeps_are_concatenated(store, runs):
    log_run(store, "baseline", "baseline", get_params())
    table = read_results(["arguments", "baseline"], store.output_directory).runs.set_index("key")
    assert table["init.arch.width"].dropna().to_dict() == {"custom": 32}
    assert table["init.arch"]["baseline"] == "none"


def test_fields_that_an_old_run_lacks_have_their_defaults(store):
    params = get_params(init={"init": {"lr": 1}})
    old_params = {k: v for k, v in params.items() if not k.endswith(("augmentation", "layout"))}
    log_run(store, "versions", "old", old_params)
    log_run(store, "versions", "new", params)
    table = read_by_key(store, "versions").drop(columns="run_id")
    pd.testing.assert_series_equal(table.loc["old"], table.loc["new"], check_names=False)
    assert table.loc["old", ["augmentation", "layout"]].tolist() == ["none", "auto"]


def test_metric_with_any_name_gets_a_float_column(store):
    unique_names = ["sparsity/layer 1", "init.norm", "driver", "decisions", "outputs", "environment"]
    taken_names = ["lr", "arch.width", "status", "device", "sweep"]
    log_run(store, "metrics", "measured", get_params(), dict.fromkeys(unique_names + taken_names, 0.25))
    log_run(store, "metrics", "unmeasured", get_params())
    results = read_results("metrics", store.output_directory)
    table = results.runs.set_index("key")
    for column in (*unique_names, *(f"metrics.{name}" for name in taken_names)):
        assert table[column]["measured"] == 0.25 and math.isnan(table[column]["unmeasured"])
    assert table.loc["measured", ["lr", "status", "sweep"]].tolist() == [0.1, "finished", "metrics"]
    assert results.trials.shape_hits.sum() == 2
    address = "metrics", table.run_id["measured"]
    fields = ArtifactReader(store.output_directory).read_result_fields([address], "environment")
    assert fields == [[{"device": "CPU"}]]


@pytest.mark.parametrize("field", ["arch", "augmentation", "optimiser", "objective"])
def test_descendants_inherit_an_edited_component(store, field):
    log_run(store, field, "parent", get_params(), tags={EDITED_INPUT_TAG: field})
    log_run(store, field, "child", get_params() | {"init_key": "parent"})
    log_run(store, field, "grandchild", get_params() | {"init_key": "child"}, status="failed")
    assert read_by_key(store, field).outdated_by.tolist() == [field] * 3


def test_default_directory_is_texbias_out_or_else_results(store, runs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TEXBIAS_OUT", str(store.output_directory))
    assert len(read_runs("arguments")) == len(read_results("arguments").runs) == 2
    with pytest.raises(InputError, match="no results in other"):
        read_runs("arguments", "other")
    monkeypatch.delenv("TEXBIAS_OUT")
    with pytest.raises(InputError, match="no results in results"):
        read_runs("arguments")
