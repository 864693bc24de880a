import math

import pytest

from tests.support import SMALL_RECIPE_FIELDS, build_sweep_command, read_mlflow_runs, run_in_process
from tests.sweep.workspace import patch_in_process_dispatch
from texbias import InputError, Range, Recipe, Sweep
from texbias.config.components import Component
from texbias.config.definitions import load_sweep
from texbias.config.options import Options
from texbias.sweep.run import prepare_plan


@pytest.fixture
def search(dataset_path, stimuli, tmp_path):
    sweep = Sweep(
        Recipe(**SMALL_RECIPE_FIELDS), {"lr": Range(1e-4, 10), "crop": ["random", "center"]}, trials=60
    )
    return prepare_plan(sweep, "search", Options(data=dataset_path, stimuli=stimuli, out=tmp_path)).search


def test_search_converges_on_a_known_pareto_front(search):
    """Bias rises with lr and center crops. Accuracy is min_accuracy at lr=0.1. Runs with lr>1 diverge."""
    recipes = {}
    while job := search.ask():
        exponent, recipes[job.key] = math.log10(job.recipe.lr), job.recipe
        metrics = {
            "val_accuracy": 0.9 - 0.2 * abs(exponent + 2),
            "shape_bias": 0.5 + exponent / 20 + (job.recipe.crop == "center") / 4,
        }
        search.tell(job, "diverged" if exponent > 0 else "finished", metrics)
    front, late_recipes = [recipes[key] for key in search.get_pareto_front()], list(recipes.values())[30:]
    assert len(recipes) == 60 and len(front) > 5
    assert all(0.005 < recipe.lr <= 0.1 for recipe in front)
    # Random search would put a tenth of its runs there.
    assert sum(recipe.crop == "center" and 0.01 <= recipe.lr <= 0.1 for recipe in late_recipes) > 0.3 * len(
        late_recipes
    )


def test_pending_trials_differ_and_only_runs_in_the_space_match(search):
    jobs = [search.ask() for _ in range(20)]
    assert len({job.key for job in jobs}) == 20
    job, params = jobs[0], {name: str(value) for name, value in jobs[0].get_params().items()}
    assert search.find_matching_job(job.key, params).recipe == job.recipe
    assert search.find_matching_job(job.replace_values(lr=20).key, params | {"lr": "20"}) is None
    assert search.find_matching_job(job.replace_values(momentum=0).key, params) is None


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({"steps": "1..9"}, "cannot be a range"),
        ({"lr": "1..0.1"}, "upwards"),
        ({"lr": ["0.1..1", 2]}, "only value"),
    ],
)
def test_invalid_range_raises_input_error(axes, message):
    with pytest.raises(InputError, match=message):
        Sweep(axes=axes)


@pytest.mark.parametrize(
    ("name", "recipe_count", "demo_recipe_count"), [("pareto", 18, 12), ("joint", 2592, 32)]
)
def test_built_in_searches_vary_five_axes(name, recipe_count, demo_recipe_count):
    sweep, _ = load_sweep(name)
    for grid, expected_count in ((sweep, recipe_count), (sweep.to_demo(), demo_recipe_count)):
        varied_fields = {name for name, values in grid.axes.items() if len(values) > 1} | set(grid.ranges)
        assert (
            varied_fields >= {"lr", "lr_wd", "crop", "arch", "labeling"}
            and len(grid.list_recipes()) == expected_count
        )


def test_search_on_ray_reuses_grid_runs_resumes_and_marks_pruned_runs(
    dataset_path, stimuli, output_directory
):
    """The augmentation has no importable module, so the workers can only get it by value."""
    augmentation = Component(lambda images, generator: images).name

    def run_sweep(lr, *options):
        fields = {"lr": lr, "augmentation": augmentation}
        command = build_sweep_command(dataset_path, stimuli, output_directory, **fields)
        return run_in_process([*command, *options]).stdout

    with pytest.MonkeyPatch.context() as patch:
        patch_in_process_dispatch(patch)
        run_sweep("1e-8,0.05")
    options = ["--name=search", "--prune", "--min-accuracy=1"]
    stdout = run_sweep("1e-9..1e-7", *options, "--trials=2")
    assert "1 to copy, 2 to train" in stdout and "No run reached the floor" in stdout
    runs = read_mlflow_runs(output_directory, "search")
    assert sorted(run.data.tags["status"] for run in runs) == ["finished", "pruned", "pruned"]
    assert len(list(output_directory.glob("runs/*/result-*"))) == 2

    assert "3 done, 3 to train" in run_sweep("1e-9..1e-7", *options, "--trials=5", "--dry-run")
    stdout = run_sweep("1e-9..1", "--name=search", "--trials=2")
    assert "3 done, 1 to copy, 0 to train" in stdout and "0.05" in stdout.partition("The best trade-offs")[2]
