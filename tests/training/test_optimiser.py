import copy

import pytest
import torch
from torch import nn

from texbias import Recipe
from texbias.training.objectives.supervised import Supervised
from texbias.training.optimiser import Optimiser, compute_learning_rate
from texbias.training.step_config import StepConfig


def build_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7, bias=False), nn.BatchNorm1d(7), nn.Tanh(), nn.Linear(7, 3))


@pytest.mark.parametrize("decay_norms", [False, True])
@pytest.mark.parametrize(
    ("algorithm", "reference_type", "arguments"),
    [
        ("sgd", torch.optim.SGD, {"momentum": 0.8}),
        ("nesterov", torch.optim.SGD, {"momentum": 0.8, "nesterov": True}),
        ("adam", torch.optim.Adam, {"betas": (0.8, 0.999)}),
    ],
)
def test_updates_match_torch_after_reset(algorithm, reference_type, arguments, decay_norms):
    actual_model, reference_model = build_network(), build_network()
    optimiser = Optimiser(actual_model, algorithm)
    for tensor in optimiser.get_state_tensors():
        tensor.fill_(3)
    optimiser.reset(Recipe(weight_decay=0.3, momentum=0.8, decay_norms=decay_norms))
    optimiser.lr.fill_(0.05)
    groups = [
        {"params": [*reference_model[0].parameters(), *reference_model[3].parameters()], "weight_decay": 0.3},
        {"params": reference_model[1].parameters(), "weight_decay": 0.3 * decay_norms},
    ]
    reference_optimiser = reference_type(groups, lr=0.05, **arguments)
    for inputs in torch.randn(12, 8, 5):
        for model, model_optimiser in ((actual_model, optimiser), (reference_model, reference_optimiser)):
            model.zero_grad()
            (model(inputs) - 1).square().mean().backward()
            model_optimiser.step()
    torch.testing.assert_close(actual_model.state_dict(), reference_model.state_dict())


def test_step_schedule_decays_at_epochs_30_and_60():
    recipe = Recipe(epochs=90, batch_size=64, lr=1, warmup=0, schedule="step").resolve_steps(716)
    rates = [compute_learning_rate(recipe, step) for step in (0, 30 * 12 - 1, 30 * 12, 60 * 12 - 1, 60 * 12)]
    assert recipe.steps == 90 * 12 and rates == pytest.approx([1, 1, 0.1, 0.1, 0.01])


def test_exponential_schedule_warms_up_then_decays_per_epoch():
    recipe = Recipe(epochs=100, batch_size=10, lr=1.6, warmup=0.1, schedule="exponential").resolve_steps(50)
    rates = [
        compute_learning_rate(recipe, step, recipe.count_epoch_steps(50)) for step in (24, 49, 50, 55, 100)
    ]
    assert rates == pytest.approx([0.8, 1.6, 1.6, 1.6 * 0.975, 1.6 * 0.975**10])


def run_step(model, inputs, targets, part_size, style_output_count=0):
    model = copy.deepcopy(model)
    step_config = StepConfig("", 3, 0, len(inputs), part_size, style_output_count=style_output_count)
    (objective := Supervised()).attach(nn.ModuleDict({"model": model}), step_config, torch.float32, model)
    objective.reset(objective.module_dict, Recipe(weight_decay=0))
    objective.set_learning_rate(1)
    return objective.step(inputs, targets), model


def test_gradient_accumulation_uses_per_part_batch_norm():
    model, inputs, targets = build_network(), torch.randn(12, 5), torch.arange(12) % 3
    loss, actual_model = run_step(model, inputs, targets, part_size=4)
    assert not torch.allclose(loss, run_step(model, inputs, targets, part_size=12)[0], atol=1e-3)
    expected = nn.functional.cross_entropy(torch.cat([model(part) for part in inputs.split(4)]), targets)
    expected.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    torch.testing.assert_close((loss, actual_model.state_dict()), (expected.detach(), model.state_dict()))


def test_multilabel_targets_are_multi_hot_for_class_and_style():
    model, inputs = nn.Linear(5, 5), torch.randn(3, 5)
    multi_hot = torch.tensor([[1.0, 0, 0, 0, 1], [0, 1, 0, 1, 0], [0, 0, 1, 0, 1]])
    loss, _ = run_step(model, inputs, torch.tensor([1, 2, 5]), part_size=3, style_output_count=2)
    torch.testing.assert_close(loss, nn.functional.binary_cross_entropy_with_logits(model(inputs), multi_hot))
