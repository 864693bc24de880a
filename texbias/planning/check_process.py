"""Runs `ModelChecks` for the driver, if possible in a child process and through a cache.

Importing torch takes 2.5 s and 500 MB. The child's memory is freed once the plan is ready, and a command
whose checks are all cached starts no child.
"""

import gc
import hashlib
import importlib
import logging
import os
import subprocess
import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, cached_property, partial
from logging.handlers import BufferingHandler
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from texbias.config.components import is_user_component
from texbias.config.fields import COMPONENT_FIELDS
from texbias.config.objectives import BUILTIN_OBJECTIVES
from texbias.config.recipe import Recipe
from texbias.errors import InputError
from texbias.io.code_cache import CodeCache
from texbias.models.model_name import CONFIGURED_PREFIXES

if TYPE_CHECKING:
    from texbias.planning.model_checks import ModelChecks

# These depend on the machine, so they are never stored.
_DEVICE_METHODS = ("count_gpus", "check_gpu_support", "get_device_name")


def is_self_contained(recipe: Recipe) -> bool:
    """Whether the checks of `recipe` depend only on texbias and its libraries, and on no file of the user."""
    return (
        recipe.init in ("none", "parent")
        and not recipe.arch.startswith(CONFIGURED_PREFIXES)
        and not any(is_user_component(getattr(recipe, field)) for field in COMPONENT_FIELDS)
        and not BUILTIN_OBJECTIVES[recipe.objective].file_arguments
    )


class CheckRunner:
    """Without `cache_directory`, the checks run in this process. With it, recipes must be self-contained.

    While the child imports torch, this process imports `preloaded_modules`.
    """

    def __init__(self, cache_directory: Path | None = None, preloaded_modules: Sequence[str] = ()) -> None:
        self._cache = None
        # A process that has imported torch may have registered its own models with torchvision or timm.
        if cache_directory and "torch" not in sys.modules:
            self._cache = CodeCache(cache_directory / "checks.json", ["torch", "torchvision", "timm"])
        self._replies = self._cache.load() if self._cache else {}
        self._stored_count = len(self._replies)
        self._preloaded_modules = preloaded_modules
        self._connection: Connection | None = None
        self._stop_child: Callable[[], object] = lambda: None
        self.checks = cast("ModelChecks", _MemoizedMethods(self._call))

    def close(self) -> None:
        """Store the new results, and stop the child. A later check starts another."""
        self._stop_child()
        self._connection = None
        if self._cache and len(self._replies) > self._stored_count:
            self._cache.save(self._replies)
            self._stored_count = len(self._replies)

    @cached_property
    def _local_checks(self) -> ModelChecks:
        return _create_checks()

    def _call(self, method: str, *arguments: object) -> Any:
        reply = None
        if self._cache:
            key = hashlib.sha256(repr((method, arguments)).encode()).hexdigest()[:32]
            reply = self._replies.get(key) or self._call_child(method, arguments)
        if not reply:  # the child gives no reply for an unexpected exception, which recurs here
            return getattr(self._local_checks, method)(*arguments)
        for logger_name, level, message in reply["log_records"]:
            logging.getLogger(logger_name).log(level, message)
        if "error" in reply:
            raise InputError(reply["error"])
        if method not in _DEVICE_METHODS:
            self._replies[key] = reply
        return reply["result"]

    def _call_child(self, method: str, arguments: tuple[object, ...]) -> dict[str, Any] | None:
        if "torch" in sys.modules and not self._connection:
            return None
        with suppress(OSError, EOFError):
            connection = self._connection = self._connection or self._start_child()
            connection.send((method, arguments))
            for module in self._preloaded_modules:
                if module not in sys.modules and not connection.poll():
                    importlib.import_module(module)
            return connection.recv()
        self.close()  # a late reply must not be taken for that of the next call
        return None

    def _start_child(self) -> Connection:
        connection, child_connection = Pipe()
        with child_connection:
            descriptor = child_connection.fileno()
            code = f"from {__name__} import serve_checks; serve_checks({descriptor})"
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", code],
                stdin=subprocess.DEVNULL,
                pass_fds=[descriptor],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,  # Ctrl-C must not make it print a traceback
            )
        self._stop_child = weakref.finalize(self, _kill_process, process)
        return connection


class _MemoizedMethods:
    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return vars(self).setdefault(name, cache(partial(self._call, name)))


def _kill_process(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()


def _create_checks() -> ModelChecks:
    from texbias.planning.model_checks import ModelChecks

    return ModelChecks()


def serve_checks(descriptor: int) -> None:
    """Reply to the driver's calls on the pipe `descriptor`, until it is closed."""
    gc.set_threshold(200_000)  # as in the driver
    connection, checks = Connection(descriptor), _create_checks()
    logging.getLogger("texbias").addHandler(handler := BufferingHandler(sys.maxsize))
    with suppress(OSError, EOFError):
        while True:
            method, arguments = connection.recv()
            handler.flush()  # discards the previous call's records
            try:
                reply = {"result": getattr(checks, method)(*arguments)}
            except InputError as error:
                reply = {"error": str(error)}
            except Exception:
                connection.send(None)
                continue
            records = [(record.name, record.levelno, record.getMessage()) for record in handler.buffer]
            connection.send(reply | {"log_records": records})
