"""Refuses a run whose `gpus` could never be scheduled, which Ray would leave pending."""

from typing import Any

from texbias.config.fields import PARENT_PREFIX
from texbias.errors import InputError
from texbias.execution.cluster import load_launcher_config
from texbias.planning.devices import Devices
from texbias.planning.jobs import Job
from texbias.planning.plan import SweepPlan


def list_training_jobs(plan: SweepPlan) -> list[Job]:
    """Only these take more than one device."""
    return [job for job, _ in plan.expected_runs[len(plan.jobs_to_score) :] if job.recipe.steps]


def check_rank_counts(plan: SweepPlan, devices: Devices) -> None:
    job = max(list_training_jobs(plan), key=lambda job: job.recipe.gpus, default=None)
    if not job or job.recipe.gpus == 1:
        return
    is_gpu = devices.device_type == "cuda"
    if devices.is_cluster:
        capacity = get_cluster_capacity("GPU" if is_gpu else "CPU", devices)
        limit = f"the cluster can have at most {capacity} {'GPUs' if is_gpu else 'CPU cores'}"
    elif is_gpu:
        capacity, limit = devices.count, f"the number of available GPUs is {devices.count}"
    else:
        capacity = devices.count
        limit = f"the sweep has no GPU, and the cores and memory limit its CPU processes to {capacity}"
    if is_gpu and (max_gpus := plan.options.max_gpus) and max_gpus <= capacity:
        capacity, limit = max_gpus, f"--max-gpus is {max_gpus}"
    if job.recipe.gpus > capacity:
        field = "gpus" if job.is_in_grid else f"{PARENT_PREFIX}gpus"
        raise InputError(f"{field}={job.recipe.gpus} is not possible: {limit}.")


def get_cluster_capacity(resource: str, devices: Devices) -> int:
    """Return the amount of `resource` once the cluster has scaled up, or the present amount if it cannot."""
    import ray

    present_count = int(ray.cluster_resources().get(resource, 0))
    if not devices.is_autoscaling:
        return present_count
    config = load_launcher_config()
    if any(
        node_type.get("resources", {}).get(resource)
        for node_type in config.get("available_node_types", {}).values()
    ):
        return max(present_count, count_launcher_resources(config, resource))
    autoscaler_limits = ray._private.state.state.get_max_resources_from_cluster_config() or {}
    return max(present_count, autoscaler_limits.get(resource, 0))


def count_launcher_resources(config: dict[str, Any], resource: str) -> int:
    """Return the amount of `resource` on the head node and the largest workers that a cluster file allows."""
    node_types, remaining_count = config["available_node_types"], config.get("max_workers", 0)
    amounts = {
        name: node_type.get("resources", {}).get(resource, 0) for name, node_type in node_types.items()
    }
    total = amounts.get(head_type := config.get("head_node_type"), 0)
    for name in sorted(amounts, key=amounts.__getitem__, reverse=True):
        default_count = 0 if name == head_type else remaining_count
        node_count = min(remaining_count, node_types[name].get("max_workers", default_count))
        total, remaining_count = total + node_count * amounts[name], remaining_count - node_count
    return int(total)
