import stat
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
import ray

from tests.support import run_command, wait_until
from texbias.execution import local_ray
from texbias.planning.devices import Devices


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_local_ray_works_with_a_long_tmpdir_and_leaves_no_files_or_processes(tmp_path, monkeypatch):
    (long_directory := tmp_path / ("slurm-job-" * 12)).mkdir()
    monkeypatch.setenv("TMPDIR", str(long_directory))
    monkeypatch.setattr(tempfile, "tempdir", None)  # the cached TMPDIR
    monkeypatch.delitem(local_ray._NODE_VARIABLES, "RAY_preload_python_modules")  # saves 3 s
    previous_processes = set(psutil.Process().children(recursive=True))
    with local_ray.start_local_ray(Devices("cpu", 1)):
        assert ray.get(ray.remote(tempfile.gettempdir).remote()) == str(long_directory)
        (node,) = ray.nodes()
        top_directory = Path(*Path(node["RayletSocketName"]).parts[:3])
        assert stat.S_IMODE(top_directory.stat().st_mode) == 0o700
        processes = set(psutil.Process().children(recursive=True)) - previous_processes
    assert not top_directory.exists()
    assert not list(long_directory.iterdir())
    assert processes and wait_until(lambda: all(map(has_exited, processes)), timeout=10)


GARBAGE_SCRIPT = """
import gc, threading, time, ray
from texbias.planning.devices import Devices
from texbias.execution.local_ray import start_local_ray

def drop_in_cycles(references):
    while references:
        cycle = [references.pop(), *([] for _ in range(50))]
        cycle.append(cycle)
        time.sleep(0.0002)

with start_local_ray(Devices("cpu", 1)):
    references = [ray.put(index) for index in range(20_000)]
    gc.set_threshold(10)
    threading.Thread(target=drop_in_cycles, args=(references,), daemon=True).start()
"""


@pytest.mark.cluster
def test_garbage_collection_on_another_thread_does_not_abort_shutdown():
    """In a sweep, that thread is the MLflow writer's, and the garbage is Tune's."""
    run_command([sys.executable, "-c", GARBAGE_SCRIPT])
