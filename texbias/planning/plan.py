"""A sweep's jobs, and the work that each requires."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any

from texbias.config.grid import Grid
from texbias.config.measures import MeasureRequest, list_user_measure_names
from texbias.config.options import Options
from texbias.data.loading.staging import requires_streaming
from texbias.data.sampling.subset import Subset
from texbias.data.sources.ood import OODDataset
from texbias.data.sources.stimuli import Stimuli
from texbias.planning.check_process import CheckRunner
from texbias.planning.cost import estimate_device_hours
from texbias.planning.devices import Devices
from texbias.planning.inventory import TrainingIndex
from texbias.planning.jobs import Job
from texbias.planning.naming import format_run_name, list_naming_fields
from texbias.planning.planner import Planner
from texbias.planning.sources import DataResolver
from texbias.storage.result import Result
from texbias.storage.reuse import ReuseRequirements
from texbias.storage.run_storage import RunStorage
from texbias.tracking.store import PENDING_RERUN_TAG, LoggedRun, TrackingStore

if TYPE_CHECKING:
    from texbias.measures.human_images import HumanBenchmarkData
    from texbias.planning.search import ParetoSearch
    from texbias.planning.seeds import SeedAllocator


@dataclass
class SweepPlan:
    name: str
    is_demo: bool
    cluster_name: str | None
    grid: Grid
    options: Options
    grid_jobs: list[Job]  # for a search, one for each combination of its discrete axes
    stimuli: Stimuli
    storage: RunStorage
    sources: DataResolver
    check_runner: CheckRunner
    parent_jobs: list[Job] = field(default_factory=list)  # those that are not in the grid themselves
    excluded_run_counts: dict[str, int] = field(default_factory=dict)  # by missing optional dataset
    measure_request: MeasureRequest = field(default_factory=MeasureRequest)
    ood_dataset: OODDataset | None = None
    human_data: HumanBenchmarkData | None = None
    search: ParetoSearch | None = None
    seed_allocator: SeedAllocator | None = None
    seed_planner: Planner | None = None  # plans the allocator's rounds
    previous_runs: list[LoggedRun] = field(default_factory=list)  # the sweep's runs in MLflow
    completed_jobs: list[Job] = field(default_factory=list)
    jobs_to_copy: list[tuple[Job, Result]] = field(default_factory=list)  # results that the sweep lacks
    jobs_to_score: list[Job] = field(default_factory=list)  # their stored weights lack current scores
    jobs_to_train: list[Job] = field(default_factory=list)
    jobs_to_skip: list[Job] = field(default_factory=list)  # their parent, or its parent, diverged
    requirements: dict[str, ReuseRequirements] = field(default_factory=dict)  # of the jobs to run, by key
    parent_environments: dict[str, Mapping[str, str]] = field(default_factory=dict)  # of reused parents
    results_to_restore: list[tuple[str, Result]] = field(default_factory=list)  # from MLflow into the storage
    tag_updates: dict[str, dict[str, str]] = field(default_factory=dict)  # by tag name, then by run id
    rerun_start_time: str = ""  # the start time of the `--rerun` in progress
    is_resuming_rerun: bool = False
    damaged_files: list[str] = field(default_factory=list)
    unscorable_count: int = 0  # runs with outdated scores and no weights
    edited_run_count: int = 0  # logged runs of an earlier version of the data, code or initial weights
    devices: Devices = field(init=False)
    device_hours: float | None = None  # known once each kind of run has been timed on such a device

    @property
    def jobs(self) -> list[Job]:
        copied_jobs = [job for job, _ in self.jobs_to_copy]
        return [*self.completed_jobs, *copied_jobs, *self.jobs_to_run, *self.jobs_to_skip]

    @property
    def jobs_to_run(self) -> list[Job]:
        return self.jobs_to_score + self.jobs_to_train

    @property
    def remaining_trial_count(self) -> int:
        """The most runs that the search and the seed allocator will add to `jobs`."""
        search_count = max(0, self.search.remaining_trial_count) if self.search else 0
        return search_count + (self.seed_allocator.remaining_run_count if self.seed_allocator else 0)

    @property
    def expected_runs(self) -> list[tuple[Job, float]]:
        """The jobs that will need a worker, each with how many such runs to expect."""
        search_runs = (
            [(job, self.remaining_trial_count / len(self.grid_jobs)) for job in self.grid_jobs]
            if self.remaining_trial_count
            else []
        )
        return [(job, 1.0) for job in self.jobs_to_run] + search_runs

    @property
    def subsets(self) -> list[Subset]:
        return list({job.subset.fingerprint: job.subset for job, _ in self.expected_runs}.values())

    @property
    def weight_bytes(self) -> float:
        return sum(
            job.footprint.weight_bytes * n for job, n in self.expected_runs if self.should_keep_weights(job)
        )

    @property
    def user_components(self) -> list[str]:
        """The names of the user's components that workers need."""
        names = {name for job in self.parent_jobs + self.grid_jobs for name in job.code_fingerprints}
        return sorted(names.union(list_user_measure_names(self.measure_request.measure_specs)))

    @cached_property
    def parent_keys(self) -> set[str]:
        return {job.parent.key for job in self.parent_jobs + self.grid_jobs if job.parent}

    def is_parent(self, job: Job) -> bool:
        return job.key in self.parent_keys

    def record_scores(self, job: Job, status: str, metrics: Mapping[str, float]) -> None:
        """Pass the end of a run to the seed allocator or the search, whichever proposed it."""
        if self.seed_allocator and job.key in self.seed_allocator.jobs:
            self.seed_allocator.tell(job, status, metrics)
        elif self.search and job.is_in_grid:
            self.search.tell(job, status, metrics)

    def should_keep_weights(self, job: Job) -> bool:
        return self.options.weights or self.is_parent(job)

    def create_requirements(self, job: Job, rerun_start_time: str, **fields: Any) -> ReuseRequirements:
        """Return the requirements that the options imply for `job`, with `fields`."""
        return ReuseRequirements(
            is_plain=self.options.plain,
            has_narrow_convolution=job.footprint.has_narrow_convolution and job.recipe.steps > 0,
            decoding_revision=self.stimuli.decoding_revision,
            measure_request=self.measure_request if job.is_in_grid else MeasureRequest(),
            keeps_weights=self.should_keep_weights(job),
            rerun_start_time=rerun_start_time,
            **fields,
        )

    def get_run_name(self, job: Job) -> str:
        return format_run_name(job, self._naming_fields)

    def get_cell_name(self, job: Job) -> str:
        return format_run_name(job, self.cell_fields)

    @property
    def cell_fields(self) -> list[str]:
        return [name for name in self._naming_fields if name != "seed" and not self._is_constant(name)]

    def _is_constant(self, name: str) -> bool:
        return len(self.grid.axes.get(name, ())) == 1 and name not in self.grid.ranges

    @cached_property
    def _naming_fields(self) -> list[str]:
        return list_naming_fields(self.grid)

    def should_stream(self, subset: Subset) -> bool:
        return self.options.stream or requires_streaming(subset, on_cluster=bool(self.cluster_name))

    def resolve_work(
        self, store: TrackingStore | None, select_devices: Callable[[SweepPlan], Devices]
    ) -> None:
        """Classify the jobs by the work that each requires, select devices, and estimate the cost."""
        fingerprint, pending_rerun = self.storage.stimuli_fingerprint, ""
        self.previous_runs = []
        if store and (experiment := store.find_compatible_experiment(self.name, fingerprint, self.is_demo)):
            self.previous_runs = list(store.iterate_runs([experiment.experiment_id]))
            pending_rerun = experiment.tags.get(PENDING_RERUN_TAG, "")
        index = TrainingIndex(
            store, self.name, self.previous_runs, self.storage, len(self.stimuli.names), bool(self.search)
        )
        (planner := Planner(self, index, pending_rerun)).classify_jobs()
        self.seed_planner = planner if self.seed_allocator else None

        self.devices = select_devices(self)
        if training_runs := self.expected_runs[len(self.jobs_to_score) :]:
            timed_runs = chain(self.previous_runs, *index.other_runs.values())
            device_type, checks = self.devices.device_type, self.check_runner.checks
            # A cluster's head node cannot query its workers' device model.
            device_name = None if self.devices.is_cluster else checks.get_device_name(device_type)
            self.device_hours = estimate_device_hours(training_runs, timed_runs, device_type, device_name)
