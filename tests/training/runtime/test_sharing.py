"""Runs that share a worker, its batches or its background threads must equal the same runs alone."""

import dataclasses
import threading
from collections import deque
from concurrent.futures import Future
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch
from torch import nn

from tests.support import SMALL_RECIPE_FIELDS, make_dataset, make_worker, strip_timing_metrics
from texbias import Recipe
from texbias.data.loading.stream import PackStream
from texbias.models.memory_format import guard_strided_convolutions
from texbias.training.loop import TrainingRun
from texbias.training.runtime import initialisation, loader_pool
from texbias.training.runtime.backend import Backend
from texbias.training.runtime.batch_feeds import BATCH_INDEPENDENT_FIELDS, BatchFeeds, get_batch_fields
from texbias.training.runtime.slots import ExecutionSlot, interleave_tasks
from texbias.training.runtime.step_builder import StepBuilder
from texbias.training.step_config import StepConfig
from texbias.training.transforms.pipeline import BatchTransform

RECIPE = Recipe(**SMALL_RECIPE_FIELDS).replace(arch=f"{__name__}:InPlaceNetwork", resolution=8, steps=6)


class InPlaceNetwork(nn.Sequential):
    """It draws dropout masks, and overwrites its inputs."""

    def __init__(self, output_count):
        super().__init__(nn.Flatten(), nn.Dropout(), nn.Linear(192, output_count))

    def forward(self, x):
        return super().forward(x.mul_(0.5) if self.training else x)


@pytest.fixture
def data(dataset_path, tmp_path):
    return make_dataset(dataset_path, tmp_path)


@pytest.fixture
def train_runs(stimuli, tmp_path, monkeypatch):
    build_slots = Backend.build_slots

    def train_runs(recipes, data, slot_count):
        monkeypatch.setattr(
            Backend, "build_slots", lambda *a: [build_slots(*a)[0] for _ in range(slot_count)]
        )
        worker, outcomes = make_worker(stimuli, tmp_path), {}

        def run_task(recipe, slot):
            yield from (run := TrainingRun(recipe, data, worker, slot)).train()
            weights = {name: tensor.tolist() for name, tensor in run.copy_weights().items()}
            outcomes[recipe] = strip_timing_metrics(run.curve), repr(weights)

        list(interleave_tasks([partial(run_task, r) for r in recipes], worker.get_slots(recipes[0], data)))
        assert len(outcomes) == len(recipes) and not worker.batch_feeds._feeds
        return outcomes

    return train_runs


@pytest.fixture
def transformed_steps(monkeypatch):
    steps, apply = [], BatchTransform.apply
    monkeypatch.setattr(BatchTransform, "apply", lambda *a: steps.append(a[2]) or apply(*a))
    return steps


def test_runs_with_one_seed_compute_each_batch_once(data, train_runs, transformed_steps):
    recipes = [RECIPE.replace(lr=lr, colour=0.5, mixup=1) for lr in (0.01, 0.02, 0.03)]
    outcomes = train_runs(recipes, data, slot_count=3)
    assert transformed_steps == list(range(6))
    assert outcomes == train_runs(recipes, data, slot_count=1)


def test_runs_that_differ_diverge_or_fall_behind_equal_runs_alone(data, train_runs):
    changes = [
        {"lr": 1e20, "evaluations": 3},  # it starts the feed, and leaves it early
        {},
        {"evaluations": 6},
        {"seed": 1},
        {"flip": False},
        {"normalise": "half"},
        {"steps": 5},
        {"lr": 0.01},
    ]
    recipes = [RECIPE.replace(**fields) for fields in changes]
    outcomes = train_runs(recipes, data, slot_count=7)
    assert outcomes[recipes[0]][0][-1][0] < RECIPE.steps
    assert outcomes == train_runs(recipes, data, slot_count=1)


@pytest.mark.cluster
@pytest.mark.parametrize("is_raw", [False, True])
def test_streamed_runs_equal_runs_alone(dataset_path, tmp_path, train_runs, monkeypatch, is_raw):
    pytest.importorskip("ffcv")
    from texbias.data.loading.pack_writer import pack_dataset

    monkeypatch.setattr("texbias.training.runtime.eval_crops._MAX_CACHED_BYTES", 0)
    monkeypatch.setattr("texbias.training.runtime.eval_crops.get_eval_batch_size", lambda *_: 5)
    pack_dataset(dataset_path, tmp_path / "pack", compressed=not is_raw)
    data = make_dataset(tmp_path / "pack", tmp_path, stream=True)
    assert data.images["train"].is_compressed != is_raw
    recipes = [RECIPE, RECIPE.replace(seed=1), RECIPE.replace(lr=0.01)]
    assert train_runs(recipes, data, slot_count=3) == train_runs(recipes, data, slot_count=1)


@pytest.mark.parametrize(
    ("is_compressed", "memory_bytes", "expected"), [(True, 16e9, 2), (False, 16e9, 1), (False, 1e12, 8)]
)
def test_host_memory_limits_streamed_slots(monkeypatch, is_compressed, memory_bytes, expected):
    monkeypatch.setattr(loader_pool, "get_memory_bytes", lambda: memory_bytes)
    stream = PackStream(None, None, np.array([[375, 500], [500, 500]]), None, is_compressed)
    assert loader_pool.get_max_slot_count(stream, batch_size=256) == expected


def test_feeds_give_each_reader_its_own_sequence_in_any_order():
    def start_batches(key, first_step):
        return ((torch.tensor(key), torch.tensor(step)) for step in range(first_step, 20))

    random, feeds = np.random.default_rng(0), BatchFeeds()
    starts = [(index % 2, int(random.integers(4))) for index in range(8)]
    readers = [feeds.iterate_batches(k, range(s, 20), partial(start_batches, k)) for k, s in starts]
    received = [[] for _ in readers]
    for index in random.integers(len(readers), size=400):
        for inputs, targets in islice(readers[index], 1):
            received[index].append((int(inputs), int(targets)))
            inputs += 7
    assert received == [[(key, step) for step in range(first_step, 20)] for key, first_step in starts]
    assert not feeds._feeds


def test_only_listed_fields_are_left_out_of_the_batch_key(data, stimuli, tmp_path):
    for field in dataclasses.fields(Recipe):
        vars(changed := RECIPE.replace())[field.name] = "another value"
        assert (get_batch_fields(changed) == get_batch_fields(RECIPE)) == (
            field.name in BATCH_INDEPENDENT_FIELDS
        )

    read_names = set()

    class RecordingRecipe(Recipe):
        def __getattribute__(self, name):
            read_names.add(name)
            return super().__getattribute__(name)

    probabilities = dict.fromkeys(("colour", "sobel", "rotate", "cutout", "erasing", "mixup"), 0.5)
    recipe = RECIPE.replace(augment="randaugment", blur_schedule="dvd", **probabilities)
    run = TrainingRun(recipe, data, make_worker(stimuli, tmp_path))
    run.recipe = object.__new__(RecordingRecipe)
    vars(run.recipe).update(vars(recipe))
    assert len(list(run._iterate_batches())) == recipe.steps
    read_names -= {"grad_clip", "layer_decay"}  # by `StepConfig`, of which the batches use only the head
    assert "sobel_scale" in read_names and not read_names.intersection(BATCH_INDEPENDENT_FIELDS)


def test_waiting_task_releases_its_slot_and_appended_task_starts():
    future, slot = Future(), ExecutionSlot(None, None, None)

    def wait_for_future(_):
        yield future
        yield "resumed"

    def resolve_future(_):
        yield "started"
        future.set_result(None)

    tasks = deque([wait_for_future, lambda _: iter(["append"])])
    items = interleave_tasks(tasks, [slot])
    assert next(items) == "append"
    tasks.append(resolve_future)
    assert list(items) == ["started", "resumed"]


@pytest.mark.parametrize(
    "arch", ["small_alexnet", "small_attention", pytest.param("timm:test_vit", marks=pytest.mark.cluster)]
)
def test_prefetched_state_equals_state_built_in_place(monkeypatch, arch):
    monkeypatch.setattr(initialisation, "_MIN_PREFETCHED_PARAMETER_COUNT", 0)
    builder = StepBuilder(StepConfig(arch, 3, 64, 2, 2), torch.device("cpu"), torch.float32, plain=True)
    arguments = builder.build_slot([]).objective, Recipe(seed=5), None
    expected_modules, expected_state = initialisation.Initialiser().get_state(*arguments)

    torch.manual_seed(9)
    initialiser, global_state = initialisation.Initialiser(), torch.get_rng_state()
    initialiser.prefetch_state(*arguments)
    modules, state = initialiser.get_state(*arguments)
    assert torch.equal(torch.get_rng_state(), global_state) and torch.equal(state, expected_state)
    torch.testing.assert_close(modules.state_dict(), expected_modules.state_dict(), atol=0, rtol=0)


def test_failed_prefetch_is_built_again_in_place(monkeypatch):
    monkeypatch.setattr(initialisation, "_MIN_PREFETCHED_PARAMETER_COUNT", 0)
    builder = StepBuilder(
        StepConfig("small_cnn", 3, 24, 2, 2), torch.device("cpu"), torch.float32, plain=True
    )
    objective, threads = builder.build_slot([]).objective, []

    def load_weights():
        threads.append(threading.current_thread())
        torch.native_dropout(torch.ones(4), 0.5, True)  # a random operator that takes no generator
        return objective.model.state_dict()

    arguments = objective, Recipe(), initialisation.InitialWeights("key", load_weights, None)
    (initialiser := initialisation.Initialiser()).prefetch_state(*arguments)
    assert torch.equal(initialiser.get_state(*arguments)[0]["model"][0].weight, objective.model[0].weight)
    assert [thread is threading.main_thread() for thread in threads] == [False, True]


@pytest.mark.parametrize(("kernel", "stride", "side", "groups"), [(3, 2, 1, 1), (7, 4, 3, 1), (5, 2, 1, 32)])
def test_convolution_with_input_narrower_than_stride_has_correct_gradient(kernel, stride, side, groups):
    convolution = nn.Conv2d(32, 32, kernel, stride, kernel // 2, groups=groups)
    inputs = torch.randn(8, 32, side, side).contiguous(memory_format=torch.channels_last)
    (expected,) = torch.autograd.grad(convolution(inputs).sum(), convolution.weight)
    guard_strided_convolutions(convolution)
    with torch.autocast("cpu", torch.bfloat16):
        outputs = convolution(inputs)
    assert outputs.dtype == torch.bfloat16
    torch.testing.assert_close(torch.autograd.grad(outputs.sum(), convolution.weight)[0], expected)


def test_kernel_positions_that_read_only_padding_get_no_update():
    builder = StepBuilder(
        StepConfig("small_cnn", 3, 8, 8, 8), torch.device("cpu"), torch.bfloat16, plain=False
    )
    objective = builder.build_slot([]).objective
    objective.reset(objective.module_dict, Recipe(weight_decay=0))
    objective.set_learning_rate(0.1)
    initial_weight = (weight := objective.model[12].weight).detach().clone()  # stride 2, on a 1 × 1 map
    for _ in range(3):
        objective.step(*builder.example_batch)
    assert (weight != initial_weight).any(dim=(0, 1)).nonzero().tolist() == [[1, 1]]
