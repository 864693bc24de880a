"""The process that `srun` starts on each node: slurm_task OUTPUT_DIRECTORY MAX_REQUEUES DRIVER_ARGUMENT...

The first node runs the sweep's driver, and requeues the job if Slurm stops it. In a job of one node, the
driver starts its own local Ray. Otherwise each task starts a Ray node.
"""

import hashlib
import os
import platform
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from texbias.errors import InputError
from texbias.execution.cluster import SLURM_TASK_VARIABLE
from texbias.io.allocation import Allocation, read_allocation
from texbias.io.files import stage_atomic_write

# Python may take minutes to import its libraries from a shared file system.
_JOIN_TIMEOUT_SECONDS = 600
_POLL_INTERVAL_SECONDS = 0.5


def main() -> None:
    # SIGTERM precedes the time limit and preemption. Ray must outlive it, until the checkpoints are saved.
    stop_requested = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop_requested.set())
    output_directory, max_requeues, *driver_arguments = sys.argv[1:]
    allocation = read_allocation()
    assert allocation, "SLURM_CPUS_ON_NODE is not set"
    os.environ.update(create_task_variables(allocation))
    # The name is unique to this start of the job, and does not reveal the token.
    file_name = hashlib.sha256(os.environ["RAY_AUTH_TOKEN"].encode()).hexdigest()[:16]
    address_path = Path(output_directory, "locks", f"{file_name}.address")
    try:
        if os.environ["SLURM_PROCID"] != "0":
            _run_worker_node(address_path, allocation, stop_requested)
            return
        status = _run_first_node(address_path, allocation, driver_arguments, stop_requested)
        if status and stop_requested.is_set():
            _requeue_job(int(max_requeues))
    except (InputError, OSError) as error:
        print(f"Error on {platform.node()}: {error}", file=sys.stderr)
        status = 2
    sys.exit(status)


def create_task_variables(allocation: Allocation) -> dict[str, str]:
    """Return the environment variables of the driver and of Ray's processes."""
    variables = {
        SLURM_TASK_VARIABLE: "1",
        "PYTHON_CPU_COUNT": str(allocation.cpu_count),  # overrides `os.cpu_count`, which sizes thread pools
        "OMP_NUM_THREADS": "1",
        "PYTHONUNBUFFERED": "1",
        "RAY_ADDRESS": "local",
        "RAY_AUTH_MODE": "token",
        "RAY_USAGE_STATS_ENABLED": "0",
        # Ray would kill workers when other users' jobs fill the node's memory.
        "RAY_memory_monitor_refresh_ms": "0",
    }
    # Slurm sets this variable only for a job that has GPUs. Without it, CUDA uses all of the node's.
    return variables if allocation.gpu_count else variables | {"CUDA_VISIBLE_DEVICES": ""}


def _run_first_node(
    address_path: Path, allocation: Allocation, arguments: Sequence[str], stop_requested: threading.Event
) -> int:
    """Return the driver's exit status."""
    job_id, node_count = os.environ["SLURM_JOB_ID"], int(os.environ["SLURM_JOB_NUM_NODES"])
    nodes = os.environ["SLURM_JOB_NODELIST"]
    print(f"Slurm job {job_id}, start {_get_restart_count() + 1}, on {nodes}", flush=True)
    head = _start_head_node(address_path, allocation, node_count, stop_requested)
    with head if node_count > 1 else nullcontext("local") as address:
        if stop_requested.is_set():
            return 128 + signal.SIGTERM
        driver = subprocess.Popen([sys.executable, *arguments], env=os.environ | {"RAY_ADDRESS": address})
        while driver.poll() is None and not stop_requested.is_set():
            time.sleep(_POLL_INTERVAL_SECONDS)
        driver.terminate()  # with proctrack/cgroup, Slurm may have signalled only this process
        status = driver.wait()
    if status == -signal.SIGKILL:
        print("The driver was killed. If the job ran out of memory, raise `mem`.", flush=True)
    return status if status >= 0 else 128 - status


@contextmanager
def _start_head_node(
    address_path: Path, allocation: Allocation, node_count: int, stop_requested: threading.Event
) -> Iterator[str]:
    """Yield the address once every node has joined, so that the plan counts all devices."""
    from texbias.execution.cluster_node import count_alive_nodes, start_cluster_node

    with start_cluster_node(allocation) as node:
        with stage_atomic_write(address_path) as temporary_path:
            temporary_path.write_text(node.address)
        try:
            deadline = time.monotonic() + _JOIN_TIMEOUT_SECONDS
            while (joined_count := count_alive_nodes(node)) < node_count and not stop_requested.is_set():
                if time.monotonic() > deadline:
                    raise InputError(
                        f"Only {joined_count} of {node_count} nodes joined Ray in {_JOIN_TIMEOUT_SECONDS} s. "
                        f"Each must share {address_path.parents[1]}, and reach {node.address}."
                    )
                time.sleep(_POLL_INTERVAL_SECONDS)
        finally:
            address_path.unlink(missing_ok=True)
        yield node.address


def _run_worker_node(address_path: Path, allocation: Allocation, stop_requested: threading.Event) -> None:
    """Run until the head has stopped."""
    from texbias.execution.cluster_node import start_cluster_node

    # Listing the directory makes NFS discard its cached lookup of a missing file.
    while address_path not in address_path.parent.glob("*.address"):
        if stop_requested.is_set():
            return
        time.sleep(_POLL_INTERVAL_SECONDS)
    address = address_path.read_text()
    host, _, port = address.rpartition(":")
    with start_cluster_node(allocation, address), suppress(ConnectionRefusedError):
        while True:
            with suppress(TimeoutError, ConnectionResetError):
                socket.create_connection((host, int(port)), timeout=10).close()
            time.sleep(2)


def _get_restart_count() -> int:
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))


def _requeue_job(max_requeues: int) -> None:
    job_id, restart_count = os.environ["SLURM_JOB_ID"], _get_restart_count()
    if not should_requeue(parse_job_fields(_run_scontrol("show", "job", job_id)), restart_count):
        return
    if restart_count >= max_requeues:
        raise InputError(f"The job has reached max-requeues={max_requeues}. Repeat the command to resume.")
    print(f"Requeueing job {job_id}, which resumes from its checkpoints.", flush=True)
    _run_scontrol("requeue", job_id)


def parse_job_fields(text: str) -> dict[str, str]:
    """Parse the fields of `scontrol show job` that `should_requeue` reads."""
    # A name or path may contain such text too. The name is on the first line, and paths follow these fields.
    pairs = re.findall(r"\s(JobState|Reason|Restarts|PreemptTime)=(\S+)", text.partition("\n")[2])
    return dict(reversed(pairs))


def should_requeue(job: Mapping[str, str], restart_count: int) -> bool:
    """Whether a job that received SIGTERM was neither cancelled by a user nor already requeued by Slurm."""
    if int(job["Restarts"]) > restart_count:
        return False
    is_preempted = job.get("PreemptTime", "None") != "None"
    return job["JobState"] == "RUNNING" or job["Reason"] == "TimeLimit" or is_preempted


def _run_scontrol(*arguments: str) -> str:
    process = subprocess.run(["scontrol", *arguments], capture_output=True, text=True, errors="replace")
    if process.returncode:
        raise InputError(
            f"`scontrol {' '.join(arguments)}` failed: {' '.join(process.stderr.split())}. "
            "Repeat the command to resume the sweep."
        )
    return process.stdout


if __name__ == "__main__":
    main()
