"""The ranks after the first in a run with `gpus` above 1. Each is an actor in its trial's placement group.

Rank 0 is the trial's own actor. It alone evaluates, saves checkpoints and reports.
"""

import os
import socket
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import ray
import torch
import torch.distributed as dist
from ray.exceptions import RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from texbias.execution.messages import REPORT_INTERVAL_SECONDS, Task, WorkerContext
from texbias.execution.worker_process import WorkerProcess
from texbias.training.loop import TrainingRun
from texbias.training.rank_group import RankGroup, RankLeftError

_LOOPBACK_ADDRESS = "127.0.0.1"
_CONNECT_TIMEOUT = timedelta(seconds=120)
_ERROR_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class _Rendezvous:
    """A file if all ranks are on one node, and otherwise a TCP server in rank 0."""

    size: int
    device_type: str
    file_path: str = ""
    server_address: tuple[str, int] = ("", 0)

    def join(self, rank: int, listener_fd: int | None = None) -> RankGroup:
        store: dist.Store
        if self.file_path:
            store, address = dist.FileStore(self.file_path, self.size), _LOOPBACK_ADDRESS
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        else:
            store = dist.TCPStore(
                *self.server_address,
                is_master=rank == 0,
                timeout=_CONNECT_TIMEOUT,
                master_listen_fd=listener_fd,
            )
            address = ray.util.get_node_ip_address()
        return RankGroup(store, rank, self.size, address, torch.device(self.device_type))


class _Follower:
    def __init__(self, context: WorkerContext) -> None:
        self._process = WorkerProcess(context)

    def connect(self, rendezvous: _Rendezvous, rank: int) -> None:
        self._group = rendezvous.join(rank)

    def prepare(self, task: Task) -> Iterator[None]:
        """Fetch the images and build the step. Rank 0 forwards the heartbeats."""
        heartbeat_time = time.monotonic()
        for _ in self._prepare(task):
            if time.monotonic() - heartbeat_time > REPORT_INTERVAL_SECONDS:
                heartbeat_time = time.monotonic()
                yield

    def _prepare(self, task: Task) -> Iterator[None]:
        self._runner, self._data, (self._slot,) = yield from self._process.prepare_tasks([task])

    def follow(self, task: Task) -> None:
        with suppress(RankLeftError), self._group.participate():
            self._runner.create_run(task, self._data, self._slot).follow(self._group)


def _exit_if_lost(future: Future[Any]) -> None:
    """End rank 0 with a dead follower, even while it waits for its GPU. The run is then retried as lost."""
    if (error := future.exception()) and not isinstance(error, RayTaskError):
        os._exit(1)


class FollowerPool:
    """The followers of this actor. They stay warm between its trials, as it does."""

    def __init__(self, context: WorkerContext, rank_count: int) -> None:
        placement_group = ray.util.get_current_placement_group()
        assert placement_group
        actor_class, context_reference = ray.remote(_Follower), ray.put(context)
        self._actors: list[Any] = [
            actor_class.options(
                num_cpus=1,
                num_gpus=int(context.device_type == "cuda"),
                scheduling_strategy=PlacementGroupSchedulingStrategy(placement_group, rank),
            ).remote(context_reference)
            for rank in range(1, rank_count)
        ]
        node_ids = ray.util.placement_group_table(placement_group)["bundles_to_node_id"].values()
        self._is_single_node = len(set(node_ids)) == 1
        self._rendezvous = _Rendezvous(rank_count, context.device_type)
        self._group: RankGroup | None = None

    def start_preparation(self, task: Task) -> Iterator[None]:
        """Start the followers' preparation now. Return heartbeats that end when all ranks are connected."""
        streams = [actor.prepare.remote(task) for actor in self._actors]
        for stream in streams:
            stream.completed().future().add_done_callback(_exit_if_lost)
        return self._wait_for_preparation(streams)

    def _wait_for_preparation(self, streams: list[Any]) -> Iterator[None]:
        for stream in streams:
            yield from map(ray.get, stream)
        self._group = self._group or self._connect()

    def _connect(self) -> RankGroup:
        listener_fd = None
        if self._is_single_node:
            runtime = ray.get_runtime_context()
            path = Path(runtime.get_temp_dir(), runtime.get_session_name(), f"rendezvous-{uuid.uuid4().hex}")
            rendezvous = replace(self._rendezvous, file_path=str(path))
        else:  # given a port, torch would listen on every interface
            listener = socket.create_server((ray.util.get_node_ip_address(), 0))
            rendezvous = replace(self._rendezvous, server_address=listener.getsockname())
            listener_fd = listener.detach()
        with self._call_followers(lambda actor, rank: actor.connect.remote(rendezvous, rank)):
            return rendezvous.join(0, listener_fd)

    @contextmanager
    def lead(self, task: Task, run: TrainingRun) -> Iterator[None]:
        """Within this context, the followers take part in each step of `run`."""
        assert self._group
        with self._call_followers(lambda actor, _: actor.follow.remote(task)), self._group.participate():
            run.join_ranks(self._group)
            yield

    @contextmanager
    def _call_followers(self, call: Callable[[Any, int], Any]) -> Iterator[None]:
        """Start a call on each follower, and wait for them on exit. Raise a follower's exception."""
        references = [call(actor, rank) for rank, actor in enumerate(self._actors, 1)]
        futures = [reference.future() for reference in references]
        for future in futures:
            future.add_done_callback(_exit_if_lost)
        try:
            yield
        except RankLeftError:
            _wait_for_calls(futures)
            raise
        _wait_for_calls(futures)


def _wait_for_calls(futures: list[Future[Any]]) -> None:
    for future in futures:
        future.exception(_ERROR_TIMEOUT_SECONDS)
        _exit_if_lost(future)  # before the callback's thread, which this one could otherwise overtake
        future.result()
