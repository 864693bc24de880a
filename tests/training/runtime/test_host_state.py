import pytest
import torch

from tests.support import DEVICE
from tests.training import networks
from texbias.training.runtime.host_state import is_stateless


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("WithDropout", True),
        ("WithBuffer", True),
        ("WithCounter", False),
        ("WithGlobalList", False),
        ("WithTensorAttribute", False),
        ("WithPythonRandom", False),
        ("WithNumpyRandom", False),
        ("WithBranchOnData", False),
    ],
)
def test_is_stateless_detects_python_state(name, expected):
    model = getattr(networks, name)(3).to(DEVICE)
    assert is_stateless(model, torch.zeros(2, 3, 8, 8, device=DEVICE)) is expected
