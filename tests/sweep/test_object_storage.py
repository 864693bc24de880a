"""Data and storage at s3:// addresses, against moto's S3 server on loopback."""

import shutil

import pytest
import torch
from moto.server import ThreadedMotoServer

from tests.support import build_sweep_command, corrupt_file, read_mlflow_runs, run_in_process
from tests.sweep.workspace import count_planned_jobs
from texbias import InputError
from texbias.evaluation import evaluate
from texbias.execution.file_transfer import NodeError, create_remote_files
from texbias.io.mirror import sync_mirror
from texbias.io.paths import parse_storage_path
from texbias.storage.result import TRAINING_ID_KEY, WEIGHTS_DIGEST_KEY, Result
from texbias.storage.reuse import ReuseRequirements
from texbias.storage.run_storage import RunStorage, write_atomically
from texbias.storage.tensor_files import deserialize_tensors


@pytest.fixture(scope="module")
def bucket():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    variables = {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test", "DEFAULT_REGION": "us-east-1"}
    variables |= {
        "ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "EC2_METADATA_DISABLED": "true",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(f"AWS_{name}", value)
        bucket = parse_storage_path("s3://bucket/")
        bucket.fs.mkdir("bucket")
        yield bucket
    server.stop()


def create_result(training_id):
    return Result("finished", [(1, {"seconds": 1})], ["cat"], ["cat", "dog"], {TRAINING_ID_KEY: training_id})


@pytest.mark.cluster
def test_sweep_on_ray_reads_data_from_and_writes_weights_to_s3(
    bucket, dataset_path, stimuli, empty_database_path, tmp_path
):
    for file in dataset_path.rglob("*.JPEG"):
        (bucket / "data[1]/photos" / str(file.relative_to(dataset_path))).write_bytes(file.read_bytes())
    directory, storage = tmp_path / "a[1]*?", "--storage=s3://bucket/runs[1]"
    directory.mkdir()
    shutil.copy(empty_database_path, directory)
    command = build_sweep_command("s3://bucket/data[1]/photos", stimuli, directory, steps=10)
    run_in_process([*command, storage, "--checkpoint-seconds=0"])
    (run,) = read_mlflow_runs(directory)
    assert run.data.params["data"] == "photos" and parse_storage_path(run.data.tags["weights"]).exists()
    names = [name for name in bucket.fs.find("bucket/runs[1]") if "/.stores/" not in name]
    assert sorted(name.rpartition("/")[2][:6] for name in names) == ["result", "weight"]
    # A new head node rebuilds its tracking store from the storage.
    command = build_sweep_command(dataset_path, stimuli, tmp_path / "b", steps=10)
    assert "1 to copy, 0 to train" in run_in_process([*command, storage, "--dry-run"]).stdout


@pytest.mark.parametrize("prefix", ["v[1]", "v*", "v?"])
def test_prefix_with_glob_characters_is_literal(bucket, prefix):
    root = bucket / f"literal-{ord(prefix[1])}"
    storage, sibling = RunStorage(root / prefix, "stimuli"), RunStorage(root / "v1", "stimuli")
    for item in (sibling, storage):
        item.save_training("key", create_result("id"), {"w": torch.zeros(1)})
        item.save_checkpoint("key", ReuseRequirements(), {"step": 1})
    (training,), _ = storage.list_trainings("key")
    assert storage.list_keys() == {"key"} and training.weights_status == "intact"

    storage.remove_checkpoint("key", ReuseRequirements())
    exists = [item.get_checkpoint_path("key", ReuseRequirements()).exists() for item in (storage, sibling)]
    assert exists == [False, True]


def test_concurrent_uploads_pair_each_result_with_its_weights(bucket, monkeypatch):
    """A training makes two uploads. A concurrent training makes both of its uploads before one of them."""
    for upload_index in (0, 1):
        storage, uploads = RunStorage(bucket / f"race{upload_index}", "stimuli"), []

        def write_after_concurrent_upload(
            path, content, storage=storage, uploads=uploads, upload_index=upload_index
        ):
            uploads.append(path)
            if len(uploads) == upload_index + 1:
                storage.save_training("key", create_result("2"), {"id": torch.tensor(2)})
            write_atomically(path, content)

        monkeypatch.setattr("texbias.storage.run_storage.write_atomically", write_after_concurrent_upload)
        storage.save_training("key", create_result("1"), {"id": torch.tensor(1)})
        trainings, _ = storage.list_trainings("key")
        paths = {
            item.id: storage.get_weights_path("key", item.environment[WEIGHTS_DIGEST_KEY])
            for item in trainings
        }
        stored_ids = {name: deserialize_tensors(path.read_bytes())["id"] for name, path in paths.items()}
        assert stored_ids == {"1": 1, "2": 2}


@pytest.mark.parametrize("workspace", ["in_process"], indirect=True)
def test_weights_that_eval_finds_damaged_are_trained_again(bucket, workspace):
    (run,) = workspace.run_sweep(storage=bucket / "damage").runs.itertuples()
    corrupt_file(parse_storage_path(run.weights), "truncated")
    with pytest.raises(InputError, match=f"{run.weights} is damaged"):
        evaluate(f"run:a/{run.key}", "stimuli", out=workspace.output_directory)
    assert workspace.run_sweep(storage=bucket / "damage").plan.damaged_files == [run.weights]
    assert count_planned_jobs(workspace.plan_sweep(storage=bucket / "damage")) == {"completed_jobs": 1}


def test_mirror_syncs_with_its_source(bucket, tmp_path):
    for name in ("kept", "changed", "deleted"):
        (bucket / "set" / name).write_text("old")
    mirror = sync_mirror(bucket / "set", tmp_path)
    inode = (mirror / "kept").stat().st_ino
    (bucket / "set/changed").write_text("new")
    (bucket / "set/deleted").unlink()
    files = sync_mirror(bucket / "set", tmp_path).glob("[!.]*")
    assert {file.name: file.read_text() for file in files} == {"kept": "old", "changed": "new"}
    assert (mirror / "kept").stat().st_ino == inode
    for name in (".versions.json", "kept"):
        corrupt_file(mirror / name, "truncated")
        assert (sync_mirror(bucket / "set", tmp_path) / "kept").read_text() == "old"
    with pytest.raises(InputError, match="does not exist"):
        sync_mirror(bucket / "nothing", tmp_path)


def test_node_fetches_a_file_once_and_verifies_it(bucket, tmp_path, monkeypatch):
    # Otherwise Ray looks up the route to a public address.
    monkeypatch.setattr("ray.util.get_node_ip_address", lambda: "127.0.0.1")
    (file := tmp_path / "a.pixels").write_bytes(b"pixels")
    remote_file = create_remote_files([file], {}, bucket / "storage[1]", tmp_path)[file]
    monkeypatch.setenv("TEXBIAS_NODE_CACHE", str(tmp_path / "one"))
    assert [len(list(remote_file.fetch())) for _ in range(2)] == [1, 0]
    assert b"pixels" in [item.read_bytes() for item in (tmp_path / "one").iterdir()]
    corrupt_file(copy := tmp_path / "one" / remote_file.source_path.name, "zeros")
    assert len(list(remote_file.fetch())) == 1 and copy.read_bytes() == b"pixels"
    remote_file.source_path.write_bytes(b"pixelz")
    monkeypatch.setenv("TEXBIAS_NODE_CACHE", str(tmp_path / "two"))
    with pytest.raises(NodeError, match="different content"):
        list(remote_file.fetch())
