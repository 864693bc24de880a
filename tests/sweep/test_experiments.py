"""The built-in sweeps. Their demos are planned here, and run by `python -m benchmarks experiments`."""

import re
from collections import defaultdict
from contextlib import suppress
from functools import cache
from itertools import product

import pytest

from benchmarks.experiments import SWEEP_NAMES
from tests.support import REPOSITORY_ROOT
from texbias import InputError, Recipe, Sweep
from texbias.config.definitions import load_sweep
from texbias.config.options import Options
from texbias.config.schema import LABELINGS
from texbias.planning.jobs import create_jobs
from texbias.planning.sources import DataResolver
from texbias.sweep.run import prepare_plan


def load_builtin_sweep(name):
    return load_sweep(str(REPOSITORY_ROOT / "sweeps" / f"{name}.py"))[0]


@pytest.fixture(scope="module")
def plan_demo(tmp_path_factory):
    directory = tmp_path_factory.mktemp("demos")
    return cache(lambda name: prepare_plan(load_builtin_sweep(name), name, Options(out=directory)))


@pytest.mark.parametrize("name", SWEEP_NAMES)
def test_demo_is_small_and_has_the_documented_run_count(plan_demo, name):
    plan, text = plan_demo(name), (REPOSITORY_ROOT / "sweeps" / f"{name}.py").read_text()
    assert all(
        job.recipe.steps <= 2000 and job.recipe.resolution <= 48 for job in plan.grid_jobs + plan.parent_jobs
    )
    assert re.search(rf"demo of {len(plan.grid_jobs)}\b", text)
    assert (REPOSITORY_ROOT / plan.grid.figure).is_file()


@pytest.mark.parametrize(("base_name", "name"), [("crop", "probes"), ("labeling", "transfer")])
def test_dependent_sweep_reuses_the_keys_of_its_base_sweep(plan_demo, base_name, name):
    plan = plan_demo(name)
    base_keys = {job.key for job in plan_demo(base_name).grid_jobs}
    assert {job.key for job in plan.parent_jobs or plan.grid_jobs} <= base_keys

    def compute_keys(recipes):
        return {recipe.resolve_steps(1000).compute_key("images") for recipe in recipes}

    ancestors = [recipe.get_lineage()[-1] for recipe in load_builtin_sweep(name).list_recipes()]
    assert compute_keys(ancestors) <= compute_keys(load_builtin_sweep(base_name).list_recipes())


@pytest.mark.parametrize(
    ("data", "parent_count"), [("demo-set1", 1), ("demo-conflict", 1), ("demo-navon", 2)]
)
def test_self_supervised_parent_depends_on_labeling_only_if_it_selects_images(plan_demo, data, parent_count):
    base = Recipe(readout="linear", init={"objective": "rotation"})
    options = Options(out=plan_demo("labeling").options.output_directory, set={"data": data})
    plan = prepare_plan(Sweep(base, {"labeling": ["shape", "texture"]}), "pretext", options)
    training_sets = {job.problem.rows.train.tobytes() for job in plan.grid_jobs}
    assert len(plan.parent_jobs) == len(training_sets) == parent_count


@pytest.mark.parametrize("data", ["demo", "demo-set1", "demo-conflict", "demo-navon"])
def test_self_supervised_recipes_share_a_key_only_if_their_inputs_are_equal(plan_demo, data):
    """A run sees `labeling` only through its subset, its `TrainingProblem` and its `StepConfig`."""
    sources = DataResolver(Options(out=plan_demo("labeling").options.output_directory))
    inputs_by_key = defaultdict(list)
    for objective, labeling in product(("rotation", "exemplar"), LABELINGS):
        fields = {"data": data, "objective": objective, "labeling": labeling, "holdout": 0.1}
        with suppress(InputError):  # a scheme that cannot be validated on this data
            (job,) = create_jobs([Recipe(arch="small_cnn", resolution=32, **fields)], sources)
            arrays = [array.tobytes() for array in (*vars(job.problem.rows).values(), job.problem.targets)]
            problem = job.problem.head, job.problem.has_two_factors, job.problem.class_count
            inputs_by_key[job.key].append((job.subset.fingerprint, job.step_config, problem, arrays))
    assert max(map(len, inputs_by_key.values())) > 1
    assert all(item == inputs[0] for inputs in inputs_by_key.values() for item in inputs)


def test_runs_on_a_missing_optional_dataset_are_excluded(stimuli, dataset_path, tmp_path):
    fields = {"arch": "small_cnn", "resolution": 16, "train_fraction": 1, "split": 0}
    options = {"stimuli": stimuli, "out": tmp_path, "set": fields}
    plan = prepare_plan(
        load_builtin_sweep("learning"), "learning", Options(data=f"cue-conflict={stimuli}", **options)
    )
    assert (len(plan.grid_jobs), plan.excluded_run_counts) == (2, {"imagenet-c": 2, "navon": 2})
    with pytest.raises(InputError, match="takes cue-conflict, imagenet-c, navon"):
        prepare_plan(load_builtin_sweep("learning"), "learning", Options(data=dataset_path, **options))


@pytest.mark.parametrize(
    ("name", "changes"), [("labeling", {"labeling": "granular"}), ("crop", {"arch": "small_bagnet"})]
)
def test_demo_stays_small_with_overridden_fields(plan_demo, name, changes):
    plan = prepare_plan(
        load_builtin_sweep(name), name, Options(out=plan_demo(name).options.output_directory, set=changes)
    )
    assert all(job.recipe.steps <= 250 and job.recipe.resolution == 32 for job in plan.grid_jobs)
