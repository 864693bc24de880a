"""A network as a sequence of blocks, so that networks of different kinds can be compared by depth."""

from collections import Counter
from collections.abc import Iterator

from torch import nn

from texbias.models.layers import LayerReader, is_leaf

_CONTAINER_TYPES = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_PASS_THROUGH_TYPES = (nn.Identity, nn.Flatten, nn.modules.dropout._DropoutNd)


def list_block_names(layers: LayerReader) -> list[str]:
    """Return, in call order, each residual, recurrent or attention block and the plain layers around them.

    A plain layer includes its normalisation and activation.
    """
    candidates = set(_iterate_block_candidates(layers.model, "", layers))
    called = [name for name in layers.output_shapes if name in candidates]
    called = [name for name in called if not isinstance(layers.modules[name], _PASS_THROUGH_TYPES)]
    next_modules = [layers.modules[name] for name in called[1:]]
    return [
        name
        for name, next_module in zip(called, [*next_modules, None], strict=True)
        if next_module is None or not (is_leaf(layers.modules[name]) and _is_norm_or_activation(next_module))
    ]


def find_block_at_depth(layers: LayerReader, depth_fraction: float) -> str | None:
    """Return the block at `depth_fraction` of those that output a feature map. A stem does not count."""
    backbone = set(layers.list_backbone_layers())
    modules, shapes = layers.modules, layers.output_shapes
    blocks = [name for name in list_block_names(layers) if name in backbone and len(shapes[name]) > 2]
    blocks = [name for name in blocks if "Pool" not in type(modules[name]).__name__] or blocks
    type_counts = Counter(type(modules[name]) for name in blocks if not is_leaf(modules[name]))
    repeated = [name for name in blocks if type_counts[type(modules[name])] > 1]
    counted = repeated if len(repeated) > 3 else blocks
    return counted[max(1, int(depth_fraction * len(counted))) - 1] if counted else None


def _iterate_block_candidates(module: nn.Module, prefix: str, layers: LayerReader) -> Iterator[str]:
    for name, child in module.named_children():
        name = prefix + name
        # A module whose name is shadowed by an alias is represented by its children.
        if not is_leaf(child) and (_is_stage(child) or layers.is_alias(name) or _contains_head(name, layers)):
            yield from _iterate_block_candidates(child, f"{name}.", layers)
        else:
            yield name


def _contains_head(name: str, layers: LayerReader) -> bool:
    """True for wrappers of a whole network, and for timm's head modules."""
    return (layers.head_layer or "").startswith(f"{name}.")


def _is_stage(module: nn.Module) -> bool:
    """Whether `module` is a container, or has a container of several blocks of one type."""
    if isinstance(module, _CONTAINER_TYPES):
        return True
    for submodule in module.modules():
        if isinstance(submodule, _CONTAINER_TYPES):
            children = [child for child in submodule.children() if not _is_leaf_or_container(child)]
            type_counts = Counter(map(type, children))
            if max(type_counts.values(), default=0) > 1:
                return True
    return False


def _is_leaf_or_container(module: nn.Module) -> bool:
    return is_leaf(module) or isinstance(module, _CONTAINER_TYPES)


def _is_norm_or_activation(module: nn.Module) -> bool:
    module_type = type(module)
    return "Norm" in module_type.__name__ or (
        is_leaf(module) and module_type.__module__.endswith(("activation", "activations"))
    )
