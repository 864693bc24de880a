"""Trials that the driver extends while they run, with several slots or a lookahead."""

import threading

import pytest
import torch

from texbias.execution import scheduler, trainable
from texbias.storage.run_storage import RunStorage
from texbias.training.loop import TrainingRun
from texbias.training.runtime import initialisation
from texbias.training.runtime.backend import Backend

pytestmark = pytest.mark.parametrize("workspace", ["in_process"], indirect=True)


@pytest.fixture(autouse=True)
def single_worker(monkeypatch):
    monkeypatch.setattr(scheduler, "get_trial_limit", lambda _: 1)


def set_slot_count(monkeypatch, count):
    build_slots = Backend.build_slots
    monkeypatch.setattr(Backend, "build_slots", lambda *a: [build_slots(*a)[0] for _ in range(count)])


def read_weights(runs):
    return {
        key: {name: value.tolist() for name, value in torch.load(path).items()}
        for key, path in zip(runs.key, runs.weights, strict=True)
    }


def test_first_trial_fills_the_slots_and_equals_runs_alone(workspace, monkeypatch):
    axes = {"seed": [0, 1], "lr": [0.01, 0.02]}
    expected = read_weights(workspace.run_sweep("a", axes).runs)
    set_slot_count(monkeypatch, 4)
    workspace.noise_seed -= 1
    runs = workspace.run_sweep("b", axes, rerun=True).runs
    assert runs.runs_at_once.astype(int).tolist() == [4] * 4
    assert read_weights(runs) == expected


def test_search_shares_a_worker_among_a_quarter_of_its_trials(workspace, monkeypatch):
    set_slot_count(monkeypatch, 4)
    runs = workspace.run_sweep(set={"lr": "0.001..0.1"}, trials=8).runs
    assert runs.runs_at_once.astype(int).tolist() == [2] * 8


def test_next_run_is_prefetched_and_trains_during_the_save(workspace, monkeypatch):
    axes, overrides = {"seed": [0, 1]}, {"arch": "small_alexnet", "resolution": 32, "steps": 2}
    expected = read_weights(workspace.run_sweep("a", axes, set=overrides).runs)

    has_second_run_ended, build_threads = threading.Event(), []
    save_training, get_result, build = (
        RunStorage.save_training,
        TrainingRun.get_result,
        initialisation._build_modules,
    )

    def save_after_second_run(*arguments):
        assert has_second_run_ended.wait(30)
        return save_training(*arguments)

    def record_end(run):
        if run.recipe.seed == 1:
            has_second_run_ended.set()
        return get_result(run)

    monkeypatch.setattr(RunStorage, "save_training", save_after_second_run)
    monkeypatch.setattr(TrainingRun, "get_result", record_end)
    monkeypatch.setattr(
        initialisation,
        "_build_modules",
        lambda *a: build_threads.append(threading.current_thread()) or build(*a),
    )
    monkeypatch.setattr(initialisation, "_MIN_PREFETCHED_PARAMETER_COUNT", 0)
    monkeypatch.setattr(trainable, "REPORT_INTERVAL_SECONDS", 0)
    assert read_weights(workspace.run_sweep("b", axes, set=overrides, rerun=True).runs) == expected
    assert [thread is threading.main_thread() for thread in build_threads] == [True, False]


def test_error_in_the_next_run_waits_for_the_save(workspace, monkeypatch):
    has_failed, save_training, train = threading.Event(), RunStorage.save_training, TrainingRun.train

    def save_late(*arguments):
        assert has_failed.wait(30)
        threading.Event().wait(0.2)
        save_training(*arguments)
        saved_keys.append(arguments[1])

    def fail_second_run(run, *arguments):
        if run.recipe.seed == 1:
            has_failed.set()
            raise ZeroDivisionError
        return train(run, *arguments)

    def record_saved_count(actor):
        try:
            return step(actor)
        except ZeroDivisionError:
            assert len(saved_keys) == 1
            raise

    saved_keys, step = [], trainable.Trainable.step
    monkeypatch.setattr(RunStorage, "save_training", save_late)
    monkeypatch.setattr(TrainingRun, "train", fail_second_run)
    monkeypatch.setattr(trainable.Trainable, "step", record_saved_count)
    monkeypatch.setattr(trainable, "REPORT_INTERVAL_SECONDS", 0)
    with pytest.raises(ZeroDivisionError):
        workspace.run_sweep(axes={"seed": [0, 1]})
