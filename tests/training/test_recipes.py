"""The effect of the optional recipe fields on a training run."""

import numpy as np
import pytest
import torch

from tests.support import SMALL_RECIPE_FIELDS, make_worker, strip_timing_metrics, train_run
from texbias import Recipe
from texbias.data.loading.augment import NAMED_STATISTICS, Normaliser, sample_training_crops
from texbias.models.readout import build_with_readout
from texbias.storage.result import parse_normalisation
from texbias.training.batches import iterate_batches
from texbias.training.loop import TrainingRun
from texbias.training.objectives import Objective
from texbias.training.runtime.worker import InitialWeights


def get_first_batch(data, worker, **fields):
    recipe, normalise = Recipe(**SMALL_RECIPE_FIELDS | fields), Normaliser(torch.device("cpu"))
    problem, loader = worker.get_problem(recipe, data), worker.get_train_loader(data)
    return next(iterate_batches(recipe, Objective(), problem, loader, worker.backend, normalise, 0))[0]


def test_ema_weights_are_saved_and_do_not_affect_training(data, worker):
    run = TrainingRun(Recipe(**SMALL_RECIPE_FIELDS | {"steps": 30, "evaluations": 3}), data, worker)
    average, last_step = run.copy_weights(), 0
    for _ in run.train():
        if run.step > last_step:
            last_step, decay = run.step, min(0.7, (1 + run.step) / (10 + run.step))
            for name, tensor in run.copy_weights().items():
                average[name] = (
                    average[name].lerp(tensor, 1 - decay) if tensor.is_floating_point() else tensor
                )
    losses = [point["train_loss"] for _, point in run.curve]
    averaged = train_run(data, worker, steps=30, evaluations=3, ema=0.7)
    assert [point["train_loss"] for _, point in averaged.curve] == losses
    torch.testing.assert_close(averaged.copy_weights(), average)


def test_keep_best_returns_weights_scores_and_decisions_of_best_evaluation(data, worker):
    fields = {"schedule": "constant", "warmup": 0, "lr": 0.01, "labeling": "fine"}
    run = train_run(data, worker, steps=40, evaluations=20, keep="best", **fields)
    result, weights = run.get_result(), run.copy_weights()
    *curve, (_, final) = result.curve
    accuracies = {step: point["task_accuracy"] for step, point in curve if "task_accuracy" in point}
    assert 2 < final["best_step"] == max(accuracies, key=accuracies.get) < 40
    truncated_run = train_run(data, worker, steps=final["best_step"], **fields)
    torch.testing.assert_close(weights, truncated_run.copy_weights(), atol=0, rtol=0)
    assert result.decisions == truncated_run.get_result().decisions
    assert final["shape_hits"] == final["best_shape_hits"] == truncated_run.curve[-1][1]["shape_hits"]


def test_holdout_selects_best_step_and_is_excluded_from_training(data, worker):
    run = train_run(data, worker, steps=12, evaluations=12, keep="best", holdout=0.25, lr=0.01)
    rows = worker.get_problem(run.recipe, data).rows
    assert len(rows.holdout) == 12 and not set(rows.holdout) & set(rows.train)
    *curve, (_, final) = run.curve
    assert final["best_step"] == max(curve, key=lambda entry: entry[1]["holdout_accuracy"])[0]


def test_checkpoint_restores_optimiser_ema_and_best_weights(data, stimuli, worker, tmp_path):
    fields = {"optimiser": "adam", "lr": 0.003, "ema": 0.9, "keep": "best", "evaluations": 8, "steps": 64}
    recipe = Recipe(
        **SMALL_RECIPE_FIELDS | fields, part_size=4, colour=0.5, noise=0.5, blur=0.5, schedule="exponential"
    )
    uninterrupted = TrainingRun(recipe, data, worker)
    for can_checkpoint in uninterrupted.train():
        if can_checkpoint and uninterrupted.step == 56:
            torch.save(uninterrupted.create_checkpoint(), tmp_path / "checkpoint.pt")
    resumed = TrainingRun(recipe, data, make_worker(stimuli, tmp_path))
    resumed.restore_checkpoint(torch.load(tmp_path / "checkpoint.pt", weights_only=True))
    list(resumed.train())
    assert strip_timing_metrics(resumed.curve) == strip_timing_metrics(uninterrupted.curve)
    assert uninterrupted.curve[-1][1]["best_step"] <= 56
    torch.testing.assert_close(resumed.copy_weights(), uninterrupted.copy_weights(), atol=0, rtol=0)


@pytest.mark.parametrize("field", ["colour", "blur", "noise"])
def test_distortion_probability_sets_fraction_of_changed_images(data, worker, field):
    original = get_first_batch(data, worker, batch_size=200, **{field: 0})
    distorted = get_first_batch(data, worker, batch_size=200, **{field: 0.5})
    is_changed = (original - distorted).abs().amax((1, 2, 3)) > 1e-4
    assert 0.3 < is_changed.float().mean() < 0.6


def test_min_area_bounds_crop_area():
    crops = sample_training_crops(np.full((2000, 2), 300), "random", 32, True, 0, 0, 0.5)
    areas = crops[:, 2:4].prod(1) / 300**2
    assert 0.495 < areas.min() < 0.51 and areas.max() > 0.97


def test_normalise_data_standardises_training_images(data, worker):
    run = train_run(data, worker, steps=1, normalise="data", crop="none")
    normalise = Normaliser(torch.device("cpu"), *parse_normalisation(run.get_result().environment))
    rows = worker.get_problem(run.recipe, data).rows.train
    inputs = normalise(torch.cat(list(worker.get_split_crops("all", run.recipe, data, "train", rows))))
    torch.testing.assert_close(
        torch.std_mean(inputs, (0, 2, 3)), (torch.ones(3), torch.zeros(3)), atol=2e-3, rtol=0
    )


@pytest.mark.parametrize(
    ("arch", "readout", "expected_modules"),
    [
        ("small_cnn", "linear", {"20"}),
        ("small_cnn", "mlp", {"20"}),
        ("small_alexnet", "linear", {"classifier"}),
        ("small_alexnet", "mlp", {"classifier"}),
    ],
)
def test_readout_learns_with_frozen_backbone(data, worker, arch, readout, expected_modules):
    fields = {"arch": arch, "resolution": 32, "lr": 0.01, "steps": 30}
    parent = train_run(data, worker, **fields, labeling="fine").copy_weights()
    initial_weights = InitialWeights(arch, lambda: parent, NAMED_STATISTICS["imagenet"])
    run = train_run(
        data,
        worker,
        initial_weights,
        **fields | {"steps": 60, "lr": 0.03},
        init="parent",
        readout=readout,
        seed=1,
    )
    weights = run.copy_weights()
    changed = {
        name for name, tensor in weights.items() if name not in parent or not tensor.equal(parent[name])
    }
    assert {name.partition(".")[0] for name in changed} == expected_modules
    assert len(changed) == {"linear": 2, "mlp": 6}[readout] and run.curve[-1][1]["val_accuracy"] == 1


def test_readout_shapes_match_paper():
    def list_trainable_shapes(arch, readout):
        with torch.device("meta"):
            model = build_with_readout(arch, 1000, 224, readout)
        return [tuple(p.shape) for p in model.parameters() if p.requires_grad and p.ndim > 1]

    assert list_trainable_shapes("alexnet", "linear") == [(1000, 9216)]
    assert list_trainable_shapes("alexnet", "mlp") == [(4096, 9216), (4096, 4096), (1000, 4096)]
    assert list_trainable_shapes("resnet50", "linear") == [(1000, 2048)]


def test_fine_tuning_resets_only_head_and_inherits_normalisation(data, worker):
    parent = train_run(data, worker, steps=5).copy_weights()
    initial_weights = InitialWeights("half", lambda: parent, NAMED_STATISTICS["half"])
    run = TrainingRun(
        Recipe(**SMALL_RECIPE_FIELDS, init="parent"), data, worker, initial_weights=initial_weights
    )
    changed = [name for name, tensor in run.copy_weights().items() if not tensor.equal(parent[name])]
    assert changed == ["20.weight", "20.bias"]
    assert parse_normalisation(run.get_result().environment) == NAMED_STATISTICS["half"]


def test_readout_learns_on_untrained_backbone(data, worker):
    run = TrainingRun(Recipe(**SMALL_RECIPE_FIELDS, readout="linear"), data, worker)
    before = run.copy_weights()
    list(run.train())
    assert run.copy_weights()["0.weight"].equal(before["0.weight"]) and run.curve[-1][1]["val_accuracy"] == 1


def test_rescore_preserves_training_environment(data, worker):
    trained = train_run(data, worker, steps=2)
    weights, previous = trained.copy_weights(), trained.get_result()
    previous.environment.update(device="H100", precision="bfloat16", runs_at_once="4", measures="probes")
    for has_same_stimuli in (True, False):
        run = TrainingRun(trained.recipe, data, worker)
        list(run.rescore(weights, previous, has_same_stimuli))
        dropped = previous.environment.items() - run.get_result().environment.items()
        assert dropped == (set() if has_same_stimuli else {("measures", "probes")})
