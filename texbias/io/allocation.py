"""The cores, GPUs and memory that Slurm granted on this node, which cgroups do not always enforce."""

import os
from dataclasses import dataclass

_BYTES_PER_UNIT = 2**20  # of the SLURM_MEM_* variables


@dataclass(frozen=True)
class Allocation:
    cpu_count: int
    gpu_count: int
    memory_bytes: int | None  # None if the job has the whole node's memory, or Slurm does not schedule memory


def read_allocation() -> Allocation | None:
    """Return None outside a Slurm job."""
    if not (cpu_count := _read_integer("SLURM_CPUS_ON_NODE")):
        return None
    gpu_count = _read_integer("SLURM_GPUS_ON_NODE")
    memory_units = (
        _read_integer("SLURM_MEM_PER_GPU") * gpu_count
        or _read_integer("SLURM_MEM_PER_NODE")
        or _read_integer("SLURM_MEM_PER_CPU") * cpu_count
    )
    return Allocation(cpu_count, gpu_count, memory_units * _BYTES_PER_UNIT or None)


def limit_to_granted_memory(byte_count: float) -> float:
    allocation = read_allocation()
    return min(byte_count, allocation.memory_bytes) if allocation and allocation.memory_bytes else byte_count


def _read_integer(name: str) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else 0
