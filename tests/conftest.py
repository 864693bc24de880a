import os
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import texbias.tracking  # noqa: F401 - switches MLflow's telemetry off before any test imports it
from tests.support import write_stimuli, write_synset_dataset

if find_spec("hypothesis"):  # the GPU tests run on machines that have little more than torch
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
    settings.load_profile("seeded")

for name in ("TEXBIAS_DATA", "TEXBIAS_STIMULI", "TEXBIAS_MIRROR", "MLFLOW_TRACKING_URI"):
    os.environ.pop(name, None)
os.environ["RAY_ADDRESS"] = "local"  # never the developer's cluster, even in a checkout that started one
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
torch.set_num_threads(1)  # as in a worker


def pytest_collection_modifyitems(items):
    """Start the longest files first, so that no process is still running one when the others have ended."""
    slow_files = {"test_faults.py", "test_sweeps.py", "test_install.py", "test_notebook.py", "test_fused.py"}
    items.sort(key=lambda item: item.path.name not in slow_files)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("TEXBIAS_TEST_DATA"):
        pytest.skip("set TEXBIAS_TEST_DATA to the directory of real images (docs/development.md)")
    return Path(os.environ["TEXBIAS_TEST_DATA"])


@pytest.fixture(scope="session")
def dataset_path(tmp_path_factory):
    """A small dataset in ImageNet's layout. Tests must not change it."""
    return write_synset_dataset(tmp_path_factory.mktemp("data") / "photos")


@pytest.fixture(scope="session")
def stimuli(tmp_path_factory):
    return write_stimuli(tmp_path_factory.mktemp("stimuli"))
