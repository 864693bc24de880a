"""Connects the driver to an existing Ray cluster."""

import gc
import logging
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from texbias.config.user_source import copy_source_files, list_uninstalled_files
from texbias.errors import InputError
from texbias.execution.signals import shield_ray_from_sigterm
from texbias.io.yaml_file import load_yaml

SLURM_TASK_VARIABLE = "TEXBIAS_SLURM_TASK"


def is_slurm_task() -> bool:
    """Whether this is a job of `--slurm`, whose nodes are fixed and share the driver's file system."""
    return SLURM_TASK_VARIABLE in os.environ


def load_launcher_config() -> dict[str, Any]:
    """Return the cluster file that `ray up` copies to a head node, or {} on any other machine."""
    file = Path.home() / "ray_bootstrap_config.yaml"
    config = load_yaml(file) if file.exists() else None
    return config if isinstance(config, dict) and "provider" in config else {}


def get_cluster_name() -> str | None:
    """Return the name of the cluster that a sweep started here runs on, or None for a local sweep."""
    address = os.environ.get("RAY_ADDRESS")
    if address == "local":
        return None
    if config := load_launcher_config():
        return str(config.get("cluster_name", "default"))
    ray = sys.modules.get("ray")  # not imported here, since a sweep may have no work for it
    return ray.get_runtime_context().gcs_address if ray and ray.is_initialized() else address or None


def get_node_id() -> str:
    import ray

    return ray.get_runtime_context().get_node_id()


@contextmanager
def join_cluster(component_names: Iterable[str]) -> Iterator[None]:
    import ray

    if ray.is_initialized():
        yield
        return
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # A submitted job already has the source files in its runtime environment.
    files = [] if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ else list_uninstalled_files(component_names)
    try:
        with tempfile.TemporaryDirectory() as directory, shield_ray_from_sigterm():
            copy_source_files(files, Path(directory))
            ray.init(
                "auto",
                runtime_env={"working_dir": directory} if files else None,
                log_to_driver=False,
                logging_level=logging.CRITICAL,
            )
    except ConnectionError as error:
        raise InputError(
            f"Cannot reach the Ray cluster: {error}\n--local runs the sweep on this machine only."
        ) from None
    try:
        yield
    finally:
        shut_down_ray()


def shut_down_ray() -> None:
    """Pause garbage collection meanwhile: Ray exits the process if another thread frees an ObjectRef."""
    import ray

    was_enabled = gc.isenabled()
    gc.disable()
    try:
        ray.shutdown()
    finally:
        if was_enabled:
            gc.enable()
