"""Cost estimates from the throughput of earlier runs with the same speed-related fields."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import median

from texbias.config.fields import FIELDS
from texbias.config.recipe import DEFAULT_PARAMS
from texbias.planning.jobs import Job
from texbias.storage.result import get_device_share
from texbias.tracking.store import LoggedRun, has_result

_SPEED_FIELDS = tuple(name for name, spec in FIELDS.items() if spec.affects_speed)


def _get_speed_key(params: Mapping[str, object]) -> tuple[object, ...]:
    arch_arguments = sorted((name, str(value)) for name, value in params.items() if name.startswith("arch."))
    return *(str(params.get(name, DEFAULT_PARAMS[name])) for name in _SPEED_FIELDS), *arch_arguments


def estimate_device_hours(
    jobs: Iterable[tuple[Job, float]], runs: Iterable[LoggedRun], device_type: str, device_name: str | None
) -> float | None:
    """`jobs` pairs each job with its run count. Return None if a job has no timing on such a device.

    Without `device_name`, the timings of any device of `device_type` count.
    """
    speeds = defaultdict(list)
    for run in filter(has_result, runs):
        params, tags = run.data.params, run.data.tags
        if tags["status"] == "finished" and "device" in tags and params["steps"] != "0":
            has_same_type = tags["device"].startswith("CPU") == (device_type == "cpu")
            if tags["device"] == device_name or (device_name is None and has_same_type):
                speeds[_get_speed_key(params)].append(
                    run.data.metrics["images_per_second"] / get_device_share(tags)
                )
    median_speeds, seconds = {key: median(values) for key, values in speeds.items()}, 0.0
    for job, run_count in jobs:
        if not (speed := median_speeds.get(_get_speed_key(vars(job.recipe) | dict(job.recipe.arguments)))):
            return None
        seconds += run_count * job.recipe.steps * job.recipe.batch_size / speed
    return seconds / 3600 or None
