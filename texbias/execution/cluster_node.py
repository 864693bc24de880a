"""Starts one node of a private Ray cluster, on free ports and with only the resources of an allocation."""

import ipaddress
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._private.services import get_node_ip_address
from ray.core.generated.gcs_pb2 import GcsNodeInfo  # type: ignore[attr-defined]

from texbias.execution.local_ray import (
    OBJECT_STORE_BYTES,
    create_private_directory,
    kill_node,
    omit_unused_services,
    override_environment,
)
from texbias.execution.signals import shield_ray_from_sigterm
from texbias.io.allocation import Allocation
from texbias.io.memory import get_memory_bytes

_NODE_VARIABLES = {
    # Tune's actors have a runtime environment, so they cannot use prestarted workers.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
}


@contextmanager
def start_cluster_node(allocation: Allocation, head_address: str | None = None) -> Iterator[Node]:
    """Start the head if `head_address` is None. RAY_AUTH_TOKEN must be set, to the same value on all nodes.

    The head has no dashboard, which is also the process that queries the cloud metadata address.
    """
    with create_private_directory() as directory:
        parameters = RayParams(
            gcs_address=head_address,
            node_ip_address=get_node_ip_address(head_address) if head_address else _resolve_host_address(),
            num_cpus=max(allocation.cpu_count, allocation.gpu_count),  # a trial on a GPU also reserves a CPU
            num_gpus=allocation.gpu_count,
            memory=int(0.9 * get_memory_bytes()),
            object_store_memory=OBJECT_STORE_BYTES,
            include_dashboard=False,
            temp_dir=str(Path(directory, "ray")),
        )
        with override_environment(_NODE_VARIABLES), shield_ray_from_sigterm(), omit_unused_services():
            node = Node(parameters, head=head_address is None, shutdown_at_exit=False)
        try:
            yield node
        finally:
            kill_node(node, lambda: node.kill_all_processes(check_alive=False, wait=True))


def count_alive_nodes(node: Node) -> int:
    nodes = node.get_gcs_client().get_all_node_info().values()
    return sum(info.state == GcsNodeInfo.ALIVE for info in nodes)


def _resolve_host_address() -> str:
    """Prefer the address of the host name, which Slurm uses too, to that of the default route."""
    with suppress(OSError):
        if not ipaddress.ip_address(address := socket.gethostbyname(socket.gethostname())).is_loopback:
            return address
    return get_node_ip_address()
