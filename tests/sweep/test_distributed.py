"""Sweeps with `gpus` above 1. The ranks are CPU processes, connected by gloo."""

import shutil
import subprocess
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest
import torch

from tests.support import (
    REPOSITORY_ROOT,
    build_sweep_command,
    make_dataset,
    make_worker,
    read_mlflow_runs,
    run_command,
    train_run,
    wait_for_checkpoint,
    wait_until,
)
from tests.sweep.workspace import SweepWorkspace
from texbias import Recipe
from texbias.errors import InputError
from texbias.execution.capacity import count_launcher_resources
from texbias.execution.messages import Task
from texbias.execution.scheduler import _TrialDispatcher
from texbias.execution.task_queue import TaskQueue
from texbias.io.yaml_file import load_yaml
from texbias.planning.devices import Devices

needs_two_cores = pytest.mark.skipif(psutil.cpu_count() < 2, reason="needs two workers")

NETWORKS_SOURCE = """
import os
import sys

from torch import nn
from texbias.models.architectures.small_cnn import build_small_cnn

def build_dropout(output_count):
    return nn.Sequential(nn.Dropout(0.3), *build_small_cnn(output_count))

def build_spectral(output_count):
    layer = nn.utils.parametrizations.spectral_norm(nn.Conv2d(3, 3, 3))
    return nn.Sequential(layer, *build_small_cnn(output_count))

class FollowerFault(nn.Module):
    def forward(self, images):
        ray = sys.modules.get("ray")
        if ray and ray.is_initialized() and "_Follower" in open(f"/proc/{os.getpid()}/cmdline").read():
            raise ArithmeticError("injected fault")
        return images

def build_faulty(output_count):
    return nn.Sequential(FollowerFault(), *build_small_cnn(output_count))
"""


@pytest.fixture
def network_directory(tmp_path, monkeypatch):
    (tmp_path / "rank_networks.py").write_text(NETWORKS_SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("NOISE_SEED", "0")
    return tmp_path


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"objective": "bigbigan", "batch_size": 8}, "gpus=2 is not possible: objective=bigbigan"),
        ({"objective": "exemplar"}, "With gpus=2, objective=exemplar would contrast only the 2 images"),
        ({"objective": "simclr"}, "With gpus=2, objective=simclr would contrast"),
        ({"arch": "rank_networks:build_spectral"}, "gpus=2 is not possible: .* changes the buffer model.0"),
        ({"gpus": 4096, "batch_size": 8192}, "gpus=4096 is not possible: the sweep has no GPU"),
        ({"gpus": 1, "layer_decay": 0.5}, "layer_decay requires a layer order"),
    ],
)
def test_plan_refuses_impossible_recipes(network_directory, fields, message):
    axes = {name: [value] for name, value in ({"arch": "small_cnn", "gpus": 2} | fields).items()}
    with pytest.raises(InputError, match=message):
        SweepWorkspace(network_directory).plan_sweep(axes=axes)


def test_plan_accepts_objectives_whose_state_is_synchronised(network_directory):
    objectives = ["adversarial", "simclr(width=8)", "dino(width=8, prototypes=8, local_crops=0)"]
    axes = {"arch": ["small_cnn"], "gpus": [2], "part_size": [2], "objective": objectives}
    assert len(SweepWorkspace(network_directory).prepare_sweep(axes=axes).grid_jobs) == 3


def test_launcher_capacity_takes_largest_workers_first():
    assert count_launcher_resources(load_yaml(REPOSITORY_ROOT / "ray_cluster.yaml"), "GPU") == 8
    node_types = {
        "head": {"resources": {"GPU": 1}},
        "small": {"resources": {"GPU": 1}},
        "large": {"resources": {"GPU": 4}, "max_workers": 2},
    }
    config = {"available_node_types": node_types, "head_node_type": "head", "max_workers": 5}
    assert count_launcher_resources(config, "GPU") == 1 + 2 * 4 + 3


def test_dispatcher_reserves_freed_devices_for_the_next_run():
    rank_counts = [1, 1, 4, 2, 1, 2]
    tasks = [Task(str(i), Recipe(gpus=n), str(i), None, planned_steps=1) for i, n in enumerate(rank_counts)]
    listener = SimpleNamespace(is_backlogged=lambda: False, bind_parent=lambda task: task)
    dispatcher, rounds = _TrialDispatcher(TaskQueue(tasks), Devices("cuda", 4), listener, 900), []
    for step in range(6):
        while isinstance(dispatcher.suggest(f"{step}-{len(dispatcher.active_trials)}"), dict):
            pass
        rounds.append([state.tasks[0].rank_count for state in dispatcher.active_trials.values()])
        del dispatcher.active_trials[next(iter(dispatcher.active_trials))]
    assert rounds == [[1, 1], [1], [4], [2, 1], [1, 2], [2]]


def find_actor(driver, prefix):
    with suppress(psutil.Error):
        children = psutil.Process(driver.pid).children(recursive=True)
        return next((child for child in children if "".join(child.cmdline()).startswith(prefix)), None)


@pytest.mark.cluster
@needs_two_cores
def test_mixed_sweep_matches_single_process_runs(dataset_path, stimuli, output_directory, tmp_path):
    """The runs with the highest rate diverge, which stops their followers early."""
    fields = {"gpus": "1,2", "lr": "0.002,1e9", "steps": 30, "seed": "0,1"}
    run_command([*build_sweep_command(dataset_path, stimuli, output_directory, **fields), "--plain"])
    runs = read_mlflow_runs(output_directory)
    assert sorted(run.data.tags["status"] for run in runs) == ["diverged"] * 4 + ["finished"] * 4
    data = make_dataset(dataset_path, tmp_path / "cache")
    worker = make_worker(stimuli, tmp_path / "cache", plain=True)
    ranked_runs = [
        run for run in runs if run.data.tags.get("rank_count") == "2" and "weights" in run.data.tags
    ]
    assert len(ranked_runs) == 2
    for run in ranked_runs:
        expected = train_run(
            data, worker, steps=30, lr=0.002, lr_wd=1e-4, part_size=4, seed=run.data.params["seed"]
        )
        torch.testing.assert_close(torch.load(run.data.tags["weights"]), expected.copy_weights())


@pytest.mark.cluster
@needs_two_cores
def test_killed_ranks_change_no_result(dataset_path, stimuli, output_directory, network_directory):
    reference_directory = shutil.copytree(output_directory, network_directory / "reference")
    fields = {
        "arch": "rank_networks:build_dropout",
        "gpus": 2,
        "steps": 300,
        "optimiser": "adamw",
        "lr": 0.001,
    }
    run_command(build_sweep_command(dataset_path, stimuli, reference_directory, **fields))
    command = [
        *build_sweep_command(dataset_path, stimuli, output_directory, **fields),
        "--checkpoint-seconds=0",
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as driver:
        for prefix in ("ray::_Follower", "ray::_Inner"):
            wait_for_checkpoint(output_directory)
            ranks = [
                wait_until(lambda p=p: find_actor(driver, p))
                for p in (prefix, "ray::_Inner", "ray::_Follower")
            ]
            connections = [connection for rank in ranks for connection in rank.net_connections()]
            assert {connection.laddr.ip.removeprefix("::ffff:") for connection in connections} == {
                "127.0.0.1"
            }
            ranks[0].kill()
            psutil.wait_procs(ranks, timeout=60)
            assert not any(rank.is_running() and rank.status() != psutil.STATUS_ZOMBIE for rank in ranks)
    assert driver.returncode == 0
    (actual,), (expected,) = map(read_mlflow_runs, (output_directory, reference_directory))
    assert int(actual.data.tags["resumed_at_step"]) > 0
    weights = (torch.load(run.data.tags["weights"]) for run in (actual, expected))
    torch.testing.assert_close(*weights, atol=0, rtol=0)


@pytest.mark.cluster
@needs_two_cores
def test_exception_in_follower_fails_the_run(dataset_path, stimuli, output_directory, network_directory):
    command = build_sweep_command(
        dataset_path, stimuli, output_directory, arch="rank_networks:build_faulty", gpus=2
    )
    assert "ArithmeticError: injected fault" in run_command(command, expected_status=1).stderr
