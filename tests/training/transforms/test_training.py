"""The augmentation fields in whole batches and training runs."""

import numpy as np
import pytest
import torch

from tests.support import SMALL_RECIPE_FIELDS, strip_timing_metrics, train_run
from texbias import Recipe
from texbias.data.loading.augment import Normaliser, iterate_batch_indices, resample_crops
from texbias.data.loading.store import PackedImages
from texbias.training.batches import iterate_batches
from texbias.training.kernels.transfer import copy_to_device
from texbias.training.loop import TrainingRun
from texbias.training.objectives import Objective
from texbias.training.runtime.backend import Backend
from texbias.training.runtime.graph import _forbid_synchronisation
from texbias.training.transforms.pipeline import BatchTransform

IMAGE_FIELDS = [
    {"augment": "randaugment"},
    {"augment": "trivialaugment"},
    {"augment": "augmix"},
    {"rotate": 0.9},
    {"sobel": 0.9},
    {"grey": 0.9},
    {"cutout": 0.9},
    {"erasing": 0.9, "erasing_fill": "noise"},
    {"mixup": 8},
    {"cutmix": 8},
    {"repeats": 2},
    {"blur_schedule": "9:4"},
    {"colour_schedule": "0:1"},
    {"contrast_schedule": "0.2:1"},
    {"contrast_schedule": "dvd"},
]
ALL_FIELDS = {name: value for fields in IMAGE_FIELDS for name, value in fields.items()}


def list_batches(data, worker, first_step=0, **fields):
    recipe = Recipe(**SMALL_RECIPE_FIELDS | {"steps": 3} | fields)
    problem, loader = worker.get_problem(recipe, data), worker.get_train_loader(data)
    normalise = Normaliser(worker.backend.device)
    return list(iterate_batches(recipe, Objective(), problem, loader, worker.backend, normalise, first_step))


@pytest.mark.parametrize("fields", [*IMAGE_FIELDS, ALL_FIELDS], ids=str)
def test_field_changes_inputs_as_function_of_seed_and_step(data, worker, fields):
    batches, (plain_inputs, _) = list_batches(data, worker, **fields), list_batches(data, worker)[0]
    inputs = batches[0][0]
    assert (inputs.shape, inputs.stride()) == (plain_inputs.shape, plain_inputs.stride())
    assert (inputs.float() - plain_inputs.float()).abs().max() > 0.1
    torch.testing.assert_close(list_batches(data, worker, 1, **fields), batches[1:], atol=0, rtol=0)


@pytest.mark.parametrize("field", ["mixup", "cutmix"])
def test_soft_targets_have_the_weights_of_the_mixed_images(data, worker, field):
    mixed_batches = list_batches(data, worker, label_smoothing=0.1, **{field: 8})
    for (mixed, targets), (plain, labels) in zip(mixed_batches, list_batches(data, worker), strict=True):
        differences = (plain.flip(0) - plain).float()
        weight = ((mixed - plain).float() / differences)[differences.abs() > 0.5].mean()
        one_hot = torch.nn.functional.one_hot(labels, 3).float()
        expected = 0.9 * one_hot.lerp(one_hot.flip(0), weight) + 0.1 / 3
        torch.testing.assert_close(targets, expected, atol=0.06, rtol=0)


def test_repeats_keep_the_epoch_length_and_the_order():
    plain, repeated = (
        np.concatenate(list(iterate_batch_indices(0, 20, 8, 5, repeats=repeats))).reshape(2, 20)
        for repeats in (1, 3)
    )
    assert repeated.tolist() == plain.repeat(3, axis=1)[:, :20].tolist()


@pytest.mark.parametrize("loss", ["ce", "bce"])
def test_soft_targets_train_in_parts(data, worker, loss):
    fields = {"mixup": 0.2, "cutmix": 1, "label_smoothing": 0.1, "part_size": 4, "evaluations": 1}
    assert train_run(data, worker, loss=loss, **fields).curve[-1][1]["val_accuracy"] > 0.9


def test_resumed_curriculum_is_bitwise_equal_to_uninterrupted_run(data, worker, tmp_path):
    recipe = Recipe(preset="dvd", **SMALL_RECIPE_FIELDS | ALL_FIELDS | {"steps": 30, "lr": 1e-3})
    uninterrupted = TrainingRun(recipe, data, worker)
    for can_checkpoint in uninterrupted.train():
        if can_checkpoint and uninterrupted.step == 25:
            torch.save(uninterrupted.create_checkpoint(), tmp_path / "checkpoint.pt")
    weights, resumed = uninterrupted.copy_weights(), TrainingRun(recipe, data, worker)
    resumed.restore_checkpoint(torch.load(tmp_path / "checkpoint.pt", weights_only=True))
    list(resumed.train())
    assert strip_timing_metrics(resumed.curve) == strip_timing_metrics(uninterrupted.curve)
    torch.testing.assert_close(resumed.copy_weights(), weights, atol=0, rtol=0)


def bind_transform(device, step, **fields):
    """Return a function that applies every augmentation to a batch. The crops are made on the CPU."""
    recipe = Recipe(resolution=16, steps=9, colour=0.5, blur=0.5, noise=0.5, **ALL_FIELDS | fields)
    backend = Backend(device, plain=True)
    backend.prepare_inputs = lambda images, crops, resolution, normalise, *_: normalise(
        copy_to_device(resample_crops(images, crops, resolution).numpy(), device)
    )
    transform = BatchTransform(recipe, Objective(), backend, Normaliser(device))
    images = PackedImages.from_arrays(
        np.random.default_rng(0).integers(256, size=(64, 20, 20, 3), dtype="u1")
    )
    return lambda: transform.apply(images, step)[0]


@pytest.mark.parametrize(("step", "policy"), list(enumerate(["randaugment", "trivialaugment", "augmix"])))
def test_no_augmentation_reads_values_from_the_device(step, policy, monkeypatch):
    """Meta tensors have no values, so `item`, `nonzero` and copies to the host raise."""
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    inputs = bind_transform(torch.device("meta"), step, augment=policy)()
    assert (inputs.is_meta, inputs.shape) == (True, (64, 3, 16, 16))


@pytest.mark.gpu
@pytest.mark.parametrize(("step", "policy"), list(enumerate(["randaugment", "trivialaugment", "augmix"])))
def test_gpu_batch_matches_cpu_batch_without_synchronising(step, policy):
    compute_inputs = bind_transform(torch.device("cuda"), step, augment=policy)
    compute_inputs()  # copies the table of noise
    with _forbid_synchronisation():
        inputs = compute_inputs()
    expected = bind_transform(torch.device("cpu"), step, augment=policy)()
    assert (inputs.cpu() - expected).abs().mean() < 0.01
