"""Runs that start from other runs, or from published weights."""

import shutil
from contextlib import closing

import pytest
import torch

from tests.support import (
    SMALL_RECIPE_FIELDS,
    build_sweep_command,
    make_dataset,
    make_worker,
    read_mlflow_runs,
    run_in_process,
    train_run,
)
from tests.sweep.workspace import DISPATCH_MODES, count_planned_jobs, patch_in_process_dispatch
from texbias import InputError, Recipe, Sweep
from texbias.analysis.heatmap import heatmap_cells
from texbias.config.definitions import load_sweep
from texbias.data.loading.augment import NAMED_STATISTICS
from texbias.execution.messages import Task
from texbias.execution.task_queue import TaskQueue
from texbias.models.architectures.small_cnn import build_small_cnn
from texbias.models.classifier import Classifier
from texbias.models.published import _get_verified_state_dict
from texbias.storage.result import Result
from texbias.sweep.callbacks import SweepCallback
from texbias.sweep.recorder import SweepRecorder
from texbias.tracking.async_writer import AsyncRunWriter
from texbias.tracking.details import read_results
from texbias.tracking.store import TrackingStore
from texbias.tracking.table import read_runs
from texbias.training.runtime.worker import InitialWeights

PARENT_FIELDS = {"steps": 20, "batch_size": 8, "lr": 0.05, "normalise": "half"}


@pytest.fixture(scope="module", params=DISPATCH_MODES)
def parent_sweep(request, dataset_path, stimuli, empty_database_path, tmp_path_factory):
    """Two readouts on each of two parents, one of which diverges."""
    directory = tmp_path_factory.mktemp("parents")
    shutil.copy(empty_database_path, directory)
    parents = {f"init.{name}": value for name, value in PARENT_FIELDS.items()} | {"init.lr": "0.05,1e9"}
    command = build_sweep_command(
        dataset_path, stimuli, directory, init="parent", readout="linear", lr="0.05,0.1", **parents
    )
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "in_process":
            patch_in_process_dispatch(patch)
        return directory, run_in_process(
            [*command, "--no-weights", "--measure=dimensionality"], expected_status=1
        )


@pytest.fixture
def plan_sweep(dataset_path, stimuli, tmp_path):
    def create_plan(directory=tmp_path, name="planned", options=None, **fields):
        sweep = Sweep(Recipe(**SMALL_RECIPE_FIELDS, lr_wd=1e-4), fields)
        paths = {"data": dataset_path, "stimuli": stimuli, "out": directory} | (options or {})
        return sweep.run(name, dry_run=True, max_gpus=0, **paths).plan

    return create_plan


def test_parent_trains_once_and_diverged_parent_skips_its_children(parent_sweep):
    directory, process = parent_sweep
    assert "6 in all" in process.stdout and "2 of them only as parents" in process.stdout
    runs = read_runs("lr_wd", directory)
    parents, children = (runs[runs.parent_only == flag].set_index("key") for flag in (True, False))
    assert sorted(parents.status) == ["diverged", "finished"] and len(read_mlflow_runs(directory)) == 6
    for child in children.itertuples():
        has_diverged = parents.status[child.init_key] == "diverged"
        assert child.status == ("failed" if has_diverged else "finished")
        assert not has_diverged or f"its parent {child.init_key} diverged" in child.error
    assert parents.weights.notna().sum() == 1 and children.weights.isna().all()
    assert children.islam_shape_units.notna().sum() == 2 and parents.islam_shape_units.isna().all()


def test_child_matches_training_both_runs_directly(parent_sweep, dataset_path, stimuli, tmp_path):
    data, worker = make_dataset(dataset_path, tmp_path), make_worker(stimuli, tmp_path)
    weights = train_run(data, worker, **PARENT_FIELDS).copy_weights()
    initial_weights = InitialWeights("parent", lambda: weights, NAMED_STATISTICS["half"])
    expected = train_run(data, worker, initial_weights, init="parent", readout="linear", lr=0.1, lr_wd=1e-4)
    (child,) = read_runs("lr_wd", parent_sweep[0]).query("status == 'finished' and lr == 0.1").itertuples()
    assert child.train_loss == expected.curve[-1][1]["train_loss"]


def test_analyses_exclude_parents_and_use_their_fields_as_axes(parent_sweep):
    heatmap = heatmap_cells(read_runs("lr_wd", parent_sweep[0]), metrics=["adaba_shape_units"])
    assert (heatmap.x, heatmap.y, heatmap.panel_fields) == ("lr", "init.lr", [])
    assert heatmap.cells.state.tolist() == ["shown", "shown", "missing", "missing"]
    assert heatmap.cells.adaba_shape_units.notna().sum() == 2
    assert len(read_results("lr_wd", parent_sweep[0]).trials) == 2


def test_parents_are_reused_unless_their_weights_are_missing(parent_sweep, plan_sweep, tmp_path):
    directory, fields = (
        parent_sweep[0],
        {"init": [PARENT_FIELDS, PARENT_FIELDS | {"lr": 1e9}], "readout": "mlp"},
    )
    plan = plan_sweep(directory, "lr_wd", **fields)
    assert count_planned_jobs(plan) == {"completed_jobs": 2, "jobs_to_train": 1, "jobs_to_skip": 1}
    assert [job.is_in_grid for job, _ in plan_sweep(directory, **fields).jobs_to_copy] == [False, False]
    other_storage_plan = plan_sweep(directory, "lr_wd", {"storage": tmp_path}, **fields)
    assert [job.recipe.readout for job in other_storage_plan.jobs_to_train] == ["none", "mlp"]


def test_rerun_trains_parents_again(parent_sweep, plan_sweep):
    rerun, parents = {"rerun": True}, [PARENT_FIELDS, PARENT_FIELDS | {"lr": 1e9}]
    for name in ("lr_wd", "another"):
        plan = plan_sweep(parent_sweep[0], name, rerun, init=parents, readout="linear")
        assert [job.is_in_grid for job in plan.jobs_to_train] == [False, False, True, True]
    shared_plan = plan_sweep(
        parent_sweep[0], "lr_wd", rerun, init=["none", PARENT_FIELDS], weight_decay=1e-4, **PARENT_FIELDS
    )
    assert [shared_plan.is_parent(job) for job in shared_plan.jobs_to_train] == [True, False]


def test_parent_added_to_the_grid_is_logged_as_a_grid_run(parent_sweep, plan_sweep):
    plan = plan_sweep(parent_sweep[0], "lr_wd", weight_decay=1e-4, **PARENT_FIELDS)
    assert [job.is_in_grid for job, _ in plan.jobs_to_copy] == [True] and not plan.jobs_to_train


def test_child_key_depends_on_parent_and_parent_key_not_on_child(plan_sweep):
    plan = plan_sweep(
        init=[PARENT_FIELDS, PARENT_FIELDS | {"steps": 21}], crop=["mild", "center"], seed=[0, 1]
    )
    assert (len({job.key for job in plan.grid_jobs}), len(plan.parent_jobs)) == (8, 4)
    assert all(job.parent.recipe.seed == job.recipe.seed for job in plan.grid_jobs)
    jobs = plan_sweep(init={"init": "parent", "init.init": PARENT_FIELDS}).jobs_to_train
    assert [job.generation for job in jobs] == [0, 1, 2]


def test_weights_file_is_identified_by_content(plan_sweep, tmp_path):
    state = build_small_cnn(5).state_dict()
    torch.save(state, tmp_path / "a.pt")
    torch.save({"model": {f"module.{name}": value for name, value in state.items()}}, tmp_path / "b..pt")
    torch.save(build_small_cnn(5).state_dict(), tmp_path / "c.pt")
    assert len(plan_sweep(init=[tmp_path / name for name in ("a.pt", "b..pt", "c.pt")]).jobs_to_train) == 2
    with pytest.raises(InputError, match="scores ImageNet's 1,000 outputs"):
        plan_sweep(init=tmp_path / "a.pt", steps=0)


def test_published_weights_require_the_same_network():
    published = Classifier(build_small_cnn(1000), 24)
    assert (
        _get_verified_state_dict(published, "timm:x", "small_cnn").keys()
        == published.model.state_dict().keys()
    )
    published.model[2] = torch.nn.Sigmoid()
    with pytest.raises(InputError, match="Set arch=timm:x"):
        _get_verified_state_dict(published, "timm:x.tag", "small_cnn")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"init.lr": 0.1}, "add init=parent"),
        ({"init": "parent", "init.lrr": 0.1}, "Did you mean init.lr"),
        ({"init": "parent", "init.arch": "small_alexnet", "resolution": 32}, "cannot start from a parent"),
        ({"init": "parent", "init.data": "other"}, "--data other=PATH"),
        ({"init": "/no/such.pt"}, "is not a file"),
        ({"init": "parent", "steps": 0}, "steps=0 scores"),
        ({"objective": "rotation", "readout": "linear"}, "set init.objective=rotation"),
        ({"labeling": "granular"}, "has none: make such data with `texbias stylize .*photos --styles DIR"),
        ({"part_size": 3}, "must be a multiple"),
        ({"split": 1}, "its only split is 0"),
        ({"options": {"measures": "probes:layer9"}}, "small_cnn: .*no layer 'layer9'"),
    ],
)
def test_invalid_recipe_raises_input_error_before_training(plan_sweep, fields, message):
    with pytest.raises(InputError, match=message):
        plan_sweep(**fields)


def test_children_and_search_trials_wait_for_parents():
    def create_task(key, init=None, is_parent=False):
        return Task(key, Recipe(), "data", key, is_parent=is_parent, init_key=init)

    tasks = [
        create_task("a", None, True),
        create_task("b", "a", True),
        create_task("c", "b"),
        create_task("d", "done earlier"),
    ]
    queue = TaskQueue(tasks, lambda: create_task("suggested"))
    assert [[task.key for task in queue.pop_tasks(1)] for _ in range(3)] == [["a"], ["d"], []]
    assert queue.release_children("a", is_finished=True) == [] and queue.pop_tasks(1) == tasks[1:2]
    assert queue.release_children("b", is_finished=False) == tasks[2:3]
    assert queue.pop_tasks(1)[0].key == "suggested"


def test_search_stops_after_its_parent_diverges(parent_sweep, plan_sweep):
    with pytest.raises(InputError, match="parent of this search diverged"):
        plan_sweep(parent_sweep[0], init=PARENT_FIELDS | {"lr": 1e9}, lr="0.01..0.1")
    plan = plan_sweep(init=PARENT_FIELDS | {"steps": 3}, lr="0.01..0.1")
    store = TrackingStore(parent_sweep[0])
    experiment_id = store.ensure_experiment("search", "", False, "[]")
    with closing(AsyncRunWriter(store, experiment_id, [], "elsewhere:", [])) as writer:
        recorder = SweepRecorder(plan, writer, SweepCallback())
        assert recorder.suggest_task().init_key == plan.parent_jobs[0].key
        result = Result("diverged", [(25, {"train_loss": 1e4})], [], [], {})
        recorder.copy_result(plan.parent_jobs[0], result)
        with pytest.raises(InputError, match="parent of this search diverged"):
            recorder.suggest_task()


@pytest.mark.parametrize("base", ["{init: parent, init.lr: 0.05}", "{init: {lr: 0.05}}"])
def test_yaml_can_specify_a_parent(tmp_path, base):
    (tmp_path / "sweep.yaml").write_text(f"base: {base}")
    assert load_sweep(str(tmp_path / "sweep.yaml"))[0].base.get_lineage()[1] == Recipe(lr=0.05)


@pytest.mark.parametrize("axis", ["epochs", "init.steps", "init.epochs"])
def test_demo_keeps_an_axis_of_training_lengths(axis):
    assert len(set(Sweep(Recipe(init="parent"), {axis: [1, 2]}).to_demo().list_recipes())) == 2


def test_demo_shrinks_a_parent_recipe():
    (recipe,) = Sweep(axes={"init": Recipe(epochs=90, data="imagenet")}).to_demo().list_recipes()
    assert recipe.get_lineage()[1] == Recipe(
        arch="small_cnn", resolution=32, batch_size=32, steps=250, data="demo"
    )
