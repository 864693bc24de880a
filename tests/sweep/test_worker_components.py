"""A user's components reach the workers, and a worker verifies their code."""

import sys

import pytest

from texbias import InputError
from texbias.sweep.callbacks import SweepCallback
from texbias.sweep.driver import drive_sweep

MODULE_TEMPLATE = """
import torch

def scale_images(images, generator):
    return images * {augmentation}

def create_optimiser(parameter_groups, lr):
    return torch.optim.SGD(parameter_groups, lr * {optimiser})

def measure_constant(context):
    return {{"constant": {measure}}}
"""

FUNCTION_NAMES = {
    "augmentation": "scale_images",
    "optimiser": "create_optimiser",
    "measure": "measure_constant",
}


@pytest.mark.parametrize("kind", FUNCTION_NAMES)
def test_worker_rejects_a_component_edited_after_planning(workspace, kind):
    path, values = workspace.directory / "edited_idea.py", dict.fromkeys(FUNCTION_NAMES, 1.0)
    path.write_text(MODULE_TEMPLATE.format(**values))
    names = {field: f"edited_idea:{name}" for field, name in FUNCTION_NAMES.items()}
    axes = {field: names[field] for field in ("augmentation", "optimiser")}
    try:
        plan = workspace.prepare_sweep(axes=axes, measures=[names["measure"]])
        path.write_text(MODULE_TEMPLATE.format(**values | {kind: 0.5}))
        with pytest.raises(InputError, match=f"has other source for {names[kind]}"):
            drive_sweep(plan, SweepCallback())
    finally:
        sys.modules.pop("edited_idea", None)
    assert not list(workspace.output_directory.glob("runs/*/result-*"))
