import shutil

import pytest
import torch

from texbias.storage.result import TRAINING_ID_KEY, WEIGHTS_DIGEST_KEY, Result
from texbias.storage.reuse import ReuseRequirements
from texbias.storage.run_storage import RunStorage
from texbias.storage.tensor_files import serialize_tensors


def create_training(training_id):
    """Return a result and weights that both contain `training_id`."""
    environment = {TRAINING_ID_KEY: str(training_id)}
    result = Result("finished", [(1, {"seconds": training_id})], ["cat"], ["cat", "dog"], environment)
    return result, {"w": torch.tensor(training_id)}


def read_weights_by_id(storage):
    return {
        training.id: torch.load(
            storage.get_weights_path("key", training.environment.get(WEIGHTS_DIGEST_KEY, ""))
        )["w"]
        for training in storage.list_trainings("key")[0]
        if training.weights_status == "intact"
    }


def test_trainings_do_not_overwrite_each_others_weights(tmp_path):
    first, second = RunStorage(tmp_path, "one"), RunStorage(tmp_path, "two")
    first.save_training("key", *create_training(1))
    second.save_training("key", *create_training(2))
    first.save_training("key", create_training(3)[0], None)
    assert read_weights_by_id(first) == read_weights_by_id(second) == {"1": 1, "2": 2}
    trainings, _ = first.list_trainings("key")
    assert {training.id for training in trainings if training.has_same_stimuli} == {"1", "3"}
    assert torch.load(tmp_path / "key/weights.pt")["w"] == 2


@pytest.mark.parametrize("has_old_weights", [False, True])
def test_result_without_id_is_never_paired_with_later_weights(tmp_path, has_old_weights):
    storage = RunStorage(tmp_path, "one")
    storage.save_result("key", Result("finished", [(1, {"seconds": 0})], [], [], {}))
    if has_old_weights:
        storage.save_weights("key", serialize_tensors({"w": torch.tensor(0)}))
    storage.save_training("key", *create_training(1))
    assert read_weights_by_id(storage) == {"1": 1} | ({"0": 0} if has_old_weights else {})
    shutil.rmtree(tmp_path / "key")  # its MLflow run still refers to weights.pt
    storage.save_training("key", *create_training(1))
    assert storage.get_weights_status("key", {}) == "missing"


def test_checkpoint_path_depends_on_reuse_requirements(tmp_path):
    conditions = ({}, {"is_plain": True}, {"rerun_start_time": "2027"}, {"parent_digest": "abc"})
    storage = RunStorage(tmp_path, "one")
    paths = [storage.get_checkpoint_path("key", ReuseRequirements(**fields)) for fields in conditions]
    assert len(set(paths)) == 4 and paths[0].name == "checkpoint-one.pt"  # the name in 0.1.0


@pytest.mark.parametrize("content", [b"", b"\0" * 9, b"[]", b"{}", b'{"format": 1}', b'{"format": "x"}'])
def test_list_trainings_reports_damaged_result(tmp_path, content):
    storage = RunStorage(tmp_path, "one")
    result = storage.save_training("key", *create_training(1))
    (path := storage.get_result_path("key", result.environment)).write_bytes(content)
    assert storage.list_trainings("key") == ([], [path])
