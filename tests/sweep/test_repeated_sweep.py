"""A command with nothing to do."""

import sys

import pytest

from tests.support import run_command, run_in_process
from tests.sweep.workspace import patch_in_process_dispatch

# Prints the imported modules after the command's output.
SCRIPT = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); import texbias.__main__"


@pytest.fixture
def arguments(dataset_path, stimuli, tmp_path, monkeypatch):
    patch_in_process_dispatch(monkeypatch)
    fields = {"arch": "small_cnn", "resolution": 16, "batch_size": 4, "steps": 2, "seed": 0, "lr_wd": 1e-4}
    paths = ["--data", dataset_path, "--stimuli", stimuli, "--out", tmp_path, "--max-gpus=0"]
    return ["run", "lr_wd", *paths, *(f"--set={name}={value}" for name, value in fields.items())]


def test_repeated_sweep_imports_no_heavy_library_and_redraws_only_a_changed_heatmap(arguments, tmp_path):
    def run_sweep(learning_rates):
        run_in_process([sys.executable, "-m", "texbias", *arguments, f"--set=lr={learning_rates}"])
        return (tmp_path / "figures" / "lr_wd.png").read_bytes()

    figure = run_sweep("0.1,0.2")
    database = (tmp_path / "mlflow.db").read_bytes()
    stdout = run_command([sys.executable, "-c", SCRIPT, *arguments, "--set=lr=0.1,0.2"]).stdout
    assert "2 done, 0 to train" in stdout and "Heatmap: " in stdout
    assert {"torch", "mlflow", "matplotlib", "pandas"}.intersection(stdout.split()) == {"pandas"}
    assert (tmp_path / "mlflow.db").read_bytes() == database

    (tmp_path / "figures" / "lr_wd.png").write_bytes(b"another figure")
    assert run_sweep("0.1,0.2") == figure
    assert run_sweep("0.1,0.3") != figure
