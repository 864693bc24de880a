"""A sweep's plan and progress outside a notebook. test_notebook.py covers notebooks."""

import pytest

from tests.support import SMALL_RECIPE_FIELDS, build_sweep_command, run_in_process
from tests.sweep.workspace import patch_in_process_dispatch
from texbias import Recipe, Sweep

COMPONENTS_SOURCE = """
def scale(images, generator, factor=None):
    return images * (factor or 1)

def list_stimuli(path):
    return [("cat/cat1-dog1.png", "cat", "dog"), ("dog/dog1-cat1.png", "dog", "cat")]
"""


@pytest.fixture
def run_sweep(dataset_path, stimuli, tmp_path, monkeypatch):
    patch_in_process_dispatch(monkeypatch)
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    sweep = Sweep(Recipe(**SMALL_RECIPE_FIELDS | {"steps": 2}), {"lr": [0.1, 0.02]})
    paths = {"data": dataset_path, "stimuli": stimuli, "out": tmp_path}
    return lambda **options: sweep.run("mine", max_gpus=0, **paths | options)


def test_plan_and_runs_are_printed_to_stderr(run_sweep, capsys):
    outcome = run_sweep()
    stdout, stderr = capsys.readouterr()
    assert stdout == "" and "\x1b" not in stderr
    for expected in ("2 in all: 0 done, 2 to train", "Reading the images\n", "[1/2] lr=", "[2/2] lr="):
        assert expected in stderr

    status_line, header, first_row, *_ = repr(outcome).splitlines()
    assert status_line == "mine: 2 runs, 2 finished"
    assert header.split()[:2] == ["lr", "status"] and first_row.split()[1:3] == ["0.02", "finished"]
    assert all(key in outcome._repr_html_() for key in outcome.runs.key)


def test_terminal_shows_a_progress_bar(run_sweep, capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    run_sweep()
    stdout, stderr = capsys.readouterr()
    assert stdout == "" and "Checking the sweep" in stderr and "2 of 2 runs, 100% of the work" in stderr


def test_progress_false_prints_nothing(run_sweep, capsys):
    outcome = run_sweep(progress=False, dry_run=True)
    assert capsys.readouterr() == ("", "")
    assert repr(outcome) == "mine: a dry run" and outcome._repr_html_() is None


def test_plan_lists_user_components_and_their_arguments(dataset_path, stimuli, tmp_path, monkeypatch):
    (tmp_path / "plan_components.py").write_text(COMPONENTS_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    fields = {"augmentation": "plan_components:scale", "augmentation.factor": "none,0.5"}
    command = build_sweep_command(dataset_path, stimuli, tmp_path, **fields)
    plan = run_in_process([*command, "--stimulus-layout=plan_components:list_stimuli", "--dry-run"]).stdout
    assert "augmentation.factor = none, 0.5" in plan
    assert "Code     plan_components:list_stimuli, plan_components:scale" in plan
    assert "2 of 2 are scored" in plan
