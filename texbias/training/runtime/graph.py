"""A whole training step as one CUDA graph, so that the host launches it in a single call."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

# Takes normalised images and their targets, updates the model, and returns the loss.
StepFunction = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class GraphedStep:
    def __init__(self, step: StepFunction, inputs: torch.Tensor, targets: torch.Tensor) -> None:
        """Capture `step` for batches of this shape. The warm-up updates the model, so reset it afterwards."""
        self._step = step  # keeps alive the tensors that the graph points to
        self._inputs, self._targets = inputs.clone(), targets.clone()
        # With its own random state, a graph draws dropout masks that do not depend on concurrent runs.
        self.stream, self.generator = torch.cuda.Stream(), torch.Generator(inputs.device)
        torch.cuda.synchronize()
        with torch.cuda.stream(self.stream):  # also restores the stream after a failed capture
            for _ in range(2):  # cuDNN chooses algorithms and Triton compiles, which capture forbids
                step(self._inputs, self._targets)
            with _forbid_synchronisation():
                step(self._inputs, self._targets)
            torch.cuda.synchronize()
            gc.collect()  # during capture, a collection might unload a kernel that the warm-up dropped
            default_generator = get_default_generator(inputs.device)
            default_state = default_generator.graphsafe_get_state()
            default_generator.graphsafe_set_state(self.generator)
            self._graph = torch.cuda.CUDAGraph()
            try:
                with torch.cuda.graph(self._graph, stream=self.stream):
                    self._loss = step(self._inputs, self._targets)
            finally:
                default_generator.graphsafe_set_state(default_state)

    def __call__(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        self._inputs.copy_(inputs)
        self._targets.copy_(targets)
        self._graph.replay()
        return self._loss.clone()


@contextmanager
def _forbid_synchronisation() -> Iterator[None]:
    """Raise where a step waits for the device. During capture, that error is harder to recover from."""
    with warnings.catch_warnings(action="ignore"):  # torch warns that this mode is experimental
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def get_default_generator(device: torch.device) -> torch.Generator:
    if device.type != "cuda":
        return torch.default_generator
    index = torch.cuda.current_device()  # initialises CUDA, which creates the generators
    return torch.cuda.default_generators[index]
