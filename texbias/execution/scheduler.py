"""Schedules tasks as Ray Tune trials, on actors that are reused between trials."""

import logging
import math
import re
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import ray
from ray import tune
from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from texbias.errors import InputError
from texbias.execution.local_ray import override_environment
from texbias.execution.messages import Task, TaskBatch, TaskUpdate, WorkerContext, WorkerReport
from texbias.execution.resources import get_trial_limit
from texbias.execution.signals import CHECKPOINT_TIMEOUT_SECONDS
from texbias.execution.task_queue import TaskQueue
from texbias.execution.trainable import Trainable
from texbias.planning.devices import Devices

_TUNE_VARIABLES = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # the driver logs to MLflow
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",  # a sweep resumes from MLflow, not from Tune's state
    "TUNE_MAX_PENDING_TRIALS_PG": "100000",  # _TrialDispatcher limits them
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "RAY_AIR_NEW_OUTPUT": "0",
}

_NO_WORKER_WARNING_SECONDS = 900


class TaskListener(Protocol):
    def bind_parent(self, task: Task) -> Task:
        """Return `task` with the digest of its parent's weights, which exist when it is dispatched."""

    def handle_update(self, update: TaskUpdate) -> None: ...

    def handle_failure(self, key: str, traceback: str) -> None:
        """Called after the last retry."""

    def handle_skip(self, key: str, parent_key: str, status: str) -> None: ...

    @property
    def warn(self) -> Callable[[str], None]: ...

    def is_backlogged(self) -> bool:
        """Whether to delay further trials. It may raise to stop the sweep."""


def schedule_trials(
    queue: TaskQueue, context: WorkerContext, devices: Devices, listener: TaskListener
) -> None:
    dispatcher = _TrialDispatcher(queue, devices, listener, context.options.stuck_seconds)
    logging.getLogger("ray").setLevel(logging.CRITICAL)
    with (
        tempfile.TemporaryDirectory(prefix="texbias-") as temporary_directory,
        override_environment(_TUNE_VARIABLES),
        warnings.catch_warnings(action="ignore"),
        dispatcher.checkpoint_on_error(),
    ):
        tune.run(
            tune.with_parameters(Trainable, context=context),
            search_alg=_QueueSearcher(dispatcher),
            scheduler=_NewestFirstScheduler(dispatcher, keeps_idle_actors=bool(queue.suggest_round)),
            callbacks=[dispatcher],
            num_samples=-1,
            resources_per_trial={
                "cpu": 1,
                "gpu": int(devices.device_type == "cuda"),
                "memory": devices.reserved_bytes,
            },
            reuse_actors=True,
            raise_on_failed_trial=False,
            storage_path=temporary_directory,
            trial_dirname_creator=lambda trial: trial.trial_id,
            verbose=0,
            progress_reporter=tune.CLIReporter(),  # in a notebook, the default one clears the cell
        )


@dataclass
class _TrialState:
    """A trial that is pending or running."""

    tasks: list[Task]
    ended_keys: set[str] = field(default_factory=set)
    start_time: float = 0
    last_report_time: float = 0
    has_trained: bool = False
    has_timed_out: bool = False

    @property
    def unfinished_count(self) -> int:
        return len(self.tasks) - len(self.ended_keys)


class _TrialDispatcher(tune.Callback):
    """Creates trials from the task queue, and handles their reports, errors and timeouts."""

    def __init__(
        self, queue: TaskQueue, devices: Devices, listener: TaskListener, timeout_seconds: float
    ) -> None:
        self._queue, self._devices, self._listener = queue, devices, listener
        self._timeout_seconds = timeout_seconds
        self.active_trials: dict[str, _TrialState] = {}  # oldest first
        self._next_tasks: list[Task] = []  # they wait until enough devices are free
        self._running_trials: dict[str, Trial] = {}
        self._trial_limit, self._limit_update_time = 0, -math.inf
        self._trained_groups: set[object] = set()
        self._startup_failure_count = 0  # consecutive runs in `_trained_groups` that failed before training
        self._warning_time = time.monotonic() + _NO_WORKER_WARNING_SECONDS
        self._fatal_error: BaseException | None = None

    @contextmanager
    def checkpoint_on_error(self) -> Iterator[None]:
        """On any exception, make the running trials save checkpoints before it propagates."""
        try:
            yield
        except BaseException:
            actors: list[Any] = [trial.temporary_state.ray_actor for trial in self._running_trials.values()]
            if calls := [actor.save_checkpoints.remote() for actor in actors if actor]:
                self._listener.warn("Stopping: saving the checkpoints of the runs in progress.")
                ray.wait(calls, num_returns=len(calls), timeout=CHECKPOINT_TIMEOUT_SECONDS)
            raise

    def suggest(self, trial_id: str) -> Any:
        if time.monotonic() - self._limit_update_time > 2:
            self._trial_limit, self._limit_update_time = get_trial_limit(self._devices), time.monotonic()
        if (used_count := self._count_used_devices()) >= self._trial_limit:
            return None
        while self._listener.is_backlogged():
            time.sleep(0.01)
        if not (tasks := self._next_tasks or self._queue.pop_tasks(self._trial_limit)):
            return None if self.active_trials else Searcher.FINISHED
        if self.active_trials and used_count + tasks[0].rank_count > self._trial_limit:
            self._next_tasks = tasks  # later tasks wait too, or they would take each device that is freed
            return None
        tasks, self._next_tasks = list(map(self._listener.bind_parent, tasks)), []
        self.active_trials[trial_id] = _TrialState(tasks)
        return {"trial": TaskBatch(tasks)}

    def _count_used_devices(self) -> int:
        return sum(state.tasks[0].rank_count for state in self.active_trials.values())

    def _extend_trial(self, trial: Trial, report: WorkerReport) -> None:
        """Send tasks to a running trial, unless they could start on a free device or must wait for one."""
        state = self.active_trials[trial.trial_id]
        if trial.trial_id not in self._running_trials or state.has_timed_out or self._next_tasks:
            return
        if self._count_used_devices() != self._trial_limit or self._listener.is_backlogged():
            return
        total_count = sum(each.unfinished_count for each in self.active_trials.values())
        if tasks := self._queue.pop_additional_tasks(
            state.tasks[0], report, state.unfinished_count, total_count, len(self.active_trials)
        ):
            state.tasks += (tasks := list(map(self._listener.bind_parent, tasks)))
            # An actor executes its calls in order, and Tune submits the next `step` after this callback.
            actor: Any = trial.temporary_state.ray_actor
            actor.add_tasks.remote(tasks)

    def on_trial_start(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        state = self.active_trials[trial.trial_id]
        state.start_time = state.last_report_time = time.monotonic()
        self._running_trials[trial.trial_id], self._warning_time = trial, math.inf

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **info: Any
    ) -> None:
        state = self.active_trials[trial.trial_id]
        report: WorkerReport = result.pop("report")  # otherwise Tune retains it
        state.last_report_time = time.monotonic()
        try:
            for update in report.updates:
                if update.warning:
                    self._listener.warn(update.warning)
                    continue
                if update.is_first:
                    self._queue.record_resume(update.key, update.step)
                if update.result or not update.is_first:
                    state.has_trained = True
                    self._trained_groups.add(state.tasks[0].group_key)
                self._listener.handle_update(update)
                if update.result:
                    state.ended_keys.add(update.key)
                    self._release_children(update.key, update.result.status)
            if report.fatal_error:
                raise InputError(report.fatal_error)
            if not result["done"]:
                self._extend_trial(trial, report)
        except Exception as error:  # Tune would wrap an exception from this callback
            self._fatal_error = error
        if result["done"]:
            seconds = state.last_report_time - state.start_time
            self._queue.record_duration(state.tasks, seconds, report.slot_count)
            self._remove_trial(trial)
            self._startup_failure_count = 0

    def on_trial_error(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        state = self._remove_trial(trial)
        unfinished_tasks = [task for task in state.tasks if task.key not in state.ended_keys]
        traceback = (
            Path(trial.error_file).read_text(errors="replace") if trial.error_file else "The worker died."
        )
        traceback = re.sub(r"^Failure # \d+.*\n|\x1b\[[\d;]*m", "", traceback)
        if state.has_timed_out:
            traceback = f"TimeoutError: No progress for {self._timeout_seconds:g} s (see --stuck-seconds)."
        # Ray's traceback starts with "ray::" if the actor raised an exception.
        has_crashed = state.has_timed_out or traceback.startswith("ray::")
        if not self._queue.retry_tasks(unfinished_tasks, "crashed" if has_crashed else "lost"):
            self._listener.handle_failure(unfinished_tasks[0].key, traceback)
            self._release_children(unfinished_tasks[0].key, "failed")
            is_startup_failure = (
                not state.has_trained and unfinished_tasks[0].group_key in self._trained_groups
            )
            self._startup_failure_count = self._startup_failure_count + 1 if is_startup_failure else 0
            # A faulty device is always idle, so it would receive and fail every queued run.
            if self._startup_failure_count >= 3:
                self._fatal_error = InputError(
                    "Three consecutive runs failed before training although similar runs train, so a device "
                    f"is probably out of memory or faulty. Fix it, and run again.\n{traceback.strip()}"
                )

    def _release_children(self, key: str, status: str) -> None:
        for child in self._queue.release_children(key, status == "finished"):
            self._listener.handle_skip(child.key, key, status)
            self._release_children(child.key, "was skipped")

    def _remove_trial(self, trial: Trial) -> _TrialState:
        self._running_trials.pop(trial.trial_id, None)
        state = self.active_trials.pop(trial.trial_id)
        # The trial's config has the same list. Tune retains it, and serializes all configs at the end.
        tasks = state.tasks.copy()
        state.tasks.clear()
        return replace(state, tasks=tasks)

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        if self._fatal_error:
            raise self._fatal_error
        if time.monotonic() > self._warning_time:
            self._warning_time = math.inf
            self._listener.warn("No worker has started yet. On a cluster, `ray monitor FILE` shows why.")
        for trial_id, trial in self._running_trials.items():
            state, actor = self.active_trials[trial_id], trial.temporary_state.ray_actor
            silent_seconds = time.monotonic() - state.last_report_time
            if actor and not state.has_timed_out and silent_seconds > self._timeout_seconds:
                state.has_timed_out = True
                ray.kill(actor)


class _QueueSearcher(Searcher):
    def __init__(self, dispatcher: _TrialDispatcher) -> None:
        super().__init__()
        self._dispatcher = dispatcher

    def suggest(self, trial_id: str) -> Any:
        return self._dispatcher.suggest(trial_id)

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        """`_TrialDispatcher` handles this as a callback."""

    def save(self, checkpoint_path: str) -> None:
        """A sweep resumes from MLflow, so there is no state to save."""


class _NewestFirstScheduler(FIFOScheduler):
    """Tune's default gives a freed actor to the oldest pending trial, and kills the one starting for it."""

    def __init__(self, dispatcher: _TrialDispatcher, keeps_idle_actors: bool = False) -> None:
        super().__init__()
        self._dispatcher, self._keeps_idle_actors = dispatcher, keeps_idle_actors
        self._cached_resources: list[object] = []

    def on_trial_add(self, tune_controller: Any, trial: Trial) -> None:
        """Reserve a bundle for each rank. Ray places all of a trial's bundles at once, or none."""
        if (rank_count := self._dispatcher.active_trials[trial.trial_id].tasks[0].rank_count) > 1:
            resources: Any = trial.placement_group_factory
            trial.update_resources(tune.PlacementGroupFactory(resources.bundles * rank_count))
        if not self._keeps_idle_actors:
            return
        # Tune caches one idle actor for each pending trial, so the end of a round would stop the others.
        # Idle actors of another rank count are released, because they hold devices that this trial needs.
        actor_cache, resources = tune_controller._tune_controller._actor_cache, trial.placement_group_factory
        while self._cached_resources and self._cached_resources[-1] != resources:
            actor_cache.decrease_max(self._cached_resources.pop())
        actor_cache.increase_max(resources)
        self._cached_resources.append(resources)

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        live_trials = tune_controller.get_live_trials()
        pending = {trial.trial_id: trial for trial in live_trials if trial.status == Trial.PENDING}
        trial_ids = reversed(self._dispatcher.active_trials)
        return next((pending[trial_id] for trial_id in trial_ids if trial_id in pending), None)
