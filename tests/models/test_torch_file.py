"""Files in the format from before torch 1.6, which torch 2.16 rejects with `weights_only=True`."""

import argparse
import io
import pickle
from collections import Counter

import pytest
import torch
import torchvision

from tests.support import REPOSITORY_ROOT
from texbias import InputError
from texbias.models.checkpoint import load_checkpoint
from texbias.models.torch_file import load_torch_file
from texbias.stylize.weights import read_weights_file

TORCH_1_0_CHECKPOINT = REPOSITORY_ROOT / "tests/fixtures/torch_1_0.pth.tar"

USER_FILE_READERS = [read_weights_file, lambda path: load_checkpoint(str(path), "small_cnn", 24)]


def serialize(content, zip_format=False):
    buffer = io.BytesIO()
    torch.save(content, buffer, _use_new_zipfile_serialization=zip_format)
    return buffer.getvalue()


def replace_once(content, old, new):
    assert content.count(old) == 1
    return content.replace(old, new)


def test_dtypes_views_and_parameters_round_trip():
    base = torch.arange(24.0)
    dtypes = (torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.uint8, torch.bool)
    expected = {str(dtype): base.to(dtype) for dtype in dtypes} | {
        "base": base,
        "view": base.view(4, 6)[1:, ::2].T,
        "scalar": torch.tensor(3),
        "empty": torch.empty(0, 3),
        "parameter": torch.nn.Parameter(torch.rand(2, 3)),
    }
    loaded = load_torch_file(io.BytesIO(serialize(expected)))
    torch.testing.assert_close(loaded, expected, atol=0, rtol=0, check_stride=True)
    assert loaded["view"].data_ptr() == loaded["base"][6:].data_ptr()


def test_a_cuda_checkpoint_of_torch_1_0_and_python_2_loads_on_the_cpu():
    assert b"cuda:1" in TORCH_1_0_CHECKPOINT.read_bytes()
    loaded = read_weights_file(TORCH_1_0_CHECKPOINT)
    expected = torch.load(TORCH_1_0_CHECKPOINT, map_location="cpu", weights_only=False)
    assert loaded["state_dict"]["module.0.weight"].tolist() == [[0, 1, 2], [3, 4, 5]]
    torch.testing.assert_close(loaded, expected, atol=0, rtol=0)


def test_tensors_in_torch_0_3_format_load():
    class OldTensor:
        def __reduce__(self):
            return torch._utils._rebuild_tensor, (torch.arange(7.0)._typed_storage(), 1, (2, 3), (3, 1))

    assert load_torch_file(io.BytesIO(serialize(OldTensor()))).tolist() == [[1, 2, 3], [4, 5, 6]]


def test_training_script_metadata_loads():
    extras = {"milestones": Counter([30, 60]), "device": torch.device("cuda", 1), "frozen": {"fc"}}
    extras["shape"] = torch.Size([2, 3])
    assert load_torch_file(io.BytesIO(serialize(extras))) == extras


def test_a_resnet_in_the_layout_of_geirhos_et_al_loads(tmp_path):
    model = torchvision.models.resnet18()
    state = {f"module.{name}": tensor for name, tensor in model.state_dict().items()}
    path = tmp_path / "resnet.pth.tar"
    path.write_bytes(serialize({"epoch": 60, "args": argparse.Namespace(lr=0.1), "state_dict": state}))
    loaded = load_checkpoint(str(path), "resnet18", 224)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)


class CreatesFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("read", USER_FILE_READERS)
@pytest.mark.parametrize("position", ["zip", "header", "object", "storage keys"])
def test_forbidden_global_is_rejected_and_not_called(tmp_path, read, position):
    marker, path = tmp_path / "marker", tmp_path / "weights.pth"
    payload = pickle.dumps(CreatesFile(marker), protocol=2)
    contents = {
        "zip": serialize({"weight": CreatesFile(marker)}, zip_format=True),
        "header": payload,
        "object": serialize({"weight": CreatesFile(marker)}),
        "storage keys": replace_once(serialize({}), pickle.dumps([], protocol=2), payload),
    }
    path.write_bytes(contents[position])
    with pytest.raises(InputError, match="could run code"):
        read(path)
    assert not marker.exists()


@pytest.mark.parametrize("read", USER_FILE_READERS)
def test_truncated_file_is_rejected_at_every_length(tmp_path, read):
    content, path = serialize({"weight": torch.ones(3), "bias": torch.ones(1)}), tmp_path / "weights.pth"
    for length in range(len(content)):
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match="is damaged"):
            read(path)


def test_tensor_that_extends_past_its_storage_is_rejected():
    # The shape (5,) is pickled as BININT1 5, TUPLE1.
    content = replace_once(serialize(torch.ones(200)[:5]), b"K\x05\x85", b"K\xff\x85")
    with pytest.raises(RuntimeError, match="out of bounds"):
        load_torch_file(io.BytesIO(content))


def test_storage_without_data_is_rejected():
    content = serialize(torch.ones(3))
    content = content[: content.rindex(b"\x80\x02]")] + pickle.dumps([], protocol=2)
    with pytest.raises(pickle.UnpicklingError, match="storage keys"):
        load_torch_file(io.BytesIO(content))
