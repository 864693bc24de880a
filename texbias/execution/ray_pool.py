"""Runs functions in Ray actors on this machine, with an actor for each GPU or core."""

import itertools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any, Self

from texbias.errors import InputError
from texbias.io.memory import get_memory_bytes
from texbias.planning.devices import Devices

# By default, a network that takes less than this is not worth Ray's start-up.
_MIN_DISTRIBUTED_SECONDS = 10

# Python, torch, Ray, and two copies of a large network.
_WORKER_BYTES = 3e9


class _Actor:
    def __init__(self, import_paths: list[str]) -> None:
        from texbias.execution.local_ray import restore_home

        restore_home()
        sys.path += [path for path in import_paths if path not in sys.path]

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)


class RayPool:
    """A context manager. Ray starts with the first `submit`.

    `worker_count` defaults to the number of GPUs, or without any, to the number of cores that fit in memory.
    """

    def __init__(self, worker_count: int | None = None) -> None:
        self._worker_count, self._stack = worker_count, ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        vars(self).pop("_actors", None)
        self._stack.close()

    @cached_property
    def devices(self) -> Devices:
        import torch

        if gpu_count := torch.cuda.device_count():
            return Devices("cuda", min(gpu_count, self._worker_count or gpu_count))
        default_count = min(os.process_cpu_count() or 1, int(0.8 * get_memory_bytes() // _WORKER_BYTES))
        return Devices("cpu", self._worker_count or default_count)

    def should_distribute(self, estimated_seconds: float) -> bool:
        if "_actors" in vars(self):
            return True
        is_connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()  # to the caller's own Ray
        is_requested = self._worker_count is not None or estimated_seconds > _MIN_DISTRIBUTED_SECONDS
        return is_requested and not is_connected and self.devices.count > 1

    @cached_property
    def _actors(self) -> Iterator[Any]:
        import ray

        from texbias.execution.local_ray import start_local_ray

        self._stack.enter_context(start_local_ray(self.devices))
        actor_type = ray.remote(num_cpus=1, num_gpus=int(self.devices.device_type == "cuda"))(_Actor)
        import_paths = list(map(os.path.abspath, sys.path))
        return itertools.cycle([actor_type.remote(import_paths) for _ in range(self.devices.count)])

    def submit[T](self, function: Callable[..., T], *arguments: Any) -> Callable[[], T]:
        return partial(_get_result, next(self._actors).call.remote(function, *arguments))


def _get_result(reference: Any) -> Any:
    import ray
    from ray.exceptions import RayError, RayTaskError

    try:
        return ray.get(reference)
    except RayTaskError as error:
        raise error.cause from error
    except RayError as error:
        raise InputError(
            f"A worker exited ({type(error).__name__}), possibly for lack of memory. Lower --workers."
        ) from error
