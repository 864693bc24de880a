"""Starts a private Ray instance that listens on loopback and writes nothing to the user's home directory."""

import logging
import os
import secrets
import site
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any
from unittest.mock import DEFAULT, patch

import psutil
import ray
from ray._private import ray_constants
from ray.experimental.internal_kv import _internal_kv_put

from texbias.config.user_source import SourceFile
from texbias.execution.cluster import shut_down_ray
from texbias.execution.signals import shield_ray_from_sigterm
from texbias.planning.devices import Devices

OBJECT_STORE_BYTES = 2**30

_USER_HOME_VARIABLE = "TEXBIAS_REAL_HOME"

_DRIVER_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this makes the node's address 127.0.0.1 on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Given a token, Ray creates none in ~/.ray. It reads the token once in each process.
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
}

_NODE_VARIABLES = {
    "RAY_preload_python_modules": "texbias.execution.preload",
    # Workers then start during `ray.init`, which waits until they register. Otherwise an actor that is
    # requested before that starts another process.
    "RAY_enable_worker_prestart": "0",
    # Otherwise the raylet may kill those workers once Tune has reserved the CPUs, before it creates actors.
    "RAY_kill_idle_workers_interval_ms": "0",
    "RAY_enable_metrics_collection": "0",
}


@contextmanager
def override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    previous_values = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def start_local_ray(devices: Devices, source_files: Sequence[SourceFile] = ()) -> Iterator[None]:
    """Start Ray with a worker process for each device, and stop it on exit. Workers import `source_files`."""
    ray_constants.ENABLE_RAY_CLUSTER = False  # read from the environment when Ray was imported
    with create_private_directory() as home, override_environment(_DRIVER_VARIABLES):
        # Unless ~/ray_bootstrap_config.yaml exists, Ray's usage reporter queries the cloud metadata address.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        try:
            with (
                override_environment(_create_node_variables(home, source_files)),
                shield_ray_from_sigterm(),
                omit_unused_services(),
            ):
                ray.init(
                    address="local",  # ignores a stale ray_current_cluster file
                    num_cpus=devices.count,
                    num_gpus=devices.count if devices.device_type == "cuda" else 0,
                    object_store_memory=OBJECT_STORE_BYTES,
                    include_dashboard=False,
                    log_to_driver=False,
                    logging_level=logging.CRITICAL,
                    _temp_dir=str(Path(home, "ray")),  # a subdirectory, since Ray makes it world-writable
                )
            # An actor with a runtime environment cannot use a prestarted worker. Tune's only has variables
            # that local workers inherit.
            with patch.multiple(
                "ray.tune.execution.class_cache", DEFAULT_ENV_VARS={}, ENV_VARS_TO_PROPAGATE=()
            ):
                yield
        finally:
            kill_node(ray._private.worker._global_node, shut_down_ray)


def create_private_directory() -> tempfile.TemporaryDirectory[str]:
    """Not in TMPDIR, which Slurm makes long: Ray's socket paths are limited to 107 bytes."""
    # A worker that is still exiting may write a log during the cleanup.
    return tempfile.TemporaryDirectory(prefix="texbias-", dir="/tmp", ignore_cleanup_errors=True)


def restore_home() -> None:
    """In a worker, undo `start_local_ray`'s override of HOME."""
    if _USER_HOME_VARIABLE in os.environ:
        os.environ["HOME"] = os.environ[_USER_HOME_VARIABLE]


def _create_node_variables(home: str, source_files: Sequence[SourceFile]) -> dict[str, str]:
    """Return the environment variables that Ray's processes inherit."""
    variables = _NODE_VARIABLES | {
        "HOME": home,
        _USER_HOME_VARIABLE: str(Path.home()),
        "PYTHONUSERBASE": site.getuserbase(),
        # Ray sets the same value, but only after `preload` has imported NumPy and torch.
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1"),
    }
    if roots := dict.fromkeys(str(file.import_root) for file in source_files):
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), *roots]))
    return variables


@contextmanager
def omit_unused_services() -> Iterator[None]:
    """Make `ray.init` skip the autoscaler, the log monitor and the dashboard, and start a minimal agent.

    Each is a Python process that takes a CPU-second to start, and `ray.init` has no option to omit it.
    """
    methods = dict.fromkeys(("start_monitor", "start_log_monitor", "start_api_server"), DEFAULT)
    with (
        patch.multiple("ray._private.node.Node", **methods),
        patch("ray._private.utils.get_dashboard_dependency_error", ImportError),
    ):
        yield
    # The agent logs an error every second until this key exists. A minimal agent never connects to it.
    _internal_kv_put(
        ray_constants.DASHBOARD_ADDRESS, "127.0.0.1:0", namespace=ray_constants.KV_NAMESPACE_DASHBOARD
    )


def kill_node(node: Any, shut_down: Callable[[], None]) -> None:
    """Stop Ray with SIGKILL: `shut_down` waits a second for each process to handle a blocked SIGTERM."""
    children = []  # the workers, and agents that would outlive the raylet by a minute
    for info in chain.from_iterable(node.all_processes.values()) if node else ():
        info.process.terminate = info.process.kill
        if info.process.poll() is None:
            children += psutil.Process(info.process.pid).children()
    shut_down()
    for child in children:
        with suppress(psutil.NoSuchProcess):
            child.kill()
