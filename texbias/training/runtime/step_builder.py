"""Builds the training steps of one `StepConfig`, with any combination of candidates."""

import gc
from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor, nn

from texbias.models.memory_format import guard_strided_convolutions, try_channels_last
from texbias.models.readout import set_training_mode
from texbias.training.kernels.selection import time_call
from texbias.training.objectives import Objective, create_objective
from texbias.training.runtime.graph import GraphedStep, get_default_generator
from texbias.training.runtime.slots import ExecutionSlot
from texbias.training.runtime.step_parts import Candidate, StepParts
from texbias.training.runtime.step_reference import StepReference
from texbias.training.step_config import StepConfig


class StepBuilder:
    def __init__(
        self, step_config: StepConfig, device: torch.device, precision: torch.dtype, plain: bool
    ) -> None:
        self._step_config, self._device = step_config, device
        self._precision, self._plain = precision, plain

    @cached_property
    def example_batch(self) -> tuple[Tensor, Tensor]:
        """Random inputs: zeros would hide errors, and a GPU multiplies them faster than real data."""
        step_config, generator = self._step_config, torch.Generator(self._device).manual_seed(0)
        view_count = create_objective(step_config.get_component("objective")).view_count
        image_count, size = step_config.batch_size * view_count, step_config.resolution
        inputs = torch.randn(image_count, size, size, 3, generator=generator, device=self._device)
        targets = torch.arange(image_count, device=self._device) % (2 if step_config.output_count > 1 else 1)
        if step_config.has_soft_targets:
            targets = 0.9 * torch.nn.functional.one_hot(targets, step_config.output_count)
            targets += 0.1 / step_config.output_count
        return inputs.to(self._precision).permute(0, 3, 1, 2), targets

    def build_parts(self) -> tuple[nn.ModuleDict, StepParts]:
        objective = create_objective(self._step_config.get_component("objective"))
        modules = objective.build_modules(self._step_config).to(self._device)
        model = modules["model"]
        if self._plain or not try_channels_last(model, self._step_config.resolution, self._device):
            model.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
        if self._device.type == "cpu" and self._precision != torch.float32:
            guard_strided_convolutions(modules)
        set_training_mode(model)
        return modules, StepParts(self._step_config, objective, model, model)

    def build_slot(self, candidates: Sequence[Candidate]) -> ExecutionSlot:
        objective, uses_cuda_graph = self._build_objective(candidates)
        if uses_cuda_graph:
            step = GraphedStep(objective.step, *self.example_batch)
            return ExecutionSlot(objective, step, step.generator, step.stream)
        slot = ExecutionSlot(objective, objective.step, get_default_generator(self._device))
        if self._step_config.user_components:
            slot.build_objective = lambda: self._build_objective(candidates)[0]
        return slot

    def _build_objective(self, candidates: Sequence[Candidate]) -> tuple[Objective, bool]:
        modules, parts = self.build_parts()
        for candidate in candidates:
            candidate.apply(parts)
        parts.objective.attach(
            modules, self._step_config, self._precision, parts.build_forward(), parts.optimiser_type
        )
        return parts.objective, parts.uses_cuda_graph

    @cached_property
    def _reference(self) -> StepReference:
        return StepReference(self.build_slot([]), self.example_batch, self._precision)

    def benchmark_candidates(self, candidates: Sequence[Candidate]) -> float:
        """Check a step with these candidates against plain torch, and return its duration in seconds."""
        release_memory(self._device)
        verify: Callable[[ExecutionSlot], None] = self._reference.verify if candidates else lambda slot: None
        verify(slot := self.build_slot(candidates))
        return self.time_slots([slot])

    def time_slots(self, slots: Sequence[ExecutionSlot]) -> float:
        """Return the seconds per step when `slots` train concurrently."""

        def step_slots() -> None:
            for slot in slots:
                with slot.use_stream():
                    slot.step(*self.example_batch)

        return time_call(step_slots, self._device) / len(slots)


def release_memory(device: torch.device) -> None:
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
