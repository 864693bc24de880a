"""Classification of a plan's jobs by their required work."""

from dataclasses import replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from texbias.errors import InputError
from texbias.planning.inventory import TrainingIndex, TrainingMatch
from texbias.planning.jobs import Job
from texbias.planning.versions import find_edited_inputs
from texbias.storage.result import RERUN_KEY, WEIGHTS_DIGEST_KEY
from texbias.storage.reuse import ReuseRequirements
from texbias.tracking.outdated import (
    EDITED_INPUT_TAG,
    REPLACEMENT_REASON_TAG,
    get_latest_rerun,
    get_pending_rerun,
)

if TYPE_CHECKING:
    from texbias.planning.plan import SweepPlan
    from texbias.planning.search import ParetoSearch

PARENT_FAILED_MESSAGE = "A parent of this search diverged or failed. Change it with --set init.FIELD=VALUE."

# Marks the runs that a search proposed. Only those count towards its trials.
SEARCH_TRIAL_TAG = "asked_by_search"

# The parent digest of a job whose parent has no usable weights yet. No stored training has it.
_UNKNOWN_DIGEST = "unknown"


class Planner:
    def __init__(self, plan: SweepPlan, training_index: TrainingIndex, pending_rerun: str) -> None:
        """`pending_rerun` is the start time of the sweep's unfinished `--rerun`, or ""."""
        self._plan, self._index = plan, training_index
        self._previous_runs = plan.previous_runs  # the driver clears the plan's list
        self._jobs: list[Job] = []
        self._recorded_keys: set[str] = set()
        self._latest_rerun = get_latest_rerun(plan.previous_runs)
        self._pending_rerun = pending_rerun
        self._optional_keys: set[str] = set()  # other sweeps' runs, which a search reuses but never trains
        self._matches: dict[str, TrainingMatch] = {}
        self._requirements: dict[str, ReuseRequirements] = {}

    def classify_jobs(self) -> None:
        """Set the plan's job lists, reuse requirements and tag updates."""
        plan = self._plan
        sweep_jobs = self._resume_search(plan.search) if plan.search else plan.grid_jobs
        self._jobs = jobs = sorted([*plan.parent_jobs, *sweep_jobs], key=lambda job: job.generation)
        # A command on a subset of the jobs clears `pending_rerun`, so the runs' tags are checked too.
        runs = filter(None, (self._index.ended_runs.get(job.key) for job in jobs))
        pending_rerun = max((self._pending_rerun, *(get_pending_rerun(run.data.tags) for run in runs)))
        if plan.options.rerun or pending_rerun <= self._latest_rerun:
            plan.rerun_start_time = pending_rerun
        if plan.rerun_start_time or not plan.options.rerun:
            self._match_jobs(jobs)
            self._assign_jobs(jobs)
        plan.is_resuming_rerun = bool(
            plan.rerun_start_time and (plan.jobs_to_run or plan.jobs_to_copy or plan.remaining_trial_count)
        )
        if plan.options.rerun and not plan.is_resuming_rerun:
            plan.rerun_start_time = datetime.now(UTC).isoformat(timespec="microseconds")
            self._match_jobs(jobs)
            self._assign_jobs(jobs)
        if plan.search:
            self._record_completed_jobs()
        self._update_tags(jobs)
        is_searching = plan.search and (self._has_trials or len(plan.completed_jobs) < len(plan.jobs))
        while not is_searching and self.add_seed_round():
            pass

    def add_seed_round(self) -> bool:
        """Add the seed allocator's next jobs to the plan, if it has any. A search must have ended."""
        plan = self._plan
        if not (allocator := plan.seed_allocator):
            return False
        if allocator.is_started:
            new_jobs = allocator.ask()
        else:
            budget = allocator.settings.budget
            cells = plan.search.list_candidates(budget // 2) if plan.search else plan.grid_jobs
            new_jobs = allocator.start(cells, {run.data.tags["key"] for run in self._previous_runs})
        if not new_jobs:
            return False
        plan.parent_keys.update(allocator.parent_keys)
        self._optional_keys -= {job.key for job in new_jobs}
        # Runs that share images and a graph are adjacent.
        new_jobs.sort(key=lambda job: (job.subset.fingerprint, repr(job.step_config)))
        jobs = {job.key: job for job in [*self._jobs, *new_jobs]}
        self._jobs = sorted(jobs.values(), key=lambda job: job.generation)
        self._match_jobs(self._jobs)
        self._assign_jobs(self._jobs)
        self._record_completed_jobs()
        self._update_tags(self._jobs)
        return True

    @property
    def _has_trials(self) -> bool:
        return bool(self._plan.search and self._plan.search.remaining_trial_count > 0)

    def _record_completed_jobs(self) -> None:
        for job in self._plan.completed_jobs:
            if job.key not in self._recorded_keys and (training := self._matches[job.key].training):
                self._recorded_keys.add(job.key)
                self._plan.record_scores(job, training.status, training.metrics)

    def _resume_search(self, search: ParetoSearch) -> list[Job]:
        """Return the jobs of the logged runs in the search space, from this sweep and from others."""
        previous_runs = {run.data.tags["key"]: run for run in self._plan.previous_runs}
        other_runs = {
            key: run
            for key, runs in self._index.other_runs.items()
            for run in filter(self._index.has_same_stimuli, runs)
        }
        self._optional_keys, jobs = other_runs.keys() - previous_runs, []
        for key, run in (other_runs | previous_runs).items():
            if job := search.find_matching_job(key, run.data.params):
                jobs.append(job)
                search.remaining_trial_count -= key in previous_runs and SEARCH_TRIAL_TAG in run.data.tags
        self._optional_keys -= {job.key for job in self._plan.parent_jobs}
        return jobs

    def _match_jobs(self, jobs: list[Job]) -> None:
        """Iterate to a fixed point: training a child requires its parent's weights, and retraining a
        parent for them invalidates its other children."""
        plan = self._plan
        search_jobs = plan.grid_jobs if self._has_trials else []
        required_parent_keys = {job.parent.key for job in search_jobs if job.parent}
        self._requirements.clear()
        while True:
            for job in jobs:
                requirements = self._get_requirements(job, job.key in required_parent_keys)
                if requirements != self._requirements.get(job.key):
                    self._requirements[job.key] = requirements
                    self._matches[job.key] = self._index.find_match(job, requirements)
            parent_keys = {job.parent.key for job in jobs if job.parent and self._requires_training(job)}
            if parent_keys <= required_parent_keys:
                return
            required_parent_keys |= parent_keys

    def _requires_training(self, job: Job) -> bool:
        return self._matches[job.key].required_work == "train" and job.key not in self._optional_keys

    def _get_requirements(self, job: Job, needs_weights: bool) -> ReuseRequirements:
        plan, logged = self._plan, self._index.get_logged_training(job.key)
        rerun_start_time = plan.rerun_start_time
        if logged and not plan.options.rerun:
            rerun_start_time = logged.environment.get(RERUN_KEY, "")
            if (pending_rerun := get_pending_rerun(logged.environment)) <= self._latest_rerun:
                rerun_start_time = max(rerun_start_time, pending_rerun)
        requirements = plan.create_requirements(
            job,
            rerun_start_time=rerun_start_time,
            needs_weights=needs_weights,
            preferred_id=logged.id if logged else "",
            follows_reruns=plan.is_parent(job),
        )
        if not job.parent:
            return requirements
        parent = self._matches[job.parent.key].training
        if not parent or parent.status != "finished":
            return replace(requirements, parent_digest=_UNKNOWN_DIGEST)
        if parent.has_id:
            return replace(requirements, parent_digest=parent.environment[WEIGHTS_DIGEST_KEY])
        # A child from before 0.4.0 does not record its parent's weights digest.
        logged_parent = self._index.get_logged_training(job.parent.key)
        return replace(
            requirements,
            requires_id=bool(logged_parent and logged_parent.id != parent.id)
            or bool(logged and logged.environment.get(REPLACEMENT_REASON_TAG) == "parent")
            or self._index.was_trained_before_parent(job.key, job.parent.key),
        )

    def _assign_jobs(self, jobs: list[Job]) -> None:
        plan, failed_keys = self._plan, set[str]()
        plan.completed_jobs, plan.jobs_to_copy = [], []
        plan.jobs_to_score, plan.jobs_to_train, plan.jobs_to_skip = [], [], []
        plan.results_to_restore, plan.damaged_files, plan.unscorable_count = [], [], 0
        plan.requirements, plan.parent_environments = {}, {}
        for job in jobs:
            match, requirements = self._matches[job.key], self._requirements[job.key]
            plan.damaged_files += match.damaged_files
            if not (training := match.training):
                if self._requires_training(job):
                    has_failed_parent = job.parent and job.parent.key in failed_keys
                    (plan.jobs_to_skip if has_failed_parent else plan.jobs_to_train).append(job)
                    failed_keys |= {job.key} if has_failed_parent else set()
                    plan.requirements[job.key] = requirements
                continue
            if match.is_logged:
                plan.completed_jobs.append(job)
            elif training.result and match.required_work == "copy":
                plan.jobs_to_copy.append((job, training.result))
            else:
                plan.jobs_to_score.append(job)
                plan.requirements[job.key] = replace(requirements, preferred_id=training.id)
            # A result from MLflow is restored to the storage if its weights are there or its file is damaged.
            has_weights = training.weights_status == "intact"
            needs_repair = match.damaged_files and training.has_id
            if training.run_id and training.result and (has_weights or needs_repair):
                plan.results_to_restore.append((job.key, training.result))
            if match.required_work == "copy" and requirements.has_outdated_scores(training):
                plan.unscorable_count += 1
            if training.status == "diverged":
                failed_keys.add(job.key)
            elif plan.is_parent(job):
                plan.parent_environments[job.key] = training.environment
        parent_keys = {job.parent.key for job in plan.grid_jobs if job.parent}
        if self._has_trials and parent_keys & failed_keys:
            raise InputError(PARENT_FAILED_MESSAGE)

    def _update_tags(self, jobs: list[Job]) -> None:
        """Mark the outdated runs, so that an interrupted sweep never mixes them with new ones."""
        plan = self._plan
        reasons = {
            run.info.run_id: self._get_replacement_reason(job)
            for job in jobs
            if (run := self._index.ended_runs.get(job.key))
        }
        edited_inputs = find_edited_inputs(self._previous_runs, [*jobs, *plan.grid_jobs], plan.sources)
        plan.edited_run_count = sum(map(bool, edited_inputs.values()))
        for name, values in ((REPLACEMENT_REASON_TAG, reasons), (EDITED_INPUT_TAG, edited_inputs)):
            plan.tag_updates[name] = {
                run.info.run_id: value
                for run in self._previous_runs
                if (value := values.get(run.info.run_id)) not in (None, run.data.tags.get(name, ""))
            }

    def _get_replacement_reason(self, job: Job) -> str:
        match, requirements = self._matches[job.key], self._requirements[job.key]
        logged = self._index.get_logged_training(job.key)
        if not logged or match.is_logged:
            return ""
        reason = requirements.get_mismatch(logged)
        if reason == "rerun":
            return f"rerun {requirements.rerun_start_time}"
        if reason == "parent" and requirements.parent_digest == _UNKNOWN_DIGEST:
            return ""  # retraining the parent may reproduce its weights. `find_outdated_runs` compares them
        return reason or "scoring" * requirements.has_outdated_scores(logged)
