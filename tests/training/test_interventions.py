"""SimCLR, DINO, adversarial and debiased training. test_objectives.py has the tests of every objective."""

import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.stylize.published import apply_reference_adain, write_adain_weights
from tests.support import make_dataset, make_worker, train_run
from tests.training.test_objectives import flatten_weights, make_component, make_objective
from texbias import InputError, Recipe
from texbias.data.loading.augment import BOX_SIZE, Normaliser
from texbias.measures.pgd import PGDAttack
from texbias.training.objectives import create_objective
from texbias.training.objectives.base import list_model_tensors
from texbias.training.objectives.dino import compute_dino_loss
from texbias.training.objectives.simclr import compute_nt_xent_loss
from texbias.training.objectives.views import distort_views

CPU = torch.device("cpu")


def sample_normal(seed, *shape):
    return torch.tensor(np.random.default_rng(seed).normal(size=shape), requires_grad=True)


def assert_equal_loss_and_gradient(actual, expected, variable):
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, variable) for loss in (actual, expected)))


@settings(max_examples=10)
@given(image_count=st.integers(2, 4), temperature=st.floats(0.05, 1), seed=st.integers(0, 99))
def test_nt_xent_loss_matches_the_equation(image_count, temperature, seed):
    rows = sample_normal(seed, 2 * image_count, 5)

    def compute_pair_loss(i, j):
        scores = (F.cosine_similarity(rows[i], rows) / temperature).exp()
        return -(scores[j] / sum(score for k, score in enumerate(scores) if k != i)).log()

    losses = [compute_pair_loss(i, i + 1) + compute_pair_loss(i + 1, i) for i in range(0, len(rows), 2)]
    assert_equal_loss_and_gradient(compute_nt_xent_loss(rows, temperature), sum(losses) / len(rows), rows)


def compute_reference_dino_loss(student, teacher, temperature):
    pairs = [(i, j) for i in range(2) for j in range(student.shape[1]) if i != j]
    losses = [
        F.cross_entropy(student[:, j] / 0.1, (teacher[:, i] / temperature).softmax(1)) for i, j in pairs
    ]
    return torch.stack(losses).mean()


@settings(max_examples=10)
@given(view_count=st.integers(2, 5), temperature=st.floats(0.02, 1), seed=st.integers(0, 99))
def test_dino_loss_matches_pairwise_cross_entropy(view_count, temperature, seed):
    student, teacher = sample_normal(seed, 3, view_count, 7), sample_normal(seed + 1, 3, 2, 7).detach()
    losses = (
        loss(student, teacher, temperature) for loss in (compute_dino_loss, compute_reference_dino_loss)
    )
    assert_equal_loss_and_gradient(*losses, student)


@pytest.mark.parametrize("part_size", [4, 2])
def test_dino_steps_match_a_separate_teacher_and_centre(part_size):
    objective, inputs, targets = make_objective(
        "dino", resolution=20, part_size=part_size, teacher_momentum=0.5
    )
    objective.reset(objective.module_dict, Recipe(steps=3, momentum=0, weight_decay=0))
    objective.set_learning_rate(0.01)
    student = torch.nn.Sequential(objective.model, head := objective.module_dict["head"])
    teacher, centre = copy.deepcopy(student), 0
    for step in range(3):
        network, losses, teacher_outputs = copy.deepcopy(student), [], []
        for views in inputs.unflatten(0, (4, -1)).split(part_size):
            crops = views[:, :2].flatten(0, 1), views[:, 2:, :, :9, :9].flatten(0, 1)
            outputs = torch.cat(
                [network(crop_batch).unflatten(0, (part_size, -1)) for crop_batch in crops], 1
            )
            teacher_outputs.append(teacher(crops[0]).detach().unflatten(0, (part_size, 2)))
            losses.append(compute_reference_dino_loss(outputs, teacher_outputs[-1] - centre, 0.04))
        torch.testing.assert_close(objective.step(inputs, targets), torch.stack(losses).mean().detach())
        assert head.prototypes.equal(network[1].prototypes) == (step == 0)
        centre = 0.9 * centre + 0.1 * torch.cat(teacher_outputs).mean((0, 1))
        momentum = 1 - 0.5 * (1 + math.cos(math.pi * step / 3)) / 2
        for average, weight in zip(teacher.parameters(), student.parameters(), strict=True):
            average.data = momentum * average.data + (1 - momentum) * weight.data
    actual, expected = (
        list_model_tensors(objective.model),
        list_model_tensors(objective.module_dict.teacher.model),
    )
    torch.testing.assert_close(
        *([t for t in tensor_list if t.is_floating_point()] for tensor_list in (actual, expected))
    )


def test_dino_run_samples_crops_in_the_global_and_local_area_ranges(
    dataset_path, stimuli, tmp_path, monkeypatch
):
    data, worker, areas = make_dataset(dataset_path, tmp_path), make_worker(stimuli, tmp_path), []
    prepare_inputs = worker.backend.prepare_inputs

    def record_areas(images, crops, *arguments):
        areas.append(crops[:, BOX_SIZE].prod(1) / images.sizes.prod(1))
        return prepare_inputs(images, crops, *arguments)

    monkeypatch.setattr(worker.backend, "prepare_inputs", record_areas)
    train_run(data, worker, objective=make_component("dino"), resolution=16, batch_size=32, steps=2)
    areas = np.concatenate(areas).reshape(-1, 4)
    bounds = [
        function(view_areas) for view_areas in (areas[:, :2], areas[:, 2:]) for function in (np.min, np.max)
    ]
    assert bounds == pytest.approx([0.4, 0.95, 0.05, 0.4], abs=0.06)


@pytest.mark.cluster  # importing timm takes seconds
def test_dino_resamples_the_position_embedding_of_a_timm_transformer():
    arguments = (("arch.depth", 1), ("arch.embed_dim", 12))
    fields = {"arch": "vit_tiny_patch16_224", "resolution": 32, "arguments": arguments}
    objective, inputs, targets = make_objective("dino", **fields)
    assert objective.step(inputs, targets).isfinite()
    objective.step_config.build_network(objective.width).load_state_dict(objective.model.state_dict())


def test_view_distortions_have_the_probabilities_of_each_view():
    pixels = torch.rand(1, 3, 8, 8, generator=torch.Generator().manual_seed(0)).repeat(1000, 1, 1, 1)

    def distort(*arguments):
        return distort_views(pixels.clone(), 0, 0, *arguments)

    def compute_changed_fractions(images):
        return (images != pixels).flatten(1).any(1).view(-1, 2).float().mean(0).tolist()

    assert compute_changed_fractions(distort([0], (1, 0.1))) == pytest.approx([1, 0.1], abs=0.05)
    assert compute_changed_fractions(distort([0], [0], (0, 0.2))) == pytest.approx([0, 0.2], abs=0.05)
    assert compute_changed_fractions(distort([1], [0])) == pytest.approx([0.84, 0.84], abs=0.05)
    assert distort([0], [0], [1]).equal(torch.where(pixels > 0.5, 1 - pixels, pixels))
    factors = distort_views(torch.full((1000, 3, 2, 2), 0.5), 0, 0, (0.5, 0, 0, 0), [0]) / 0.5
    assert (factors.min(), factors.max()) == pytest.approx((0.6, 1.4), abs=0.01)


@settings(max_examples=20)
@given(
    norm=st.sampled_from(["l2", "linf"]),
    epsilon=st.floats(0, 0.9),
    steps=st.integers(1, 5),
    seed=st.integers(0, 99),
)
def test_pgd_matches_reference_and_stays_inside_its_ball(norm, epsilon, steps, seed):
    pixels, weights = sample_normal(seed, 2, 3, 3, 4, 4).detach()
    pixels, order = (pixels / 2 + 0.5).clamp(0, 1), 2 if norm == "l2" else math.inf

    def compute_loss(images):
        return (3 * images + weights).sin().sum()

    expected = pixels
    for _ in range(steps):
        gradient = 3 * (3 * expected + weights).cos()
        direction = gradient.sign() if norm == "linf" else F.normalize(gradient.flatten(1)).view_as(pixels)
        offset = expected + 2 * epsilon / steps * direction - pixels
        offset = offset.clamp(-epsilon, epsilon) if norm == "linf" else offset.renorm(2, 0, epsilon)
        expected = (pixels + offset).clamp(0, 1)
    actual = PGDAttack(norm, epsilon, steps).perturb(pixels, compute_loss, 2)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)
    assert (actual - pixels).flatten(1).norm(order, dim=1).max() <= epsilon + 1e-12
    assert 0 <= actual.min() <= actual.max() <= 1


@pytest.mark.parametrize(("norm", "epsilon", "radius"), [("linf", "4/255", 4 / 255), ("l2", 0.5, 0.5)])
def test_adversarial_step_trains_on_examples_in_a_ball_of_pixels(norm, epsilon, radius):
    objective, inputs, targets = make_objective("adversarial", norm=norm, epsilon=epsilon)
    objective.set_normaliser(Normaliser(CPU, (0.5,) * 3, (0.25,) * 3))
    inputs, model = inputs.clamp(-1.5, 1.5), copy.deepcopy(objective.model).eval()
    examples = objective.create_adversarial_inputs(inputs, targets)
    distances = ((examples - inputs) / 4).flatten(1).norm(2 if norm == "l2" else math.inf, dim=1)
    torch.testing.assert_close(distances, torch.full((4,), radius), atol=0, rtol=1e-3)
    assert F.cross_entropy(model(examples), targets) > F.cross_entropy(model(inputs), targets)
    loss = F.cross_entropy(model.train()(examples), targets)
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    torch.testing.assert_close(objective.step(inputs, targets), loss.detach())
    torch.testing.assert_close(objective.model.state_dict(), model.state_dict())


def test_weak_attack_trains_in_float32():
    losses = []
    for precision in (torch.float32, torch.bfloat16):
        objective, inputs, targets = make_objective("adversarial", precision=precision, epsilon="1/255")
        losses.append(objective.step(inputs, targets))
    assert losses[0].equal(losses[1])


def test_debiased_step_matches_two_networks_with_shared_convolutions(tmp_path):
    (decoder, encoder), networks = write_adain_weights(tmp_path)
    objective, _, targets = make_objective("debiased", decoder=decoder, encoder=encoder)
    images, normalise = np.random.default_rng(0).integers(0, 256, (4, 16, 16, 3), np.uint8), Normaliser(CPU)
    inputs, order = normalise(torch.tensor(images)), torch.rand(4, generator=torch.manual_seed(1)).argsort()
    assert not targets[order].equal(targets)
    stylized = objective.stylize_inputs(inputs, order)
    expected = [
        apply_reference_adain(*networks, *pair, alpha=0.5) for pair in zip(images, images[order], strict=True)
    ]
    torch.testing.assert_close(stylized, normalise(torch.tensor(np.stack(expected))), atol=0.01, rtol=0)

    clean, auxiliary = (copy.deepcopy(objective.model) for _ in range(2))
    for index, layer in enumerate(clean):
        if not isinstance(layer, torch.nn.BatchNorm2d):
            auxiliary[index] = layer
    labels = 0.8 * F.one_hot(targets, 3) + 0.2 * F.one_hot(targets[order], 3)
    loss = (F.cross_entropy(clean(inputs), targets) + F.cross_entropy(auxiliary(stylized), labels)) / 2
    loss.backward()
    torch.optim.SGD(torch.nn.ModuleList([clean, auxiliary]).parameters(), lr=1).step()
    adain_weights = flatten_weights(objective.module_dict.adain)
    torch.manual_seed(1)
    torch.testing.assert_close(objective.step(inputs, targets), loss.detach())
    torch.testing.assert_close(objective.model.state_dict(), clean.state_dict(), atol=1e-4, rtol=1e-3)
    norms = objective.module_dict.auxiliary_norms
    torch.testing.assert_close(norms[0].state_dict(), auxiliary[1].state_dict(), atol=1e-4, rtol=1e-3)
    assert flatten_weights(objective.module_dict.adain).equal(adain_weights)


@pytest.mark.parametrize(
    ("text", "fields", "message"),
    [
        ("adversarial(norm=l1)", {}, "objective.norm=l1"),
        ("adversarial(epsilon=4)", {}, "objective.epsilon=4 .* such as 4/255"),
        ("adversarial(epsilon=big)", {}, "objective.epsilon=big"),
        ("adversarial(steps=0)", {}, "objective.steps=0"),
        ("simclr(temperature=0)", {}, "objective.temperature=0"),
        ("simclr", {"part_size": 1}, "at least 2 images"),
        ("dino(local_crops=-1)", {}, "objective.local_crops=-1"),
        ("dino", {"crop": "center"}, "crop and min_area"),
        ("debiased", {}, "objective.decoder"),
    ],
)
def test_invalid_arguments_are_refused_by_name(text, fields, message):
    recipe = Recipe(objective=text, **fields)
    with pytest.raises(InputError, match=message):
        create_objective(recipe.get_component("objective")).validate_recipe(recipe)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["simclr", "dino", "adversarial", "debiased"])
def test_captured_step_matches_eager_steps(dataset_path, stimuli, tmp_path, name):
    data = make_dataset(dataset_path, tmp_path)
    graphed, eager = (make_worker(stimuli, tmp_path, device="cuda", plain=plain) for plain in (False, True))
    graphed.backend.precision = torch.float32
    fields = {
        "objective": make_component(name),
        "resolution": 32,
        "normalise": "half",
        "lr": 1e-3,
        "steps": 3,
    }
    run = train_run(data, graphed, **fields)
    assert "graph" in run.get_result().environment["kernels"].split()
    expected = train_run(data, eager, **fields).copy_weights()
    torch.testing.assert_close(run.copy_weights(), expected, atol=1e-2, rtol=1e-2)
