"""Planning through a child process and its cache, which a process that has imported torch does not use."""

import json
import sys

import pytest

from tests.support import run_command
from texbias import InputError, Recipe, Sweep
from texbias.config.options import Options
from texbias.io.code_cache import CodeCache
from texbias.planning.check_process import is_self_contained
from texbias.sweep.run import prepare_plan

BASE_FIELDS = {"arch": "small_cnn", "resolution": 16, "batch_size": 8, "steps": 6}

# Prints the outcome of each plan, and then the number of child processes and whether it imported torch.
SCRIPT = """
import json, sys
from texbias import InputError, Recipe, Sweep
from texbias.config.options import Options
from texbias.sweep.run import prepare_plan

commands = []
sys.addaudithook(lambda event, arguments: event == "subprocess.Popen" and commands.append(str(arguments[1])))
fields, options, sweeps = json.loads(sys.argv[1])
for axes in sweeps:
    try:
        plan = prepare_plan(Sweep(Recipe(**fields), axes), "test", Options(**options))
        plan.check_runner.close()
        print([(job.key, job.training_bytes, job.relative_cost) for job in plan.grid_jobs])
    except InputError as error:
        print(error)
print(sum("serve_checks" in command for command in commands), "torch" in sys.modules)
"""


@pytest.fixture
def options(dataset_path, stimuli, tmp_path):
    return {"data": str(dataset_path), "stimuli": str(stimuli), "out": str(tmp_path), "dry_run": True}


def plan_in_subprocess(options, *sweeps):
    process = run_command([sys.executable, "-c", SCRIPT, json.dumps([BASE_FIELDS, options, sweeps])])
    return process.stdout.splitlines(), process.stderr


def plan_in_process(options, axes):
    try:
        plan = prepare_plan(Sweep(Recipe(**BASE_FIELDS), axes), "test", Options(**options))
    except InputError as error:
        return str(error)
    return str([(job.key, job.training_bytes, job.relative_cost) for job in plan.grid_jobs])


def test_child_and_cache_give_the_keys_of_this_process(options):
    axes = {
        "objective": ["supervised", "adversarial", "simclr"],
        "objective.temperature": [0.3],
        "init": ["none", {"steps": 3}],
        "seed": [0, 1],
    }
    expected_line = plan_in_process(options, axes)
    assert expected_line.startswith("[(")
    assert plan_in_subprocess(options, axes)[0] == [expected_line, "1 False"]
    assert plan_in_subprocess(options, axes)[0] == [expected_line, "0 False"]


@pytest.mark.cluster
def test_errors_and_warnings_do_not_depend_on_the_cache(options):
    valid_axes = {"arch": ["vit_tiny_patch16_224"], "resolution": [24]}
    invalid_axes = valid_axes | {"objective": ["rotation"], "readout": ["linear"]}
    expected_lines = [plan_in_process(options, axes) for axes in (valid_axes, invalid_axes)]
    assert "A readout is supervised" in expected_lines[1]
    for child_count in (2, 1):
        lines, stderr = plan_in_subprocess(options, valid_axes, invalid_axes)
        assert lines == [*expected_lines, f"{child_count} False"]
        assert stderr.count("ignores the last 8 rows") == 1


@pytest.mark.parametrize(
    "fields",
    [
        {"arch": "mynet:build"},
        {"arch": "hf:my/directory"},
        {"objective": "losses:focal"},
        {"objective": "debiased"},
        {"layout": "layouts:read"},
        {"init": "pretrained"},
    ],
)
def test_checks_that_read_the_users_files_are_not_cached(fields):
    assert is_self_contained(Recipe()) and not is_self_contained(Recipe(**fields))


def test_cache_ignores_a_damaged_file_and_other_library_versions(tmp_path):
    cache = CodeCache(path := tmp_path / "cache.json", ["torch"])
    assert cache.load() == {}
    cache.save({"size": 12})
    assert CodeCache(path, ["torch"]).load() == {"size": 12}
    assert CodeCache(path, ["numpy"]).load() == {}
    path.write_bytes(path.read_bytes().replace(b": 12", b": 13"))
    assert cache.load() == {}
