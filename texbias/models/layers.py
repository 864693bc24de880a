"""Access to any network's layers by name. One forward pass finds them, and forward hooks read them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from texbias.errors import InputError, suggest_names

FEATURES_LAYER = "features"


@dataclass(frozen=True)
class _HookPoint:
    module: str
    reads_input: bool = False  # instead of the output
    pool: bool = False


class LayerReader:
    """A network's layers: every module that is called, and aliases, which take precedence over module names.

    The network always runs in eval mode, and its state is unchanged.
    """

    def __init__(self, model: nn.Module, example: torch.Tensor) -> None:
        self.model, self.modules = model, dict(model.named_modules())
        self.output_shapes: dict[str, torch.Size] = {}  # each module's last output, in order of return

        def record_shape(name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
            if (tensor := _get_first_tensor(output)) is not None:
                self.output_shapes.pop(name, None)
                self.output_shapes[name] = tensor.shape

        with _use_eval_mode(model) as hooks:
            for name, module in self.modules.items():
                hooks.enter_context(module.register_forward_hook(partial(record_shape, name)))
            model(example[:1])
        if "" not in self.output_shapes:
            raise InputError("The network must return a tensor.")
        self.head_layer = self._find_head(self.output_shapes.pop("")[1])
        self._hook_points = {name: _HookPoint(name) for name in self.output_shapes} | self._find_aliases()

    @staticmethod
    def from_resolution(model: nn.Module, resolution: int) -> "LayerReader":
        weight = next(model.parameters(), torch.zeros(0))
        return LayerReader(model, weight.new_zeros(1, 3, resolution, resolution))

    def __contains__(self, name: str) -> bool:
        return name in self._hook_points

    def is_alias(self, name: str) -> bool:
        return name in self and self._hook_points[name] != _HookPoint(name)

    def validate_names(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self.modules and name not in self:
                raise InputError(f"The layer {name!r} has no output when the network runs in eval mode.")
            if name not in self:
                suggestion = suggest_names(name, self._hook_points)
                raise InputError(f"The network has no layer {name!r}.{suggestion}")

    def read_activations(
        self,
        inputs: torch.Tensor,
        names: Iterable[str],
        reduce: Callable[[torch.Tensor], torch.Tensor] = torch.clone,
    ) -> dict[str, torch.Tensor]:
        """Return each layer's activations in float32. For a module with several calls, use the last.

        `reduce` runs in the forward hook. It must return a new tensor, since an in-place ReLU may follow.
        """
        names, outputs = list(names), dict[str, torch.Tensor]()
        self.validate_names(names)

        def record_activations(name: str, _module: nn.Module, module_inputs: Any, output: Any = None) -> None:
            hook_point = self._hook_points[name]
            tensor = _get_first_tensor(module_inputs if hook_point.reads_input else output)
            assert tensor is not None
            outputs[name] = reduce(pool_features(tensor.float()) if hook_point.pool else tensor.float())

        with _use_eval_mode(self.model) as hooks:
            for name in names:
                module, hook = self.modules[self._hook_points[name].module], partial(record_activations, name)
                if self._hook_points[name].reads_input:
                    hooks.enter_context(module.register_forward_pre_hook(hook))
                else:
                    hooks.enter_context(module.register_forward_hook(hook))
            self.model(inputs)
        return {name: outputs[name] for name in names}

    def _list_layers_of_type(self, *module_types: type) -> list[str]:
        return [name for name in self.output_shapes if isinstance(self.modules[name], module_types)]

    def _find_head(self, output_count: int) -> str | None:
        """Return None for a backbone, whose last layer with weights is part of a block."""
        weighted = [
            name
            for name, shape in self.output_shapes.items()
            if _has_weights(self.modules[name]) and output_count in (shape[1], shape[-1])
        ]
        if not weighted:
            return None
        head, order = weighted[-1], list(self.output_shapes)
        later_modules = [self.modules[name] for name in order[order.index(head) + 1 :]]
        if len(self.output_shapes[head]) == 2:
            return None if any(isinstance(module, nn.ReLU) for module in later_modules) else head
        return None if any("Norm" in type(module).__name__ for module in later_modules) else head

    def _find_aliases(self) -> dict[str, _HookPoint]:
        features = _HookPoint(self.head_layer or "", reads_input=self.head_layer is not None, pool=True)
        aliases = {FEATURES_LAYER: features, "post-pool": features}
        for name in self.list_backbone_layers():
            if to_feature_map(torch.empty(self.output_shapes[name], device="meta")).shape[2] > 1:
                aliases["pre-pool"] = _HookPoint(name)
            elif isinstance(self.modules[name], nn.AdaptiveAvgPool2d):  # small images leave one position
                aliases["pre-pool"] = _HookPoint(name, reads_input=True)
        linear, pools = self._list_layers_of_type(nn.Linear), self._list_layers_of_type(nn.MaxPool2d)
        if (len(self._list_layers_of_type(nn.Conv2d)), len(pools)) == (5, 3):  # an AlexNet, of any width
            aliases["pool3"] = _HookPoint(pools[-1])
            if len(linear) == 3:  # a linear readout replaces these
                aliases |= {"fc6": _HookPoint(linear[1], reads_input=True), "fc7": features}
        return aliases

    def list_backbone_layers(self) -> list[str]:
        """Return the modules that return before the head does, in that order."""
        order = list(self.output_shapes)
        return order[: order.index(self.head_layer)] if self.head_layer else order


def find_head_name(model: nn.Module, resolution: int = 224) -> str:
    """Return the last linear or convolutional layer to run whose output has the width of the logits."""
    head = LayerReader.from_resolution(model, resolution).head_layer
    if head is None:
        raise InputError(f"{type(model).__name__} does not end in a linear or convolutional layer.")
    return head


def activations(model: nn.Module, inputs: torch.Tensor, layers: Iterable[str]) -> dict[str, torch.Tensor]:
    """Return the activations of `layers` for one batch. For many batches, reuse a `LayerReader`."""
    return LayerReader(model, inputs).read_activations(inputs, layers)


def to_feature_map(values: torch.Tensor) -> torch.Tensor:
    """Reshape vectors, tokens or square maps (channels first or last) to (images, channels, positions)."""
    if values.ndim < 3:
        return values.reshape(len(values), -1, 1) if values.ndim else values.reshape(1, 1, 1)
    if values.ndim == 3 or (values.ndim == 4 and values.shape[1] == values.shape[2] != values.shape[3]):
        return values.flatten(1, -2).transpose(1, 2)
    return values.flatten(2)


def pool_features(values: torch.Tensor) -> torch.Tensor:
    return to_feature_map(values).mean(2)


def is_leaf(module: nn.Module) -> bool:
    return next(module.children(), None) is None


def _has_weights(module: nn.Module) -> bool:
    # A custom module with a weight matrix counts too, such as a cosine head.
    has_weight_matrix = is_leaf(module) and any(weight.ndim == 2 for weight in module.parameters())
    return has_weight_matrix or isinstance(module, nn.Linear | nn.Conv2d)


def _get_first_tensor(value: Any) -> torch.Tensor | None:
    """Recurrent and attention modules return their output first, and their state after it."""
    if isinstance(value, tuple | list):
        return _get_first_tensor(value[0]) if value else None
    return value if isinstance(value, torch.Tensor) else None


@contextmanager
def _use_eval_mode(model: nn.Module) -> Iterator[ExitStack]:
    """Run `model` in eval mode without gradients, and yield a stack that removes hooks on exit."""
    training_modules = [module for module in model.modules() if module.training]
    for module in training_modules:
        module.training = False
    try:
        with torch.no_grad(), ExitStack() as hooks:
            yield hooks
    finally:
        for module in training_modules:
            module.training = True
