"""Each layer runs without the libraries of those above it."""

import sys

import pytest

from tests.support import run_command


@pytest.mark.parametrize(
    ("module", "forbidden_modules"),
    [
        ("texbias", "torch ray mlflow pandas numpy typer rich"),
        ("texbias.cli.main", "torch ray mlflow pandas"),
        ("texbias.training.loop", "ray mlflow ffcv typer rich yaml psutil filelock pooch"),
        ("texbias.analysis.plots.heatmap_figure", "torch ray mlflow"),
        ("texbias.tracking.table", "torch ray"),
    ],
)
def test_module_does_not_import_libraries_of_higher_layers(module, forbidden_modules):
    process = run_command([sys.executable, "-c", f"import sys, {module}; print(*sys.modules)"])
    assert not set(process.stdout.split()) & set(forbidden_modules.split())
