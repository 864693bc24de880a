"""A user's directory with data, a network and results, for tests that run many small sweeps."""

import os
import shutil
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from tests.support import SYNSETS, write_stimuli, write_synset_dataset
from texbias import Recipe, Sweep
from texbias.config.options import Options
from texbias.execution import local_ray, scheduler, trainable
from texbias.sweep import driver
from texbias.sweep.callbacks import SweepCallback
from texbias.sweep.run import prepare_plan
from texbias.tracking.table import read_runs

# Starting Ray costs about 8 CPU-seconds for each sweep, so the default suite runs the actor in process.
DISPATCH_MODES = ["in_process", pytest.param("ray", marks=pytest.mark.cluster)]

# NOISE_SEED simulates a GPU's nondeterminism: it differs for each command, and no key includes it.
NETWORK_TEMPLATE = """
import os

import torch
from torch import nn

import study_layers

CONFIG = {{"width": 1}}
CONFIG.update(width={width})

def build_network(output_count):
    torch.rand(int(os.environ["NOISE_SEED"]))
    width = CONFIG["width"]
    features = nn.Conv2d(3, width, 3), study_layers.Activation(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*features, nn.Linear(width, output_count))
"""

TINY_RECIPE_FIELDS = {"resolution": 8, "batch_size": 4, "steps": 4, "lr": 0.05}

# Each seed's run, and a child that starts from it.
PARENT_CHILD_AXES = {"init": ["none", TINY_RECIPE_FIELDS]}


class RecordingCallback(SweepCallback):
    def __init__(self, interrupt_after=None):
        self.warnings, self.ended_count, self._interrupt_after = [], 0, interrupt_after

    def warn(self, text):
        self.warnings.append(text)

    def on_run_end(self, job, result):
        self.ended_count += 1
        if self.ended_count == self._interrupt_after:
            raise KeyboardInterrupt


class SweepWorkspace:
    def __init__(self, directory, uses_ray=False):
        self.directory, self.output_directory, self.uses_ray = directory, directory / "results", uses_ray
        self.noise_seed = 0
        if not (directory / "photos").exists():
            self.write_data()
            self.write_network()
            write_stimuli(directory / "stimuli")

    def write_data(self, version=0):
        shutil.rmtree(path := self.directory / "photos", ignore_errors=True)
        write_synset_dataset(path, SYNSETS[1:3], train_count=4, val_count=2, seed=version)

    def write_network(self, width=4, activation="ReLU"):
        (self.directory / "study_network.py").write_text(NETWORK_TEMPLATE.format(width=width))
        (self.directory / "study_layers.py").write_text(f"from torch.nn import {activation} as Activation\n")

    def prepare_sweep(self, name="a", axes=None, **options):
        self.noise_seed += 1
        os.environ["NOISE_SEED"] = str(self.noise_seed)
        sweep = Sweep(Recipe(arch="study_network:build_network", **TINY_RECIPE_FIELDS), axes or {"seed": [0]})
        paths = {
            "data": self.directory / "photos",
            "stimuli": self.directory / "stimuli",
            "out": self.output_directory,
        }
        return prepare_plan(sweep, name, Options(max_gpus=0, **paths | options))

    def run_sweep(self, name="a", axes=None, callback=None, **options):
        outcome = driver.drive_sweep(self.prepare_sweep(name, axes, **options), callback or SweepCallback())
        assert not outcome.failures, outcome.failures
        return outcome

    def plan_sweep(self, *arguments, **options):
        return self.run_sweep(*arguments, dry_run=True, **options).plan

    def read_runs(self, name="a"):
        return read_runs(name, self.output_directory).sort_values(["init", "seed"]).reset_index(drop=True)


def count_planned_jobs(plan):
    """Return the length of each non-empty job list of `plan`."""
    names = ("completed_jobs", "jobs_to_copy", "jobs_to_score", "jobs_to_train", "jobs_to_skip")
    return {name: len(getattr(plan, name)) for name in names if getattr(plan, name)}


def patch_in_process_dispatch(monkeypatch):
    """Make sweeps call their actor directly, one trial at a time, without starting Ray or Tune."""

    def schedule_trials(queue, context, devices, listener):
        dispatcher, actor = scheduler._TrialDispatcher(queue, devices, listener, 900), None
        while isinstance(config := dispatcher.suggest("trial"), dict):
            if actor:
                actor.reset_config(config)
            else:
                (actor := object.__new__(trainable.Trainable)).setup(config, context)
            handle = SimpleNamespace(add_tasks=SimpleNamespace(remote=actor.add_tasks))
            trial = SimpleNamespace(trial_id="trial", temporary_state=SimpleNamespace(ray_actor=handle))
            dispatcher.on_trial_start(0, [], trial)
            is_done = False
            while not is_done:
                is_done = (result := actor.step())["done"]
                dispatcher.on_trial_result(0, [], trial, result)
                dispatcher.on_step_end(0, [])

    monkeypatch.setattr(scheduler, "schedule_trials", schedule_trials)
    monkeypatch.setattr(local_ray, "start_local_ray", lambda *_: nullcontext())
