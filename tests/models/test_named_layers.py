import pytest
import timm
import torch
from torch import nn

from texbias import InputError
from texbias.models.architectures.small_cnn import build_small_cnn
from texbias.models.blocks import find_block_at_depth, list_block_names
from texbias.models.build import build_model
from texbias.models.layers import LayerReader, activations, find_head_name, to_feature_map
from texbias.models.readout import build_with_readout


class OutOfOrderNetwork(nn.Module):
    """Registers its head first, runs one module twice, and never runs another."""

    def __init__(self):
        super().__init__()
        self.head, self.unused = nn.Linear(4, 3), nn.Linear(4, 3)
        self.stem, self.again = nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 1)
        self.norm, self.drop = nn.BatchNorm2d(4), nn.Dropout()

    def forward(self, images):
        maps = self.again(self.again(self.norm(self.stem(images).relu_())))
        return self.head(self.drop(maps.mean((2, 3))))


def test_layers_are_read_in_call_order_without_changing_the_model():
    model, images = OutOfOrderNetwork(), torch.randn(5, 3, 6, 6)
    model.stem.eval()
    state, random_state = {k: v.clone() for k, v in model.state_dict().items()}, torch.get_rng_state()
    outputs = activations(model, images, ["stem", "again", "features"])
    assert find_head_name(model, 6) == "head"
    for name, message in (("unused", "has no output"), ("agan", "Did you mean again")):
        with pytest.raises(InputError, match=message):
            activations(model, images, [name])

    assert model.training and model.norm.training and not model.stem.training
    assert all(torch.equal(value, state[name]) for name, value in model.state_dict().items())
    assert torch.equal(random_state, torch.get_rng_state())
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    assert torch.equal(outputs["stem"], model.stem(images)) and outputs["stem"].min() < 0
    assert torch.equal(outputs["features"], outputs["again"].mean((2, 3)))
    assert torch.equal(model.head(outputs["features"]), model.eval()(images))
    assert not outputs["stem"].requires_grad


@pytest.mark.parametrize(
    ("arch", "head", "deep", "shallow"),
    [
        ("resnet50", "fc", "layer3.4", "layer1.1"),
        ("timm:resnet50", "fc", "layer3.4", "layer1.1"),
        ("timm:resnetv2_50", "head.fc", "stages.2.blocks.4", "stages.0.blocks.1"),
    ],
)
def test_resnet50_aliases_head_and_block_depths(arch, head, deep, shallow):
    with torch.device("meta"):
        layers = LayerReader.from_resolution(build_model(arch, 16, 224), 224)
    outputs = layers.read_activations(torch.zeros(2, 3, 224, 224, device="meta"), ["pre-pool", "post-pool"])
    assert [output.shape for output in outputs.values()] == [(2, 2048, 7, 7), (2, 2048)]
    assert layers.head_layer == head
    assert (find_block_at_depth(layers, 3 / 4), find_block_at_depth(layers, 1 / 8)) == (deep, shallow)
    assert sum("layer" in name or "blocks" in name for name in list_block_names(layers)) == 16


def test_alexnet_has_the_papers_layers():
    model, images = build_model("small_alexnet", 4, 64).eval(), torch.randn(2, 3, 64, 64)
    outputs = activations(model, images, ["pool3", "fc6", "fc7", "features"])
    assert torch.equal(outputs["pool3"], model.features(images))
    assert torch.equal(outputs["fc6"], model.classifier[:3](model.avgpool(outputs["pool3"]).flatten(1)))
    assert torch.equal(model.classifier[-1](outputs["fc7"]), model(images))
    assert torch.equal(outputs["features"], outputs["fc7"])
    readout = LayerReader.from_resolution(build_with_readout("small_alexnet", 4, 64, "linear"), 64)
    assert "pool3" in readout and "fc6" not in readout


@pytest.mark.parametrize("arch", ["test_resnet", "test_vit"])
def test_backbone_features_equal_its_output(arch):
    model, images = timm.create_model(arch, num_classes=0).eval(), torch.randn(1, 3, 160, 160)
    assert torch.equal(activations(model, images, ["features"])["features"], model(images))
    with pytest.raises(InputError, match="does not end in"):
        find_head_name(model, 160)


def test_a_convolutional_head_has_pooled_features():
    head = nn.Conv2d(4, 3, 1)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), head, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    outputs = activations(model, torch.randn(2, 3, 8, 8), ["0", "features"])
    assert find_head_name(model, 8) == "1" and torch.equal(
        outputs["features"], outputs["0"].flatten(2).mean(2)
    )


def test_pre_pool_stays_the_last_map_when_that_has_one_position():
    outputs = activations(build_small_cnn(3), torch.randn(2, 3, 16, 16), ["pre-pool"])
    assert outputs["pre-pool"].shape == (2, 128, 1, 1)


@pytest.mark.parametrize("shape", [(2, 5, 3, 3), (2, 3, 3, 5), (2, 9, 5)])
def test_channels_are_found_in_any_layout(shape):
    assert to_feature_map(torch.zeros(shape)).shape == (2, 5, 9)
