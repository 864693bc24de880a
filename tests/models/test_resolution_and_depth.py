"""Stochastic depth, and initial weights from another resolution."""

from types import SimpleNamespace

import pytest
import timm
import torch
from timm.layers import DropPath
from torchvision.models.vision_transformer import VisionTransformer, interpolate_embeddings
from torchvision.ops import StochasticDepth

from texbias import InputError, Recipe
from texbias.config.components import Component
from texbias.models.build import build_model
from texbias.models.footprint import measure_footprint
from texbias.models.position_embedding import resample_position_embeddings
from texbias.models.published import load_external_weights
from texbias.models.readout import load_backbone
from texbias.training.step_config import StepConfig

TINY_VIT = {"embed_dim": 12, "depth": 3, "num_heads": 3}


def build_network(**fields):
    head = SimpleNamespace(output_names=("a", "b"))
    with torch.device("meta"):
        return StepConfig.from_recipe(Recipe(resolution=32, **fields), head).build_network(2)


def test_drop_path_rises_linearly_to_the_last_block():
    model = build_model(
        Recipe(arch=Component("vit_tiny_patch16_224", **TINY_VIT), drop_path=0.2).get_component("arch"), 2, 32
    )
    rates = [module.drop_prob for module in model.modules() if isinstance(module, DropPath)]
    assert rates == pytest.approx([0.1, 0.1, 0.2, 0.2])


@pytest.mark.parametrize(("drop_path", "expected"), [("auto", 0.1), (0, 0), (0.34, 0.34)])
def test_drop_path_replaces_the_rate_of_torchvision(drop_path, expected):
    model = build_network(arch="convnext_tiny", drop_path=drop_path)
    rates = [module.p for module in model.modules() if isinstance(module, StochasticDepth)]
    assert rates == pytest.approx(torch.linspace(0, expected, 18).tolist())


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"arch": "resnet18"}, "drop_path=0.1 requires .* Try arch=timm:resnet18"),
        ({"arch": "small_cnn"}, "drop_path=0.1 requires"),
        ({"arch": "timm:vgg11"}, "drop_path=0.1 requires"),
        ({"arch": "convnext_atto", "readout": "linear"}, "drop_path has no effect"),
        ({"arch": "convnext_atto(drop_path_rate=0.2)"}, "not both"),
    ],
)
def test_drop_path_without_effect_is_refused(fields, message):
    with pytest.raises(InputError, match=message):
        build_network(drop_path=0.1, **fields)


@pytest.mark.parametrize(
    ("name", "arguments", "sizes"),
    [
        ("vit_tiny_patch16_224", TINY_VIT, (64, 32)),
        ("vit_small_patch14_reg4_dinov2", TINY_VIT, (28, 70)),
        ("deit_tiny_distilled_patch16_224", TINY_VIT, (32, 48)),
        ("beit_base_patch16_224", TINY_VIT, (64, 32)),
        ("swin_tiny_patch4_window7_224", {"embed_dim": 6}, (224, 64)),
    ],
)
def test_file_from_another_resolution_gives_the_features_of_timm(tmp_path, name, arguments, sizes):
    arch, path = Component(name, **arguments), tmp_path / "weights.pt"
    state = build_model(arch, 5, sizes[0]).state_dict()
    torch.save({key: torch.randn_like(value) / 4 for key, value in state.items()}, path)
    expected = timm.create_model(
        name,
        pretrained=True,
        pretrained_cfg_overlay={"file": path, "num_classes": 5, "custom_load": False},
        img_size=sizes[1],
        **arguments,
    ).eval()
    images = torch.randn(1, 3, sizes[1], sizes[1])
    # The second is the path of a parent run's weights.
    for weights in (load_external_weights(str(path), arch, sizes[1]).state_dict, torch.load(path)):
        load_backbone(model := build_model(arch, 3, sizes[1]).eval(), weights, sizes[1])
        torch.testing.assert_close(model.forward_features(images), expected.forward_features(images))


def test_torchvision_embedding_keeps_its_class_token_and_orientation():
    small, large = (VisionTransformer(size, 4, 1, 1, 2, 4) for size in (16, 32))
    state = small.state_dict()
    state["encoder.pos_embedding"][0, 1:] = torch.cartesian_prod(torch.arange(4.0), torch.arange(4.0))
    actual = resample_position_embeddings(large, state)["encoder.pos_embedding"]
    expected = interpolate_embeddings(32, 4, state)["encoder.pos_embedding"]
    assert torch.equal(actual[0, 0], expected[0, 0])
    torch.testing.assert_close(actual, expected, atol=0.3, rtol=0)  # torchvision aligns the corners


def test_plan_warns_of_pixels_outside_the_patches(caplog):
    measure_footprint(Component("vit_tiny_patch16_224", **TINY_VIT), 2, 32, 2)
    padding = {"dynamic_img_pad": True, "dynamic_img_size": True}
    measure_footprint(Component("vit_tiny_patch16_224", **padding, **TINY_VIT), 2, 40, 2)
    assert not caplog.text
    measure_footprint(Component("vit_tiny_patch16_224", **TINY_VIT), 2, 40, 2)
    assert "ignores the last 8 rows" in caplog.text
