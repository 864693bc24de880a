"""Users' components, from the examples in the docs to jobs and trained runs."""

import io
import random
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.support import make_dataset, make_worker, strip_timing_metrics, write_doc_examples
from texbias import Component, InputError, Objective, Recipe, Sweep
from texbias.config.options import Options
from texbias.models.build import build_model
from texbias.sweep.run import prepare_plan
from texbias.training.loop import TrainingRun
from texbias.training.runtime.step_builder import StepBuilder
from texbias.training.step_config import StepConfig

BASE = Recipe(arch="small_cnn", resolution=16, batch_size=8, steps=6, evaluations=2, lr=0.02)


@pytest.fixture(autouse=True)
def examples(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    paths = write_doc_examples("components.md", tmp_path)
    yield
    for path in paths:
        sys.modules.pop(path.stem, None)


@pytest.fixture
def plan(dataset_path, stimuli, tmp_path):
    def create_plan(axes):
        options = Options(data=dataset_path, stimuli=stimuli, out=tmp_path / "results", local=True)
        return prepare_plan(Sweep(BASE, axes), "test", options)

    return create_plan


@pytest.fixture(scope="module")
def data_and_worker(dataset_path, stimuli, tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    return make_dataset(dataset_path, cache), make_worker(stimuli, cache)


def train(recipe, data_and_worker):
    list((run := TrainingRun(recipe, *data_and_worker)).train())
    return strip_timing_metrics(run.curve)


@pytest.mark.parametrize(
    ("field", "name", "argument", "values"),
    [
        ("arch", "mynet:build", "width", [4, 32]),
        ("arch", "timm:test_resnet", "drop_rate", [0, 0.5]),
        ("augmentation", "erase:erase_patch", "size", [4, 8]),
        ("optimiser", "optimisers:build_adamw", "beta2", [0.5, 0.999]),
        ("optimiser", "torch.optim:RMSprop", "alpha", [0.5, 0.9]),
        ("objective", "objectives:compute_focal_loss", "gamma", [1, 2]),
        ("objective", "objectives:ViewConsistency", "weight", [0.1, 1]),
        ("objective", "torch.nn:CrossEntropyLoss", "label_smoothing", [0, 0.2]),
    ],
)
def test_an_argument_is_an_axis_and_its_runs_resume_exactly(
    plan, data_and_worker, field, name, argument, values
):
    jobs = plan({field: name, f"{field}.{argument}": values}).grid_jobs
    assert {job.get_params()[f"{field}.{argument}"] for job in jobs} == set(values)
    first, second = (job.recipe for job in jobs)
    run, checkpoint = TrainingRun(first, *data_and_worker), io.BytesIO()
    for can_save in run.train():
        if can_save and run.step == 3:
            torch.save(run.create_checkpoint(), checkpoint)
    assert run.get_result().status == "finished"
    assert train(second, data_and_worker) != strip_timing_metrics(run.curve)

    resumed = TrainingRun(first, *data_and_worker)
    resumed.restore_checkpoint(torch.load(io.BytesIO(checkpoint.getvalue()), weights_only=True))
    list(resumed.train())
    assert strip_timing_metrics(resumed.curve) == strip_timing_metrics(run.curve)


def test_components_that_equal_the_built_in_ones_give_their_losses(data_and_worker):
    base = BASE.replace(weight_decay=0.1, momentum=0.5)
    components = {"augmentation": lambda images, generator: images, "optimiser": torch.optim.SGD}
    recipes = (
        base,
        base.replace(objective=lambda logits, targets: F.cross_entropy(logits, targets), **components),
    )
    expected, actual = (
        [float(point["train_loss"]) for _, point in train(r, data_and_worker)] for r in recipes
    )
    assert actual == pytest.approx(expected, rel=1e-2)


def add_global_noise(images, generator):
    return images + 0.1 * (torch.rand_like(images) + np.random.rand() + random.random())


class CountingObjective(Objective):
    def compute_loss(self, inputs, targets):
        self.call_count = getattr(self, "call_count", 0) + 1
        return F.cross_entropy(self.compute_outputs(inputs), targets) * self.call_count


@pytest.mark.parametrize("fields", [{"augmentation": add_global_noise}, {"objective": CountingObjective}])
def test_a_run_does_not_depend_on_the_previous_one(data_and_worker, fields):
    first, second = (train(BASE.replace(**fields), data_and_worker) for _ in range(2))
    assert first == second != train(BASE, data_and_worker)


def test_a_baseline_shares_an_axis_and_keeps_its_key(plan):
    jobs = plan({"augmentation": ["none", "erase:erase_patch"], "augmentation.size": [4, 8]}).grid_jobs
    assert sorted(job.get_params().get("augmentation.size", 0) for job in jobs) == [0, 4, 8]
    assert plan({}).grid_jobs[0].key in {job.key for job in jobs}


def build_with_options(output_count, width=4, drop_rate=0.0, limit=None):
    return build_model("small_cnn", output_count, 16)


@pytest.mark.parametrize(
    ("name", "values", "expected_count"),
    [("arch.drop_rate", [0.1, 0.2], 4), ("arch.width", [1, 2], 3), ("arch.limit", [None], 2)],
)
def test_a_library_architecture_gets_only_its_own_arguments(plan, name, values, expected_count):
    keys = {
        job.key for job in plan({"arch": ["timm:test_resnet", build_with_options], name: values}).grid_jobs
    }
    assert len(keys) == expected_count
    assert (plan({"arch": build_with_options}).grid_jobs[0].key in keys) == (None in values)


def test_a_default_argument_is_logged_and_is_not_in_the_key(plan):
    (job,), (explicit,) = (
        plan({"arch": "mynet:build", **extra}).grid_jobs for extra in ({}, {"arch.width": 32})
    )
    assert job.get_params()["arch.width"] == 32
    released_key = BASE.replace(arch="mynet:build").compute_key(job.subset.fingerprint, job.arch_fingerprint)
    assert job.key == explicit.key == released_key


def test_an_edit_changes_the_keys_of_that_component_only(plan, tmp_path):
    axes = {"objective": ["objectives:compute_focal_loss", "objectives:ViewConsistency"]}
    before = {job.recipe.objective: job.key for job in plan(axes).grid_jobs}
    path = tmp_path / "objectives.py"
    path.write_text(path.read_text().replace("mse_loss", "l1_loss"))
    assert [job.recipe.objective for job in plan(axes).grid_jobs if job.key not in before.values()] == axes[
        "objective"
    ][1:]


def test_a_search_varies_arguments_with_their_types(plan):
    axes = {"arch": "mynet:build", "arch.width": "2..20", "objective": "objectives:compute_focal_loss"}
    search = plan(axes | {"objective.gamma": "1..3"}).search
    jobs = [search.ask() for _ in range(4)]
    widths, gammas = ([job.get_params()[name] for job in jobs] for name in ("arch.width", "objective.gamma"))
    assert all(type(width) is int for width in widths) and all(1 < gamma < 3 for gamma in gammas)
    assert [job.step_config.build_network(2)[0].out_channels for job in jobs] == widths
    logged = {name: str(value) for name, value in jobs[0].get_params().items()}
    assert search.find_matching_job(jobs[0].key, logged).key == jobs[0].key


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({"augmentation": "absent:f"}, "Cannot import absent:f: ModuleNotFoundError"),
        ({"objective": "erase:absent"}, "Cannot import erase:absent: AttributeError"),
        ({"objective": "math:pi"}, "math:pi must be a function or a class"),
        ({"optimiser": "adagrad"}, "one of sgd, nesterov, adam, .*, or your own as module:name"),
        ({"arch": "mynet:build", "arch.widht": 2}, r"mynet:build has no argument arch.widht.*arch\.width"),
        ({"augmentation.size": 2}, "augmentation=none has no argument augmentation.size"),
        ({"arch.size": 2}, r"small_cnn\(size=2\) .*unexpected keyword argument 'size'"),
        ({"arch": lambda: 0}, r"architecture __main__:lambda_\w+ must accept the call \(output_count\)"),
        ({"arch": lambda output_count: 0}, "must return a torch.nn.Module"),
        ({"arch": lambda output_count: torch.nn.Flatten()}, r"must return one tensor of logits"),
        ({"augmentation": lambda images: images}, r"must accept the call \(images, generator\)"),
        ({"augmentation": lambda images, _: images[:, 0]}, r"\(4, 3, 16, 16\), and returned .*\(4, 16, 16\)"),
        ({"augmentation": lambda images, _: images.byte()}, "must return a float tensor .* returned uint8"),
        ({"augmentation": lambda images, _: images / 0}, "must return pixels in 0..1, not inf"),
        ({"augmentation": lambda images, _: images * 255}, "must return pixels in 0..1, not 255"),
        (
            {"init": {"objective": "objectives:ViewConsistency"}, "objective.weight": 1},
            "objective=supervised has no argument objective.weight. Did you mean init.objective.weight",
        ),
        (
            {"objective": "objectives:ViewConsistency", "init": {"objective.weight": 1}},
            "init.objective=supervised has no argument init.objective.weight",
        ),
        (
            {"augmentation": Component("erase:erase_patch", size=99)},
            r"erase_patch\(size=99\).* failed: Runtime",
        ),
        (
            {"objective": lambda logits, _: logits},
            r"must return its loss as a tensor of shape \(\), and returned",
        ),
        (
            {"objective": lambda logits, _: logits.sum().detach()},
            "objective=__main__:lambda.* failed: Runtime",
        ),
        ({"objective": Objective}, "does not define compute_loss"),
        ({"objective": "fractions:Fraction"}, "must subclass texbias.Objective, or be a loss function"),
        (
            {"optimiser": lambda groups, lr: groups},
            "must return a torch.optim.Optimizer, and returned a list",
        ),
        ({"optimiser": "optimisers:build_adamw", "momentum": 0.5}, "momentum=0.5 has no effect"),
        ({"objective": "rotation", "readout": "linear"}, "A readout is supervised"),
        ({"objective": "exemplar", "keep": "best"}, "objective=exemplar has no accuracy"),
        ({"objective": "exemplar", "part_size": 1}, "from 2 to 8,191 images"),
    ],
)
def test_a_faulty_component_is_refused_by_the_plan(plan, axes, message):
    with pytest.raises(InputError, match=message):
        plan(axes)


def compute_random_loss(logits, targets):
    return F.cross_entropy(logits, targets) * random.random()


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"objective": "rotation"}, True),
        ({"objective": "objectives:compute_focal_loss"}, True),
        ({"objective": Component(compute_random_loss).name}, False),
        ({"objective": "objectives:ViewConsistency"}, False),
        ({"optimiser": "torch.optim:SGD"}, False),
    ],
)
def test_only_a_stateless_step_may_be_captured(fields, expected):
    builder = StepBuilder(
        StepConfig("small_cnn", 3, 16, 4, 4, **fields), torch.device("cpu"), torch.float32, False
    )
    assert builder.build_parts()[1].is_capturable == expected
