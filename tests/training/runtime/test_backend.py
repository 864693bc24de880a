import math
from functools import partial

import numpy as np
import pytest
import torch

from tests.support import DEVICE, SMALL_RECIPE_FIELDS, make_dataset, make_worker, train_run
from texbias.config.recipe import Recipe
from texbias.config.schema import CROP_MODES
from texbias.data.loading import augment
from texbias.data.loading.store import PackedImages
from texbias.training.kernels.selection import MismatchError
from texbias.training.loop import TrainingRun
from texbias.training.runtime.slots import allocate_slots, interleave_tasks
from texbias.training.runtime.step_parts import Candidate
from texbias.training.step_config import StepConfig


@pytest.fixture
def crop():
    pytest.importorskip("triton")
    from texbias.training.kernels import crop

    return crop


@pytest.mark.parametrize("crop_mode", CROP_MODES)
def test_crop_kernel_matches_torch(crop, crop_mode):
    random = np.random.default_rng(1)
    sizes = [(1, 1), (5, 61), (20, 20), (23, 23), (97, 130)]
    images = PackedImages.from_arrays(random.integers(256, size=(*size, 3), dtype=np.uint8) for size in sizes)
    crops = augment.sample_training_crops(images.sizes, crop_mode, 20, True, 0, 0)
    identity = torch.tensor([[1.0] * 3, [0.0] * 3], device=DEVICE)
    actual = crop.resample_crops(images.to(DEVICE), crops, 20, identity, torch.float32).cpu()
    boxes, box_crops = augment.extract_crop_boxes(images, crops)
    from_host = crop.resample_crops(PackedImages.from_arrays(boxes), box_crops, 20, identity, torch.float32)
    assert torch.equal(from_host.cpu(), actual)
    errors = actual - augment.resample_crops(images, crops, 20).float()
    assert errors.abs().max() <= 1 and errors.mean().abs() < 0.1


def test_crop_verification_detects_mismatch(crop, monkeypatch):
    crop.verify_numerics(DEVICE)
    resample_crops = crop.resample_crops
    monkeypatch.setattr(crop, "resample_crops", lambda *arguments: resample_crops(*arguments).flip(2))
    with pytest.raises(MismatchError):
        crop.verify_numerics(DEVICE)


@pytest.mark.gpu
def test_reused_graph_matches_eager_steps_across_hyperparameters(dataset_path, stimuli, tmp_path):
    data = make_dataset(dataset_path, tmp_path)
    graphed, eager = (make_worker(stimuli, tmp_path, device="cuda", plain=plain) for plain in (False, True))
    graphed.backend.precision = torch.float32
    for fields in ({"lr": 0.01, "lr_wd": 0.02}, {"lr": 0.003, "lr_wd": 0, "momentum": 0.5, "seed": 1}):
        actual, expected = (
            train_run(data, worker, steps=5, **fields).copy_weights() for worker in (graphed, eager)
        )
        torch.testing.assert_close(actual, expected, atol=1e-2, rtol=1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "fields",
    [
        {"optimiser": "adam", "lr": 1e-4},
        {"optimiser": "nesterov", "part_size": 4, "ema": 0.5, "colour": 1, "blur": 0.5, "noise": 0.5},
        {"readout": "linear"},
        {"objective": "rotation", "arch": "resnet18", "resolution": 64},
        {"objective": "exemplar"},
        {"objective": "bigbigan", "optimiser": "adam", "lr": 1e-4},
    ],
)
def test_each_step_variant_is_captured(dataset_path, stimuli, tmp_path, fields):
    data = make_dataset(dataset_path, tmp_path)
    graphed, eager = (make_worker(stimuli, tmp_path, device="cuda", plain=plain) for plain in (False, True))
    graphed.backend.precision = torch.float32
    actual, expected = (
        train_run(data, worker, **{"steps": 4, "lr": 1e-3} | fields) for worker in (graphed, eager)
    )
    assert "graph" in actual.get_result().environment["kernels"]
    assert "Error" not in actual.get_result().environment.get("kernels_dropped", "")
    assert actual.curve[-1][1]["train_loss"] == pytest.approx(expected.curve[-1][1]["train_loss"], rel=0.05)


# Not SqueezeNet: its logits pass through a ReLU, and on these images it misses a class in plain torch too.
@pytest.mark.gpu
@pytest.mark.parametrize("arch", ["small_cnn", "resnet18", "resnet50", "small_alexnet"])
def test_fast_path_learns(dataset_path, stimuli, tmp_path, monkeypatch, arch):
    monkeypatch.setattr("texbias.training.kernels.widen._MIN_OUTPUT_COUNT", 0)
    monkeypatch.setattr("texbias.training.kernels.selection._TIMING_TOLERANCE", math.inf)
    data, worker = make_dataset(dataset_path, tmp_path), make_worker(stimuli, tmp_path, device="cuda")
    run = train_run(data, worker, arch=arch, resolution=64, lr=0.003, steps=200)
    assert "Error" not in run.get_result().environment["kernels_dropped"]
    assert run.curve[-1][1]["val_accuracy"] > 0.9


@pytest.mark.gpu
def test_compile_matches_plain_torch_with_dropout(dataset_path, stimuli, tmp_path, monkeypatch):
    monkeypatch.setattr("texbias.training.kernels.selection._TIMING_TOLERANCE", math.inf)
    data, worker = make_dataset(dataset_path, tmp_path), make_worker(stimuli, tmp_path, device="cuda")
    recipe = Recipe(**SMALL_RECIPE_FIELDS | {"arch": "small_alexnet", "resolution": 64})
    assert {"graph", "compile"} <= set(worker.get_slots(recipe, data, 10**9)[0].tags["kernels"].split())


@pytest.mark.gpu
def test_dropout_masks_are_independent_of_other_slots(dataset_path, stimuli, tmp_path):
    data, worker = make_dataset(dataset_path, tmp_path), make_worker(stimuli, tmp_path, device="cuda")
    recipe = Recipe(**SMALL_RECIPE_FIELDS | {"arch": "tests.training.networks:WithDropout", "steps": 30})
    step_config = worker.get_slots(recipe, data)[0].objective.step_config
    slots = [worker.backend.build_slots(step_config, planned_steps=30)[0] for _ in range(2)]
    assert all(slot.stream for slot in slots)
    runs = [TrainingRun(recipe, data, worker, slot) for slot in slots]
    torch.cuda.synchronize()
    list(interleave_tasks([lambda _, run=run: run.train() for run in runs], slots))
    expected = train_run(data, worker, arch=recipe.arch, steps=30).copy_weights()
    for run in runs:
        torch.testing.assert_close(run.copy_weights(), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.gpu
def test_training_continues_after_failed_capture(dataset_path, stimuli, tmp_path):
    from texbias.training.runtime.candidates import CANDIDATES

    def add_synchronisation(parts):
        parts.forward = lambda x: parts.model(x) * (1 + 0 * x.sum().item())

    candidates = [CANDIDATES[0], Candidate("synchronising", add_synchronisation)]
    worker = make_worker(stimuli, tmp_path, device="cuda", candidates=candidates)
    data = make_dataset(dataset_path, tmp_path)
    result = train_run(data, worker, arch="tests.training.networks:WithDropout").get_result()
    assert result.environment["kernels"] == "crop graph" and result.status == "finished"
    assert "Error" in result.environment["kernels_dropped"]


def test_concurrent_runs_equal_sequential_runs(dataset_path, stimuli, tmp_path):
    data, worker = make_dataset(dataset_path, tmp_path), make_worker(stimuli, tmp_path, device=DEVICE.type)
    recipes = [
        Recipe(**SMALL_RECIPE_FIELDS | {"lr": 0.01, "steps": 3 + seed, "seed": seed}) for seed in range(3)
    ]
    step_config = StepConfig("small_cnn", 3, 24, 8, 8)
    slots = [worker.backend.build_slots(step_config, planned_steps=5)[0] for _ in range(2)]
    weights = {}

    def run_task(recipe, slot):
        run = TrainingRun(recipe, data, worker, slot)
        yield from (recipe.seed for _ in run.train())
        weights[recipe] = run.copy_weights()

    order = list(interleave_tasks([partial(run_task, recipe) for recipe in recipes], slots))
    assert order[:4] == [0, 1, 0, 1] and order[-1] == 2
    tolerance = 0 if DEVICE.type == "cpu" else 1e-2
    for recipe in recipes:
        expected = train_run(data, worker, lr=0.01, steps=recipe.steps, seed=recipe.seed).copy_weights()
        torch.testing.assert_close(weights[recipe], expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(
    ("throughputs", "max_additional_count", "expected_count"),
    [([1, 1.5, 1.8, 1.85], 9, 3), ([1, 1.01], 9, 1), ([1, 2, 3], 1, 2)],
)
def test_slots_are_added_while_memory_and_speedup_allow(throughputs, max_additional_count, expected_count):
    has_free_memory = iter([True] * max_additional_count + [False]).__next__
    assert (
        len(allocate_slots(0, int, has_free_memory, lambda slots: throughputs[len(slots) - 1]))
        == expected_count
    )
