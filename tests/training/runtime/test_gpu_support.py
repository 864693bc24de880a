import pytest
import torch

from texbias import InputError
from texbias.training.runtime.gpu_support import check_gpu_support


@pytest.fixture
def set_gpus(monkeypatch):
    def set_gpus(architectures, *capabilities):
        monkeypatch.setattr(torch.cuda, "init", lambda: None)
        monkeypatch.setattr(torch.cuda, "get_arch_list", architectures.split)
        monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
        monkeypatch.setattr(torch.cuda, "get_device_name", "Card {}".format)

    return set_gpus


@pytest.mark.parametrize(
    ("architectures", "supported", "unsupported"),
    [
        ("sm_75 sm_80 sm_86 sm_90a sm_100 sm_120", (8, 9), (7, 0)),
        ("sm_70 sm_86 sm_90", (9, 0), (12, 0)),
        ("sm_86 compute_86", (12, 0), (8, 0)),
    ],
)
def test_unsupported_gpu_raises_input_error(set_gpus, architectures, supported, unsupported):
    set_gpus(architectures, supported, unsupported)
    check_gpu_support(1)
    with pytest.raises(InputError, match=r"(?s)no code for GPU 1, Card 1 .*CUDA_VISIBLE_DEVICES"):
        check_gpu_support(2)


@pytest.mark.skipif(torch.cuda.is_available() or not torch.version.cuda, reason="needs a missing driver")
def test_unusable_driver_raises_input_error():
    with pytest.raises(InputError, match=r"(?s)cannot use the NVIDIA driver: .*--max-gpus 0"):
        check_gpu_support(1)


@pytest.mark.gpu
def test_supported_gpu_is_accepted():
    check_gpu_support(1)
    assert torch.ones(1, device="cuda").item() == 1
