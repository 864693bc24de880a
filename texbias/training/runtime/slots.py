"""Concurrent runs on one GPU. Each has an execution slot, with its own model, CUDA graph and stream."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from texbias.training.objectives import Objective
from texbias.training.runtime.graph import StepFunction

MAX_SLOT_COUNT = 8

# An additional slot must multiply the total throughput by at least this factor.
_MIN_SPEEDUP = 1.05


@dataclass
class ExecutionSlot:
    objective: Objective
    step: StepFunction
    generator: torch.Generator  # the step's random number generator, for example for dropout
    stream: torch.cuda.Stream | None = None
    tags: Mapping[str, str] = field(default_factory=dict)  # the kernel selection, logged with each run
    # Set if the user's code may keep Python state, which must not pass from one run to the next.
    build_objective: Callable[[], Objective] | None = None
    is_shared: bool = False  # whether other slots train at the same time

    def use_stream(self) -> AbstractContextManager[object]:
        return nullcontext() if self.stream is None else torch.cuda.stream(self.stream)


def allocate_slots[T](
    first_slot: T,
    build_slot: Callable[[], T],
    has_free_memory: Callable[[], bool],
    measure_throughput: Callable[[list[T]], float],
    max_count: int = MAX_SLOT_COUNT,
) -> list[T]:
    """Add slots while they fit in memory and increase the throughput by `_MIN_SPEEDUP`."""
    slots, best_throughput = [first_slot], measure_throughput([first_slot])
    while len(slots) < max_count and has_free_memory():
        extended_slots = [*slots, build_slot()]
        if (throughput := measure_throughput(extended_slots)) < _MIN_SPEEDUP * best_throughput:
            break
        slots, best_throughput = extended_slots, throughput
    return slots


def interleave_tasks[T](
    tasks: Iterable[Callable[[ExecutionSlot], Iterator[T | Future[Any]]]], slots: Sequence[ExecutionSlot]
) -> Iterator[T]:
    """Start each task on a free slot, and advance the running tasks round-robin, one item each.

    A task that yields a `Future` releases its slot, and is run to its end once the future is done. If
    `tasks` is a deque, it is consumed, and the caller may append to it during the iteration.
    """
    pending, free_slots = tasks if isinstance(tasks, deque) else deque(tasks), deque(slots)
    running = deque[tuple[ExecutionSlot, Iterator[Any], torch.Tensor]]()
    waiting: dict[Future[Any], Iterator[Any]] = {}
    while pending or running or waiting:
        # The limit on waiting tasks bounds the memory that they hold.
        while pending and free_slots and len(waiting) <= len(slots):
            slot = free_slots.popleft()
            running.append((slot, pending.popleft()(slot), torch.get_rng_state()))
        if not running:
            wait(waiting, return_when=FIRST_COMPLETED)
        for future in [future for future in waiting if future.done()]:
            yield from waiting.pop(future)
        if not running:
            continue
        slot, items, random_state = running.popleft()
        torch.set_rng_state(random_state)  # each task has its own state of the CPU's generator
        try:
            with slot.use_stream():
                item = next(items)
        except StopIteration:
            free_slots.append(slot)
            continue
        if isinstance(item, Future):
            waiting[item] = items
            free_slots.append(slot)
        else:
            running.append((slot, items, torch.get_rng_state()))
            yield item
