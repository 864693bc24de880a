import shutil
import sys

import pytest

from tests.sweep.workspace import DISPATCH_MODES, SweepWorkspace, patch_in_process_dispatch
from texbias.tracking.store import TrackingStore


@pytest.fixture(scope="session")
def empty_database_path(tmp_path_factory):
    """An MLflow database to copy, since creating the schema takes seconds."""
    return TrackingStore(tmp_path_factory.mktemp("store"), create=True).output_directory / "mlflow.db"


@pytest.fixture
def output_directory(empty_database_path, tmp_path):
    (directory := tmp_path / "results").mkdir()
    shutil.copy(empty_database_path, directory)
    return directory


@pytest.fixture
def in_process_dispatch(monkeypatch):
    patch_in_process_dispatch(monkeypatch)


@pytest.fixture(params=DISPATCH_MODES)
def workspace(request, output_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("NOISE_SEED", "0")
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # the bytecode cache misses edits within a second
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    if request.param == "in_process":
        patch_in_process_dispatch(monkeypatch)
    yield SweepWorkspace(tmp_path, uses_ray=request.param == "ray")
    for module in ("study_network", "study_layers"):
        sys.modules.pop(module, None)
