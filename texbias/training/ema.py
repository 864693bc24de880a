"""An exponential moving average of a model's weights and batch-norm statistics."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from texbias.training.objectives.base import copy_tensors, list_model_tensors


class ModelEMA:
    """With `decay=0` it holds no tensors, and every method is a no-op."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        tensors = list_model_tensors(model) if decay else []
        self._model_tensors = [tensor.detach() for tensor in tensors if tensor.is_floating_point()]
        self._decay, self.tensors = decay, [tensor.clone() for tensor in self._model_tensors]

    def update(self, step: int) -> None:
        """The decay warms up, as in TensorFlow, so that the initial weights do not dominate a short run."""
        if self.tensors:
            decay = min(self._decay, (1 + step) / (10 + step))
            torch._foreach_lerp_(self.tensors, self._model_tensors, 1 - decay)

    def apply(self) -> None:
        copy_tensors(self._model_tensors, self.tensors)

    @contextmanager
    def use_averaged_weights(self) -> Iterator[None]:
        trained_tensors = [tensor.clone() for tensor in self._model_tensors]
        self.apply()
        yield
        copy_tensors(self._model_tensors, trained_tensors)
