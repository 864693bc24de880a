"""A benchmark's results."""

import subprocess
import time
from typing import Any

BenchmarkRow = dict[str, Any]


def make_row(name: str, unit: str, value: float, peer_value: float | None = None) -> BenchmarkRow:
    """A `unit` with a slash is a rate, for which higher is better. For other units, lower is better."""
    ratio = None if peer_value is None else value / peer_value if "/" in unit else peer_value / value
    return {"work": name, "unit": unit, "ours": value, "peer": peer_value, "ratio": ratio}


def time_command(*command: object) -> tuple[float, str]:
    """Run `command`, and return its wall time in seconds and its stdout."""
    start_time = time.perf_counter()
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(process.stdout + process.stderr)
    return time.perf_counter() - start_time, process.stdout
