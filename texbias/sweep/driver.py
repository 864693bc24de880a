"""Runs a sweep: resolves its plan, stages its images, schedules its tasks and logs their results."""

import json
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from texbias.config.objects import serialize_objects
from texbias.config.user_source import list_uninstalled_files
from texbias.data.loading.staging import decode_to_cache, stage_subset
from texbias.data.loading.stimulus_pixels import StagedStimuli, stage_stimuli
from texbias.errors import InputError
from texbias.execution.cluster import get_node_id, join_cluster
from texbias.execution.file_transfer import RemoteFile, create_remote_files
from texbias.execution.messages import Task, WorkerContext, create_training_run
from texbias.execution.resources import select_devices
from texbias.execution.task_queue import TaskQueue
from texbias.io.cache_references import add_references
from texbias.io.files import require_disk_space
from texbias.io.mirror import get_mirror_directory
from texbias.io.paths import StoragePath, remove_file
from texbias.planning.jobs import PretrainedWeights
from texbias.planning.plan import SweepPlan
from texbias.storage.run_storage import write_atomically
from texbias.storage.tensor_files import serialize_tensors
from texbias.storage.users import register_store
from texbias.sweep.callbacks import SweepCallback
from texbias.sweep.recorder import SweepRecorder
from texbias.tracking.async_writer import AsyncRunWriter
from texbias.tracking.driver_lock import acquire_driver_lock
from texbias.tracking.lease import Lease
from texbias.tracking.measure_versions import create_version_tags
from texbias.tracking.seed_tags import ADAPTIVE_CELLS_TAG, get_adaptive_cell_count
from texbias.tracking.store import (
    PENDING_RERUN_TAG,
    PLANNED_RUNS_TAG,
    TrackingStore,
    get_configured_uri,
    has_tracking_store,
    translate_store_errors,
)
from texbias.tracking.table import read_sweep_table

if TYPE_CHECKING:
    from texbias.training.loop import TrainingRun


@dataclass(frozen=True)
class SweepOutcome:
    plan: SweepPlan
    runs: pd.DataFrame | None  # includes the runs of earlier commands; None for a dry run
    failures: dict[str, str]  # the traceback of each key that failed in this command

    @property
    def cells(self) -> pd.DataFrame | None:
        """The answer of `--seeds auto`, with a row for each cell. None if no seeds were allocated."""
        allocator = self.plan.seed_allocator
        if self.runs is None or not (allocator and allocator.cells):
            return None
        names = [self.plan.get_cell_name(job) for job in allocator.cells]
        params = pd.DataFrame([job.recipe.to_params() for job in allocator.cells])
        fields = params.reindex(columns=self.plan.cell_fields)
        return pd.concat([pd.Series(names, name="cell"), fields, allocator.summarize_cells()], axis=1)


def drive_sweep(
    plan: SweepPlan, callback: SweepCallback, run_class: Callable[..., TrainingRun] = create_training_run
) -> SweepOutcome:
    output_directory = plan.options.output_directory
    with translate_store_errors(), ExitStack() as stack:
        stack.callback(plan.check_runner.close)
        if plan.cluster_name:
            stack.enter_context(join_cluster(plan.user_components))
        store = TrackingStore(output_directory) if has_tracking_store(output_directory) else None
        if plan.options.dry_run:
            plan.resolve_work(store, select_devices)
            callback.on_plan_ready(plan)
            return SweepOutcome(plan, None, {})

        driver_id, lease = stack.enter_context(acquire_driver_lock(plan.name, output_directory)), None
        if store and get_configured_uri():
            lease = Lease(store.client, _ensure_experiment(plan, store), driver_id)
            stack.enter_context(closing(lease))
        probe_path = stack.enter_context(_create_probe_file(plan.storage.root))
        register_store(plan.storage.root, output_directory, get_configured_uri())
        plan.resolve_work(store, select_devices)
        callback.on_plan_ready(plan)
        plan.check_runner.close()
        context = replace(_stage_inputs(plan, callback), run_class=run_class) if plan.expected_runs else None
        if context:
            add_references(plan.options.cache_directory, plan.name, _list_image_paths(context))
        local_ray = stack.enter_context(ExitStack())
        if context and not plan.cluster_name:
            # Before MLflow creates its schema, so that the workers import their libraries meanwhile.
            _start_local_workers(plan, local_ray, callback)

        store = store or TrackingStore(output_directory, create=True)
        stimuli = list(zip(plan.stimuli.names, plan.stimuli.shapes, plan.stimuli.textures, strict=True))
        experiment_id = _ensure_experiment(plan, store)
        _tag_experiment(plan, store, experiment_id)
        (replacements := _ReplacementWriter(plan, store)).write_new()
        writer = AsyncRunWriter(
            store, experiment_id, plan.previous_runs, driver_id, stimuli, lease, callback.warn
        )
        recorder = SweepRecorder(plan, writer, callback)
        plan.previous_runs = []  # frees the memory of thousands of runs
        try:
            with local_ray:  # releases the devices before the flush, which may wait minutes for MLflow
                suggest_round = partial(_start_seed_round, plan, recorder, replacements, callback)
                queue = TaskQueue(
                    recorder.start_planned_jobs(),
                    recorder.suggest_task,
                    suggest_round if plan.seed_allocator else None,
                    plan.search.trial_count if plan.search else 0,
                )
                if context:
                    _run_tasks(plan, queue, context, probe_path, recorder, callback)
        except BaseException:
            writer.close(flush_timeout=0)
            raise
        writer.close()
        if not recorder.failures:
            # A seed allocation can end below its budget.
            store.update_experiment_tags(experiment_id, {PENDING_RERUN_TAG: "", PLANNED_RUNS_TAG: "0"})
        return SweepOutcome(plan, read_sweep_table(store, store.get_experiment(plan.name)), recorder.failures)


def _ensure_experiment(plan: SweepPlan, store: TrackingStore) -> str:
    axes = json.dumps(plan.grid.list_axis_fields())
    return store.ensure_experiment(plan.name, plan.storage.stimuli_fingerprint, plan.is_demo, axes)


def _tag_experiment(plan: SweepPlan, store: TrackingStore, experiment_id: str) -> None:
    """Call before logging any result, so that a later command finds these records after any interruption."""
    tags = {}
    if (planned_count := len(plan.jobs) + plan.remaining_trial_count) > len(plan.completed_jobs):
        store.connect()  # here and not on the writer's thread, where an error would only be retried
        tags[PLANNED_RUNS_TAG] = str(planned_count)
    if plan.rerun_start_time:
        tags[PENDING_RERUN_TAG] = plan.rerun_start_time
    tags |= create_version_tags(plan.measure_request)
    if plan.seed_allocator:
        # Earlier commands' choices still affect the means, so the count never decreases.
        previous_count = get_adaptive_cell_count(store.read_experiment(experiment_id).tags)
        cell_count = max(previous_count, plan.search.trial_count if plan.search else len(plan.grid_jobs))
        tags[ADAPTIVE_CELLS_TAG] = str(cell_count)
    store.update_experiment_tags(experiment_id, tags)


class _ReplacementWriter:
    """Marks outdated runs and restores results, once each, before the plan's new results are logged."""

    def __init__(self, plan: SweepPlan, store: TrackingStore) -> None:
        self._plan, self._store = plan, store
        self._written_tags: defaultdict[str, dict[str, str]] = defaultdict(dict)
        self._restored_keys: set[str] = set()

    def write_new(self) -> None:
        for name, values in self._plan.tag_updates.items():
            self._store.update_run_tags(name, dict(values.items() - self._written_tags[name].items()))
            self._written_tags[name] |= values
        for key, result in self._plan.results_to_restore:
            if key not in self._restored_keys:
                self._plan.storage.save_result(key, result)
                self._restored_keys.add(key)


def _start_seed_round(
    plan: SweepPlan, recorder: SweepRecorder, replacements: _ReplacementWriter, callback: SweepCallback
) -> list[Task]:
    """Return the tasks of the next round that has any, once every earlier run has ended."""
    while not recorder.has_pending_runs and plan.seed_planner and plan.seed_planner.add_seed_round():
        replacements.write_new()
        if tasks := recorder.start_planned_jobs():
            callback.on_round_start(len(tasks))
            return tasks
    return []


@contextmanager
def _create_probe_file(storage: StoragePath) -> Iterator[StoragePath]:
    """Verify that `storage` is writable. A node that can see the yielded file shares the storage."""
    probe_path = storage / f".probe-{uuid.uuid4().hex}"
    try:
        write_atomically(probe_path, b"texbias")
    except Exception as error:  # each object store's library raises its own types
        raise InputError(f"Cannot write to the storage {storage}: {error}") from None
    try:
        yield probe_path
    finally:
        remove_file(probe_path)


def _stage_inputs(plan: SweepPlan, callback: SweepCallback) -> WorkerContext:
    """Decode the images into the cache, and copy pretrained weights to the storage."""
    storage, cache_directory, ood = plan.storage, plan.options.cache_directory, plan.ood_dataset
    if isinstance(storage.root, Path):
        require_disk_space(storage.root, plan.weight_bytes, "Keeping the final weights (see --no-weights)")
    callback.on_phase_start("Reading the images")
    pretrained_weights = {
        job.init.key: job.init for job, _ in plan.expected_runs if isinstance(job.init, PretrainedWeights)
    }
    for key, weights in pretrained_weights.items():
        if storage.get_weights_status(key, {}) != "intact":
            storage.save_weights(key, serialize_tensors(weights.load().state_dict))
    ood_images = decode_to_cache(ood.read_image, ood.image_ids, ood.digests, cache_directory) if ood else None
    human_benchmark = plan.human_data.stage(cache_directory) if plan.human_data else None
    return WorkerContext(
        ood_images=ood_images,
        datasets={
            subset.fingerprint: stage_subset(subset, cache_directory, plan.should_stream(subset))
            for subset in plan.subsets
        },
        stimuli=StagedStimuli(plan.stimuli, stage_stimuli(plan.stimuli, cache_directory), human_benchmark),
        storage=storage,
        device_type=plan.devices.device_type,
        options=replace(plan.options, set=None, measures=(), stimulus_layout=None),
        serialized_objects=serialize_objects(plan.user_components),
        prune_threshold=plan.search.min_accuracy / 2 if plan.search and plan.options.prune else 0,
    )


def _start_local_workers(plan: SweepPlan, stack: ExitStack, callback: SweepCallback) -> None:
    from texbias.execution.local_ray import start_local_ray  # a sweep with no work does not import Ray

    callback.on_phase_start("Starting Ray")
    stack.enter_context(start_local_ray(plan.devices, list_uninstalled_files(plan.user_components)))


def _run_tasks(
    plan: SweepPlan,
    queue: TaskQueue,
    context: WorkerContext,
    probe_path: StoragePath,
    recorder: SweepRecorder,
    callback: SweepCallback,
) -> None:
    from texbias.execution.scheduler import schedule_trials

    if plan.cluster_name:
        remote_files = _share_images(plan, context)
        context = replace(
            context, remote_files=remote_files, probe_path=probe_path, driver_node_id=get_node_id()
        )
        callback.on_phase_start(
            "Starting workers" if plan.devices.count else "Waiting for the cluster's first worker"
        )
    schedule_trials(queue, context, plan.devices, recorder)


def _list_image_paths(context: WorkerContext) -> set[Path]:
    staged_images = [
        context.stimuli.images,
        *([context.stimuli.human_benchmark.images] if context.stimuli.human_benchmark else []),
        *([context.ood_images] if context.ood_images else []),
        *(images for dataset in context.datasets.values() for images in dataset.images.values()),
    ]
    return {images.path for images in staged_images}


def _share_images(plan: SweepPlan, context: WorkerContext) -> dict[Path, RemoteFile]:
    """Make the staged images readable from the cluster's other nodes."""
    cache_directory = plan.options.cache_directory
    origins: dict[Path, StoragePath] = {}
    for path in plan.options.resolve_data_paths().values():
        if isinstance(path, Path):
            origins[path.absolute()] = path.absolute()
        else:
            origins[get_mirror_directory(path, cache_directory)] = path
    return create_remote_files(_list_image_paths(context), origins, plan.storage.root, cache_directory)
