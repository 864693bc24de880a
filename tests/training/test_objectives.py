import atexit
import io
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.stylize.published import write_adain_weights
from tests.support import make_dataset, make_worker, strip_timing_metrics
from texbias import InputError, Recipe
from texbias.config.components import Component
from texbias.config.objectives import BUILTIN_OBJECTIVES
from texbias.training.loop import TrainingRun
from texbias.training.objectives import create_objective
from texbias.training.objectives.exemplar import compute_triplet_loss
from texbias.training.step_config import StepConfig

STEP_CONFIG = StepConfig(
    "small_cnn", output_count=3, resolution=16, batch_size=4, part_size=4, optimiser="sgd"
)


@cache
def write_decoder():
    """Return the file arguments of `debiased`. The files are removed at exit."""
    directory = tempfile.TemporaryDirectory()
    atexit.register(directory.cleanup)
    return dict(zip(("decoder", "encoder"), write_adain_weights(Path(directory.name))[0], strict=True))


def make_component(name, **arguments):
    """Return an objective with a small head."""
    sizes = {"simclr": {"width": 32}, "dino": {"width": 32, "prototypes": 16, "local_crops": 2}}
    return Component(name, **(write_decoder() if name == "debiased" else sizes.get(name, {})) | arguments)


def make_objective(name, device="cpu", precision=torch.float32, **changes):
    """Return an attached objective, inputs and targets. An SGD step subtracts exactly the gradient.

    `changes` are fields of `StepConfig`, or arguments of the objective.
    """
    fields = {key: changes.pop(key) for key in changes.keys() & vars(STEP_CONFIG)}
    objective = create_objective(make_component(name, **changes))
    step_config = replace(STEP_CONFIG, objective=name, **fields)
    torch.manual_seed(0)
    modules = objective.build_modules(step_config).to(device)
    objective.attach(modules, step_config, precision, modules["model"])
    for optimiser in objective.optimisers:
        optimiser.reset(Recipe(momentum=0, weight_decay=0))
    objective.set_learning_rate(1)
    image_count, size = step_config.batch_size * objective.view_count, step_config.resolution
    return (
        objective,
        torch.randn(image_count, 3, size, size).to(device),
        (torch.arange(image_count) % 3).to(device),
    )


def flatten_weights(module):
    return torch.cat([parameter.detach().flatten() for parameter in module.parameters()])


def compute_reference_triplet_loss(embeddings, view_count):
    losses = []
    for i, anchor in enumerate(embeddings):
        distances = (anchor - embeddings).square().sum(1)
        negatives = [distance for j, distance in enumerate(distances) if j // view_count != i // view_count]
        for j, positive in enumerate(distances):
            if j != i and j // view_count == i // view_count:
                further = [distance for distance in negatives if distance > positive]
                losses.append(F.relu(positive - (min(further) if further else max(negatives)) + 0.5))
    return torch.stack(losses).mean()


@settings(max_examples=12)
@given(
    image_count=st.integers(2, 4),
    view_count=st.integers(2, 4),
    width=st.integers(2, 6),
    seed=st.integers(0, 99),
)
def test_triplet_loss_and_gradient_match_reference(image_count, view_count, width, seed):
    values = np.random.default_rng(seed).normal(size=(image_count * view_count, width))
    raw = torch.tensor(values, requires_grad=True)
    losses = [
        loss(F.normalize(raw), view_count) for loss in (compute_triplet_loss, compute_reference_triplet_loss)
    ]
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss, raw) for loss in losses))


def test_triplet_loss_is_margin_when_collapsed_and_zero_when_separated():
    assert compute_triplet_loss(torch.eye(3)[[0] * 6], 2) == 0.5
    assert compute_triplet_loss(torch.eye(3).repeat_interleave(2, dim=0), 2) == 0


def test_rotation_labels_match_rotations():
    objective, inputs, targets = make_objective("rotation")
    labels = {
        np.rot90(image.numpy(), turns, (1, 2)).tobytes(): turns for image in inputs for turns in range(4)
    }

    def predict_labels(images):
        return 50.0 * F.one_hot(torch.tensor([labels.pop(image.numpy().tobytes()) for image in images]), 4)

    objective.attach(objective.module_dict, objective.step_config, torch.float32, predict_labels)
    assert objective.compute_loss(inputs, targets) == 0
    assert not labels


def test_each_bigbigan_optimiser_updates_only_its_modules():
    objective, inputs, targets = make_objective("bigbigan")
    module_names = [{"discriminator"}, {"generator"}, {"model", "mlp"}]
    assert [optimiser.lr.item() for optimiser in objective.optimisers] == [1, 0.25, 2.5]
    for optimiser, expected_names in zip(objective.optimisers, module_names, strict=True):
        objective.set_learning_rate(0)
        optimiser.lr.fill_(1e-3)
        before = {name: flatten_weights(module) for name, module in objective.module_dict.items()}
        objective.step(inputs, targets)
        after = {name: flatten_weights(module) for name, module in objective.module_dict.items()}
        assert {name for name in before if not after[name].equal(before[name])} == expected_names
        assert all(parameter.grad is None for parameter in objective.module_dict.parameters())


def test_bigbigan_updates_discriminator_twice_per_step():
    objective, inputs, targets = make_objective("bigbigan", optimiser="adam")
    objective.step(inputs, targets)
    assert [optimiser.get_state_tensors()[-1].item() for optimiser in objective.optimisers] == [2, 1, 1]


def test_bigbigan_losses_sum_all_scores_with_correct_signs():
    objective, inputs, targets = make_objective("bigbigan")
    recorded_pairs = []
    encoded, generated = [2.0, 0.5, -1.0], [-3.0, -0.75, 0.125]

    def replace_scores(_module, pairs, _scores):
        recorded_pairs.append(pairs)
        return torch.tensor([encoded] * 4 + [generated] * 4)

    objective.module_dict["discriminator"].register_forward_hook(replace_scores)
    assert objective.compute_discriminator_loss(inputs * 9, targets) == (0 + 0.5 + 2) + (0 + 0.25 + 1.125)
    assert objective.compute_loss(inputs * 9, targets) == sum(encoded) - sum(generated)
    (images, latents), (_, second_latents) = recorded_pairs
    assert images[:4].sign().equal(inputs.sign()) and images.abs().max() <= 1
    assert (latents[:4] - second_latents[:4]).std() > 0.1  # the encoder is stochastic


@pytest.mark.parametrize("name", ["supervised", "rotation", "exemplar"])
def test_gradient_accumulation_averages_part_gradients(name):
    objective, inputs, targets = make_objective(name, part_size=2)
    parts = zip(inputs.chunk(2), targets.chunk(2), strict=True)
    loss = sum(objective.compute_loss(*part) for part in parts) / 2
    gradients = torch.autograd.grad(loss, list(objective.model.parameters()))
    expected = flatten_weights(objective.model) - torch.cat([gradient.flatten() for gradient in gradients])
    torch.testing.assert_close(objective.step(inputs, targets), loss.detach())
    torch.testing.assert_close(flatten_weights(objective.model), expected)


def test_bigbigan_forward_passes_respect_part_size():
    objective, inputs, targets = make_objective("bigbigan", batch_size=8, part_size=2)
    sizes = {name: [] for name in objective.module_dict}
    for name, module in objective.module_dict.items():
        module.register_forward_pre_hook(lambda _, args, name=name: sizes[name].append(len(args[0])))
    objective.set_learning_rate(1e-4)
    assert objective.step(inputs, targets).item() == pytest.approx(6, abs=3)
    assert sizes == {"model": [2] * 6, "mlp": [2] * 6, "generator": [2] * 6, "discriminator": [4] * 6}


@pytest.mark.parametrize(("batch_size", "part_size"), [(2, None), (7, None), (6, 2), (8, 1)])
def test_bigbigan_rejects_invalid_batch_and_part_sizes(batch_size, part_size):
    recipe = Recipe(batch_size=batch_size, part_size=part_size)
    with pytest.raises(InputError, match=f"each half of a batch.*batch_size={batch_size}"):
        create_objective(Component("bigbigan")).validate_recipe(recipe)


@pytest.mark.parametrize("name", BUILTIN_OBJECTIVES)
def test_step_reads_no_values_and_updates_in_place(name):
    """CUDA graph capture forbids synchronisation and reallocation. Reading a meta tensor raises."""
    objective, inputs, targets = make_objective(name, "meta")
    state = objective.get_state_tensors()
    assert objective.step(inputs, targets).shape == ()
    assert all(after is before for after, before in zip(objective.get_state_tensors(), state, strict=True))


@pytest.mark.parametrize("name", BUILTIN_OBJECTIVES)
def test_mixed_precision_loss_is_close_to_float32(name):
    losses = []
    for precision in (torch.float32, torch.bfloat16):
        objective, inputs, targets = make_objective(name, precision=precision)
        objective.set_learning_rate(1e-4)
        losses.append(objective.step(inputs, targets))
    assert not losses[0].equal(losses[1])
    torch.testing.assert_close(*losses, atol=0, rtol=0.03)


@pytest.fixture(scope="module")
def data_and_worker(dataset_path, stimuli, tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    return make_dataset(dataset_path, cache), make_worker(stimuli, cache)


@pytest.mark.parametrize("name", BUILTIN_OBJECTIVES)
def test_run_with_gradient_accumulation_resumes_bitwise_equal(name, data_and_worker):
    fields = {"arch": "small_cnn", "resolution": 16, "batch_size": 4, "part_size": 2, "steps": 4}
    recipe = Recipe(
        objective=make_component(name), optimiser="adam", lr=1e-3, ema=0.5, evaluations=2, **fields
    )
    uninterrupted, buffer = TrainingRun(recipe, *data_and_worker), io.BytesIO()
    initial_weights = uninterrupted.copy_weights()
    for can_checkpoint in uninterrupted.train():
        if can_checkpoint and uninterrupted.step == 2:
            torch.save(uninterrupted.create_checkpoint(), buffer)
    expected = [tensor.clone() for tensor in uninterrupted.create_checkpoint()["tensors"]]
    final_weights = uninterrupted.copy_weights()
    assert uninterrupted.get_result().status == "finished" and not initial_weights["0.weight"].equal(
        final_weights["0.weight"]
    )

    resumed = TrainingRun(recipe, *data_and_worker)
    resumed.restore_checkpoint(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True))
    assert resumed.step == 2
    list(resumed.train())
    torch.testing.assert_close(resumed.create_checkpoint()["tensors"], expected, atol=0, rtol=0)
    assert strip_timing_metrics(resumed.curve) == strip_timing_metrics(uninterrupted.curve)
