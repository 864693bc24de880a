"""Finds batch norms in a network's traced graph, and replaces them and their neighbours with fused layers.

The fused graph calls the network's own modules, so the weights stay an ordinary state dict.
"""

import operator
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.fx.passes.shape_prop import ShapeProp

from texbias.models.precision import use_float32
from texbias.models.readout import set_training_mode
from texbias.training.kernels import narrow, norm, pool, shortcut, widen
from texbias.training.runtime.graph import get_default_generator

_RELUS = (F.relu, F.relu_, torch.relu, torch.relu_, "relu", "relu_")
_ADDS = (operator.add, operator.iadd, torch.add, "add", "add_")


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        if type(module) is nn.Identity:  # leaves no node
            return False
        return isinstance(module, nn.Conv2d) or super().is_leaf_module(module, name)


@dataclass(eq=False)
class _Match:
    """conv → norm → add → ReLU → pool, where each node is the only user of the one before it."""

    conv: fx.Node | None  # only if `widen` supports it
    norm: fx.Node
    add: fx.Node | None
    relu: fx.Node | None
    pool: fx.Node | None  # only if `pool` supports it
    is_strided: bool  # `conv` has a stride of 2
    previous: "_Match | None" = None  # a norm and ReLU whose only user is `conv`
    next: "_Match | None" = None  # a norm and ReLU after a user of `relu` that `narrow` supports
    next_fusion: str = "narrow"  # the name of the fusion that includes `next`

    @property
    def fusions(self) -> list[str]:
        """The names of the fusions that can compute this match."""
        is_applicable = {
            "norm": True,
            "pool": self.pool,
            "widen": self.conv and not self.is_strided,
            "shortcut": self.conv and (self.is_strided or not self.add),
            "prologue": self.previous,
            self.next_fusion: self.next,
        }
        return [name for name in is_applicable if is_applicable[name]]


class TracedNetwork:
    """A network in training mode, whose forward pass takes batches of `input_shape`."""

    def __init__(self, model: nn.Module, input_shape: tuple[int, ...]) -> None:
        self._model, self._image_count = model, input_shape[0]
        images = next(model.parameters()).new_zeros(2, *input_shape[1:])
        random_state = (generator := get_default_generator(images.device)).get_state()
        self._module = fx.GraphModule(model, _Tracer().trace(model))
        if not generator.get_state().equal(random_state):
            raise fx.proxy.TraceError("Random numbers of a fixed shape would become constants.")
        model.eval()
        with torch.no_grad(), use_float32():
            ShapeProp(self._module).propagate(images.contiguous(memory_format=torch.channels_last))
        set_training_mode(model)

    def find_fusions(self) -> set[str]:
        return {name for match in self._find_matches() for name in match.fusions}

    def fuse(self, fusions: Collection[str]) -> Callable[[Tensor], Tensor]:
        """Return the forward pass with the named fusions. Call it once."""
        # Those with a convolution come first, since they can include their neighbours.
        for match in sorted(self._find_matches(), key=lambda match: match.conv is None):
            names = set(match.fusions) & set(fusions)
            if names and not match.norm._erased:
                if names - {"norm", "pool"}:
                    self._replace_conv_norm(match, names)
                else:
                    self._replace_norm(match, "pool" in names)
        self._fold_subsampling()
        self._module.recompile()
        return self._module

    def _find_matches(self) -> list[_Match]:
        matches = list(self._match_norms())
        neighbours = [match for match in matches if match.relu and not match.add]
        by_input = {_get_input(match.norm): match for match in neighbours}
        by_output = {match.relu: match for match in neighbours}
        for match in matches:
            if not match.conv or match.is_strided:
                continue
            if _get_only_user(source := _get_input(match.conv)):
                match.previous = by_output.get(source)
            if match.add and match.relu and len(match.relu.users) == 2:
                depth = _get_shape(source)[1]
                for user in filter(by_input.get, match.relu.users):
                    if _get_only_user(user) and self._is_module(
                        user, partial(narrow.supports_module, depth=depth)
                    ):
                        match.next = by_input[user]
                        match.next_fusion = narrow.get_fusion_name(depth, _get_shape(user)[1])
        return matches

    def _match_norms(self) -> Iterator[_Match]:
        claimed_adds = set()  # a projection shortcut's norm feeds the same add as the main branch's
        for node in self._module.graph.nodes:
            if not self._is_module(node, norm.supports_module):
                continue
            add = _get_only_user(node)
            if not (add and self._is_add(add) and add not in claimed_adds and self._find_relu(add)):
                add = None
            claimed_adds.add(add)
            relu, source = self._find_relu(add or node), _get_input(node)
            pooling = _get_only_user(relu) if relu and not add else None
            can_widen = _get_only_user(source) and (add or not relu) and self._is_widening(source)
            can_pool = pooling and self._is_module(pooling, pool.supports_module)
            is_strided = bool(can_widen) and self._is_module(source, lambda conv: conv.stride != (1, 1))
            yield _Match(
                source if can_widen else None, node, add, relu, pooling if can_pool else None, is_strided
            )

    def _replace_norm(self, match: _Match, with_pool: bool) -> None:
        nodes = [node for node in (match.norm, match.add, match.relu, with_pool and match.pool) if node]
        graph, residual = self._module.graph, _get_residual(match)
        with graph.inserting_before(nodes[-1]):
            arguments = _get_input(match.norm), self._get_module_node(match.norm)
            if with_pool:
                fused = graph.call_function(pool.apply_norm_relu_pool, arguments)
            else:
                fused = graph.call_function(norm.apply_batch_norm, (*arguments, bool(match.relu), residual))
        self._replace_nodes(fused, nodes, [], is_split=bool(residual or with_pool))

    def _replace_conv_norm(self, match: _Match, names: Collection[str]) -> None:
        nodes = [node for node in (match.conv, match.norm, match.add, match.relu) if node]
        graph, residual = self._module.graph, _get_residual(match)
        layers, next_nodes = {"conv": nodes[0], "module": match.norm}, []
        # The preceding match may have included `previous` as its `next`.
        if "prologue" in names and (previous := match.previous) and not previous.norm._erased:
            layers["input_norm"] = previous.norm
            nodes = [previous.norm, _get_input(nodes[0]), *nodes]
        if match.next_fusion in names and match.next and match.next.relu:
            next_nodes = [_get_input(match.next.norm), match.next.norm, match.next.relu]
            layers |= {"next_conv": next_nodes[0], "next_norm": next_nodes[1]}
        with graph.inserting_before(nodes[-1]):
            source = _get_input(nodes[0])
            if match.is_strided:
                source = graph.call_function(shortcut.subsample, (source,))
            options: dict[str, Any] = {"residual": residual, "is_shortcut": "shortcut" in names}
            modules = {name: self._get_module_node(node) for name, node in layers.items()}
            fused = graph.call_function(widen.apply_conv_norm, (source,), options | modules)
        self._replace_nodes(fused, nodes, next_nodes, is_split=bool(residual and not next_nodes))

    def _replace_nodes(
        self, fused: fx.Node, nodes: list[fx.Node], next_nodes: list[fx.Node], is_split: bool
    ) -> None:
        """The first output of `fused` replaces the last of `nodes`, and the second the last of `next_nodes`.

        With `is_split`, the two are equal and go to different users, whose gradients the kernels then add in
        a pass that they make anyway.
        """
        graph = self._module.graph
        with graph.inserting_before(nodes[-1]):
            outputs = [graph.call_function(operator.getitem, (fused, index)) for index in range(2)]
        for index, user in enumerate(list(nodes[-1].users)):
            user.replace_input_with(nodes[-1], outputs[bool(index and is_split)])
        if next_nodes:
            next_nodes[-1].replace_all_uses_with(outputs[1])
        for node in reversed(nodes + next_nodes):
            graph.erase_node(node)

    def _fold_subsampling(self) -> None:
        """Let `narrow` subsample its output for a shortcut, so that no gradient is padded with zeros."""
        for node in self._module.graph.find_nodes(op="call_function", target=shortcut.subsample):
            source = _get_input(node)
            is_first_output = source.target is operator.getitem and source.args[1] == 0
            if is_first_output and _get_only_user(source) and "next_conv" in _get_input(source).kwargs:
                _get_input(source).update_kwarg("output_stride", 2)
                node.replace_all_uses_with(source)
                self._module.graph.erase_node(node)

    def _get_module_node(self, node: fx.Node) -> fx.Node:
        return self._module.graph.get_attr(str(node.target))

    def _is_module(self, node: fx.Node, is_supported: Callable[[Any], bool]) -> bool:
        if node.op != "call_module" or len(node.all_input_nodes) != 1:
            return False
        module = self._module.get_submodule(str(node.target))
        return is_supported(module) and not _is_customised(module)

    def _find_relu(self, node: fx.Node) -> fx.Node | None:
        if (user := _get_only_user(node)) is None:
            return None
        is_function = user.op in ("call_function", "call_method") and user.target in _RELUS
        return user if is_function or self._is_module(user, lambda module: type(module) is nn.ReLU) else None

    def _is_add(self, node: fx.Node) -> bool:
        if node.op not in ("call_function", "call_method") or node.target not in _ADDS or node.kwargs:
            return False
        shapes = [_get_shape(operand) for operand in node.all_input_nodes]
        return len(shapes) == 2 and shapes[0] == shapes[1]

    def _is_widening(self, node: fx.Node) -> bool:
        output_count = self._image_count * _get_shape(node)[1:].numel()
        return self._is_module(node, lambda module: widen.supports_module(module, output_count))


def _get_input(node: fx.Node) -> fx.Node:
    return node.all_input_nodes[0]


def _get_residual(match: _Match) -> fx.Node | None:
    return match.add and next(node for node in match.add.all_input_nodes if node is not match.norm)


def _get_only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _get_shape(node: fx.Node) -> torch.Size:
    return getattr(node.meta.get("tensor_meta"), "shape", torch.Size())


def _is_customised(module: nn.Module) -> bool:
    """Whether bypassing the module's call would skip code that was attached to it."""
    hooks = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks)
    return any(hooks) or "forward" in vars(module)


def trace_network(model: nn.Module, input_shape: tuple[int, ...]) -> TracedNetwork | None:
    """Return None if there is nothing to fuse, or if the forward pass cannot be traced."""
    if _is_customised(model) or not any(map(norm.supports_module, model.modules())):
        return None
    try:
        return TracedNetwork(model, input_shape)
    except Exception:  # tracing raises many types, for example at a branch on a tensor's shape
        set_training_mode(model)
        return None
