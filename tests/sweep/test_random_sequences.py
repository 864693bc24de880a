"""Random sequences of sweeps, edits, reruns, kills and damage, checked against training from scratch."""

import itertools
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from types import ModuleType

import pytest
import torch

from tests.support import (
    REPOSITORY_ROOT,
    SYNSETS,
    corrupt_file,
    make_dataset,
    make_worker,
    strip_timing_metrics,
    train_run,
    write_synset_dataset,
)
from tests.sweep.workspace import NETWORK_TEMPLATE, PARENT_CHILD_AXES, TINY_RECIPE_FIELDS, count_planned_jobs
from texbias.data.loading.augment import NAMED_STATISTICS
from texbias.execution import trainable
from texbias.storage import run_storage
from texbias.storage.result import EVALUATION_METRICS
from texbias.tracking import run_writer
from texbias.tracking.store import TrackingStore
from texbias.training.runtime.worker import InitialWeights

DAMAGEABLE_FILES = (
    *("runs/*/weights-*.pt", "runs/*/result-*", "runs/*/checkpoint-*", "artifacts/*/*/artifacts/*"),
    *("cache/digests.db", "cache/*.npy", "cache/*.pixels"),
)


@dataclass(frozen=True)
class Version:
    data: int = 0
    width: int = 4
    activation: str = "ReLU"


class ReferenceModel:
    """The expected state of the workspace, tracked without the product's training ids."""

    def __init__(self, workspace, seed):
        self.workspace, self.random, self.version = workspace, random.Random(seed), Version()
        self.versions = {}  # by key
        # By sweep and version: the noise seed of the first command of an unfinished rerun.
        self.rerun_noise_seeds = defaultdict(dict)
        self.noise_seeds = defaultdict(list)  # of the commands that may have trained, by version
        self.noise_seeds_by_loss, self.damaged_files = {}, set()
        self.train_from_scratch = cache(self._train_from_scratch)

    def _train_from_scratch(self, version, plain, seed, noise_seed, parent_noise_seed=None):
        """Train in a separate directory and module, with no sweep, storage or checkpoint."""
        directory = self.workspace.directory / "reference"
        if not (photos := directory / f"photos{version.data}").exists():
            write_synset_dataset(photos, SYNSETS[1:3], train_count=4, val_count=2, seed=version.data)
        source = NETWORK_TEMPLATE.format(width=version.width).replace("import study_layers", "")
        initial_weights, fields = (
            None,
            TINY_RECIPE_FIELDS | {"arch": "reference_network:build_network", "seed": seed},
        )
        if parent_noise_seed is not None:
            weights = self.train_from_scratch(version, plain, seed, parent_noise_seed)[1]
            initial_weights = InitialWeights("", lambda: weights, NAMED_STATISTICS["imagenet"])
            fields |= {"init": "parent"}
        module = sys.modules["reference_network"] = ModuleType("reference_network")
        exec(source.replace("study_layers.Activation", f"nn.{version.activation}"), vars(module))
        os.environ["NOISE_SEED"] = str(noise_seed)
        worker = make_worker(self.workspace.directory / "stimuli", directory, plain=plain)
        run = train_run(make_dataset(photos, directory), worker, initial_weights, **fields)
        return run.get_result(), run.copy_weights()

    def edit_inputs(self):
        name, values = self.random.choice(
            [("data", (0, 1)), ("width", (4, 5)), ("activation", ("ReLU", "Tanh"))]
        )
        self.version = replace(self.version, **{name: values[values[0] == getattr(self.version, name)]})
        self.workspace.write_data(self.version.data)
        self.workspace.write_network(self.version.width, self.version.activation)

    def damage_file(self):
        if paths := sorted(self.workspace.output_directory.glob(self.random.choice(DAMAGEABLE_FILES))):
            path = self.random.choice(paths)
            corrupt_file(path, self.random.choice(["empty", "truncated", "zeros"]))
            self.damaged_files.add(path)

    def run_sweep(self, rerun=False, kill=False):
        name, seeds = self.random.choice("aab"), self.random.choice([[0, 1], [0, 1], [0]])
        options = {"rerun": rerun, "plain": self.random.random() < 0.2, "weights": self.random.random() < 0.8}
        axes = {"seed": seeds} | (PARENT_CHILD_AXES if self.random.random() < 0.8 else {})
        print(name, seeds, "init" in axes, options, self.version)
        keys = [job.key for job in self.workspace.prepare_sweep(name, axes, **options).grid_jobs]
        self.versions |= dict.fromkeys(keys, self.version)
        self.noise_seeds[self.version].append(self.workspace.noise_seed + 1)
        pending = self.rerun_noise_seeds[name]
        rerun_noise_seed = min(pending.values(), default=self.workspace.noise_seed + 1)
        if rerun:
            pending[self.version] = rerun_noise_seed
        if kill:
            self._run_until_killed(name, axes, options | {"checkpoint_seconds": 0})
            if rerun and rerun_noise_seed == self.workspace.noise_seed and name in self.list_sweeps():
                noise_seeds = [seed for key, (_, seed) in self.check_sweep(name).items() if key in keys]
                assert self.workspace.noise_seed not in noise_seeds or len(set(noise_seeds)) == 1
            return
        runs = self.workspace.run_sweep(name, axes, **options).runs.set_index("key")
        assert (runs.status[keys] == "finished").all()
        assert {self.versions[key] for key in runs.index[runs.status == "finished"]} == {self.version}
        trainings = self.check_sweep(name)
        assert {trainings[key][0] for key in keys} == {options["plain"]}
        if rerun:
            assert min(trainings[key][1] for key in keys) >= rerun_noise_seed
            if len(keys) == 4:
                del pending[self.version]
        repeated = self.workspace.plan_sweep(name, axes, **options | {"rerun": False})
        assert count_planned_jobs(repeated) == {"completed_jobs": len(keys)}

    def _run_until_killed(self, name, axes, options):
        """SIGKILL the driver, before one of its writes or, with Ray, soon after one of its workers'."""
        if self.workspace.uses_ray:
            script = (
                "from pathlib import Path; from tests.sweep.workspace import SweepWorkspace\n"
                "workspace = SweepWorkspace(Path.cwd())\n"
                f"workspace.noise_seed = {self.workspace.noise_seed}\n"
                f"workspace.run_sweep({name!r}, {axes!r}, **{options!r})"
            )
            start_time = time.time()
            with subprocess.Popen(
                [sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT)}
            ) as child:
                while child.poll() is None and not self._has_new_file(start_time):
                    time.sleep(0.01)
                time.sleep(self.random.uniform(0, 3))
                child.kill()
            assert child.returncode in (0, -signal.SIGKILL)
            time.sleep(3)  # its workers exit
        else:
            arguments = (self.workspace, self.random.randrange(16), name, axes, options)
            child = multiprocessing.get_context("fork").Process(
                target=run_until_write, args=arguments, daemon=True
            )
            child.start()
            child.join(timeout=120)
            assert child.exitcode in (0, -signal.SIGKILL)
        self.workspace.noise_seed += 1

    def _has_new_file(self, start_time):
        with suppress(FileNotFoundError):
            return any(
                path.stat().st_mtime > start_time
                for path in self.workspace.output_directory.glob("runs/*/[rcw]*")
            )

    def list_sweeps(self):
        return [sweep.name for sweep in TrackingStore(self.workspace.output_directory).list_experiments()]

    def check_sweep(self, name):
        """Compare each finished run with training from scratch. Return its (plain, noise seed), by key."""
        trainings, runs = {}, self.workspace.read_runs(name)
        store = TrackingStore(self.workspace.output_directory)
        finished = runs[runs.status == "finished"].sort_values("init")  # parents first
        assert runs[runs.status != "finished"].train_loss.isna().all()
        assert len({self.versions[key] for key in finished.key}) < 2
        for run in finished.itertuples():
            plain = store.client.get_run(run.run_id).data.tags["fast_path"] == "false"
            # A child starts from the same training of its parent that the sweep reports.
            parent = [trainings[run.init_key][1]] if run.init == "parent" else []
            known_seed = self.noise_seeds_by_loss.get(run.train_loss)
            for noise_seed in (
                [known_seed] if known_seed else reversed(self.noise_seeds[self.versions[run.key]])
            ):
                result, weights = self.train_from_scratch(
                    self.versions[run.key], plain, run.seed, noise_seed, *parent
                )
                if (expected := result.curve[-1][1])["train_loss"] == run.train_loss:
                    break
            for metric in ("train_loss", *EVALUATION_METRICS):
                assert repr(getattr(run, metric)) == repr(float(expected[metric])), metric
            if logged := store.read_result(run.run_id):
                assert strip_timing_metrics(logged.curve) == strip_timing_metrics(result.curve)
                assert logged.decisions == result.decisions
            if isinstance(run.weights, str) and Path(run.weights) not in self.damaged_files:
                torch.testing.assert_close(torch.load(run.weights), weights, atol=0, rtol=0)
            self.noise_seeds_by_loss[run.train_loss], trainings[run.key] = noise_seed, (plain, noise_seed)
        return trainings


def run_until_write(workspace, write_index, name, axes, options):
    """In a forked process: SIGKILL it just before that write to the storage or to MLflow."""
    counter = itertools.count()

    def kill_before(function):
        def write(*arguments):
            if next(counter) == write_index:
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(0.01)  # lets the other thread write in between
            function(*arguments)

        return write

    run_storage.write_atomically = kill_before(run_storage.write_atomically)
    run_writer.RunWriter._replace_previous_run = kill_before(run_writer.RunWriter._replace_previous_run)
    trainable.REPORT_INTERVAL_SECONDS = 0
    workspace.run_sweep(name, axes, **options)


def run_sequence(workspace, seed, length):
    model = ReferenceModel(workspace, seed)
    actions = {
        "sweep": model.run_sweep,
        "rerun": partial(model.run_sweep, rerun=True),
        "kill": partial(model.run_sweep, kill=True),
        "kill a rerun": partial(model.run_sweep, rerun=True, kill=True),
        "edit": model.edit_inputs,
        "damage": model.damage_file,
    }
    # Each block of 8 has every action, so that a short sequence does too.
    block = [*actions, "sweep", "damage"]
    names = [name for _ in range(length // len(block)) for name in model.random.sample(block, len(block))]
    for name in ("sweep", *names, "sweep"):
        print(name)
        actions[name]()
        for sweep in model.list_sweeps():
            model.check_sweep(sweep)


def test_reported_results_match_training_from_scratch(workspace):
    run_sequence(workspace, seed=0, length=16)


@pytest.mark.cluster
@pytest.mark.parametrize("seed", range(1, 6))
@pytest.mark.parametrize("workspace", ["in_process"], indirect=True)
def test_long_sequences(workspace, seed):
    run_sequence(workspace, seed, length=80)
