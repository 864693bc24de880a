import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from torchvision.transforms.v2 import functional as tv

from tests.support import (
    SMALL_RECIPE_FIELDS,
    make_dataset,
    make_worker,
    strip_timing_metrics,
    train_run,
    write_synset_dataset,
)
from texbias import InputError, Recipe
from texbias.data.loading import augment
from texbias.data.sources.synsets import SUPERCLASS_BY_SYNSET
from texbias.models.build import build_model
from texbias.training.labeling import build_head
from texbias.training.loop import CheckpointMismatchError, TrainingRun, get_evaluation_steps
from texbias.training.optimiser import compute_learning_rate


def train_with_plain_pytorch(recipe, data):
    """Train `recipe` with torchvision's transforms, and torch's optimiser and schedulers."""
    torch.manual_seed(recipe.seed)
    model = build_model(recipe.arch, 3, recipe.resolution)
    norms = {p for m in model.modules() if isinstance(m, torch.nn.BatchNorm2d) for p in m.parameters()}
    groups = [
        {
            "params": [p for p in model.parameters() if p not in norms],
            "weight_decay": recipe.lr_wd / recipe.lr,
        },
        {"params": list(norms)},
    ]
    optimiser = torch.optim.SGD(groups, recipe.lr, momentum=0.9)
    schedulers, warmup_steps = torch.optim.lr_scheduler, 2
    parts = [
        schedulers.LinearLR(optimiser, 1 / warmup_steps, 1, warmup_steps - 1),
        schedulers.CosineAnnealingLR(optimiser, recipe.steps - warmup_steps),
    ]
    schedule = schedulers.SequentialLR(optimiser, parts, [warmup_steps])
    images = list(data.images["train"].open(torch.device("cpu")))
    labels = torch.tensor(
        [["airplane", "cat", "dog"].index(SUPERCLASS_BY_SYNSET[name]) for name in data.classes["train"]]
    )
    losses, size = [], [recipe.resolution] * 2
    batches = augment.iterate_batch_indices(recipe.seed, len(images), recipe.batch_size, recipe.steps)
    for step, rows in enumerate(batches):
        crops = augment.sample_training_crops(
            data.images["train"].sizes[rows], "random", size[0], True, recipe.seed, step
        )
        batch = []
        for row, crop in zip(rows, crops.tolist(), strict=True):
            image = tv.resized_crop(images[row].permute(2, 0, 1), *crop[:4], size, antialias=True)
            batch.append(tv.hflip(image) if crop[8] else image)
        inputs = tv.normalize(torch.stack(batch) / 255, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
        loss = F.cross_entropy(model(inputs), labels[rows])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        losses.append(loss.item())
    return model, np.mean(losses)


@pytest.mark.parametrize(("arch", "lr", "tolerance"), [("small_cnn", 0.01, 1e-4), ("resnet18", 1e-5, 1e-3)])
def test_steps_match_plain_pytorch_loop(data, stimuli, tmp_path, monkeypatch, arch, lr, tolerance):
    # Under some sample orders a ReLU's input is within rounding of 0, and the two loops then drift apart.
    monkeypatch.setattr(torch.nn.ReLU, "forward", lambda _, x: F.silu(x))
    fields = {"arch": arch, "lr": lr, "lr_wd": 0.01, "steps": 5, "warmup": 0.4, "resolution": 48, "seed": 4}
    worker = make_worker(stimuli, tmp_path)
    worker.backend.precision = torch.float32
    run = train_run(data, worker, **fields)
    model, loss = train_with_plain_pytorch(Recipe(**SMALL_RECIPE_FIELDS | fields), data)
    assert run.curve[-1][1]["train_loss"] == pytest.approx(loss, rel=tolerance)
    torch.testing.assert_close(run.copy_weights(), model.state_dict(), atol=tolerance, rtol=tolerance)


def test_bf16_loss_is_close_to_float32(data, stimuli, tmp_path):
    losses = []
    for precision in (torch.float32, torch.bfloat16):
        worker = make_worker(stimuli, tmp_path)
        worker.backend.precision = precision
        losses.append(train_run(data, worker, steps=4, lr=0.01).curve[-1][1]["train_loss"])
    assert losses[1] != losses[0] and losses[1] == pytest.approx(losses[0], rel=0.05)


def test_run_is_independent_of_previous_runs_on_worker(data, stimuli, tmp_path):
    dropout_fields = {"arch": "squeezenet1_1", "resolution": 32, "steps": 4, "lr": 0.01}
    expected = train_run(data, make_worker(stimuli, tmp_path), **dropout_fields)
    worker = make_worker(stimuli, tmp_path)
    diverged = train_run(data, worker, **dropout_fields | {"lr": 1e20, "seed": 5, "crop": "none"})
    assert diverged.get_result().status == "diverged"
    actual = train_run(data, worker, **dropout_fields)
    assert strip_timing_metrics(actual.curve) == strip_timing_metrics(expected.curve)
    torch.testing.assert_close(actual.copy_weights(), expected.copy_weights(), atol=0, rtol=0)


@pytest.mark.parametrize(("labeling", "output_count"), [("superclass", 3), ("fine", 4), ("imagenet", 5)])
def test_each_labeling_learns_and_is_scored_on_object_classes(
    dataset_path, stimuli, tmp_path, labeling, output_count
):
    data, worker = make_dataset(dataset_path, tmp_path, labeling), make_worker(stimuli, tmp_path)
    # At lr=0.05, some sample orders fail to learn one class.
    result = train_run(data, worker, labeling=labeling, lr=0.01).get_result()
    final = result.curve[-1][1]
    assert len(result.outputs) == output_count
    assert final["val_accuracy"] == final["task_accuracy"] == 1
    # A third of the stimuli have their shape class's colour, and the rest their texture class's.
    assert (final["shape_hits"], final["texture_hits"], final["stimuli_scored"]) == (6, 12, 18)
    assert len(result.decisions) == 48 and set(result.decisions) == {"airplane", "cat", "dog"}


def test_fine_labeling_requires_synsets(tmp_path):
    data = make_dataset(write_synset_dataset(tmp_path / "plain", classes=("cat", "dog")), tmp_path)
    with pytest.raises(InputError, match="named by ImageNet synset"):
        build_head("fine", data.labels)


@pytest.mark.parametrize("lr", [1e4, 1e25])
def test_divergence_stops_run_with_nan_scores(data, stimuli, tmp_path, lr):
    result = train_run(data, make_worker(stimuli, tmp_path), lr=lr, lr_wd=1e-4, steps=2000).get_result()
    step, final = result.curve[-1]
    assert result.status == "diverged" and step <= 50
    assert math.isnan(final["val_accuracy"]) and math.isnan(final["shape_bias"])


def test_last_point_includes_best_evaluation_scores(data, stimuli, tmp_path):
    curve = train_run(data, make_worker(stimuli, tmp_path), steps=160, lr=0.0005).curve
    evaluated = {step: point for step, point in curve if "val_accuracy" in point}
    final = evaluated[160]
    assert set(evaluated) == get_evaluation_steps(160) == {53, 106, 160}
    assert final["best_val_accuracy"] == max(point["val_accuracy"] for point in evaluated.values())
    assert final["best_shape_hits"] == evaluated[final["best_step"]]["shape_hits"]


def test_default_schedule_matches_paper():
    rates = [compute_learning_rate(Recipe(lr=1), step) for step in (0, 1999, 21_000, 39_999)]
    assert rates == pytest.approx([1 / 2000, 1, 0.5, 0], abs=1e-6)
    assert len(get_evaluation_steps(40_000)) == 20


def test_weights_load_into_torchvision(data, stimuli, tmp_path):
    weights = train_run(data, make_worker(stimuli, tmp_path), arch="resnet18", steps=1).copy_weights()
    model = torchvision.models.resnet18(num_classes=3)
    model.load_state_dict(weights)
    assert model.bn1.num_batches_tracked == 1


@pytest.mark.cluster
def test_accuracy_on_real_images_exceeds_chance(real_data, tmp_path):
    data = make_dataset(real_data / "tiny-imagenet", tmp_path)
    worker = make_worker(real_data / "cue-conflict", tmp_path)
    final = train_run(data, worker, resolution=32, batch_size=64, steps=300, evaluations=1).curve[-1][1]
    assert final["stimuli_scored"] == 550 and final["val_accuracy"] > 0.28


@pytest.mark.parametrize("arch", ["small_cnn", "squeezenet1_1"])
def test_resumed_run_is_bitwise_equal_to_uninterrupted_run(data, stimuli, tmp_path, arch):
    recipe = Recipe(**SMALL_RECIPE_FIELDS | {"arch": arch, "resolution": 32, "lr": 0.002, "batch_size": 7})
    uninterrupted = TrainingRun(recipe, data, make_worker(stimuli, tmp_path))
    for can_checkpoint in uninterrupted.train():
        if can_checkpoint and uninterrupted.step == 50:
            torch.save(uninterrupted.create_checkpoint(), tmp_path / "checkpoint.pt")
    resumed = TrainingRun(recipe, data, make_worker(stimuli, tmp_path))
    resumed.restore_checkpoint(torch.load(tmp_path / "checkpoint.pt", weights_only=True))
    assert sum(resumed.train()) == 0
    assert strip_timing_metrics(resumed.curve) == strip_timing_metrics(uninterrupted.curve)
    torch.testing.assert_close(resumed.copy_weights(), uninterrupted.copy_weights(), atol=0, rtol=0)


def test_requested_checkpoint_follows_next_step_and_resumes_exactly(data, stimuli, tmp_path):
    worker = make_worker(stimuli, tmp_path)
    stopped = TrainingRun(Recipe(**SMALL_RECIPE_FIELDS), data, worker)
    for can_checkpoint in stopped.train():
        if stopped.checkpoint_requested and can_checkpoint:
            break
        stopped.checkpoint_requested = stopped.step >= 36
    torch.save(stopped.create_checkpoint(), tmp_path / "checkpoint.pt")
    resumed = TrainingRun(Recipe(**SMALL_RECIPE_FIELDS), data, worker)
    resumed.restore_checkpoint(torch.load(tmp_path / "checkpoint.pt", weights_only=True))
    assert resumed.step == 37
    list(resumed.train())
    assert strip_timing_metrics(resumed.curve) == strip_timing_metrics(train_run(data, worker).curve)


def test_checkpoint_shape_mismatch_raises_error(data, stimuli, tmp_path):
    worker = make_worker(stimuli, tmp_path)
    checkpoint = train_run(data, worker, steps=1, labeling="fine").create_checkpoint()
    with pytest.raises(CheckpointMismatchError, match=r"has shape \(4, \d+\), not \(3, "):
        TrainingRun(Recipe(**SMALL_RECIPE_FIELDS), data, worker).restore_checkpoint(checkpoint)


def test_pruning_starts_after_half_of_steps(data, stimuli, tmp_path):
    run = TrainingRun(Recipe(**SMALL_RECIPE_FIELDS | {"steps": 160}), data, make_worker(stimuli, tmp_path))
    list(run.train(prune_threshold=1.1))
    assert (run.get_result().status, run.step, run.get_result().decisions) == ("pruned", 106, [])


def test_network_without_channels_last_support_trains(data, stimuli, tmp_path):
    run = train_run(
        data, make_worker(stimuli, tmp_path), arch="tests.sweep.networks:ViewFlattenNetwork", lr=0.005
    )
    assert run.curve[-1][1]["val_accuracy"] == 1
