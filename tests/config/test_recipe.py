import pytest
from hypothesis import given
from hypothesis import strategies as st

from texbias import InputError, Recipe
from texbias.config.fields import FIELDS, parse_field
from texbias.config.values import format_value


def test_keys_are_pinned():
    assert Recipe().compute_key("images") == "73223b3b28c5208e6951"
    recipe = Recipe(arch="small_cnn", lr=0.03, lr_wd=1e-4, crop="center", seed=2)
    assert recipe.compute_key("images") == "1bc42feb16579ce19d32"


def test_defaults_are_pinned_because_keys_omit_them():
    expected = {
        "arch": "resnet50",
        "labeling": "superclass",
        "images_per_class": 1000,
        "resolution": 224,
        "crop": "random",
        "flip": True,
        "batch_size": 256,
        "steps": 40_000,
        "lr": 0.1,
        "weight_decay": 1e-4,
        "momentum": 0.9,
        "warmup": 0.05,
        "intervention": "none",
        "seed": 0,
        "drop_path": "auto",
        **{"data": None, "lr_wd": 1e-5, "objective": "supervised", "init": "none", "readout": "none"},
        **{"split": 0, "train_fraction": 1, "holdout": 0, "normalise": "auto", "min_area": 0.08},
        "stylized_fraction": "none",
        **{"colour": 0, "colour_kind": "simclr", "blur": 0, "noise": 0, "part_size": "all", "epochs": "none"},
        **{"optimiser": "sgd", "decay_norms": False, "schedule": "cosine", "milestones": "1/3:2/3"},
        **{"lr_decay": 0.975, "ema": 0, "evaluations": "auto", "keep": "last"},
        **{"augmentation": "none", "layout": "auto"},
        **dict.fromkeys(("grey", "sobel", "rotate", "cutout", "erasing"), 0),
        **dict.fromkeys(("mixup", "cutmix", "label_smoothing"), 0),
        **dict.fromkeys(("augment", "blur_schedule", "colour_schedule", "contrast_schedule"), "none"),
        **{"noise_sigma": 0.1, "sobel_scale": 1, "cutout_size": 0.5, "erasing_fill": "zero", "repeats": 1},
        **{"magnitude": "auto", "loss": "ce", "preset": "none"},
        **{"dvd_months": 300, "dvd_beta": 1e-4, "dvd_lambda": 150},
        **{"beta2": 0.999, "grad_clip": 0, "layer_decay": 1, "gpus": 1},
    }
    assert Recipe().to_params() == expected


def test_equivalent_values_have_equal_keys():
    recipes = [Recipe(lr=lr) for lr in (0.3, "3e-1", 0.1 * 3)] + [Recipe(lr=0.3, lr_wd=3e-5, data="renamed")]
    assert len({recipe.compute_key("images") for recipe in recipes}) == 1


def test_every_training_input_changes_key():
    changes = {
        "arch": "alexnet",
        "labeling": "fine",
        "images_per_class": None,
        "resolution": 64,
        "crop": "none",
        "flip": False,
        "batch_size": 1,
        "steps": 1,
        "lr": 1,
        "weight_decay": 0,
        "lr_wd": 1,
        "momentum": 0,
        "warmup": 0,
        "seed": 1,
        "objective": "rotation",
        "init": "pretrained",
        "readout": "linear",
        "drop_path": 0,
        "split": 1,
        "train_fraction": 0.5,
        "holdout": 0.1,
        "stylized_fraction": 0,
        "normalise": "data",
        "min_area": 0.5,
        "colour": 1,
        "colour_kind": "inception",
        "blur": 1,
        "noise": 1,
        **dict.fromkeys(("grey", "sobel", "rotate", "cutout", "erasing", "mixup", "cutmix"), 1),
        **dict.fromkeys(("blur_schedule", "colour_schedule", "contrast_schedule", "preset"), "dvd"),
        **dict.fromkeys(("noise_sigma", "sobel_scale", "cutout_size", "label_smoothing"), 0.2),
        **dict.fromkeys(("dvd_months", "dvd_beta", "dvd_lambda", "magnitude"), 1),
        **{"erasing_fill": "noise", "augment": "randaugment", "repeats": 2, "loss": "bce"},
        **{"beta2": 0.9, "grad_clip": 1, "layer_decay": 0.5, "gpus": 2},
        "part_size": 32,
        "epochs": 2,
        "optimiser": "adam",
        "decay_norms": True,
        "schedule": "constant",
        "milestones": "0.5",
        "lr_decay": 0.5,
        "ema": 0.9,
        "evaluations": 3,
        "keep": "best",
        "augmentation": "mine:erase",
    }
    assert set(changes) == set(FIELDS) - {"data", "intervention", "layout"}
    prerequisites = {
        "colour_kind": {"colour": 1},
        "beta2": {"optimiser": "adam"},
        **{"noise_sigma": {"noise": 1}, "sobel_scale": {"sobel": 1}, "cutout_size": {"cutout": 1}},
        **{"erasing_fill": {"erasing": 1}, "magnitude": {"augment": "randaugment"}},
        **{field: {"contrast_schedule": "dvd"} for field in ("dvd_months", "dvd_beta", "dvd_lambda")},
        "milestones": {"schedule": "step"},
        "lr_decay": {"schedule": "exponential"},
    }
    recipes = [Recipe(**{field: value}, **prerequisites.get(field, {})) for field, value in changes.items()]
    recipes += [Recipe(schedule="step"), Recipe(schedule="exponential")]
    keys = [recipe.resolve_steps(1000).compute_key("a") for recipe in recipes]
    keys += [
        Recipe().compute_key("a"),
        Recipe().compute_key("b"),
        Recipe().compute_key("a", "code"),
        Recipe().compute_key("a", "", "w"),
    ]
    assert len(set(keys)) == len(keys)


def test_weight_decay_and_lr_wd_are_mutually_exclusive():
    recipe = Recipe(lr=0.5, weight_decay=0.1).replace(lr_wd=1e-3)
    assert (recipe.to_params()["weight_decay"], recipe.to_params()["lr_wd"]) == (0.002, 1e-3)
    assert recipe.replace(weight_decay=0.2).to_params()["lr_wd"] == 0.1
    with pytest.raises(InputError, match="not both"):
        Recipe(weight_decay=0.1, lr_wd=0.1)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("lr", 0),
        ("lr", "nan"),
        ("lr", "inf"),
        ("lr", ""),
        ("steps", 1.5),
        ("steps", True),
        ("seed", -1),
        ("crop", "centre"),
    ],
)
def test_invalid_value_raises_input_error(field, value):
    with pytest.raises(InputError, match=f"{field}={value} is not possible"):
        Recipe(**{field: value})


def test_unknown_field_error_suggests_closest_name():
    with pytest.raises(InputError, match="Did you mean weight_decay"):
        parse_field("weight_decy", 1)


@given(st.floats(1e-9, 1e3), st.floats(1e-9, 1), st.integers(0, 2**32 - 1))
def test_key_round_trips_through_logged_params(lr, lr_wd, seed):
    recipe = Recipe(lr=lr, lr_wd=min(lr_wd, lr), seed=seed, data="d")
    logged = {name: format_value(value) for name, value in recipe.to_params().items() if name != "lr_wd"}
    assert Recipe(**logged).compute_key("a") == recipe.compute_key("a")


def test_key_omits_inactive_fields():
    inactive_fields = {
        "min_area": 0.5,
        "colour_kind": "inception",
        "part_size": 512,
        "milestones": "0.1",
        "lr_decay": 0.5,
    }
    assert Recipe(crop="center", **inactive_fields).compute_key("a") == Recipe(crop="center").compute_key("a")


def test_epochs_resolve_to_steps_and_are_mutually_exclusive_with_them():
    recipe = Recipe(steps=7, batch_size=64).replace(epochs=90)
    assert recipe.resolve_steps(36).compute_key("a") == Recipe(steps=90, batch_size=64).compute_key("a")
    assert recipe.resolve_steps(36).replace(lr=1).resolve_steps(65).steps == 180
    assert recipe.replace(steps=5).resolve_steps(36).to_params()["epochs"] == "none"
    with pytest.raises(InputError, match="not both"):
        Recipe(steps=5, epochs=1)


def test_parent_inherits_arch_and_seed_but_not_training_fields():
    child = Recipe(arch="alexnet", seed=2, lr=0.5, crop="mild", init={"epochs": 3, "lr_wd": 1e-3})
    parent = child.replace(**{"init.steps": "9", "init.objective": "rotation"}).get_lineage()[1]
    assert parent == Recipe(arch="alexnet", seed=2, steps=9, lr_wd=1e-3, objective="rotation")
    full_recipe = Recipe(arch="alexnet", epochs=2, init={"lr": 0.3})
    assert child.replace(init=full_recipe).get_lineage()[1:] == full_recipe.get_lineage()
