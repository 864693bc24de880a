"""Truncated and zeroed files, and a full disk."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support import REPOSITORY_ROOT, corrupt_file, run_command
from tests.sweep.workspace import PARENT_CHILD_AXES, RecordingCallback, count_planned_jobs
from texbias import InputError
from texbias.cli.views.plan_view import print_plan
from texbias.evaluation import evaluate
from texbias.io.files import require_disk_space
from texbias.storage.reuse import ReuseRequirements
from texbias.sweep.driver import drive_sweep
from texbias.tracking.details import read_results

SEED_AXES = {"seed": [0, 1]}
CORRUPTION_KINDS = ("empty", "truncated", "zeros", "zeroed_block")


def test_damaged_results_and_decisions_are_rebuilt_without_training(workspace):
    expected = workspace.run_sweep(axes=SEED_AXES).runs.set_index("key").train_loss.to_dict()
    patterns = ("artifacts/a/{run_id}/*/result.json", "artifacts/a/{run_id}/*/*.csv", "runs/{key}/result-*")
    for pattern, kind in zip(patterns * 2, CORRUPTION_KINDS[1:] + CORRUPTION_KINDS[:3], strict=True):
        (path,) = workspace.output_directory.glob(pattern.format(**workspace.read_runs().iloc[0]))
        content = path.read_bytes()
        corrupt_file(path, kind)
        if path.name == "result.json":
            with pytest.raises(InputError, match=f"{path} is damaged. Repeat the command"):
                read_results("a", workspace.output_directory)
        else:
            assert len(read_results("a", workspace.output_directory).trials) == 2
        outcome = workspace.run_sweep(axes=SEED_AXES)
        assert count_planned_jobs(outcome.plan) == {"completed_jobs": 1, "jobs_to_copy": 1}
        assert outcome.plan.damaged_files == [str(path)]
        assert outcome.runs.set_index("key").train_loss.to_dict() == expected
        (rebuilt,) = workspace.output_directory.glob(pattern.format(**workspace.read_runs().iloc[0]))
        assert rebuilt.read_bytes() == content


def test_run_with_no_intact_result_trains_again(workspace):
    run = workspace.run_sweep(axes=SEED_AXES).runs.iloc[0]
    paths = [
        *workspace.output_directory.glob(f"*/a/{run.run_id}/*/result.json"),
        *workspace.output_directory.glob(f"runs/{run.key}/result-*"),
    ]
    for path in paths:
        corrupt_file(path, "zeros")
    plan = workspace.run_sweep(axes=SEED_AXES).plan
    assert count_planned_jobs(plan) == {"completed_jobs": 1, "jobs_to_train": 1}
    assert plan.damaged_files == list(map(str, paths))
    assert not workspace.plan_sweep(axes=SEED_AXES).damaged_files


def test_damaged_weights_are_reported_and_only_their_run_trains_again(workspace, capsys):
    workspace.run_sweep(axes=SEED_AXES)
    for kind in CORRUPTION_KINDS:
        run = workspace.read_runs().iloc[0]
        corrupt_file(Path(run.weights), kind)
        if kind in ("truncated", "zeroed_block"):
            with pytest.raises(InputError, match=f"{run.weights} is damaged"):
                evaluate(f"run:a/{run.key}", "stimuli", out=workspace.output_directory)
        print_plan(plan := workspace.run_sweep(axes=SEED_AXES).plan)
        assert count_planned_jobs(plan) == {"completed_jobs": 1, "jobs_to_train": 1}
        assert f"Damaged  {run.weights}" in capsys.readouterr().out
        torch.load(workspace.read_runs().weights[0])


def test_worker_trains_again_if_it_finds_damaged_weights(workspace):
    corrupt_file(path := Path(workspace.run_sweep().runs.weights[0]), "zeroed_block")
    outcome = workspace.run_sweep(callback=(callback := RecordingCallback()), suppression=True)
    assert callback.warnings == [f"{path} is damaged, so its run trains again."]
    assert outcome.runs.shape_suppressed.notna().all() and outcome.runs.weights[0] != str(path)


def test_retrained_parent_with_identical_weights_keeps_its_children(workspace):
    workspace.run_sweep(axes=PARENT_CHILD_AXES)
    previous_runs = workspace.read_runs()
    corrupt_file(Path(previous_runs.weights[0]), "truncated")
    workspace.noise_seed -= 1  # as on a CPU
    workspace.run_sweep(axes=PARENT_CHILD_AXES)
    assert (workspace.read_runs().seconds == previous_runs.seconds).tolist() == [False, True]


def test_damaged_published_weights_are_stored_again(workspace):
    axes = {"init": workspace.run_sweep("parent").runs.weights[0]}
    workspace.run_sweep(axes=axes)
    (path,) = workspace.output_directory.glob("runs/init-*/weights.pt")
    content = path.read_bytes()
    corrupt_file(path, "truncated")
    workspace.run_sweep(axes=axes | {"seed": 1})
    assert path.read_bytes() == content


def test_unusable_checkpoint_is_reported_and_the_run_restarts(workspace):
    for seed, problem in enumerate(("does not fit", "is damaged")):
        plan = workspace.prepare_sweep(axes={"seed": seed})
        key = plan.grid_jobs[0].key
        plan.storage.save_checkpoint(key, ReuseRequirements(), {"tensors": [torch.ones(1)]})
        path = plan.storage.get_checkpoint_path(key, ReuseRequirements())
        if problem == "is damaged":
            corrupt_file(path, "truncated")
        runs = drive_sweep(plan, callback := RecordingCallback()).runs
        (warning,) = callback.warnings
        assert warning.startswith(f"{path} {problem}") and (runs.status == "finished").all()


def test_free_space_is_measured_at_the_mount_point(tmp_path):
    (link := tmp_path / "link").symlink_to("/proc")
    for path in (Path("/proc"), link):
        with pytest.raises(InputError, match="0 MB is free"):
            require_disk_space(path, 1, "A byte")


FULL_DISK_SCRIPT = """
import subprocess, sys
from contextlib import suppress
from pathlib import Path
import pytest
from tests.sweep.workspace import SweepWorkspace, count_planned_jobs, patch_in_process_dispatch
from texbias.sweep.callbacks import SweepCallback
from texbias import InputError

if sys.argv[1] == "False":
    patch_in_process_dispatch(pytest.MonkeyPatch())
(disk := Path("disk").absolute()).mkdir()
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "none", disk], check=True)
workspace, axes = SweepWorkspace(Path.cwd()), {"seed": [0, 1, 2, 3]}

class DiskFillingCallback(SweepCallback):
    def on_run_end(self, job, result):
        with suppress(OSError), (disk / "filler").open("ab", buffering=0) as file:
            while True:
                file.write(bytes(4096))

with pytest.raises(InputError, match="disk of .*disk is full"):
    workspace.run_sweep(axes=axes, callback=DiskFillingCallback(), storage=disk)
assert "failed" not in workspace.read_runs().status.tolist()
with pytest.raises(InputError, match="No space left|0 MB is free"):
    workspace.run_sweep(axes=axes, storage=disk)
(disk / "filler").unlink()
outcome = workspace.run_sweep(axes=axes, storage=disk)
assert outcome.plan.completed_jobs and outcome.plan.jobs_to_train
assert outcome.runs.status.tolist() == ["finished"] * 4
"""


def test_full_disk_stops_the_sweep_and_the_next_command_resumes_it(workspace):
    unshare = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    run_command(
        [*unshare, sys.executable, "-c", FULL_DISK_SCRIPT, workspace.uses_ray],
        env={"PYTHONPATH": str(REPOSITORY_ROOT)},
    )
