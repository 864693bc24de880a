"""Selects the tasks of the next Tune trial, and counts retries."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Literal

from texbias.execution.messages import Task, WorkerReport

# A run has "crashed" if it raised or timed out, and is "lost" if its worker process or node died.
type FailureKind = Literal["crashed", "lost"]

MAX_RETRIES: dict[FailureKind, int] = {"crashed": 2, "lost": 8}

# A trial costs Tune some hundredths of a second, so runs shorter than this are batched into one trial.
_TARGET_TRIAL_SECONDS = 2.0
_MAX_TASKS_PER_TRIAL = 100

# A search learns only from runs that have ended, so sharing devices must leave it this many rounds.
_MIN_SEARCH_ROUND_COUNT = 4


class TaskQueue:
    def __init__(
        self,
        tasks: Iterable[Task],
        suggest_task: Callable[[], Task | None] = lambda: None,
        suggest_round: Callable[[], list[Task]] | None = None,
        search_size: int = 0,
    ) -> None:
        """`suggest_task` supplies further tasks once `tasks` are dispatched, and returns None at the end.

        `suggest_round` is called after that. It returns no tasks while it waits for dispatched ones to end.
        `search_size` is the number of runs in the whole search, which limits how many run at once.
        """
        self._suggest_task, self.suggest_round = suggest_task, suggest_round
        self._max_concurrent_suggestions = search_size // _MIN_SEARCH_ROUND_COUNT
        self._retried_keys: set[str] = set()
        self._unfinished_parents: set[str] = set()
        self._ready_tasks: deque[Task] = deque()
        self._children: defaultdict[str | None, list[Task]] = defaultdict(list)
        self._retried_tasks: deque[Task] = deque()
        self._trial_sizes: dict[object, int] = {}  # by group key
        self._failure_counts: Counter[tuple[str, FailureKind]] = Counter()
        self._max_resume_steps: dict[str, int] = {}
        self._add_tasks(list(tasks))

    def _add_tasks(self, tasks: list[Task]) -> None:
        self._unfinished_parents |= {task.key for task in tasks if task.is_parent and not task.is_score_only}
        for task in tasks:
            is_waiting = task.init_key in self._unfinished_parents
            (self._children[task.init_key] if is_waiting else self._ready_tasks).append(task)

    def pop_tasks(self, trial_count: int) -> list[Task]:
        """Return the next trial's tasks, leaving work for `trial_count` trials. Empty if no task is ready."""
        if self._retried_tasks:
            return [self._retried_tasks.popleft()]
        if not self._ready_tasks and not self._unfinished_parents:
            if task := self._suggest_task():
                return [task]
            self._add_tasks(self.suggest_round() if self.suggest_round else [])
        if not self._ready_tasks:
            return []
        group_key = self._ready_tasks[0].group_key
        size = min(self._trial_sizes.get(group_key, 1), math.ceil(len(self._ready_tasks) / trial_count))
        tasks: list[Task] = []
        while len(tasks) < size and self._ready_tasks[0].group_key == group_key:
            tasks.append(self._ready_tasks.popleft())
        return tasks

    def pop_additional_tasks(
        self, task: Task, report: WorkerReport, own_count: int, total_count: int, trial_count: int
    ) -> list[Task]:
        """Return tasks for the free and the ending slots of the running trial that began with `task`.

        That trial has `own_count` unfinished tasks, and all `trial_count` trials have `total_count`. No trial
        gets more than an equal share, so that one device does not hold tasks while another is idle.
        """
        if self._retried_tasks or task.key in self._retried_keys:
            return []
        if self._ready_tasks or self._unfinished_parents:
            share = (total_count + len(self._ready_tasks)) / trial_count
            # Rounding down leaves the last tasks for whichever device is free first.
            lookahead_limit = min(report.slot_count + report.ending_count, math.floor(share))
            count = max(min(report.slot_count, math.ceil(share)), lookahead_limit) - own_count
        else:  # a search does not look ahead, so that each suggestion uses the latest results
            limit = self._max_concurrent_suggestions
            count = min(
                min(report.slot_count, math.ceil(limit / trial_count)) - own_count, limit - total_count
            )
        tasks: list[Task] = []
        while len(tasks) < count:
            if not (self._ready_tasks or self._unfinished_parents) and (suggested := self._suggest_task()):
                self._ready_tasks.append(suggested)
            if not self._ready_tasks or self._ready_tasks[0].group_key != task.group_key:
                break
            tasks.append(self._ready_tasks.popleft())
        return tasks

    def release_children(self, key: str, is_finished: bool) -> list[Task]:
        """Queue the children of `key` if `is_finished`. Otherwise return them, since they can never run."""
        self._unfinished_parents.discard(key)
        children = self._children.pop(key, [])
        if not is_finished:
            return children
        self._ready_tasks.extend(children)
        return []

    def record_duration(self, tasks: Sequence[Task], seconds: float, slot_count: int) -> None:
        """Set the size of later trials in the same group from the duration of a completed trial."""
        target_size = int(_TARGET_TRIAL_SECONDS * len(tasks) / max(seconds, 1e-3))
        size = min(target_size, 2 * len(tasks), _MAX_TASKS_PER_TRIAL)
        self._trial_sizes[tasks[0].group_key] = max(slot_count, size)

    def record_resume(self, key: str, step: int) -> None:
        """Reset the count of lost workers if `step` is later than that of every previous attempt."""
        if step > self._max_resume_steps.get(key, 0):
            self._max_resume_steps[key], self._failure_counts[key, "lost"] = step, 0

    def retry_tasks(self, tasks: Sequence[Task], failure_kind: FailureKind) -> bool:
        """Queue each task of a failed trial as its own trial. False if the only task has no retries left."""
        if len(tasks) == 1:
            self._failure_counts[tasks[0].key, failure_kind] += 1
            if self._failure_counts[tasks[0].key, failure_kind] > MAX_RETRIES[failure_kind]:
                return False
        self._retried_tasks.extend(tasks)
        self._retried_keys.update(task.key for task in tasks)
        return True
