"""Executes one task on a worker: copies or rescores a stored training, or trains, and stores the result."""

import time
import traceback
import uuid
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial

from texbias.config.measures import MeasureRequest
from texbias.data.loading.staging import StagedDataset
from texbias.data.loading.store import PixelFile
from texbias.errors import InputError
from texbias.execution.heartbeat import BackgroundCall
from texbias.execution.messages import REPORT_INTERVAL_SECONDS, Task, TaskUpdate, WorkerContext
from texbias.storage.result import (
    NO_WEIGHTS_DIGEST,
    PARENT_DIGEST_KEY,
    RERUN_KEY,
    TRAINING_ID_KEY,
    WEIGHTS_DIGEST_KEY,
    Result,
)
from texbias.storage.reuse import StoredTraining
from texbias.storage.run_storage import Weights
from texbias.storage.tensor_files import (
    DamagedFileError,
    deserialize_tensors,
    is_intact_archive,
    read_verified_bytes,
)
from texbias.training.loop import CheckpointMismatchError, TrainingRun
from texbias.training.runtime.initialisation import InitialWeights
from texbias.training.runtime.slots import ExecutionSlot
from texbias.training.runtime.worker import Worker

# This long before a run's last step, the next task is requested, so that it can be initialised in time.
_LOOKAHEAD_SECONDS = 10.0

type TaskGenerator[T] = Generator[TaskUpdate | BackgroundCall | Future[Result] | None, None, T]


class TaskRunner:
    def __init__(self, context: WorkerContext, worker: Worker, ood_images: PixelFile | None) -> None:
        self._context, self._storage = context, context.storage
        self.worker, self._ood_images = worker, ood_images
        self.is_stopping = False  # once set, each run saves a checkpoint and ends, and no other starts
        self.active_training_count = 0  # including those that are being saved
        self.ending_keys: set[str] = set()  # of the trainings in their last seconds, or being saved
        self._stepping_count = 0
        self._saved_weights = deque[Weights](maxlen=1)  # their memory is reused for the next copy
        self._writer = ThreadPoolExecutor(1, "texbias-writer")
        self.lead_followers: Callable[[Task, TrainingRun], AbstractContextManager[None]] = lambda *_: (
            nullcontext()
        )

    def run_task(self, task: Task, data: StagedDataset, slot: ExecutionSlot) -> TaskGenerator[None]:
        if self.is_stopping:
            return
        # The result may have been stored by another sweep, or by a worker that died before reporting it.
        required_work, training = task.requirements.select_training(self._storage.list_trainings(task.key)[0])
        if training and required_work == "copy":
            self._storage.remove_checkpoint(task.key, task.requirements)
            yield TaskUpdate(
                task.key, task.recipe.steps, is_first=True, result=training.result, result_origin="copied"
            )
            return
        weights = None
        if training:
            try:
                weights = self._load_weights(task.key, training.environment.get(WEIGHTS_DIGEST_KEY, ""))
            except DamagedFileError as error:
                yield TaskUpdate(task.key, 0, warning=f"{error.path} is damaged, so its run trains again.")
        if training and weights is not None:
            yield from self._rescore_run(task, data, slot, training, weights)
        else:
            yield from self._train_run(task, data, slot)

    def _load_weights(self, key: str, digest: str) -> Weights:
        return deserialize_tensors(read_verified_bytes(self._storage.get_weights_path(key, digest)))

    def _get_initial_weights(self, task: Task) -> InitialWeights | None:
        if not (task.init_key and task.init_statistics):
            return None
        digest = task.requirements.parent_digest
        load_weights = partial(self._load_weights, task.init_key, digest)
        return InitialWeights(task.init_key + digest, load_weights, task.init_statistics)

    def prefetch_run(self, task: Task, slot: ExecutionSlot) -> None:
        """Start initialising the network of a task that will run on a slot like `slot`."""
        if not (task.is_score_only or self.is_stopping):
            weights = self._get_initial_weights(task)
            self.worker.initialiser.prefetch_state(slot.objective, task.recipe, weights)

    def create_run(self, task: Task, data: StagedDataset, slot: ExecutionSlot) -> TrainingRun:
        return self._context.run_class(task.recipe, data, self.worker, slot, self._get_initial_weights(task))

    def wait_for_saves(self) -> None:
        self._writer.submit(lambda: None).result()

    def _train_run(self, task: Task, data: StagedDataset, slot: ExecutionSlot) -> TaskGenerator[None]:
        if task.recipe.steps and task.rank_count < task.recipe.gpus:
            raise InputError(
                f"The weights to score are damaged, and training requires gpus={task.recipe.gpus}. "
                "Repeat the command."
            )
        key, requirements, run = task.key, task.requirements, self.create_run(task, data, slot)
        if warning := self._restore_checkpoint(task, run):
            yield TaskUpdate(key, 0, warning=warning)
        self.active_training_count += 1
        prune_threshold = 0 if task.is_parent else self._context.prune_threshold
        with self.lead_followers(task, run):
            concurrent_run_count = yield from self._run_steps(task, run, run.train(prune_threshold))
        if not concurrent_run_count:
            self.active_training_count -= 1
            return
        result = run.get_result()
        tags = {
            TRAINING_ID_KEY: uuid.uuid4().hex[:16],
            WEIGHTS_DIGEST_KEY: NO_WEIGHTS_DIGEST,
            PARENT_DIGEST_KEY: requirements.parent_digest,
            RERUN_KEY: requirements.rerun_start_time,
            "runs_at_once": str(concurrent_run_count) if concurrent_run_count > 1 else "",
            "discarded_checkpoint": warning,
        }
        result.environment.update({name: value for name, value in tags.items() if value})
        keeps_weights = requirements.keeps_weights and result.status == "finished"
        weights = None
        if keeps_weights:
            weights = run.copy_weights(self._saved_weights.pop() if self._saved_weights else {})
        saved = self._writer.submit(self._save_training, task, result, weights)
        has_measures = requirements.measure_request and result.status == "finished"
        # Measures keep the slot, and wait for the save, so that a failure in one does not lose the training.
        if not has_measures:
            self.ending_keys.add(key)
            yield saved
        result = saved.result()
        self.ending_keys.discard(key)
        self.active_training_count -= 1
        if has_measures:
            yield from self._measure_and_save(
                task, run, slot, requirements.measure_request, result, "trained"
            )
        else:
            yield TaskUpdate(key, run.step, result=result, result_origin="trained")

    def _save_training(self, task: Task, result: Result, weights: Weights | None) -> Result:
        if result.status != "pruned":  # a grid must not reuse a pruned run as the key's result
            result = self._storage.save_training(task.key, result, weights)
        self._storage.remove_checkpoint(task.key, task.requirements)
        if weights:
            self._saved_weights.append(weights)
        return result

    def _restore_checkpoint(self, task: Task, run: TrainingRun) -> str:
        """Resume `run` if it has a checkpoint. Return a warning if the checkpoint is unusable, else ""."""
        path = self._storage.get_checkpoint_path(task.key, task.requirements)
        try:
            if not is_intact_archive(content := path.read_bytes()):
                return f"{path} is damaged, so its run starts from step 0."
            run.restore_checkpoint(deserialize_tensors(content))
        except FileNotFoundError:
            pass
        except CheckpointMismatchError as error:
            return f"{path} does not fit {task.recipe.arch}, so its run starts from step 0: {error}"
        return ""

    def _rescore_run(
        self, task: Task, data: StagedDataset, slot: ExecutionSlot, training: StoredTraining, weights: Weights
    ) -> TaskGenerator[None]:
        assert training.result
        run = self._context.run_class(task.recipe, data, self.worker, slot)
        steps = run.rescore(weights, training.result, training.has_same_stimuli)
        if (yield from self._run_steps(task, run, steps)):
            measures = task.requirements.measure_request
            if training.has_same_stimuli:  # outdated measures are recomputed, even if no longer requested
                measures = measures.include_existing_measures(training.metrics, training.environment)
            yield from self._measure_and_save(task, run, slot, measures, run.get_result(), "rescored")

    def _measure_and_save(
        self,
        task: Task,
        run: TrainingRun,
        slot: ExecutionSlot,
        measures: MeasureRequest,
        result: Result,
        origin: str,
    ) -> TaskGenerator[None]:
        """Add `measures` to `result`, save it and report it."""

        def compute_measures() -> None:
            with slot.use_stream():
                for _ in run.compute_measures(measures, self._ood_images):
                    pass

        if self.is_stopping:
            return
        if measures:
            yield (call := BackgroundCall(compute_measures))
            if error := call.future.exception():  # not retried: it would raise again
                traceback_text = "".join(traceback.format_exception(error))
                yield TaskUpdate(task.key, run.step, result=result, measure_traceback=traceback_text)
                return
        result = replace(result, environment=result.environment | run.get_result().environment)
        self._storage.save_result(task.key, result)
        yield TaskUpdate(task.key, run.step, result=result, result_origin=origin)

    def _run_steps(self, task: Task, run: TrainingRun, steps: Iterator[bool]) -> TaskGenerator[int]:
        """Exhaust `steps`. Return the mean number of concurrent runs, or 0 if it stopped at a checkpoint."""
        self._stepping_count += 1
        try:
            return (yield from self._report_steps(task, run, steps))
        finally:
            self._stepping_count -= 1
            self.ending_keys.discard(task.key)

    def _report_steps(self, task: Task, run: TrainingRun, steps: Iterator[bool]) -> TaskGenerator[int]:
        yield TaskUpdate(task.key, run.step, list(run.curve), is_first=True)
        sent_count, first_step, item_count, concurrency_sum = len(run.curve), run.step, 0, 0
        start_time = report_time = checkpoint_time = time.monotonic()
        for can_checkpoint in steps:
            item_count, concurrency_sum = item_count + 1, concurrency_sum + self._stepping_count
            remaining_ratio = (run.recipe.steps - run.step) / max(1, run.step - first_step)
            if remaining_ratio * (time.monotonic() - start_time) < _LOOKAHEAD_SECONDS:
                self.ending_keys.add(task.key)
            else:
                self.ending_keys.discard(task.key)
            run.checkpoint_requested = self.is_stopping
            is_due = (
                self.is_stopping
                or time.monotonic() - checkpoint_time > self._context.options.checkpoint_seconds
            )
            if can_checkpoint and is_due:
                self._storage.save_checkpoint(task.key, task.requirements, run.create_checkpoint())
                checkpoint_time = time.monotonic()
                if self.is_stopping:
                    return 0
            if time.monotonic() - report_time < REPORT_INTERVAL_SECONDS:
                yield None
            else:
                # The last step's point is incomplete, so it is sent with the result.
                points = [point for point in run.curve[sent_count:] if point[0] < run.recipe.steps]
                sent_count, report_time = sent_count + len(points), time.monotonic()
                yield TaskUpdate(task.key, run.step, points)
        return round(concurrency_sum / item_count) if item_count else 1
