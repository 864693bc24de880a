import math
import shutil
from contextlib import closing
from pathlib import Path

import pytest

from tests.support import corrupt_file
from texbias import InputError, Recipe
from texbias.storage.result import Result
from texbias.tracking.async_writer import AsyncRunWriter
from texbias.tracking.driver_lock import acquire_driver_lock, is_driver_alive
from texbias.tracking.report_run import log_report
from texbias.tracking.run_writer import RunMetadata, RunOutcome, RunRecord, RunWriter
from texbias.tracking.store import TrackingStore
from texbias.tracking.table import read_runs

PARAMS = Recipe(data="d").to_params() | {"classes": 3, "protocol": 1, "mapping": "sum"}
PARAMS |= {"data_fingerprint": "a", "arch_fingerprint": "", "stimuli_fingerprint": "s"}
METADATA = RunMetadata("key", "a run", PARAMS)


def make_result(bias):
    return Result("finished", [(5, {"shape_bias": 0.9}), (10, {"shape_bias": bias})], [], [], {})


def open_writer(store, name):
    experiment = store.ensure_experiment(name, "s", False, "[]")
    previous_runs = list(store.iterate_runs([experiment]))
    return closing(AsyncRunWriter(store, experiment, previous_runs, "other-host:", []))


def test_nan_final_bias_is_read_as_nan(store):
    with open_writer(store, "nan") as writer:
        writer.start_run(METADATA)
        writer.complete_run("key", make_result(math.nan), {})
    assert read_runs("nan", store.output_directory).shape_bias.isna().tolist() == [True]


def test_only_a_finished_rerun_replaces_the_result(store):
    for bias, expected in ((0.1, 0.1), (None, 0.1), (0.3, 0.3)):
        with open_writer(store, "rerun") as writer:
            writer.start_run(METADATA)
            writer.log_points("key", make_result(0).curve[:1])
            if bias:
                writer.complete_run("key", make_result(bias), {})
        assert read_runs("rerun", store.output_directory).shape_bias.tolist() == [expected]
    (run,) = store.iterate_runs([store.get_experiment("rerun").experiment_id])
    history = store.client.get_metric_history(run.info.run_id, "shape_bias")
    assert [metric.step for metric in history] == [5, 10]


def test_demo_runs_in_a_real_sweep_raise_input_error(store):
    store.ensure_experiment("real", "s", False, "[]")
    with pytest.raises(InputError, match="this is the demo"):
        store.ensure_experiment("real", "s", True, "[]")


def test_driver_lock_is_exclusive_until_released(tmp_path):
    with acquire_driver_lock("sweep", tmp_path) as first:
        assert is_driver_alive(first)
        with pytest.raises(InputError, match="already running"), acquire_driver_lock("sweep", tmp_path):
            pass
    assert not is_driver_alive(first)


def test_reading_does_not_create_a_store(tmp_path):
    with pytest.raises(InputError, match="no results"):
        read_runs("any", tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", ["truncated", "zeros"])
def test_damaged_store_error_names_the_file_and_the_fix(store, tmp_path, kind):
    corrupt_file(Path(shutil.copy(store.output_directory / "mlflow.db", tmp_path)), kind)
    with pytest.raises(InputError, match=r"mlflow\.db: .*\nMove it away"):
        read_runs("any", tmp_path)


def test_copied_store_is_relinked_without_modifying_the_original(store, tmp_path):
    original, copy = store.output_directory, tmp_path / "a copy?#%41"
    (link := tmp_path / "link").symlink_to(original)
    (original / "runs/linked").mkdir(parents=True)
    (original / "runs/linked/weights.pt").touch()
    storages = {"default": original / "runs", "linked": link / "runs", "external": tmp_path / "runs"}
    with acquire_driver_lock("copied", original) as driver:
        run_writer = RunWriter(store, store.ensure_experiment("copied", "s", False, "[]"), driver, [])
        for key, storage in storages.items():
            outcome = RunOutcome("finished", {"weights": f"{storage}/{key}/weights.pt"}, make_result(0.5))
            run_writer.write(RunRecord(RunMetadata(key, key, PARAMS)), outcome.result.curve, outcome)
        run_writer.write(RunRecord(METADATA), [], None)
        shutil.copytree(original, copy)
        mtimes = {path: path.stat().st_mtime_ns for path in original.rglob("*")}
        assert sorted(read_runs("copied", copy).status) == ["finished"] * 3 + ["interrupted"]

    copied_store = TrackingStore(copy)
    with open_writer(copied_store, "copied") as writer:
        writer.start_run(METADATA)
        writer.complete_run("key", make_result(0.1), {})
    log_report("copied", copy, "<p>", {}, [])
    runs = read_runs("copied", copy).set_index("key")
    assert runs.weights.dropna().to_dict() == {
        key: f"{directory}/runs/{key}/weights.pt"
        for key, directory in {"default": copy, "linked": copy, "external": tmp_path}.items()
    }
    for run_id in runs.run_id:
        assert copied_store.client.get_run(run_id).info.artifact_uri.startswith(copy.as_uri())
        assert copied_store.read_result(run_id).status == "finished"
    assert len(list(copy.rglob("report.html"))) == 1
    assert all(path.stat().st_mtime_ns == mtimes[path] for path in original.rglob("*.*"))

    database_mtime = (copy / "mlflow.db").stat().st_mtime_ns
    read_runs("copied", copy)
    assert (copy / "mlflow.db").stat().st_mtime_ns == database_mtime


def test_direct_sql_matches_the_mlflow_client(store):
    curve = [(5, {"a": 0.25, "b": 1.0, "c": 3}), (10, {"a": math.nan, "b": math.inf})]
    outcome = RunOutcome("finished", {"note": "n"}, Result("finished", curve, ["cat"], [], {"device": "d"}))
    snapshots = []
    for name, is_incremental in (("client", True), ("sql", False)):
        experiment = store.ensure_experiment(name, "s", False, "[]")
        run_writer = RunWriter(store, experiment, "other-host:", [("=a1-b1", "a", "b")])
        record = RunRecord(METADATA)
        if is_incremental:
            run_writer.write(record, curve[:1], None)
        run_writer.write(record, curve, outcome)
        assert (record.run_info is not None) == is_incremental
        for (run,) in (store.client.search_runs([experiment]), store.iterate_runs([experiment])):
            run_id, data = run.info.run_id, run.data
            history = [(m.step, repr(m.value)) for m in store.client.get_metric_history(run_id, "a")]
            decisions = Path(store.client.download_artifacts(run_id, "decisions.csv")).read_text()
            metrics = {key: repr(value) for key, value in data.metrics.items()}
            info = run.info.status, run.info.run_name
            snapshots.append((*info, data.params, data.tags, metrics, history, decisions))
    assert snapshots == [snapshots[0]] * 4
    assert history == [(5, "0.25"), (10, "nan")]
    assert decisions == "stimulus,shape,texture,decision\n'=a1-b1,a,b,cat\n"
