"""The trainings that exist for a sweep's keys: in its MLflow experiment, the storage and other sweeps."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

from texbias.planning.jobs import Job
from texbias.storage.result import TRAINING_ID_KEY, WEIGHTS_DIGEST_KEY, is_damaged_json
from texbias.storage.reuse import RequiredWork, ReuseRequirements, StoredTraining
from texbias.storage.run_storage import RunStorage
from texbias.storage.tensor_files import FileStatus
from texbias.tracking.artifact_checks import list_damaged_artifacts
from texbias.tracking.store import PARENT_ONLY_TAG, LoggedRun, TrackingStore, has_result, is_pruned


@dataclass(frozen=True)
class TrainingMatch:
    """A job's reusable training, if any, and its required work."""

    required_work: RequiredWork
    training: StoredTraining | None = None
    is_logged: bool = False  # the sweep's MLflow run has this training, and needs no update or repair
    damaged_files: tuple[str, ...] = ()


class TrainingIndex:
    def __init__(
        self,
        store: TrackingStore | None,
        sweep_name: str,
        previous_runs: Sequence[LoggedRun],
        storage: RunStorage,
        stimulus_count: int,
        is_search: bool,
    ) -> None:
        self._store, self._sweep_name, self._storage = store, sweep_name, storage
        self._stimulus_count = stimulus_count
        self.ended_runs = {
            run.data.tags["key"]: run
            for run in sorted(previous_runs, key=has_result)
            if has_result(run) or (is_search and is_pruned(run))
        }
        # The planner queries a key several times.
        self.get_logged_training = cache(self._get_logged_training)
        self._list_stored_trainings = cache(self._read_storage)
        self._list_damaged_files = cache(self._check_logged_files)

    @cached_property
    def other_runs(self) -> dict[str, list[LoggedRun]]:
        """The other sweeps' runs that have a result, by key."""
        runs = defaultdict(list)
        if self._store:
            experiment_ids = [
                experiment.experiment_id
                for experiment in self._store.list_experiments()
                if experiment.name != self._sweep_name
            ]
            for run in filter(has_result, self._store.iterate_runs(experiment_ids)):
                runs[run.data.tags["key"]].append(run)
        return dict(runs)

    def has_same_stimuli(self, run: LoggedRun) -> bool:
        return run.data.params["stimuli_fingerprint"] == self._storage.stimuli_fingerprint

    def find_match(self, job: Job, requirements: ReuseRequirements) -> TrainingMatch:
        """Check the sweep's own run first, then the storage, then other sweeps, until one is sufficient."""
        logged = self.get_logged_training(key := job.key)
        damaged_files = self._list_damaged_files(key) if logged else []
        if logged and (damaged_files or self._is_incomplete(job)):
            is_sufficient = False
        else:
            is_sufficient = bool(logged and requirements.get_required_work(logged) == "copy")
        if is_sufficient and not requirements.follows_reruns:
            return TrainingMatch("copy", logged, is_logged=True)

        stored, damaged_results = self._list_stored_trainings(key)
        candidates = [*stored, *([_mark_overwritten_weights(logged, stored)] if logged else [])]
        if requirements.select_training(candidates)[0] != "copy":
            other_runs = filter(self.has_same_stimuli, self.other_runs.get(key, []))
            candidates += [_mark_overwritten_weights(self._to_training(run), stored) for run in other_runs]
        damaged_files = [*damaged_files, *damaged_results]
        while True:
            work, training = requirements.select_training(candidates)
            if is_sufficient and logged and training and training.id == logged.id:
                return TrainingMatch("copy", logged, is_logged=True)
            if not training or training.result:
                break
            assert self._store and training.run_id
            index, result = candidates.index(training), self._store.read_result(training.run_id)
            candidates[index : index + 1] = [replace(training, result=result)] if result else []
        for candidate in [logged] if logged else candidates:
            if candidate.weights_status == "damaged" and not requirements.get_mismatch(candidate):
                digest = candidate.environment.get(WEIGHTS_DIGEST_KEY, "")
                damaged_files.append(str(self._storage.get_weights_path(key, digest)))
        return TrainingMatch(work, training, damaged_files=tuple(dict.fromkeys(damaged_files)))

    def _is_incomplete(self, job: Job) -> bool:
        """Whether the job's run is logged as only a parent, or without its components' arguments."""
        data = self.ended_runs[job.key].data
        lacks_arguments = any(name not in data.params for name, _ in job.recipe.arguments)
        return lacks_arguments or (job.is_in_grid and PARENT_ONLY_TAG in data.tags)

    def was_trained_before_parent(self, key: str, parent_key: str) -> bool:
        """Whether MLflow shows a training of the parent after the child's, both from before 0.4.0."""

        def list_end_times(key: str) -> list[int]:
            runs = [*self.other_runs.get(key, []), *filter(None, [self.ended_runs.get(key)])]
            return [
                run.info.end_time
                for run in runs
                if run.data.tags.get("origin") == "trained" and TRAINING_ID_KEY not in run.data.tags
            ]

        child_times = list_end_times(key)
        return bool(child_times) and max(child_times) < max(list_end_times(parent_key), default=0)

    @cached_property
    def _stored_keys(self) -> set[str]:
        return self._storage.list_keys()

    @cached_property
    def _stored_objects(self) -> set[str]:
        return self._storage.list_objects()

    def _read_storage(self, key: str) -> tuple[list[StoredTraining], list[str]]:
        trainings, damaged_files = self._storage.list_trainings(key) if key in self._stored_keys else ([], [])
        return trainings, list(map(str, damaged_files))

    def _get_logged_training(self, key: str) -> StoredTraining | None:
        run = self.ended_runs.get(key)
        return self._to_training(run) if run else None

    def _to_training(self, run: LoggedRun) -> StoredTraining:
        tags = run.data.tags
        status: FileStatus = "missing"
        if "weights" in tags or TRAINING_ID_KEY in tags:
            status = self._storage.get_weights_status(tags["key"], tags, self._stored_objects)
        return StoredTraining(tags["status"], run.data.metrics, tags, True, status, run_id=run.info.run_id)

    def _check_logged_files(self, key: str) -> list[str]:
        run = self.ended_runs[key]
        path = self._storage.get_result_path(key, run.data.tags)
        is_damaged = isinstance(path, Path) and path.exists() and is_damaged_json(path.read_bytes())
        return [*list_damaged_artifacts(run, self._stimulus_count), *([str(path)] if is_damaged else [])]


def _mark_overwritten_weights(logged: StoredTraining, stored: Sequence[StoredTraining]) -> StoredTraining:
    """Before 0.4.0, another training could overwrite the weights that an MLflow run refers to."""
    is_overwritten = not logged.has_id and any(not other.has_id and other.id != logged.id for other in stored)
    return replace(logged, weights_status="missing") if is_overwritten else logged
