"""Computes each batch once for the concurrent runs whose batches are identical."""

import dataclasses
from collections import deque
from collections.abc import Callable, Generator, Hashable

import torch
from torch import Tensor

from texbias.config.recipe import Recipe

BatchGenerator = Generator[tuple[Tensor, Tensor], None, None]

# Any other field, including one that is added later, is assumed to change the batches.
BATCH_INDEPENDENT_FIELDS = (
    *("lr", "weight_decay", "lr_wd", "momentum", "beta2", "grad_clip", "layer_decay", "decay_norms"),
    *("warmup", "schedule", "milestones", "lr_decay", "ema", "evaluations", "keep"),
    *("init", "parent"),  # they change only the normalisation, which the caller adds to the key
    *("intervention", "preset"),
)

# Runs advance round-robin, so those that start together stay within one step of each other.
_RETAINED_BATCH_COUNT = 2


def get_batch_fields(recipe: Recipe) -> tuple[str, ...]:
    """Return the values on which the batches of `recipe` may depend. By `repr`, since True == 1."""
    names = (field.name for field in dataclasses.fields(recipe))
    return tuple(repr(getattr(recipe, name)) for name in names if name not in BATCH_INDEPENDENT_FIELDS)


class _Feed:
    """One sequence of batches. Whichever run first needs a batch computes it, in its own CUDA stream."""

    def __init__(self, key: Hashable, batches: BatchGenerator, first_step: int) -> None:
        self.key, self.batches, self.reader_count = key, batches, 0
        self._next_step = first_step
        self._retained = deque[tuple[Tensor, Tensor, torch.cuda.Event | None]](maxlen=_RETAINED_BATCH_COUNT)

    def has_step(self, step: int) -> bool:
        return 0 <= self._next_step - step <= len(self._retained)

    def copy_batch(self, step: int) -> tuple[Tensor, Tensor]:
        """Return a copy, because a step may modify its inputs."""
        if step == self._next_step:
            inputs, targets = next(self.batches)
            event = torch.cuda.current_stream().record_event() if inputs.is_cuda else None
            self._retained.append((inputs, targets, event))
            self._next_step += 1
        inputs, targets, event = self._retained[step - self._next_step]
        if event:
            (stream := torch.cuda.current_stream()).wait_event(event)
            for tensor in (inputs, targets):
                tensor.record_stream(stream)  # or its own stream could reuse the memory before this copy
        return inputs.clone(), targets.clone()


class BatchFeeds:
    def __init__(self) -> None:
        self._feeds: list[_Feed] = []

    def iterate_batches(
        self, key: Hashable, steps: range, start_batches: Callable[[int], BatchGenerator]
    ) -> BatchGenerator:
        """Yield what `start_batches(steps.start)` would. Callers with equal keys must have equal batches.

        No run waits for another. One that falls behind its feed continues on a new one.
        """
        feed = None
        try:
            for step in steps:
                if not (feed and feed.has_step(step)):
                    self._release_feed(feed)
                    feed = next((f for f in self._feeds if f.key == key and f.has_step(step)), None)
                    if not feed:
                        self._feeds.append(feed := _Feed(key, start_batches(step), step))
                    feed.reader_count += 1
                yield feed.copy_batch(step)
        finally:
            self._release_feed(feed)

    def _release_feed(self, feed: _Feed | None) -> None:
        if feed:
            feed.reader_count -= 1
            if not feed.reader_count:
                self._feeds.remove(feed)
                feed.batches.close()
