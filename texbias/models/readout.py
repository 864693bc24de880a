"""Transfer learning: a new head for fine-tuning, or a readout on a frozen backbone."""

from collections.abc import Mapping

import torch
from torch import nn

from texbias.config.components import Component
from texbias.errors import InputError
from texbias.models.build import build_model
from texbias.models.layers import find_head_name
from texbias.models.position_embedding import resample_position_embeddings

_MAX_MLP_WIDTH = 4096  # Hermann & Kornblith 5.1.3

# The layer types of a fully connected classifier, such as AlexNet's.
_CLASSIFIER_LAYER_TYPES = (nn.Linear, nn.Dropout, nn.ReLU, nn.Hardswish, nn.GELU, nn.Tanh)


def build_with_readout(arch: str | Component, output_count: int, resolution: int, readout: str) -> nn.Module:
    if (
        readout != "none"
        and dict(Component(arch).arguments).get("drop_path")
        and not Component(arch).is_user_defined
    ):
        raise InputError(f"drop_path has no effect with readout={readout}, which freezes the backbone.")
    model = build_model(arch, output_count, resolution)
    if readout != "none":
        _attach_readout(model, readout, resolution)
    return model


def _attach_readout(model: nn.Module, readout: str, resolution: int) -> None:
    """Freeze all but the classifier, and make that a linear layer or an MLP with two hidden layers.

    A classifier that already has that form (ResNet's is linear, and AlexNet's is an MLP) keeps its layers.
    """
    names = _find_classifier_layers(model, resolution)
    linear_names = [name for name in names if isinstance(model.get_submodule(name), nn.Linear)]
    if not linear_names and readout == "mlp":
        raise InputError("readout=mlp requires a network that ends in a linear layer.")
    if linear_names and len(linear_names) != {"linear": 1, "mlp": 3}[readout]:
        input_count = model.get_parameter(f"{linear_names[0]}.weight").shape[1]
        output_count = model.get_parameter(f"{linear_names[-1]}.weight").shape[0]
        for name in names:
            model.set_submodule(name, nn.Identity())
        build_readout = nn.Linear if readout == "linear" else _build_mlp
        model.set_submodule(linear_names[0], build_readout(input_count, output_count))
    model.requires_grad_(False)
    trainable_names = names if readout == "mlp" else linear_names or names
    for name in trainable_names:
        model.get_submodule(name).requires_grad_(True)
    vars(model)["readout_layers"] = trainable_names


def _build_mlp(input_count: int, output_count: int) -> nn.Module:
    width = min(2 * input_count, _MAX_MLP_WIDTH)
    hidden = [[nn.Linear(fan_in, width), nn.ReLU(), nn.Dropout()] for fan_in in (input_count, width)]
    return nn.Sequential(*hidden[0], *hidden[1], nn.Linear(width, output_count))


def _find_classifier_layers(model: nn.Module, resolution: int) -> list[str]:
    """Return the names of the head and of the fully connected layers before it in its `Sequential`."""
    head = find_head_name(model, resolution)
    parent_name, _, child_name = head.rpartition(".")
    parent = model.get_submodule(parent_name)
    if not (isinstance(parent, nn.Sequential) and isinstance(parent.get_submodule(child_name), nn.Linear)):
        return [head]
    child_names = list(parent._modules)
    first_index = last_index = child_names.index(child_name)
    while first_index and isinstance(parent[first_index - 1], _CLASSIFIER_LAYER_TYPES):
        first_index -= 1
    while not isinstance(parent[first_index], nn.Linear | nn.Dropout):  # skips the backbone's last activation
        first_index += 1
    return [f"{parent_name}.{name}".lstrip(".") for name in child_names[first_index : last_index + 1]]


def unfreeze_norm_statistics(model: nn.Module) -> None:
    """For a frozen, untrained backbone, whose features vanish under batch norm's initial statistics."""
    vars(model)["adapting_layers"] = [
        name for name, module in model.named_modules() if isinstance(module, nn.modules.batchnorm._NormBase)
    ]


def set_training_mode(model: nn.Module) -> None:
    """Call `model.train()`, but leave a frozen backbone in eval mode: fixed statistics and no dropout."""
    model.train("readout_layers" not in vars(model))
    for name in (*vars(model).get("readout_layers", ()), *vars(model).get("adapting_layers", ())):
        model.get_submodule(name).train()


def load_backbone(model: nn.Module, state_dict: Mapping[str, torch.Tensor], resolution: int) -> None:
    """Load `state_dict` into `model`, except for the head or readout, which keeps its initial weights."""
    expected, state_dict = model.state_dict(), resample_position_embeddings(model, state_dict)
    readout_layers = vars(model).get("readout_layers")
    classifier_layers = readout_layers or _find_classifier_layers(model, resolution)
    timm_heads = getattr(model, "pretrained_cfg", {}).get("classifier")
    all_heads = [*classifier_layers, *(timm_heads if isinstance(timm_heads, tuple | list) else ())]
    # The second attempt also skips other layers whose width depends on the output count: the hidden layers
    # of alexnet_narrow, and the second head of a distilled DeiT.
    for skipped_layers in (readout_layers or classifier_layers[-1:], all_heads):
        skipped_prefixes = tuple(f"{layer}." for layer in skipped_layers)
        shapes = {
            name: value.shape for name, value in expected.items() if not name.startswith(skipped_prefixes)
        }
        mismatches = [
            name for name in shapes if name not in state_dict or state_dict[name].shape != shapes[name]
        ]
        if not mismatches:
            model.load_state_dict({name: state_dict[name] for name in shapes}, strict=False)
            return
    if (name := mismatches[0]) not in state_dict:
        raise InputError(f"The state dict is missing key {name!r}.")
    raise InputError(f"Key {name!r} has shape {tuple(state_dict[name].shape)}, not {tuple(shapes[name])}.")
