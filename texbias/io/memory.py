"""How much host memory this process may use."""

import os
from contextlib import suppress
from pathlib import Path

from texbias.io.allocation import limit_to_granted_memory

_CGROUP_MEMBERSHIP, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def get_memory_bytes() -> int:
    """The machine's memory, or the lowest limit of the enclosing cgroups and Slurm job."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for line in _CGROUP_MEMBERSHIP.read_text().splitlines() if _CGROUP_MEMBERSHIP.exists() else ():
        _, controller, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for directory in (group, *group.parents):
            file_name = "memory.limit_in_bytes" if controller else "memory.max"  # cgroup v1 or v2
            with suppress(OSError, ValueError):  # another controller, or the value "max"
                limits.append(int((_CGROUP_ROOT / controller / directory / file_name).read_text()))
    return int(limit_to_granted_memory(min(limits)))
