import numpy as np
import pytest

from texbias import InputError, Recipe
from texbias.config.definitions import load_sweep
from texbias.config.grid import Grid, parse_assignments
from texbias.config.options import Options


def list_field_values(grid, *fields):
    return [tuple(recipe.to_params()[field] for field in fields) for recipe in grid.list_recipes()]


def test_lr_wd_sweep_and_demo_have_expected_recipes():
    grid, path = load_sweep("lr_wd")
    assert path.stem == "lr_wd" and len(grid.list_recipes()) == 108
    fields = ("arch", "steps", "batch_size", "crop", "images_per_class", "resolution")
    assert set(list_field_values(grid, *fields)) == {("resnet50", 40_000, 256, "random", 1000, 224)}
    assert list_field_values(grid.to_demo(), "arch") == [("small_cnn",)] * 32


def test_overrides_fix_fields_add_axes_and_replace_exclusive_fields():
    grid = Grid(axes={"lr": np.array([0.1, 1]), "lr_wd": [1e-4, 1e-3]})
    overrides = parse_assignments(["lr=0.5,5e-1", "weight_decay=0.2", "crop=random, center"])
    overridden = grid.apply_overrides(overrides)
    assert list_field_values(overridden, "lr", "lr_wd", "crop") == [
        (0.5, 0.1, "random"),
        (0.5, 0.1, "center"),
    ]


def test_axis_value_can_set_multiple_fields():
    grid = Grid(axes={"arch": [{"arch": "alexnet", "lr": 0.01}, {"arch": "resnet50", "lr": 0.3}]})
    assert list_field_values(grid, "arch", "lr") == [("alexnet", 0.01), ("resnet50", 0.3)]
    assert list_field_values(grid.apply_overrides({"arch": "alexnet"}), "arch", "lr") == [("alexnet", 0.01)]
    assert list_field_values(grid.apply_overrides({"lr": 1}), "arch", "lr") == [
        ("alexnet", 1),
        ("resnet50", 1),
    ]


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: Grid(axes={"lr": []}), "from 1 to"),
        (lambda: Grid(axes={"lr_wd": 1, "weight_decay": 1}), "not both"),
        (lambda: Grid(axes={"arch": [{"arch": "a", "lr": 1}], "lr": [1]}), "both set lr"),
        (lambda: Grid(axes={"seed": range(10**9)}), "from 1 to 100,000"),
        (
            lambda: Grid(axes={"seed": range(999), "steps": range(1, 1000)}).list_recipes(),
            "998,001 runs .999 seed × 999 steps",
        ),
        (lambda: Grid(axes={"weight_decay": "0..1"}), "log scale, so its lower bound must be above 0"),
        (lambda: Options(out=f"{__file__}/results").output_directory, "--out must be a directory"),
        (lambda: parse_assignments(["lr"]), "KEY=VALUE"),
        (lambda: parse_assignments(["lr=1", "lr=2"]), "given twice"),
        (lambda: load_sweep("lr-wd"), "Did you mean lr_wd"),
        (lambda: Options(data=["a/x", "b/x"]).resolve_data_paths(), "NAME=PATH"),
        (lambda: Options(data=[""]).resolve_data_paths(), "empty path"),
    ],
)
def test_invalid_axis_or_option_raises_input_error(action, message):
    with pytest.raises(InputError, match=message):
        action()


SWEEP_YAML = "base:\n  crop: none\n  flip: no\n  steps: 010\naxes:\n  lr: [1e-3, 0.1]\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_values_parse_like_set_option(tmp_path, encoding):
    (tmp_path / "mine.yaml").write_bytes(SWEEP_YAML.replace("\n", "\r\n").encode(encoding))
    grid, path = load_sweep(str(tmp_path / "mine.yaml"))
    assert path.stem == "mine"
    assert grid.list_recipes() == [Recipe(crop="none", flip=False, steps=10, lr=lr) for lr in (0.001, 0.1)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SWEEP_YAML + "  lr: 1\n", "lr is given twice.*line 7"),
        (SWEEP_YAML.replace("axes", "axis"), "Did you mean axes"),
        (SWEEP_YAML.replace("steps", "step"), "Did you mean steps"),
        (SWEEP_YAML.replace("010", "[1, 2]"), "Move it to axes"),
        (SWEEP_YAML.replace("]", ""), "line 6"),
        (SWEEP_YAML.replace("  crop", "\tcrop"), "tab.*line 2"),
        ("", "sections"),
    ],
)
def test_invalid_yaml_raises_input_error(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_sweep(str(tmp_path / "mine.yaml"))


def test_init_override_preserves_baseline_parent():
    labeling = load_sweep("labeling")[0].apply_overrides({"seed": 0})
    for inits in (["none"], ["none", "pretrained"]):
        expected = [("none", init) for init in inits] * 4 + [("linear", "parent")]
        assert list_field_values(labeling.apply_overrides({"init": inits}), "readout", "init") == expected
    declared = Grid(axes={"init": ["none", "pretrained"], "lr": [1, {"lr": 2, "init": {"steps": 3}}]})
    assert list_field_values(declared, "lr", "init") == [(1, "none"), (2, "parent"), (1, "pretrained")]
    # If every value has a parent, `init` replaces the parents.
    assert set(list_field_values(load_sweep("objectives")[0].apply_overrides({"init": "none"}), "init")) == {
        ("none",)
    }


@pytest.mark.parametrize("variant", ["real", "demo", "overridden"])
def test_transfer_parents_have_keys_of_labeling_runs(variant):
    labeling, transfer = (load_sweep(name)[0] for name in ("labeling", "transfer"))
    if variant == "demo":
        labeling, transfer = labeling.to_demo(), transfer.to_demo()
    else:
        labeling = labeling.apply_overrides({"data": ["set1", "set2", "set3"]})
    if variant == "overridden":
        labeling = labeling.apply_overrides({"arch": "resnet18", "init": "none", "epochs": 3})
        transfer = transfer.apply_overrides({"arch": "resnet18", "init.init": "none", "init.epochs": 3})
    parents = {recipe.get_lineage()[1].resolve_steps(900) for recipe in transfer.list_recipes()}
    keys = {recipe.resolve_steps(900).compute_key(recipe.data) for recipe in labeling.list_recipes()}
    assert len(parents) == (4 if variant == "demo" else 36)
    assert {parent.compute_key(parent.data) for parent in parents} <= keys
