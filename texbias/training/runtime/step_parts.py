"""The interface between a training step and the candidates that speed it up."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from texbias.config.components import is_user_component
from texbias.training.objectives import Objective
from texbias.training.objectives.loss_function import LossFunctionObjective
from texbias.training.optimiser import Optimiser
from texbias.training.step_config import StepConfig

if TYPE_CHECKING:
    from texbias.training.runtime.fusion import TracedNetwork


class _LossModule(nn.Module):
    def __init__(self, loss_function: Callable[[Tensor, Tensor], Tensor], targets: Tensor) -> None:
        super().__init__()
        self.loss_function, self.targets = loss_function, nn.Buffer(targets)

    def forward(self, logits: Tensor) -> Tensor:
        return self.loss_function(logits, self.targets)


@dataclass
class StepParts:
    """What a step is built from. It starts as plain torch, and each candidate replaces a part."""

    step_config: StepConfig
    objective: Objective
    model: nn.Module
    forward: Callable[[Tensor], Tensor]  # the model in training mode
    optimiser_type: type[Optimiser] = Optimiser
    fusions: set[str] = field(default_factory=set)
    uses_cuda_graph: bool = False

    @property
    def input_shape(self) -> tuple[int, ...]:
        resolution = self.step_config.resolution
        return self.step_config.part_size * self.objective.pass_count, 3, resolution, resolution

    @cached_property
    def traced_network(self) -> "TracedNetwork | None":
        from texbias.training.runtime.fusion import trace_network

        return trace_network(self.model, self.input_shape)

    @cached_property
    def is_stateless(self) -> bool:
        """True for built-in and library networks. A user's network is checked, which takes seconds."""
        from texbias.training.runtime.host_state import is_stateless

        images = next(self.model.parameters()).new_zeros(2, *self.input_shape[1:])
        return not is_user_component(self.step_config.arch) or is_stateless(self.model, images)

    @cached_property
    def is_capturable(self) -> bool:
        """Whether replaying a step equals running it. A user's `Objective` or optimiser runs eagerly."""
        from texbias.training.runtime.host_state import is_stateless

        if self.step_config.rank_count > 1:  # the ranks' hosts communicate in each step
            return False
        if is_user_component(self.step_config.optimiser) or not self.is_stateless:
            return False
        if not isinstance(self.objective, LossFunctionObjective):
            return not is_user_component(self.step_config.objective)
        logits = next(self.model.parameters()).new_zeros(
            self.step_config.part_size, self.step_config.output_count
        )
        targets = logits.softmax(1) if self.step_config.has_soft_targets else logits[:, 0].long()
        return is_stateless(_LossModule(self.objective.loss_function, targets), logits)

    def build_forward(self) -> Callable[[Tensor], Tensor]:
        if self.fusions and self.traced_network:
            return self.traced_network.fuse(self.fusions)
        return self.forward


@dataclass(frozen=True)
class Candidate:
    name: str
    apply: Callable[[StepParts], object]
    is_applicable: Callable[[StepParts], bool] = lambda parts: True
    # Compares its kernels with torch's on small blocks, which is stricter than comparing a whole step.
    verify: Callable[[torch.device, torch.dtype], None] = lambda device, precision: None
    # It is tried only if the worker's planned training takes at least this many seconds without it.
    get_min_seconds: Callable[[StepParts], float] = lambda parts: 0
    replaces: tuple[str, ...] = ()  # earlier candidates whose effect it undoes
