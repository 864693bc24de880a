"""The fused optimiser, on a GPU or else in Triton's interpreter."""

import copy

import pytest
import torch
from torch import nn

from tests.support import DEVICE
from texbias import Recipe
from texbias.models.memory_format import try_channels_last
from texbias.training.kernels.selection import MismatchError
from texbias.training.objectives.supervised import Supervised
from texbias.training.optimiser import Optimiser
from texbias.training.step_config import StepConfig

pytest.importorskip("triton")
from texbias.training.kernels import stem, update


@pytest.mark.parametrize("seed", range(4))
def test_updates_match_torch_sgd_for_any_tensor_sizes(monkeypatch, seed):
    monkeypatch.setattr(update, "_TENSORS_PER_LAUNCH", 3)
    monkeypatch.setattr(update, "_BLOCK_SIZE", 32)
    torch.manual_seed(seed)
    counts = torch.tensor([1, 3, 16, 31, 32, 33, 48, 64, 70, 96])[torch.randint(10, (12,))].tolist()
    weights = nn.ParameterList(map(torch.randn, counts)).to(DEVICE)
    reference_weights, nesterov = copy.deepcopy(weights), seed % 2 == 1
    optimiser = update.FusedSGD(weights, "nesterov" if nesterov else "sgd")
    optimiser.reset(Recipe(weight_decay=0.3, momentum=0.8))
    optimiser.lr.fill_(0.05)
    reference_optimiser = torch.optim.SGD(
        reference_weights, 0.05, momentum=0.8, weight_decay=0.3, nesterov=nesterov
    )
    for unused_index in range(3):
        for index, (weight, reference_weight) in enumerate(zip(weights, reference_weights, strict=True)):
            reference_weight.grad = None if index == unused_index else torch.randn_like(weight)
            weight.grad = copy.deepcopy(reference_weight.grad)
        optimiser.step()
        reference_optimiser.step()
    torch.testing.assert_close(weights.state_dict(), reference_weights.state_dict())


def test_loss_curve_matches_plain_sgd_with_channels_last_and_folded_stem():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 7, 2, 3), nn.BatchNorm2d(8), nn.Tanh(), nn.Conv2d(8, 6, 1), nn.Conv2d(6, 3, 4)]
    initial_model = nn.Sequential(*layers, nn.Flatten()).to(DEVICE)
    assert try_channels_last(initial_model, 8, DEVICE)
    inputs, targets = torch.randn(8, 3, 8, 8, device=DEVICE), torch.randint(3, (8,), device=DEVICE)

    def train_model(optimiser_type):
        model = copy.deepcopy(initial_model)
        stem.fold_stems(model.train())
        objective, step_config = Supervised(), StepConfig("", 3, 8, 8, part_size=4)
        objective.attach(nn.ModuleDict({"model": model}), step_config, torch.float32, model, optimiser_type)
        assert [type(optimiser) for optimiser in objective.optimisers] == [optimiser_type]
        objective.reset(initial_model, Recipe(weight_decay=0.1, decay_norms=False))
        objective.set_learning_rate(0.02)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            return [objective.step(inputs, targets) for _ in range(8)], objective.get_state_tensors()

    actual, expected = train_model(update.FusedSGD), train_model(Optimiser)
    torch.testing.assert_close(actual, expected)
    assert actual[0][-1] < actual[0][0] / 2


def test_verification_rejects_incomplete_update(monkeypatch):
    monkeypatch.setattr(update.triton, "cdiv", lambda count, block: 1)
    with pytest.raises(MismatchError):
        update.verify_numerics(DEVICE, torch.float32)
