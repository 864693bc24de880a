import random

import numpy as np
import pytest

from tests.support import build_sweep_command, run_in_process
from tests.sweep.workspace import TINY_RECIPE_FIELDS, RecordingCallback
from texbias import InputError
from texbias.analysis.heatmap import heatmap_cells
from texbias.execution import scheduler
from texbias.sweep import driver

AXES = {"lr": [0.01, 0.05, 0.2]}
AUTO = {"seeds": "auto", "goal": "val_accuracy"}


def list_runs(outcome):
    return sorted(zip(outcome.runs.lr, outcome.runs.seed, strict=True))


def allocate_seeds(workspace, learning_rates, budget, completion_seed=0, get_status=lambda job: "finished"):
    """Drive the allocator with simulated results, which arrive in the order that `completion_seed` sets."""
    plan = workspace.prepare_sweep(axes={"lr": learning_rates}, seeds="auto", budget=budget)
    allocator, allocation = plan.seed_allocator, []
    jobs = allocator.start(plan.grid_jobs, ())
    while jobs:
        allocation += [(job.recipe.lr, job.recipe.seed) for job in jobs]
        for job in random.Random(completion_seed).sample(jobs, len(jobs)):
            assert not allocator.ask()
            noise = np.random.default_rng([round(100 * job.recipe.lr), job.recipe.seed]).normal(0, 0.01, 2)
            scores = noise + ([0.95, 0.4] if job.recipe.lr < 0.035 else [0.75, 0.2])
            allocator.tell(job, get_status(job), {"val_accuracy": scores[0], "shape_bias": scores[1]})
        jobs = allocator.ask()
    return allocation, allocator.summarize_cells().set_axis([job.recipe.lr for job in allocator.cells])


@pytest.mark.parametrize("workspace", ["in_process"], indirect=True)
class TestWithoutRay:
    def test_allocation_ignores_completion_and_axis_order_and_extends_with_the_budget(self, workspace):
        rates = [index / 100 for index in range(1, 9)]
        allocation, cells = allocate_seeds(workspace, rates, 27)
        assert len(set(allocation)) == 27 and (cells.finished[rates[3:]] == 1).all()
        assert allocate_seeds(workspace, rates[::-1], 27, completion_seed=1)[0][8:] == allocation[8:]
        assert allocate_seeds(workspace, rates, 40)[0][:27] == allocation

    def test_diverged_cell_runs_twice_and_failed_cell_waits(self, workspace):
        statuses = {0.01: "diverged", 0.02: "failed"}
        _, cells = allocate_seeds(
            workspace,
            [0.01, 0.02, 0.03, 0.04],
            50,
            get_status=lambda job: statuses.get(job.recipe.lr, "finished"),
        )
        assert (cells.diverged[0.01], cells.failed[0.02]) == (2, 1)
        assert cells.index[cells.selected].tolist() == [0.03]
        assert cells.finished.sum() < 15 and not cells.uncertain.any()  # it stops once the answer is settled

    def test_sweep_resumes_to_the_same_runs_and_continues_with_a_larger_budget(self, workspace, monkeypatch):
        prepare_sweep = workspace.prepare_sweep

        def prepare_deterministic_sweep(*arguments, **options):
            workspace.noise_seed = 0
            return prepare_sweep(*arguments, **options)

        monkeypatch.setattr(workspace, "prepare_sweep", prepare_deterministic_sweep)
        with pytest.raises(KeyboardInterrupt):
            workspace.run_sweep("a", AXES, RecordingCallback(interrupt_after=5), budget=8, **AUTO)
        assert len(workspace.run_sweep("a", AXES, budget=8, **AUTO).runs) == 8
        assert not workspace.plan_sweep("a", AXES, budget=8, **AUTO).expected_runs
        resumed = workspace.run_sweep("a", AXES, budget=13, **AUTO)
        callback = RecordingCallback()
        undisturbed = workspace.run_sweep("b", AXES, callback, budget=13, **AUTO)
        assert list_runs(resumed) == list_runs(undisturbed) and len(resumed.runs) == 13
        assert resumed.cells.equals(undisturbed.cells) and callback.ended_count == 0
        heatmap = heatmap_cells(resumed.runs).cells  # it reads from MLflow that the seeds were adaptive
        assert heatmap.val_accuracy_high.tolist() == pytest.approx(resumed.cells.val_accuracy_high.tolist())

    def test_existing_seeds_count_towards_the_budget_and_rerun_trains_them_again(self, workspace):
        workspace.run_sweep("a", AXES | {"seed": [0, 1]})
        for options, expected_count in (({}, 1), ({"rerun": True}, 7)):
            outcome = workspace.run_sweep(
                "a", AXES, callback := RecordingCallback(), budget=7, **AUTO, **options
            )
            assert callback.ended_count == expected_count
            assert outcome.runs.status.tolist() == ["finished"] * 7 and outcome.cells.finished.sum() == 7

    def test_failed_run_is_retried_within_the_budget(self, workspace, monkeypatch):
        schedule_trials = scheduler.schedule_trials

        def fail_first_task(queue, context, devices, listener):
            listener.handle_failure(queue.pop_tasks(1)[0].key, "RuntimeError: simulated")
            schedule_trials(queue, context, devices, listener)

        with monkeypatch.context() as patch:
            patch.setattr(scheduler, "schedule_trials", fail_first_task)
            outcome = driver.drive_sweep(
                workspace.prepare_sweep("a", AXES, budget=5, **AUTO), RecordingCallback()
            )
        assert len(outcome.failures) == 1 and outcome.cells.failed.tolist() == [1, 0, 0]
        assert workspace.run_sweep("a", AXES, budget=5, **AUTO).runs.status.tolist() == ["finished"] * 5

    @pytest.mark.parametrize(
        "axes", [{"init": ["none", TINY_RECIPE_FIELDS]}, AXES | {"init": [TINY_RECIPE_FIELDS]}]
    )
    def test_each_new_seed_gets_its_own_parent(self, workspace, axes):
        runs = workspace.run_sweep("a", axes, budget=7, weights=False, **AUTO).runs
        children = runs[runs.init == "parent"]
        assert children.seed.max() > 0 and 6 <= (~runs.parent_only).sum() <= 7
        assert runs.set_index("key").seed[children.init_key].tolist() == children.seed.tolist()
        assert not workspace.plan_sweep("a", axes, budget=7, weights=False, **AUTO).expected_runs

    def test_search_confirms_its_front_with_fresh_seeds(self, workspace):
        options = {"seeds": "auto", "budget": 5, "trials": 3, "min_accuracy": 0}
        outcome = workspace.run_sweep("a", {"lr": "0.01..0.1"}, **options)
        trials, confirmations = (
            outcome.runs[mask] for mask in (outcome.runs.seed == 0, outcome.runs.seed > 0)
        )
        assert len(trials) == 3 and len(confirmations) == outcome.cells.finished.sum() > 1
        assert set(confirmations.lr) == set(outcome.cells.lr) <= set(trials.lr)
        expected_means = confirmations.groupby("lr").shape_bias.mean()[outcome.cells.lr]
        assert outcome.cells.shape_bias.tolist() == pytest.approx(expected_means.tolist())
        repeated = workspace.run_sweep("a", {"lr": "0.01..0.1"}, callback := RecordingCallback(), **options)
        assert callback.ended_count == 0 and repeated.cells.equals(outcome.cells)

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"seeds": "3"}, "must be auto or fixed"),
            ({"seeds": "auto"}, "needs --budget"),
            ({"budget": 9}, "need --seeds auto"),
            ({"seeds": "auto", "budget": 3}, "must exceed the 3 cells"),
            ({"seeds": "auto", "budget": 9.5}, "must be an integer"),
            ({"seeds": "auto", "budget": 9, "goal": "fron"}, "Unknown --goal"),
            ({"seeds": "auto", "budget": 9, "within": 0.1}, "--within needs"),
            (AUTO | {"budget": 9, "within": float("nan")}, "positive fraction"),
            (AUTO | {"budget": 9, "min_accuracy": 70}, "from 0 to 1"),
            (AUTO | {"budget": 9, "set": {"seed": [0, 1]}}, "only the first"),
            (AUTO | {"budget": 9, "set": {"lr": "0.1..1"}}, "confirms its front"),
        ],
    )
    def test_invalid_options_raise_input_error(self, workspace, options, message):
        with pytest.raises(InputError, match=message):
            workspace.prepare_sweep(axes=AXES, **options)


@pytest.mark.cluster
def test_command_keeps_its_workers_between_rounds(dataset_path, stimuli, output_directory, monkeypatch):
    actor_ids, start_trial = [], scheduler._TrialDispatcher.on_trial_start

    def record_actor(self, iteration, trials, trial, **info):
        actor_ids.append(trial.temporary_state.ray_actor._actor_id)
        start_trial(self, iteration, trials, trial, **info)

    monkeypatch.setattr(scheduler._TrialDispatcher, "on_trial_start", record_actor)
    command = build_sweep_command(dataset_path, stimuli, output_directory, lr="0.01,0.02,0.03,0.04")
    stdout = run_in_process([*command, "--seeds=auto", "--budget=36", "--min-accuracy=0"]).stdout
    assert stdout.count("where the answer is uncertain") > 1 and "on the accuracy–bias front, from" in stdout
    core_count = int(stdout.partition(" CPU core")[0].split()[-1])
    assert len(set(actor_ids)) <= core_count < len(actor_ids)
