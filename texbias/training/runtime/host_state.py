"""Whether a forward pass depends on Python state, which tracing or a CUDA graph would silently freeze."""

import pickle
import random
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_leaves


def is_stateless(model: nn.Module, inputs: Tensor) -> bool:
    """Whether every call in training mode launches the same device work.

    Comparing a few replays would miss a counter that changes the network after 1,000 steps. Dynamo guards
    every Python value that a call reads, so it compiles a second graph if the first call changed any.
    """
    graphs: list[fx.GraphModule] = []
    registered, versions = {*model.parameters(), *model.buffers()}, dict[Tensor, int]()

    def record_graph(graph: fx.GraphModule, example_inputs: list[Tensor]) -> Any:
        graphs.append(graph)
        # A tensor that is not a buffer is in no checkpoint, so a check of the step cannot see it change.
        versions.update({tensor: tensor._version for tensor in example_inputs if tensor not in registered})
        return graph.forward

    random_state = _get_random_state()
    torch.compiler.reset()
    try:
        traced = torch.compile(model, backend=record_graph, fullgraph=True, dynamic=False)
        for _ in range(2):
            traced(inputs)
    except Exception:  # Dynamo cannot follow it, for example through a branch on a tensor's values
        return False
    if len(graphs) != 1 or _get_random_state() != random_state:
        return False
    if any(tensor._version != version for tensor, version in versions.items()):
        return False
    values = tree_leaves([node.meta.get("example_value") for node in graphs[0].graph.nodes])
    return all(value.device == inputs.device for value in values if isinstance(value, Tensor))


def _get_random_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))
