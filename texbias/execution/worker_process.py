"""Prepares an actor's process for tasks: its device, its images and the user's components."""

from collections import deque
from collections.abc import Generator
from dataclasses import replace
from typing import Any

import torch

from texbias.config.objects import register_objects
from texbias.data.loading.staging import StagedDataset
from texbias.errors import InputError
from texbias.execution.cluster import get_node_id
from texbias.execution.file_transfer import NodeError
from texbias.execution.local_ray import restore_home
from texbias.execution.messages import Task, WorkerContext
from texbias.execution.task_runner import TaskGenerator, TaskRunner
from texbias.models.build import compute_source_fingerprint
from texbias.training.runtime.gpu_support import check_gpu_support
from texbias.training.runtime.slots import ExecutionSlot
from texbias.training.runtime.worker import Worker


class WorkerProcess:
    def __init__(self, context: WorkerContext) -> None:
        restore_home()
        torch.set_num_threads(1)
        self._context = context
        self.runner: TaskRunner | None = None
        self._code_fingerprints: dict[str, str] = {}  # of the components that this process has imported

    def prepare_tasks(
        self, tasks: list[Task]
    ) -> Generator[None, None, tuple[TaskRunner, StagedDataset, list[ExecutionSlot]]]:
        """Return what tasks of one group run with. Yields heartbeats."""
        runner = self.runner = self.runner or (yield from self._create_runner())
        data = self._context.datasets[tasks[0].data_fingerprint]
        local_images = {}
        for split, staged in data.images.items():
            local_images[split] = yield from self._fetch_images(staged)
        data = self._data = replace(data, images=local_images)
        for task in tasks:
            self._verify_components(task)
        slots = runner.worker.get_slots(tasks[0].recipe, data, tasks[0].planned_steps)
        return runner, data, slots

    def run_next_task(self, tasks: deque[Task], slot: ExecutionSlot) -> TaskGenerator[None]:
        """Run the first of `tasks`, which are in the prepared group. It stays queued until it starts."""
        assert self.runner
        self._verify_components(task := tasks.popleft())
        yield from self.runner.run_task(task, self._data, slot)

    def _create_runner(self) -> Generator[None, None, TaskRunner]:
        context = self._context
        if context.probe_path and not context.probe_path.exists():
            raise NodeError(f"does not share the storage {context.storage.root}. Set a shared --storage.")
        if context.device_type == "cuda":
            try:
                check_gpu_support(1)
            except InputError as error:
                raise NodeError(f"cannot train: {error}") from None
        try:
            register_objects(context.serialized_objects)
        except Exception as error:  # unpickling imports the user's modules
            raise NodeError(f"cannot load a component: {type(error).__name__}: {error}") from None
        stimuli = replace(context.stimuli, images=(yield from self._fetch_images(context.stimuli.images)))
        if benchmark := stimuli.human_benchmark:
            benchmark = replace(benchmark, images=(yield from self._fetch_images(benchmark.images)))
            stimuli = replace(stimuli, human_benchmark=benchmark)
        ood_images = (yield from self._fetch_images(context.ood_images)) if context.ood_images else None
        return TaskRunner(context, Worker(stimuli, context.device_type, context.options.plain), ood_images)

    def _fetch_images(self, staged: Any) -> Generator[None, None, Any]:
        """Return `staged` with a path that this node can open."""
        if not self._context.remote_files or get_node_id() == self._context.driver_node_id:
            return staged
        return replace(staged, path=(yield from self._context.remote_files[staged.path].fetch()))

    def _verify_components(self, task: Task) -> None:
        """Import the user's components. Results of different code must not be stored under the task's key."""
        for name, expected_fingerprint in task.code_fingerprints.items():
            if name not in self._code_fingerprints:
                try:
                    self._code_fingerprints[name] = compute_source_fingerprint(name)
                except InputError as error:
                    raise NodeError(f"cannot load a component. {error}") from None
            if self._code_fingerprints[name] != expected_fingerprint:
                raise NodeError(
                    f"has other source for {name} than the sweep started with. "
                    "If it was edited, repeat the command to use the new version."
                )
