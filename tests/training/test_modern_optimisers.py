import copy
from functools import partial

import pytest
import timm
import torch
import torchvision
from timm.optim import Lamb, Lars, param_groups_layer_decay, param_groups_weight_decay
from torch import nn

from texbias import Recipe
from texbias.errors import InputError
from texbias.training.kernels import update
from texbias.training.labeling import build_imagenet_head
from texbias.training.objectives.supervised import Supervised
from texbias.training.parameter_groups import compute_layer_depths, find_vector_parameters
from texbias.training.runtime.step_builder import StepBuilder
from texbias.training.step_config import StepConfig

LR, DECAY, MOMENTUM = 0.05, 0.3, 0.8
ALGORITHMS = ("sgd", "nesterov", "adam", "adamw", "lamb", "lars", "muon")


class LayeredNetwork(nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        layers = nn.Linear(5, 12), nn.LayerNorm(12), nn.Linear(12, 12), nn.Linear(12, 12), nn.Linear(12, 4)
        super().__init__(*layers)

    def group_matcher(self, coarse):
        return {"blocks": r"(\d+)"}


def create_step_config(recipe):
    return StepConfig.from_recipe(recipe, build_imagenet_head())


def attach_optimiser(model, **fields):
    """Return an optimiser that has already served another recipe, as a warm worker's has."""
    recipe = Recipe(**{"lr": LR, "weight_decay": DECAY, "momentum": MOMENTUM} | fields)
    objective = Supervised()
    objective.attach(nn.ModuleDict({"model": model}), create_step_config(recipe), torch.float32, model)
    (optimiser,) = objective.optimisers
    optimiser.reset(Recipe(beta2=0.1, grad_clip=7, layer_decay=0.1, decay_norms=not recipe.decay_norms))
    for tensor in optimiser.get_state_tensors():
        tensor.fill_(3)
    optimiser.reset(recipe)
    optimiser.set_learning_rate(LR)
    return optimiser


def train_on_fixed_gradients(model, optimisers, max_norm=None):
    generator = torch.Generator().manual_seed(1)
    for scale in (1, 0.01, 0.3, 0.02, 2, 1):  # only some of these are clipped
        for weight in model.parameters():
            weight.grad = torch.empty_like(weight).copy_(
                scale * torch.randn(weight.shape, generator=generator)
            )
        if max_norm:
            nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        for optimiser in optimisers:
            optimiser.step()
    return model.state_dict()


def create_layer_groups(model, layer_decay, decays_vectors):
    groups = param_groups_layer_decay(
        model, DECAY, layer_decay=layer_decay, weight_decay_exclude_1d=not decays_vectors
    )
    return [group | {"lr": LR * group["lr_scale"]} for group in groups]


@pytest.mark.parametrize(
    "fields",
    [{}, {"decay_norms": True}, {"beta2": 0.9, "grad_clip": 2, "layer_decay": 0.6}, {"beta2": 0}],
    ids=str,
)
@pytest.mark.parametrize("algorithm", ["adamw", "lamb", "lars"])
def test_updates_match_reference(algorithm, fields):
    recipe, actual_model, reference_model = Recipe(**fields), LayeredNetwork(), LayeredNetwork()
    betas = MOMENTUM, float(recipe.beta2)
    reference_type = {
        "adamw": partial(torch.optim.AdamW, betas=betas),
        "lamb": partial(Lamb, betas=betas, max_grad_norm=recipe.grad_clip or 1),
        "lars": partial(Lars, momentum=MOMENTUM),
    }[algorithm]
    reference = reference_type(create_layer_groups(reference_model, recipe.layer_decay, recipe.decay_norms))
    actual = train_on_fixed_gradients(
        actual_model, [attach_optimiser(actual_model, optimiser=algorithm, **fields)]
    )
    torch.testing.assert_close(
        actual, train_on_fixed_gradients(reference_model, [reference], recipe.grad_clip)
    )


@pytest.mark.parametrize(
    ("optimiser", "reference_type", "fields"),
    [
        ("sgd", partial(torch.optim.SGD, momentum=MOMENTUM), {}),
        ("adam", partial(torch.optim.Adam, betas=(MOMENTUM, 0.9)), {"beta2": 0.9}),
        ("torch.optim:RMSprop", partial(torch.optim.RMSprop, momentum=MOMENTUM), {}),
    ],
)
def test_clipping_and_layer_decay_apply_to_other_optimisers(optimiser, reference_type, fields):
    actual_model, reference_model = LayeredNetwork(), LayeredNetwork()
    fields = fields | {"optimiser": optimiser, "grad_clip": 2, "layer_decay": 0.6, "decay_norms": True}
    actual = train_on_fixed_gradients(actual_model, [attach_optimiser(actual_model, **fields)])
    reference = reference_type(create_layer_groups(reference_model, 0.6, decays_vectors=True))
    torch.testing.assert_close(actual, train_on_fixed_gradients(reference_model, [reference], max_norm=2))


def test_muon_matches_torch_on_matrices_and_adamw_on_vectors():
    actual_model, reference_model = LayeredNetwork(), LayeredNetwork()
    initial = copy.deepcopy(actual_model.state_dict())
    vectors, matrices = param_groups_weight_decay(reference_model, DECAY)
    references = [
        torch.optim.Muon([matrices], LR, momentum=MOMENTUM, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([vectors], LR, betas=(MOMENTUM, 0.999)),
    ]
    actual = train_on_fixed_gradients(actual_model, [attach_optimiser(actual_model, optimiser="muon")])
    for name, expected in train_on_fixed_gradients(reference_model, references).items():
        tolerance = 0.04 if expected.ndim == 2 else 1e-5  # torch orthogonalises in bfloat16
        assert (actual[name] - expected).norm() < tolerance * (expected - initial[name]).norm(), name


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_chunk_size_changes_no_update(algorithm, monkeypatch):
    states = []
    for element_count in (2**18, 50):
        monkeypatch.setattr("texbias.training.optimiser._CPU_CHUNK_ELEMENTS", element_count)
        model = LayeredNetwork()
        optimiser = attach_optimiser(model, optimiser=algorithm, grad_clip=2, layer_decay=0.6)
        states.append(train_on_fixed_gradients(model, [optimiser]))
    torch.testing.assert_close(*states, atol=0, rtol=0)


def test_muon_flattens_channels_last_convolutions():
    convolution, linear = nn.Conv2d(3, 8, 2).to(memory_format=torch.channels_last), nn.Linear(12, 8)
    linear.load_state_dict({"weight": convolution.weight.flatten(1), "bias": convolution.bias})
    for model in (convolution, linear):
        train_on_fixed_gradients(model, [attach_optimiser(model, optimiser="muon")])
    torch.testing.assert_close(convolution.weight.flatten(1), linear.weight)


def count_elements(values_by_parameter):
    """Return the number of elements that have each value. It is independent of the parameters' names."""
    counts = {}
    for parameter, value in values_by_parameter.items():
        counts[value] = counts.get(value, 0) + parameter.numel()
    return counts


@pytest.mark.parametrize(
    ("torchvision_name", "timm_name"),
    [("resnet18", "resnet18"), ("vit_b_32", "vit_base_patch32_224"), ("convnext_tiny", "convnext_tiny")],
)
def test_groups_match_timm(torchvision_name, timm_name):
    with torch.device("meta"):
        timm_model = timm.create_model(timm_name)
        torchvision_model = torchvision.models.get_model(torchvision_name)
    exempt_names = getattr(timm_model, "no_weight_decay", tuple)()
    groups = param_groups_layer_decay(timm_model, 1, exempt_names, layer_decay=0.5)
    expected = {
        p: (group["lr_scale"], not group["weight_decay"]) for group in groups for p in group["params"]
    }
    for model in (timm_model, torchvision_model):
        exempt = find_vector_parameters(model)
        actual = {p: (0.5**depth, p in exempt) for p, depth in compute_layer_depths(model, "").items()}
        assert count_elements(actual) == count_elements(expected)


def test_layer_decay_without_layer_order_is_refused():
    with pytest.raises(InputError, match=r"layer_decay requires a layer order.*arch=mine"):
        attach_optimiser(nn.Linear(2, 2), arch="mine", layer_decay=0.5)


def test_beta2_with_user_optimiser_is_refused():
    with pytest.raises(InputError, match=r"beta2=0\.9 has no effect"):
        Supervised().validate_recipe(Recipe(optimiser="torch.optim:AdamW", beta2=0.9))


def test_beta2_is_in_key_only_with_second_moment():
    def compute_keys(optimiser):
        return {Recipe(optimiser=optimiser, beta2=beta2).compute_key("") for beta2 in (0.9, 0.999)}

    assert [len(compute_keys(name)) for name in ALGORITHMS] == [1, 1, 2, 2, 2, 1, 2]


def test_values_of_optimiser_fields_share_step_config():
    recipes = [Recipe(optimiser="adamw", beta2=x, grad_clip=x, layer_decay=x) for x in (0.5, 0.9)]
    assert create_step_config(recipes[0]) == create_step_config(recipes[1])


def test_fused_update_declines_unimplemented_steps():
    assert update.is_supported(create_step_config(Recipe(grad_clip=1)))
    recipes = [Recipe(layer_decay=0.5), *(Recipe(optimiser=name) for name in ALGORITHMS[2:])]
    assert not any(update.is_supported(create_step_config(recipe)) for recipe in recipes)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_step_reads_no_tensor_value(algorithm):
    """A meta tensor has no values, so a step that would wait for the device raises."""
    model = LayeredNetwork().to("meta")
    optimiser = attach_optimiser(model, optimiser=algorithm, beta2=0.9, grad_clip=1, layer_decay=0.5)
    for weight in model.parameters():
        weight.grad = torch.empty_like(weight)
    optimiser.step()
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.gpu
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_graph_replays_new_hyperparameters(algorithm):
    from texbias.training.runtime.candidates import CANDIDATES

    fields = {"optimiser": algorithm, "beta2": 0.9, "grad_clip": 0.5, "layer_decay": 0.7}
    recipe = Recipe(arch="resnet18", resolution=32, batch_size=8, **fields)
    builder = StepBuilder(create_step_config(recipe), torch.device("cuda"), torch.float32, plain=True)
    initial_modules, changes = builder.build_parts()[0], []
    for candidates in (CANDIDATES[:1], []):
        slot = builder.build_slot(candidates)
        slot.objective.reset(initial_modules, recipe)
        slot.objective.set_learning_rate(1e-3)
        slot.step(*builder.example_batch)
        changes.append(slot.objective.model.fc.weight.detach() - initial_modules["model"].fc.weight.detach())
    assert (changes[0] - changes[1]).norm() < 0.05 * changes[1].norm()
