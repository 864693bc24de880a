"""The devices that a sweep's runs are scheduled on."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Devices:
    device_type: str  # "cuda" or "cpu"
    count: int  # on a cluster, the number that are running now
    is_cluster: bool = False
    is_autoscaling: bool = False  # whether to request more devices than are running
    gpu_limit: int | None = None
    autoscaling_limit: int = 0  # the cluster file's `max_workers`
    reserved_bytes: int = 0  # the memory that each worker reserves on its node

    @property
    def max_count(self) -> int:
        """The number of workers once a cluster has scaled up."""
        return min(max(1, self.count, self.autoscaling_limit), self.gpu_limit or 10**9)
