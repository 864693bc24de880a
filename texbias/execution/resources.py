"""Selects a sweep's devices on this machine or the Ray cluster. Ray is imported only if there is work."""

import os
from collections.abc import Sequence

from texbias.config.fields import PARENT_PREFIX
from texbias.errors import InputError
from texbias.execution.capacity import check_rank_counts, list_training_jobs
from texbias.execution.cluster import is_slurm_task, load_launcher_config
from texbias.io.files import format_bytes
from texbias.io.memory import get_memory_bytes
from texbias.planning.devices import Devices
from texbias.planning.jobs import Job
from texbias.planning.plan import SweepPlan

# The memory of Python, torch and Ray in each worker.
_WORKER_BYTES = 0.8e9


def select_devices(plan: SweepPlan) -> Devices:
    check_rank_counts(plan, devices := _select_available_devices(plan))
    return devices


def _select_available_devices(plan: SweepPlan) -> Devices:
    if plan.cluster_name and not is_slurm_task():
        return _select_cluster_devices(plan.options.max_gpus, plan.is_demo)
    jobs = [job for job, _ in plan.expected_runs]
    run_count = len(plan.jobs_to_run) + plan.remaining_trial_count
    run_count *= max((job.recipe.gpus for job in list_training_jobs(plan)), default=1)
    select = _select_slurm_devices if plan.cluster_name else _select_local_devices
    return select(plan, jobs, run_count)


def get_trial_limit(devices: Devices) -> int:
    """Return how many trials to keep running or pending. Pending trials make a cluster scale up."""
    if not devices.is_cluster:
        return devices.count
    count = _count_cluster_devices(devices.device_type)
    return min(max(1, count + max(4, count) * devices.is_autoscaling), devices.gpu_limit or 10**9)


def _count_cluster_devices(device_type: str) -> int:
    import ray

    return int(ray.cluster_resources().get("GPU" if device_type == "cuda" else "CPU", 0))


def _select_cluster_devices(max_gpus: int | None, is_demo: bool) -> Devices:
    """Select GPUs if `ray up` created the cluster, even while none runs. The demo never scales a cluster."""
    config, gpu_count = load_launcher_config(), _count_cluster_devices("cuda")
    expects_gpus = not is_demo and (bool(config) or max_gpus is not None)
    if max_gpus == 0 or not (expects_gpus or gpu_count):
        return Devices("cpu", _count_cluster_devices("cpu"), is_cluster=True)
    return Devices(
        "cuda",
        min(gpu_count, max_gpus or 10**9),
        is_cluster=True,
        is_autoscaling=not is_demo,
        gpu_limit=max_gpus,
        autoscaling_limit=0 if is_demo else int(config.get("max_workers", 0)),
    )


def _select_slurm_devices(plan: SweepPlan, jobs: Sequence[Job], run_count: int) -> Devices:
    """Select the kind of device of this node, on every node of a job. Their number is fixed."""
    import ray

    if (devices := _select_local_devices(plan, jobs, run_count)).device_type == "cuda":
        return Devices("cuda", min(_count_cluster_devices("cuda"), plan.options.max_gpus or 10**9, run_count))
    if not run_count:
        return devices
    required_bytes = int(_WORKER_BYTES + max(job.training_bytes for job in jobs))
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    count = sum(int(min(node["CPU"], node["memory"] // required_bytes)) for node in nodes)
    return Devices("cpu", min(count, run_count), reserved_bytes=required_bytes)


def _select_local_devices(plan: SweepPlan, jobs: Sequence[Job], run_count: int) -> Devices:
    """Select every GPU, or else one core for each run.

    A run never gets two cores: the thread count changes the order of summation, and so the result.
    """
    if not run_count:
        return Devices("cpu", 0)
    checks, max_gpus = plan.check_runner.checks, plan.options.max_gpus
    if gpu_count := checks.count_gpus() if max_gpus is None else min(max_gpus, checks.count_gpus()):
        checks.check_gpu_support(gpu_count)
        return Devices("cuda", min(gpu_count, run_count))
    largest_job = max(jobs, key=lambda job: job.training_bytes)
    required_bytes, available_bytes = _WORKER_BYTES + largest_job.training_bytes, 0.9 * get_memory_bytes()
    if required_bytes > available_bytes:
        recipe, prefix = largest_job.recipe, "" if largest_job.is_in_grid else PARENT_PREFIX
        raise InputError(
            f"On a CPU, {recipe.arch} at resolution={recipe.resolution} with "
            f"{recipe.effective_part_size:,} images at once needs about {format_bytes(required_bytes)} of "
            f"memory, and {format_bytes(available_bytes)} is available. "
            f"Lower resolution, {prefix}batch_size or {prefix}part_size with --set."
        )

    from ray._private.utils import get_num_cpus  # honours a container's CPU limit

    core_count = max(1, min(int(get_num_cpus(True)), os.process_cpu_count() or 1))
    return Devices("cpu", min(run_count, core_count, int(available_bytes // required_bytes)))
