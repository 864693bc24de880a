"""`list`, `delete`, `gc`, `bundle` and `import`, on copies of one small results directory."""

import json
import shutil
import sys
import tarfile
import zipfile

import pandas as pd
import pytest
from typer.testing import CliRunner

from tests.support import REPOSITORY_ROOT
from tests.sweep.workspace import (
    PARENT_CHILD_AXES,
    RecordingCallback,
    SweepWorkspace,
    count_planned_jobs,
    patch_in_process_dispatch,
)
from texbias import InputError
from texbias.analysis.recipes import group_recipes
from texbias.cli.main import app
from texbias.maintenance.bundle import write_bundle
from texbias.maintenance.listing import list_sweep_usage
from texbias.storage.users import register_store
from texbias.tracking import trial_cache
from texbias.tracking.details import read_results
from texbias.tracking.driver_lock import acquire_driver_lock, exclude_drivers
from texbias.tracking.outdated import REPLACEMENT_REASON_TAG
from texbias.tracking.run_import import RunImporter, RunSnapshot
from texbias.tracking.store import TrackingStore
from texbias.tracking.table import read_runs

AXES = PARENT_CHILD_AXES | {"seed": [0, 1]}


@pytest.fixture(scope="module")
def original(tmp_path_factory, empty_database_path):
    """The sweep `a` has two parents with a child each, and `b` shares the parent of seed 0."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        patch_in_process_dispatch(monkeypatch)
        workspace = SweepWorkspace(tmp_path_factory.mktemp("maintenance"))
        monkeypatch.chdir(workspace.directory)
        monkeypatch.syspath_prepend(workspace.directory)
        workspace.output_directory.mkdir()
        shutil.copy(empty_database_path, workspace.output_directory)
        workspace.run_sweep("a", AXES)
        workspace.run_sweep("b")
        yield workspace
    for module in ("study_network", "study_layers"):
        sys.modules.pop(module, None)


@pytest.fixture
def workspace(original, tmp_path):
    workspace = SweepWorkspace(original.directory)
    workspace.output_directory, workspace.noise_seed = tmp_path / "copy", 10
    shutil.copytree(original.output_directory, workspace.output_directory, symlinks=True)
    return workspace


def run_cli(workspace, *arguments, answer=None, out=None):
    arguments = [*map(str, arguments), f"--out={out or workspace.output_directory}"]
    return CliRunner().invoke(app, arguments, input=answer, catch_exceptions=False).output


def list_weights(workspace):
    return sorted(workspace.output_directory.glob("runs/*/weights-*.pt"))


def list_usage(workspace):
    directory = workspace.output_directory
    return {sweep.name: sweep for sweep in list_sweep_usage(TrackingStore(directory), directory / "runs")}


def test_list_counts_planned_runs_time_and_shared_files(workspace):
    with pytest.raises(KeyboardInterrupt):
        workspace.run_sweep("c", {"seed": range(5, 25)}, RecordingCallback(interrupt_after=1))
    usage, key = list_usage(workspace), workspace.read_runs("b").key[0]
    assert (usage["a"].ended_count, usage["a"].run_count, usage["c"].run_count) == (4, 4, 20)
    assert usage["a"].cpu_hours == pytest.approx(workspace.read_runs().seconds.sum() / 3600)
    shared_bytes = sum(path.lstat().st_size for path in (workspace.output_directory / "runs" / key).iterdir())
    assert usage["a"].shared_byte_count == usage["b"].shared_byte_count == shared_bytes
    assert "4 of 4" in run_cli(workspace, "list")


def test_delete_asks_and_keeps_what_another_sweep_needs(workspace):
    weights = list_weights(workspace)
    assert "The whole sweep, with 4 runs" in run_cli(workspace, "delete", "a", answer="n\n")
    assert list_weights(workspace) == weights and len(workspace.read_runs()) == 4
    assert "other runs need them: 1." in run_cli(workspace, "delete", "a", answer="y\n")
    assert list(map(str, list_weights(workspace))) == workspace.read_runs("b").weights.tolist()
    assert list(list_usage(workspace)) == ["b"] and not (workspace.output_directory / "artifacts/a").exists()
    assert count_planned_jobs(workspace.plan_sweep("a", AXES)) == {"jobs_to_copy": 1, "jobs_to_train": 3}


def test_delete_keeps_a_parent_until_its_child_is_selected(workspace):
    assert "descend from them: 2." in run_cli(workspace, "delete", "a", "--where=init=none", "--yes")
    assert len(workspace.read_runs()) == len(list_weights(workspace)) == 4
    run_cli(workspace, "delete", "a", "--where=seed=1", "--yes")
    assert workspace.read_runs().seed.tolist() == [0, 0] and len(list_weights(workspace)) == 2
    assert len(read_results("a", workspace.output_directory).trials) == 2


def test_gc_removes_only_unreferenced_weights_and_images(workspace):
    directory = workspace.output_directory
    assert "nothing to remove" in run_cli(workspace, "gc")
    workspace.run_sweep("a", AXES, rerun=True)  # `b` still has the first training of one key
    images = set(directory.glob("cache/*.pixels"))
    (directory / f"cache/{0:016}.pixels").write_text("pixels")
    (user_file := directory / "runs" / ("0" * 20) / "notes.txt").parent.mkdir()
    user_file.write_text("text")
    assert len(list_weights(workspace)) == 8
    run_cli(workspace, "gc", "--yes")
    expected = {*workspace.read_runs("a").weights, *workspace.read_runs("b").weights}
    assert set(map(str, list_weights(workspace))) == expected and len(expected) == 5
    assert len(list(directory.glob("runs/*/result-*.json"))) == 5
    assert user_file.exists() and images and set(directory.glob("cache/*.pixels")) == images
    assert count_planned_jobs(workspace.plan_sweep("a", AXES)) == {"completed_jobs": 4}


def test_storage_of_two_stores_is_never_cleaned(workspace, output_directory):
    storage = workspace.output_directory / "runs"
    workspace.run_sweep("c", {"seed": [7]}, out=output_directory, storage=storage)
    assert "also used it" in run_cli(workspace, "gc", "--yes")
    assert "also used it" in run_cli(workspace, "gc", "--yes", f"--storage={storage}", out=output_directory)
    assert len(list_weights(workspace)) == 5


def test_new_store_at_the_path_of_an_earlier_one_removes_nothing(workspace, output_directory, tmp_path):
    """Each cluster's head has its results in the same directory."""
    storage = shutil.move(workspace.output_directory / "runs", tmp_path / "storage")
    register_store(storage, output_directory, None)
    (output_directory / ".store-id").unlink()
    register_store(storage, output_directory, None)
    assert "also used it" in run_cli(workspace, "gc", "--yes", f"--storage={storage}", out=output_directory)
    assert len(list(storage.glob("*/weights-*.pt"))) == 4
    assert "Pass the sweep's --storage" in run_cli(workspace, "delete", "b", "--dry-run")


@pytest.mark.parametrize("version", ["0.1.0", "0.2.2"])
def test_results_of_earlier_release_survive_gc_and_bundle(workspace, tmp_path, version):
    with tarfile.open(REPOSITORY_ROOT / f"tests/fixtures/results_{version}.tar.xz") as archive:
        archive.extractall(tmp_path)
    storage = (directory := tmp_path / "results") / "runs"
    run_cli(workspace, "gc", "--yes", out=directory)
    storage = shutil.copytree(storage, tmp_path / "storage")
    output = run_cli(workspace, "gc", "--yes", f"--storage={storage}")
    assert "before 0.5.0 may need them: 4." in output and len(list(storage.glob("*/weights.pt"))) == 4
    assert write_bundle(TrackingStore(directory), "small", tmp_path / "a.zip", {}, True) == (4, 4)
    run_cli(workspace, "import", tmp_path / "a.zip")
    tables = (read_runs("small", results_path) for results_path in (directory, workspace.output_directory))
    pd.testing.assert_frame_equal(*(table.drop(columns=["run_id", "weights"]) for table in tables))


def add_failed_run(store, sweep, run):
    experiment_id = store.get_experiment(sweep).experiment_id
    snapshot = RunSnapshot("failed", "FAILED", 1, 2, run.data.params, {"key": run.data.tags["key"]}, {})
    with store.engine.begin() as connection:
        artifact_root = store.output_directory / "artifacts" / sweep
        RunImporter(connection, experiment_id, artifact_root).add_run("f" * 32, snapshot, [])


def test_deleting_a_failed_retraining_keeps_the_earlier_result(workspace):
    store = TrackingStore(workspace.output_directory)
    (run,) = store.iterate_runs([store.get_experiment("b").experiment_id])
    store.update_run_tags(REPLACEMENT_REASON_TAG, {run.info.run_id: "scoring"})
    add_failed_run(store, "b", run)
    run_cli(workspace, "delete", "b", "--status=failed", "--yes")
    assert workspace.read_runs("b").run_id.tolist() == [run.info.run_id]


def test_sweep_without_a_finished_run_is_bundled(workspace, tmp_path):
    store = TrackingStore(workspace.output_directory)
    (run,) = store.iterate_runs([store.get_experiment("b").experiment_id])
    store.ensure_experiment("c", "stimuli", False, "[]")
    add_failed_run(store, "c", run)
    run_cli(workspace, "bundle", "c", "-o", path := tmp_path / "c.zip")
    run_cli(workspace, "import", path, "--name=d")
    assert workspace.read_runs("d").status.tolist() == ["failed"]


def test_deleting_from_a_copied_database_keeps_the_original_artifacts(workspace, tmp_path, monkeypatch):
    TrackingStore(workspace.output_directory)  # relinks the artifacts
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/backup.db")
    shutil.copy(workspace.output_directory / "mlflow.db", tmp_path / "backup.db")
    assert "Removed." in run_cli(workspace, "delete", "b", "--yes", out=tmp_path)
    assert any(workspace.output_directory.glob("artifacts/b/*/artifacts/result.json"))


def test_removal_and_drivers_exclude_each_other(workspace):
    with acquire_driver_lock("b", workspace.output_directory):
        for arguments in (["gc"], ["delete", "a"]):
            with pytest.raises(InputError, match="'b' is running"):
                run_cli(workspace, *arguments, "--yes")
    with exclude_drivers(workspace.output_directory), pytest.raises(InputError, match="is changing"):
        workspace.run_sweep("b")


@pytest.fixture(scope="module")
def bundle(original):
    run_cli(original, "bundle", "a", "--weights", "-o", path := original.directory / "a.zip")
    return path


def test_imported_bundle_has_the_same_numbers_and_trains_nothing(workspace, bundle, output_directory):
    run_cli(workspace, "import", bundle, out=output_directory)
    expected, actual = (read_results("a", path) for path in (workspace.output_directory, output_directory))
    tables = (results.runs.drop(columns=["run_id", "weights"]) for results in (expected, actual))
    pd.testing.assert_frame_equal(*tables)
    assert group_recipes(actual).table.equals(group_recipes(expected).table)
    assert repr(actual.read_curve(0)) == repr(expected.read_curve(0))
    assert count_planned_jobs(workspace.plan_sweep("a", AXES, out=output_directory)) == {"completed_jobs": 4}
    assert len(list(output_directory.glob("runs/*/weights-*.pt"))) == 4
    with zipfile.ZipFile(bundle) as archive:
        assert {"report.html", "heatmap.pdf"} < set(archive.namelist())
        assert not any(str(workspace.directory).encode() in archive.read(name) for name in archive.namelist())
    with pytest.raises(InputError, match="already has a sweep 'a'"):
        run_cli(workspace, "import", bundle, out=output_directory)


def rewrite_bundle(source, target, edit):
    with zipfile.ZipFile(source) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    edit(manifest := json.loads(files["manifest.json"]), files)
    with zipfile.ZipFile(target, "w") as archive:
        for name, content in (files | {"manifest.json": json.dumps(manifest)}).items():
            archive.writestr(name, content)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda manifest, _: manifest.update(format=2), "Upgrade texbias"),
        (lambda manifest, _: manifest["runs"][0]["tags"].update(key="../../x"), "has the key"),
        (lambda manifest, _: manifest["tags"].update({"texbias.stimuli": "/../x"}), "no possible"),
        (lambda _, files: files.pop("runs/3/result.json"), "runs/3/result.json"),
        (lambda _, files: files.update({"runs/1/weights.pt": files["runs/0/weights.pt"]}), "checksum"),
    ],
)
def test_invalid_bundle_adds_no_sweep(workspace, bundle, tmp_path, edit, message):
    rewrite_bundle(bundle, path := tmp_path / "edited.zip", edit)
    with pytest.raises(InputError, match=message):
        run_cli(workspace, "import", path, "--name=c")
    assert list(list_usage(workspace)) == ["a", "b"]
    assert not any(workspace.output_directory.glob("artifacts/c/*"))


def test_damaged_bundle_is_refused_and_names_stay_inside_the_target(workspace, bundle, tmp_path):
    content, path = bundle.read_bytes(), tmp_path / "edited.zip"
    for damaged in (content[:-100], content[:5000] + bytes(100) + content[5100:]):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match="is damaged"):
            run_cli(workspace, "import", path, out=tmp_path / "new")

    def add_parent_paths(manifest, files):
        manifest["name"], files["../escaped"] = "../../escaped", b"text"

    rewrite_bundle(bundle, path, add_parent_paths)
    run_cli(workspace, "import", path)
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["copy", "edited.zip"]


def test_cached_decisions_equal_the_artifacts(workspace, monkeypatch):
    def read_choices():
        return read_results("a", workspace.output_directory).trials.is_shape_choice.tolist()

    expected = read_choices()
    monkeypatch.setattr(trial_cache, "MIN_CACHED_RUN_COUNT", 1)
    assert read_choices() == read_choices() == expected
    workspace.run_sweep("a", AXES | {"seed": [0, 1, 2]})
    extended = read_choices()
    (workspace.output_directory / "cache/trials/a.npz").write_bytes(b"damaged")
    assert read_choices() == extended and len(extended) == 6
