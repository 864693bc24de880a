"""`--slurm` against a real slurmctld and two real slurmd, on machines that the test creates."""

import contextlib
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from tests.cluster.slurm_cluster import NODE_NAMES, SlurmCluster
from tests.support import (
    SMALL_RECIPE_FIELDS,
    parse_csv,
    strip_timing_metrics,
    wait_until,
    write_stimuli,
    write_synset_dataset,
)
from texbias.execution.slurm_script import build_batch_script, load_slurm_config
from texbias.storage.result import WEIGHTS_DIGEST_KEY
from texbias.tracking.store import TrackingStore

pytestmark = pytest.mark.cluster

# The runs train slowly while the file `throttle` exists, and list their hosts in `hosts/`.
SWEEP_SOURCE = """
import os, platform, sys, time
from pathlib import Path

import torch

from texbias import Recipe, Sweep


def add_noise(images, generator):
    directory = Path(os.environ.get("JOB_DIRECTORY", "/nonexistent"))
    is_worker = sys.argv[0].endswith("default_worker.py")  # the driver also calls it, to validate it
    if is_worker and (directory / "throttle").exists():
        (directory / "hosts" / f"{{platform.node()}}-{{os.getpid()}}").touch()
        time.sleep(0.4)
    return images + 0.1 * torch.rand(images.shape, generator=generator)


sweep = Sweep(base=Recipe(**{fields}, augmentation=add_noise), axes={{"seed": [0, 1]}})

if __name__ == "__main__":
    sweep()
"""

HOSTILE_TEXT = "a b'\"$(touch injected)`touch injected`;%j\\#"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    cluster = SlurmCluster(root := tmp_path_factory.mktemp("slurm"))
    write_synset_dataset(root / "photos")
    write_stimuli(root / "stimuli")
    (root / "noise.py").write_text(SWEEP_SOURCE.format(fields=SMALL_RECIPE_FIELDS | {"steps": 400}))
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.close()


class SweepJob:
    """A sweep whose results, Slurm file and throttle are in their own directory."""

    def __init__(self, cluster, name, **settings):
        self.cluster, self.name, self.directory = cluster, name, cluster.root / name
        (self.directory / "hosts").mkdir(parents=True)
        (self.directory / "throttle").touch()
        (long_directory := self.directory / ("tmp" * 40)).mkdir()
        setup = [f"export JOB_DIRECTORY={self.directory} TMPDIR={long_directory}"]
        defaults = {"cpus-per-task": 1, "mem": "4G", "time": "1:00:00", "setup": setup}
        (self.directory / "slurm.yaml").write_text(yaml.safe_dump(defaults | settings))
        self.command = ["python", "noise.py", "--data=photos", "--stimuli=stimuli", f"--out={self.directory}"]

    def submit(self, *arguments):
        stdout = self.cluster.run(*self.command, f"--slurm={self.directory}/slurm.yaml", *arguments).stdout
        self.id = re.search(r"as Slurm job (\d+)", stdout)[1]
        return self

    def wait_for_workers(self, count):
        """Return the hosts of the next `count` workers, once they are training."""
        directory = self.directory / "hosts"
        wait_until(lambda: len(list(directory.iterdir())) >= count or "Error" in self.read_log())
        assert "Error" not in self.read_log(), self.read_log()
        return sorted(path.name.partition("-")[0] for path in directory.iterdir())

    def wait_for_requeue(self, restart_count):
        def is_pending():
            time.sleep(1)
            fields = [self.cluster.get_job_field(self.id, name) for name in ("JobState", "Restarts")]
            assert fields[0] not in ("FAILED", "COMPLETED"), self.read_log()
            return fields == ["PENDING", str(restart_count)]

        wait_until(is_pending)
        for path in (self.directory / "hosts").iterdir():
            path.unlink()

    def finish(self):
        (self.directory / "throttle").unlink()
        assert self.cluster.wait_for_end(self.id) == "COMPLETED", self.read_log()

    def read_log(self):
        return self.cluster.read_log(self.id)

    def read_checkpoints(self):
        return {path.parent.name: path.read_bytes() for path in self.directory.glob("runs/*/checkpoint-*")}

    def read_results(self, sweep_name="noise"):
        """Return each key's weights digest and metrics, and the steps that runs resumed at."""
        store = TrackingStore(self.directory)
        runs = list(store.iterate_runs([store.get_experiment(sweep_name).experiment_id]))
        assert [run.info.status for run in runs] == ["FINISHED"] * 2
        results = {}
        for run in runs:
            result = store.read_result(run.info.run_id)
            results[run.data.tags["key"]] = (
                result.environment[WEIGHTS_DIGEST_KEY],
                strip_timing_metrics(result.curve),
            )
        return results, [int(run.data.tags.get("resumed_at_step", 0)) for run in runs]


@pytest.fixture(scope="module")
def undisturbed_results(cluster):
    """The sweep's results without Slurm."""
    job = SweepJob(cluster, "undisturbed")
    cluster.run(*job.command, "--max-gpus=0")
    return job.read_results()[0]


def start_urgent_job(cluster):
    """Preempt every other job, and return once this one has run."""
    cluster.run("srun", "--partition=urgent", "--nodes=2", "--exclusive", "--mem=100", "true")


def test_job_on_two_nodes_resumes_after_its_time_limit_and_preemption(cluster, undisturbed_results):
    job = SweepJob(cluster, "requeued", nodes=2).submit()
    assert job.wait_for_workers(2) == list(NODE_NAMES)

    def list_statuses():
        rows = parse_csv(cluster.run("texbias", "export", "noise", f"--out={job.directory}").stdout)
        return [row["status"] for row in rows]

    wait_until(lambda: list_statuses() == ["running"] * 2)  # the driver logs a run after it has started
    refused = cluster.run(*job.command, f"--slurm={job.directory}/slurm.yaml", expected_status=2)
    assert "already running" in refused.stderr

    assert not job.read_checkpoints()
    cluster.run("scontrol", "update", f"JobId={job.id}", "EndTime=now+80")
    job.wait_for_requeue(1)
    assert len(checkpoints := job.read_checkpoints()) == 2
    cluster.run("scontrol", "update", f"JobId={job.id}", "TimeLimit=60")

    job.wait_for_workers(2)
    start_urgent_job(cluster)
    job.wait_for_requeue(2)
    assert all(content != checkpoints[key] for key, content in job.read_checkpoints().items())

    job.finish()
    results, resumed_steps = job.read_results()
    assert results == undisturbed_results and all(0 < step < 400 for step in resumed_steps)
    assert job.read_log().count("Requeueing") == 1 and "Traceback" not in job.read_log()
    assert_nodes_are_clean(cluster)


def assert_nodes_are_clean(cluster):
    for name in NODE_NAMES:
        assert not re.search("ray|python", cluster.run("ps", "-eo", "stat,comm", machine=name).stdout)
        assert "texbias" not in cluster.run("ls", "/tmp", machine=name).stdout


def test_cancelled_job_is_not_requeued_and_does_not_disturb_another_on_its_node(cluster, undisturbed_results):
    cancelled = SweepJob(cluster, "cancelled", nodes=2).submit()
    other = SweepJob(cluster, "other", nodelist="node1").submit(f"--name={HOSTILE_TEXT}")
    assert cancelled.wait_for_workers(2) == list(NODE_NAMES)
    assert other.wait_for_workers(1) == ["node1"]
    cluster.run("scancel", cancelled.id)
    assert cluster.wait_for_end(cancelled.id) == "CANCELLED" and len(cancelled.read_checkpoints()) == 2
    other.finish()
    assert other.read_results(HOSTILE_TEXT) == (undisturbed_results, [0, 0])
    assert "1 CPU" in other.read_log() and not (cluster.root / "injected").exists()
    assert_nodes_are_clean(cluster)


def submit_probe(cluster, directory, source, **settings):
    """Submit the product's script with `source` in place of the driver."""
    (path := directory / "slurm.yaml").write_text(yaml.safe_dump({"mem": "1G"} | settings))
    with contextlib.chdir(cluster.root):
        script = build_batch_script(load_slurm_config(path), "probe", cluster.root / "probe", ["-c", source])
    return cluster.run("sbatch", "--parsable", input=script).stdout.strip()


SLEEP_SOURCE = "import time; print('sleeping', flush=True); time.sleep(600)"


@pytest.mark.parametrize("partition", ["grace", "cancel"])
def test_preempted_job_is_requeued_with_other_preemption_settings(cluster, tmp_path, partition):
    job_id = submit_probe(cluster, tmp_path, SLEEP_SOURCE, partition=partition)
    wait_until(lambda: "sleeping" in cluster.read_log(job_id))
    start_urgent_job(cluster)
    wait_until(lambda: cluster.read_log(job_id).count("sleeping") == 2, 60)
    cluster.run("scancel", job_id)
    assert cluster.wait_for_end(job_id) == "CANCELLED"


def test_job_that_reaches_its_time_limit_without_warning_is_requeued(cluster, tmp_path):
    job_id = submit_probe(cluster, tmp_path, SLEEP_SOURCE, time=60)
    wait_until(lambda: "sleeping" in cluster.read_log(job_id))
    cluster.run("scontrol", "update", f"JobId={job_id}", "EndTime=now+1")
    wait_until(lambda: cluster.read_log(job_id).count("sleeping") == 2, 150)
    assert "DUE TO TIME LIMIT" in cluster.read_log(job_id)
    cluster.run("scancel", job_id)
    cluster.wait_for_end(job_id)


def test_requeues_end_at_max_requeues(cluster, tmp_path):
    job_id = submit_probe(cluster, tmp_path, SLEEP_SOURCE, max_requeues=0, comment=HOSTILE_TEXT)
    wait_until(lambda: "sleeping" in cluster.read_log(job_id))
    assert cluster.run("squeue", "-hj", job_id, "-o", "%k").stdout == HOSTILE_TEXT + "\n"
    cluster.run("scancel", "--signal=TERM", job_id)
    assert cluster.wait_for_end(job_id) == "FAILED" and "max-requeues=0" in cluster.read_log(job_id)


RESOURCES_SOURCE = """
import json, os, stat, subprocess, sys
from pathlib import Path
import ray

@ray.remote(num_gpus=1)
def get_visible_gpus():
    return os.environ["CUDA_VISIBLE_DEVICES"]

def can_connect(**variables):
    code = "import os, ray; ray._raylet.GcsClient(os.environ['RAY_ADDRESS']).get_all_node_info(timeout=5)"
    variables = os.environ | variables | {"RAY_py_gcs_connect_timeout_s": "2"}
    return not subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True).returncode

ray.init("auto")
token, (directory,) = os.environ["RAY_AUTH_TOKEN"], Path("/tmp").glob("texbias-*")
report = {
    "nodes": [[node["Resources"][name] for name in ("CPU", "GPU", "memory")] for node in ray.nodes()],
    "visible_gpus": ray.get(get_visible_gpus.remote()),
    "cpu_count": os.cpu_count(),
    "connections": [can_connect(), can_connect(RAY_AUTH_TOKEN="0"), can_connect(RAY_AUTH_MODE="disabled")],
    "directory_mode": stat.S_IMODE(directory.stat().st_mode),
    "token_length": len(token),
    "token_is_visible": token in subprocess.check_output(["ps", "-ewwo", "args"], text=True),
}
print("report", json.dumps(report))
"""


def test_ray_has_only_the_granted_resources_and_requires_the_token(cluster, tmp_path):
    first_gpus = ["--nodes=2", "--gpus-per-node=1", "--mem=100", "--wrap=sleep 600"]
    blocker_id = cluster.run("sbatch", "--parsable", *first_gpus).stdout.strip()
    settings = {"nodes": 2, "gpus-per-node": 1, "cpus-per-task": 3, "mem": "2G"}
    job_id = submit_probe(cluster, tmp_path, RESOURCES_SOURCE, **settings)
    state = cluster.wait_for_end(job_id)
    cluster.run("scancel", blocker_id)
    assert state == "COMPLETED", cluster.read_log(job_id)
    assert json.loads(re.search("^report (.*)", cluster.read_log(job_id), re.MULTILINE)[1]) == {
        "nodes": [[3, 1, int(0.9 * 2**31)]] * 2,
        "visible_gpus": "1",
        "cpu_count": 3,
        "connections": [True, False, False],
        "directory_mode": 0o700,
        "token_length": 64,
        "token_is_visible": False,
    }


def test_refused_partition_gets_one_message(cluster):
    job = SweepJob(cluster, "refused", partition="missing")
    stderr = cluster.run(*job.command, f"--slurm={job.directory}/slurm.yaml", expected_status=2).stderr
    assert stderr.startswith("Error: Slurm refused the job: invalid partition") and stderr.count("\n") == 1


HOLD_LOCK_SOURCE = """
import sys, time
from pathlib import Path
from texbias.tracking.driver_lock import acquire_driver_lock
with acquire_driver_lock("sweep", Path(sys.argv[1])):
    while not Path("release").exists():
        time.sleep(0.1)
"""


def test_store_is_not_opened_during_another_hosts_sweep_if_locks_are_not_shared(cluster):
    """Each machine has its own FUSE mount of one directory, and locks only within it."""
    directory, mount_point = cluster.root / "unshared", "/run/results"
    directory.mkdir()
    TrackingStore(directory, create=True)
    for name in ("login", "node1"):
        cluster.run("sh", "-ec", f"mkdir {mount_point}; bindfs {directory} {mount_point}", machine=name)
    status_command = ["texbias", "status", f"--out={mount_point}"]
    hold_command = ["python", "-c", HOLD_LOCK_SOURCE, mount_point]
    with ThreadPoolExecutor() as pool:
        holder = pool.submit(cluster.run, *hold_command, machine="node1")
        try:
            wait_until((directory / "locks/sweep.sweep@node1").exists)
            assert "does not share locks" in cluster.run(*status_command, expected_status=2).stderr
            assert "already running" in cluster.run(*hold_command, expected_status=1).stderr
        finally:
            (cluster.root / "release").touch()
        holder.result()
    assert "no sweeps yet" in cluster.run(*status_command).stdout
