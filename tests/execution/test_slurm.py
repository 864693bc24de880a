"""The batch script and the requeue decision. tests/cluster/test_slurm.py has the tests that need Slurm."""

import contextlib
import os
import re
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import REPOSITORY_ROOT, build_sweep_command, run_command, run_in_process
from texbias.errors import InputError
from texbias.execution.slurm_script import build_batch_script, load_slurm_config, parse_time_limit
from texbias.execution.slurm_task import create_task_variables, parse_job_fields, should_requeue
from texbias.io.allocation import Allocation, read_allocation
from texbias.io.memory import get_memory_bytes

EXAMPLE_FILE = REPOSITORY_ROOT / "cluster/slurm.yaml"


def load_config_text(directory, text):
    (path := directory / "slurm.yaml").write_text(text)
    return load_slurm_config(path)


def test_options_become_directives_before_the_setup_commands(tmp_path):
    text = "time: 12:00:00\ncpus_per_task: 8\nexclusive: true\nhold: false\nsetup: [module load gcc]"
    lines = build_batch_script(load_config_text(tmp_path, text), "lr_wd", tmp_path, []).splitlines()
    directives = {line.removeprefix("#SBATCH ") for line in lines[1 : lines.index("set -e")]}
    assert directives == {
        *("--job-name=lr_wd", "--nodes=1", "--time=12:00:00", "--cpus-per-task=8", "--exclusive"),
        *("--ntasks-per-node=1", "--signal=TERM@60", "--requeue", "--open-mode=append"),
    }
    assert lines[lines.index("set -e") + 1] == "module load gcc"
    assert load_config_text(tmp_path, "time: 2").stop_seconds == 30


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("5", 300), ("5:30", 330), ("1:05:30", 3930), ("2-1", 176400), ("2-1:05", 176700), ("UNLIMITED", 0)],
)
def test_time_limit_formats(text, seconds):
    assert parse_time_limit(text) == seconds


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#SBATCH --partition=gpu", "expected a YAML mapping"),
        ("time: 4h", "time must be"),
        ("array: 0-3", "array cannot be set"),
        ("ntasks_per_node: 4", "ntasks-per-node cannot be set"),
        ("partition: [a, b]", "partition must have one value"),
        ('comment: "a\\ntouch b"', "comment must have one value"),
        ('"mem=1G --wrap": a', "not the name of a long option"),
        ("setup: {a: b}", "setup must be a list"),
        ("max_requeues: -1", "max-requeues must be"),
    ],
)
def test_invalid_file_is_rejected(tmp_path, text, message):
    with pytest.raises(InputError, match=f"slurm.yaml: .*{message}"):
        load_config_text(tmp_path, text)


@pytest.fixture(scope="module")
def script_directory(tmp_path_factory):
    """A directory with a hostile name, and an `srun` that prints its arguments."""
    directory = tmp_path_factory.mktemp("script") / "a b'$(exit 1)\n#SBATCH --hold"
    directory.mkdir()
    (directory / "srun").write_text('#!/bin/sh\nprintf "%s\\0" "$PWD" "$@"\n')
    (directory / "srun").chmod(0o755)
    return directory


@given(st.text("a -%#$`'\"\\;&|*~(){}!\né", min_size=1))
def test_names_and_paths_stay_text(script_directory, text):
    with contextlib.chdir(script_directory):
        script = build_batch_script(load_slurm_config(EXAMPLE_FILE), text, Path("/out", text), [text, ""])
    environment = {"PATH": f"{script_directory}:{os.defpath}"}
    cwd, *_, output_directory, _, argument, empty, _ = run_command(
        ["bash"], input=script, env=environment
    ).stdout.split("\0")
    assert [cwd, output_directory, argument, empty] == [str(script_directory), f"/out/{text}", text, ""]
    assert re.match(r"#!/bin/bash\n#SBATCH --job-name=[\w-]+\n#SBATCH --nodes", script)


def test_dry_run_prints_the_script_and_submission_needs_sbatch(dataset_path, stimuli, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    command = [*build_sweep_command(dataset_path, stimuli, tmp_path), f"--slurm={EXAMPLE_FILE}"]
    script = run_in_process([*command, "--dry-run"]).stdout
    assert script.startswith("#!/bin/bash\n#SBATCH --job-name=lr_wd\n") and sys.executable in script
    driver_command = script.splitlines()[-1]
    assert f"sweeps/lr_wd.py --data={dataset_path}" in driver_command and "--max-gpus=0" in driver_command
    assert "--slurm" not in driver_command and "--dry-run" not in driver_command
    for arguments, message in [
        ([], "needs sbatch"),
        (["--local"], "cannot be combined"),
        (["--dry-run", "--set=lr=-1"], "lr"),
        (["--slurm=missing.yaml"], "no Slurm file"),
    ]:
        stderr = run_in_process([*command, *arguments], expected_status=2).stderr
        assert message in stderr and stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ("JobState=RUNNING Reason=None Restarts=1", True),  # before the time limit
        ("JobState=COMPLETING Reason=TimeLimit Restarts=1", True),
        ("JobState=COMPLETING Reason=None Restarts=1 PreemptTime=2027-01-01T00:00:00", True),
        ("JobState=COMPLETING Reason=None Restarts=2 PreemptTime=2027-01-01T00:00:00", False),  # by Slurm
        ("JobState=COMPLETING Reason=None Restarts=1 PreemptTime=None", False),  # scancel
    ],
)
def test_requeue_decision(fields, expected):
    text = f"JobId=7 JobName=a JobState=RUNNING\n   {fields}\n   WorkDir=/a JobState=RUNNING Restarts=9\n"
    assert should_requeue(parse_job_fields(text), restart_count=1) is expected


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"MEM_PER_NODE": "100"}, Allocation(4, 0, 100 * 2**20)),
        ({"MEM_PER_CPU": "100"}, Allocation(4, 0, 400 * 2**20)),
        ({"MEM_PER_GPU": "100", "GPUS_ON_NODE": "2"}, Allocation(4, 2, 200 * 2**20)),
        ({"MEM_PER_NODE": "0"}, Allocation(4, 0, None)),
    ],
)
def test_allocation_limits_memory_and_hides_other_gpus(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", {})
    machine_bytes = get_memory_bytes()
    assert read_allocation() is None
    os.environ.update({f"SLURM_{name}": value for name, value in (variables | {"CPUS_ON_NODE": "4"}).items()})
    assert read_allocation() == expected and get_memory_bytes() == (expected.memory_bytes or machine_bytes)
    assert create_task_variables(expected).get("CUDA_VISIBLE_DEVICES") == (None if expected.gpu_count else "")
