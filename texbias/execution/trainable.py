"""The Ray actor. Each Tune trial gives it a list of tasks, which the driver may extend.

The driver imports this module too, so only the actor's methods import torch and the training code.
"""

import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from ray import tune

from texbias.execution.file_transfer import NodeError
from texbias.execution.heartbeat import BackgroundCall
from texbias.execution.messages import REPORT_INTERVAL_SECONDS, Task, TaskUpdate, WorkerContext, WorkerReport
from texbias.io.files import is_disk_full

if TYPE_CHECKING:
    from texbias.execution.followers import FollowerPool
    from texbias.execution.task_runner import TaskGenerator
    from texbias.training.runtime.slots import ExecutionSlot


class Trainable(tune.Trainable):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        os.environ["RAY_CHDIR_TO_TRIAL_DIR"] = "0"  # the user's relative paths must stay valid
        super().__init__(*arguments, **keywords)

    def setup(self, config: dict[str, Any], context: WorkerContext) -> None:  # type: ignore[override]
        from texbias.execution.worker_process import WorkerProcess

        self._context, self._process = context, WorkerProcess(context)
        self._followers: FollowerPool | None = None
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.config = {}  # Tune sends it back with each result, and the driver retains that copy
        self._slots: list[ExecutionSlot] = []
        self._pending_tasks = deque[Task]()
        self._task_functions: deque[Callable[[ExecutionSlot], TaskGenerator[None]]] = deque()
        self.add_tasks(new_config["trial"].tasks)
        self._updates = self._run_tasks()
        return True

    def add_tasks(self, tasks: list[Task]) -> None:
        """Queue tasks of the trial's group. The driver calls this between two calls of `step`."""
        self._pending_tasks += tasks
        self._task_functions += [partial(self._process.run_next_task, self._pending_tasks)] * len(tasks)

    def step(self) -> dict[str, Any]:
        """Work for one report interval. Each return is a heartbeat that resets the driver's timeout."""
        try:
            result = self._collect_updates()
        except BaseException:
            self._wait_for_saves()  # Tune kills the actor, which may be saving another run
            raise
        if result["done"]:
            self._wait_for_saves()
        return result

    def _wait_for_saves(self) -> None:
        if self._process.runner:
            self._process.runner.wait_for_saves()

    def _collect_updates(self) -> dict[str, Any]:
        import torch

        updates, self._report_time = [], time.monotonic() + REPORT_INTERVAL_SECONDS
        try:
            for update in self._updates:
                updates += [update] if update else []
                if time.monotonic() > self._report_time:
                    ending_count = len(self._process.runner.ending_keys) if self._process.runner else 0
                    report = WorkerReport(updates, len(self._slots), ending_count=ending_count)
                    return {"report": report, "done": False}
        except NodeError as error:
            return {"report": WorkerReport(updates, 1, str(error)), "done": True}
        except OSError as error:
            if not is_disk_full(error):
                raise
            root = self._context.storage.root
            message = f"The disk of {root} is full. Free some space, and repeat the command."
            return {"report": WorkerReport(updates, 1, message), "done": True}
        except torch.OutOfMemoryError as error:
            raise MemoryError(
                "The GPU ran out of memory. Lower batch_size, part_size or resolution with --set."
            ) from error
        return {"report": WorkerReport(updates, len(self._slots)), "done": True}

    def save_checkpoints(self) -> None:
        """Stop each training at its next step, with a checkpoint. The actor accepts no further tasks."""
        if runner := self._process.runner:
            runner.is_stopping = True
            for _ in self._updates if runner.active_training_count else ():
                if not runner.active_training_count:
                    break

    def _run_tasks(self) -> Iterator[TaskUpdate | None]:
        from texbias.execution.followers import FollowerPool
        from texbias.training.runtime.slots import interleave_tasks

        tasks = list(self._pending_tasks)
        # Tune reuses an actor only for trials with the same resources, and so the same rank count.
        if tasks[0].rank_count > 1:
            self._followers = self._followers or FollowerPool(self._context, tasks[0].rank_count)
            follower_heartbeats = self._followers.start_preparation(tasks[0])
        runner, _, slots = yield from self._process.prepare_tasks(tasks)
        if self._followers:
            yield from follower_heartbeats
            runner.lead_followers = self._followers.lead
        self._slots = slots
        if len(slots) > len(tasks):
            self._report_time = 0  # the driver fills the other slots first, so that all runs start together
            yield None
        prefetched_task = None
        for item in interleave_tasks(self._task_functions, slots):
            if runner.ending_keys and self._pending_tasks and self._pending_tasks[0] is not prefetched_task:
                runner.prefetch_run(prefetched_task := self._pending_tasks[0], slots[0])
            # The other slots wait for a background call: they share its images and random state.
            yield from item.iterate_heartbeats() if isinstance(item, BackgroundCall) else [item]
