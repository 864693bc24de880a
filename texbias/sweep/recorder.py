"""Creates tasks from jobs, and forwards workers' updates to MLflow, the search and the callback."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING

from texbias.config.fields import BASIC_FIELDS
from texbias.config.recipe import DEFAULT_PARAMS
from texbias.errors import InputError
from texbias.execution.messages import Task, TaskUpdate
from texbias.planning.jobs import Job, PretrainedWeights
from texbias.planning.plan import SweepPlan
from texbias.planning.planner import PARENT_FAILED_MESSAGE, SEARCH_TRIAL_TAG
from texbias.storage.result import WEIGHTS_DIGEST_KEY, Result, parse_normalisation
from texbias.sweep.callbacks import SweepCallback
from texbias.tracking.async_writer import AsyncRunWriter
from texbias.tracking.run_writer import RunMetadata
from texbias.tracking.store import PARENT_ONLY_TAG
from texbias.training.step_config import StepConfig

if TYPE_CHECKING:
    from texbias.data.loading.augment import ChannelStatistics


def _get_imagenet_statistics() -> ChannelStatistics:
    from texbias.data.loading.augment import NAMED_STATISTICS  # imports torch

    return NAMED_STATISTICS["imagenet"]


def _count_steps_per_worker(plan: SweepPlan) -> Counter[StepConfig]:
    steps, worker_count = Counter[StepConfig](), plan.devices.max_count
    for job, run_count in plan.expected_runs[len(plan.jobs_to_score) :]:
        steps[job.step_config] += round(run_count * job.recipe.steps / worker_count)
    return steps


def _get_pretrained_statistics(job: Job) -> ChannelStatistics | None:
    if not isinstance(job.init, PretrainedWeights):
        return None
    return job.init.statistics or _get_imagenet_statistics()


class SweepRecorder:
    """Implements `scheduler.TaskListener`."""

    def __init__(self, plan: SweepPlan, writer: AsyncRunWriter, callback: SweepCallback) -> None:
        self._plan, self._writer, self._callback = plan, writer, callback
        self.warn = callback.warn
        self._jobs: dict[str, Job] = {}  # those that this command copies, runs or skips
        self._score_only_keys: set[str] = set()
        self._end_statuses: dict[str, str] = {}  # by key
        previous_tags = [run.data.tags for run in plan.previous_runs]
        self._search_keys = {tags["key"] for tags in previous_tags if SEARCH_TRIAL_TAG in tags}
        self._previous_grid_keys = {tags["key"] for tags in previous_tags if PARENT_ONLY_TAG not in tags}
        # Any other field is logged only if it differs from its default.
        self._always_logged_fields = {
            *BASIC_FIELDS,
            "objective",
            "init",
            *chain(*plan.grid.list_axis_fields()),
        }
        self._steps_per_worker = _count_steps_per_worker(plan)
        self._parent_environments = dict[str, Mapping[str, str]]()
        self._active_keys: set[str] = set()
        self._has_failed_parent = False
        self.failures: dict[str, str] = {}

    def start_planned_jobs(self) -> list[Task]:
        """Log the plan's new jobs that need no worker, and return the tasks of the others."""
        plan = self._plan
        self._parent_environments = plan.parent_environments | self._parent_environments
        self._score_only_keys = {job.key for job in plan.jobs_to_score}
        for job, result in plan.jobs_to_copy:
            if self._register_job(job):
                self.copy_result(job, result)
        for job in filter(self._register_job, plan.jobs_to_skip):
            self.handle_skip(job.key, job.init.key if job.init else "", "diverged or was skipped")
        tasks = []
        for job in filter(self._register_job, plan.jobs_to_run):
            key = job.parent.key if job.parent and job.key not in self._score_only_keys else ""
            status = self._end_statuses.get(key)  # of a parent in an earlier round
            if status == "diverged" or (status and key not in self._parent_environments):
                self.handle_skip(job.key, key, status)
            else:
                tasks.append(self._create_task(job))
        return tasks

    def _register_job(self, job: Job) -> bool:
        """Return whether `job` is new in this command."""
        is_new = job.key not in self._jobs
        self._jobs.setdefault(job.key, job)
        return is_new

    @property
    def has_pending_runs(self) -> bool:
        return len(self._end_statuses) < len(self._jobs)

    def _create_task(self, job: Job) -> Task:
        is_score_only = job.key in self._score_only_keys
        # Only the plan selects among a parent's trainings, and a worker must use that selection.
        requirements = self._plan.requirements.get(job.key) or self._plan.create_requirements(
            job, self._plan.rerun_start_time
        )
        is_trained = job.recipe.steps and not is_score_only
        return Task(
            key=job.key,
            recipe=job.recipe,
            data_fingerprint=job.subset.fingerprint,
            step_config=job.step_config,
            is_score_only=is_score_only,
            requirements=replace(requirements, follows_reruns=False),
            is_parent=self._plan.is_parent(job),
            init_key=job.init.key if job.init else None,
            init_statistics=_get_pretrained_statistics(job),
            code_fingerprints={
                **job.code_fingerprints,
                **dict(requirements.measure_request.code_fingerprints),
            },
            planned_steps=max(job.recipe.steps, self._steps_per_worker[job.step_config]) if is_trained else 0,
        )

    def bind_parent(self, task: Task) -> Task:
        if task.recipe.init != "parent":
            return task
        environment = self._parent_environments[str(task.init_key)]
        requirements = replace(task.requirements, parent_digest=environment.get(WEIGHTS_DIGEST_KEY, ""))
        statistics = parse_normalisation(environment) or _get_imagenet_statistics()
        return replace(task, requirements=requirements, init_statistics=statistics)

    def suggest_task(self) -> Task | None:
        """Return the search's next task, or None if there is no search or it has no trials left."""
        if self._plan.seed_allocator and self._plan.seed_allocator.is_started:
            return None
        if self._plan.search and self._has_failed_parent:
            raise InputError(PARENT_FAILED_MESSAGE)
        if not (job := self._plan.search and self._plan.search.ask()):
            return None
        self._jobs[job.key] = job
        self._search_keys.add(job.key)
        return self._create_task(job)

    def copy_result(self, job: Job, result: Result) -> None:
        self._start_run(job)
        self._complete_run(job, result, "copied")

    def handle_update(self, update: TaskUpdate) -> None:
        job = self._jobs[update.key]
        if update.is_first:
            self._start_run(job, update.step if update.result is None else 0)
        if update.result and update.measure_traceback:
            self._parent_environments[job.key] = update.result.environment  # its children can still train
            self.handle_failure(job.key, update.measure_traceback)
        elif update.result:
            self._complete_run(job, update.result, update.result_origin)
            self._callback.on_run_end(job, update.result)
        else:
            if update.curve_points:
                self._writer.log_points(job.key, update.curve_points)
            self._callback.on_run_progress(job, update.step, update.is_first)

    def handle_failure(self, key: str, traceback: str) -> None:
        job = self._jobs[key]
        if key not in self._active_keys:  # it failed before its first report
            self._start_run(job)
        self._writer.fail_run(key, traceback)
        self.failures[key] = traceback
        self._has_failed_parent |= not job.is_in_grid
        self._end_statuses[key] = "failed"
        self._plan.record_scores(job, "failed", {})
        self._callback.on_run_end(job, None)

    def handle_skip(self, key: str, parent_key: str, status: str) -> None:
        self.handle_failure(key, f"ParentError: Skipped, because its parent {parent_key} {status}.")

    def is_backlogged(self) -> bool:
        self._writer.check_lease()
        return self._writer.is_backlogged

    def _start_run(self, job: Job, step: int = 0) -> None:
        params = {
            name: value
            for name, value in job.get_params().items()
            if name in self._always_logged_fields or value != DEFAULT_PARAMS.get(name, ...)
        }
        params |= {"stimuli_fingerprint": self._plan.storage.stimuli_fingerprint}
        tags = {SEARCH_TRIAL_TAG: "true"} if job.key in self._search_keys else {}
        tags |= {"resumed_at_step": str(step)} if step else {}
        tags |= {} if job.is_in_grid or job.key in self._previous_grid_keys else {PARENT_ONLY_TAG: "true"}
        self._writer.start_run(RunMetadata(job.key, self._plan.get_run_name(job), params, tags))
        self._active_keys.add(job.key)

    def _complete_run(self, job: Job, result: Result, origin: str) -> None:
        storage, environment, tags = self._plan.storage, result.environment, {"origin": origin}
        if storage.get_weights_status(job.key, environment) == "intact":
            tags["weights"] = str(storage.get_weights_path(job.key, environment.get(WEIGHTS_DIGEST_KEY, "")))
        self._writer.complete_run(job.key, result, tags)
        if self._plan.is_parent(job):
            self._parent_environments[job.key] = environment
        self._active_keys.remove(job.key)
        self._has_failed_parent |= not job.is_in_grid and result.status == "diverged"
        self._end_statuses[job.key] = result.status
        self._plan.record_scores(job, result.status, result.curve[-1][1])
