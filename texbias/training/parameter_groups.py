"""The parameters that are exempt from weight decay, and the layer order of `layer_decay`."""

from fnmatch import fnmatch
from typing import Any

from torch import Tensor, nn

from texbias.errors import InputError

# Found by type: matching names on "bn" would miss a ResNet's downsample branches.
_NORM_TYPES = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)

_MERGE_WITH_PREVIOUS = (99999,)  # timm's MATCH_PREV_GROUP

# For torchvision's classes, the groups that timm's `group_matcher` gives its own versions of them.
_TORCHVISION_MATCHERS: dict[str, dict[str, Any]] = {
    "ResNet": {"stem": r"conv1|bn1", "blocks": r"layer(\d+)\.(\d+)"},
    "VisionTransformer": {
        "stem": r"class_token|conv_proj|encoder\.pos_embedding",
        "blocks": [(r"encoder\.layers\.encoder_layer_(\d+)", None), (r"encoder\.ln", _MERGE_WITH_PREVIOUS)],
    },
    # The even indices of `features` downsample, and timm groups each with the first block after it.
    "ConvNeXt": {
        "stem": r"features\.0\.",
        "blocks": [
            *((rf"features\.{index}\.", (index + 1, 0)) for index in (2, 4, 6)),
            (r"features\.(\d+)\.(\d+)", None),
        ],
    },
}


def find_norm_parameters(model: nn.Module) -> set[Tensor]:
    return {p for module in model.modules() if isinstance(module, _NORM_TYPES) for p in module.parameters()}


def find_vector_parameters(model: nn.Module) -> set[Tensor]:
    """Return the biases, scales, tokens and position embeddings, which timm exempts from weight decay."""
    parameters = {p for p in model.parameters() if p.ndim != 2 and p.squeeze().ndim < 2}
    for module in model.modules():
        get_patterns = getattr(module, "no_weight_decay", None)
        patterns = get_patterns() if callable(get_patterns) else ()
        parameters |= {
            p for pattern in patterns for name, p in module.named_parameters() if fnmatch(name, pattern)
        }
        parameters |= {p for name, p in module.named_parameters(recurse=False) if name == "pos_embedding"}
    return parameters | find_norm_parameters(model)


def compute_layer_depths(model: nn.Module, arch: str) -> dict[Tensor, int]:
    """Return each parameter's distance from the head, in timm's layers."""
    from timm.models import group_parameters

    layer_indices = group_parameters(model, _get_group_matcher(model), reverse=True)
    if not (last_index := max(layer_indices.values())):
        raise InputError(
            f"layer_decay requires a layer order, and none is known for arch={arch}. It is known for timm's "
            "models, for torchvision's ResNet, ViT and ConvNeXt, and for a network with timm's group_matcher."
        )
    return {parameter: last_index - layer_indices[name] for name, parameter in model.named_parameters()}


def _get_group_matcher(model: nn.Module) -> Any:
    if callable(get_matcher := getattr(model, "group_matcher", None)):
        return get_matcher(coarse=False)
    names = (base.__name__ for base in type(model).__mro__ if base.__module__.startswith("torchvision."))
    return _TORCHVISION_MATCHERS.get(next(names, ""), {})
