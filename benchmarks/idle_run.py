"""A run that does no work, with 10 reports of 6 metrics. Only workers import it, since it imports torch."""

import os
from collections.abc import Iterator
from typing import Any

from benchmarks.idle import METRICS
from texbias.storage.result import Result
from texbias.training.loop import TrainingRun


class IdleRun(TrainingRun):
    def __init__(self, recipe: Any, data: Any, worker: Any, *_: Any, **__: Any) -> None:
        self.recipe, self._backend, self.step, self.curve = recipe, worker.backend, 0, []

    def train(self, prune_threshold: float = 0) -> Iterator[bool]:
        for self.step in range(1, 11):
            self.curve.append((self.step, dict(METRICS)))
            yield False
        self.curve[-1][1].update(images_per_second=1)

    def get_result(self) -> Result:
        environment = self._backend.describe_environment() | {"precision": f"worker {os.getpid()}"}
        return Result("finished", self.curve, ["disc"] * 576, [], environment)
