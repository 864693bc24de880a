"""Presets, the fields' keys, and the combinations that planning refuses."""

import pickle

import pytest
import torch
import torch.nn.functional as F

from texbias import InputError, Recipe
from texbias.config.grid import Grid
from texbias.config.named_presets import NAMED_PRESETS
from texbias.training.objectives import create_objective
from texbias.training.runtime.step_builder import StepBuilder
from texbias.training.step_config import StepConfig
from texbias.training.transforms.validation import validate_transforms


def compute_index_loss(logits, targets):
    return -logits.log_softmax(1).gather(1, targets[:, None]).mean()


def compute_soft_loss(logits, targets):
    return F.kl_div(logits.log_softmax(1), targets, reduction="batchmean")


compute_soft_loss.accepts_soft_targets = True

INDEX_LOSS, SOFT_LOSS = (
    f"tests.training.transforms.test_fields:compute_{kind}_loss" for kind in ("index", "soft")
)


def validate_fields(**fields):
    recipe = Recipe(**fields)
    validate_transforms(recipe, create_objective(recipe.get_component("objective")))


def compute_key(**fields):
    return Recipe(**fields).resolve_steps(5000).compute_key("images")


@pytest.mark.parametrize("preset", NAMED_PRESETS)
def test_preset_has_the_key_of_its_fields(preset):
    validate_fields(preset=preset)
    assert compute_key(preset=preset) == compute_key(**NAMED_PRESETS[preset])


def test_given_fields_take_precedence_over_a_preset_in_any_order():
    fields = {"lr": 0.1, "steps": 7, "lr_wd": 1e-3, "mixup": 0}
    expected = Recipe(preset="deit", **fields)
    assert Recipe(preset="deit").replace(**fields) == expected
    assert pickle.loads(pickle.dumps(Recipe(**fields))).replace(preset="deit") == expected
    assert (expected.lr, expected.steps, expected.epochs, expected.weight_decay) == (0.1, 7, None, None)
    assert (expected.mixup, expected.cutmix, expected.optimiser) == (0, 1, "adamw")


def test_preset_axis_replaces_every_value_of_the_base_preset():
    grid = Grid(Recipe(preset="deit", epochs=3)).apply_overrides({"preset": ["none", "resnet_a3"], "lr": 1})
    assert grid.list_recipes() == [Recipe(epochs=3, lr=1), Recipe(preset="resnet_a3", epochs=3, lr=1)]


def test_preset_axis_is_linked_to_the_fields_that_no_other_axis_sets():
    preset_fields, lr_fields = Grid(axes={"preset": ["none", "deit"], "lr": [0.1, 1]}).list_axis_fields()
    assert {"mixup", "epochs", "steps"} < set(preset_fields)
    assert (preset_fields[0], "lr" in preset_fields, lr_fields) == ("preset", False, ["lr"])


def test_demo_shrinks_a_preset():
    (recipe,) = Grid(axes={"preset": "torchvision_v2"}).to_demo().list_recipes()
    assert (recipe.resolution, recipe.steps, recipe.epochs, recipe.repeats) == (32, 250, None, 4)


def test_demo_omits_drop_path_only_for_its_own_network():
    for axes, expected in (({}, None), ({"arch": "convnext_tiny"}, 0.1)):
        (recipe,) = Grid(axes={"preset": "deit"} | axes).to_demo().list_recipes()
        assert recipe.drop_path == expected


def test_parent_preset_axis_is_linked_to_the_parent_fields():
    (fields,) = Grid(Recipe(init="parent"), {"init.preset": ["none", "deit"]}).list_axis_fields()
    assert {"init.mixup", "init.epochs", "init.steps"} < set(fields) and "mixup" not in fields


def test_fields_without_effect_are_not_in_the_key():
    unused = {"magnitude": 5, "noise_sigma": 1, "sobel_scale": 2, "cutout_size": 1, "erasing_fill": "noise"}
    unused |= {"dvd_months": 1, "dvd_beta": 1, "dvd_lambda": 1, "blur_schedule": "0:0", "colour_schedule": 1}
    assert compute_key(**unused) == compute_key()
    assert compute_key(augment="randaugment", magnitude=9) == compute_key(augment="randaugment")
    assert compute_key(blur_schedule="2.0:2") == compute_key(blur_schedule=2)


@pytest.mark.parametrize(
    "fields",
    [
        {"mixup": 0.2, "objective": "rotation"},
        {"label_smoothing": 0.1, "objective": "exemplar"},
        {"cutmix": 1, "objective": INDEX_LOSS},
        {"mixup": 1, "batch_size": 1},
        {"label_smoothing": 0.1, "labeling": "multilabel"},
        {"loss": "bce", "objective": SOFT_LOSS},
        {"loss": "bce", "objective": "rotation"},
        {"rotate": 0.5, "objective": "rotation"},
        {"repeats": 2, "objective": "exemplar"},
        {"magnitude": 2.5, "augment": "augmix"},
        {"layer_decay": 0.5, "readout": "linear"},
        {"erasing": 1.5},
        {"blur_schedule": "4:"},
        {"colour_schedule": "0:nan"},
        {"preset": "v3"},
    ],
    ids=str,
)
def test_invalid_combination_is_refused_with_the_name_of_the_field(fields):
    field, value = next(iter(fields.items()))
    with pytest.raises(InputError, match=f"^{field}={value} is not possible"):
        validate_fields(**fields)


def test_user_loss_that_accepts_soft_targets_gets_them_in_the_captured_batch():
    validate_fields(mixup=1, objective=SOFT_LOSS)
    step_config = StepConfig("small_cnn", 3, 16, 4, 2, SOFT_LOSS, has_soft_targets=True)
    builder = StepBuilder(step_config, torch.device("cpu"), torch.float32, plain=False)
    torch.testing.assert_close(builder.example_batch[1].sum(1), torch.ones(4))
    slot = builder.build_slot([])
    slot.objective.reset(slot.objective.module_dict, Recipe())
    assert slot.step(*builder.example_batch) > 0
