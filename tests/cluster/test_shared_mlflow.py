"""A real `mlflow server` on PostgreSQL, both on loopback."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support import build_sweep_command, read_mlflow_runs, run_command, wait_until
from texbias.tracking.table import read_runs

pytestmark = pytest.mark.cluster

# Another host name, so that the drivers cannot rely on each other's lock files.
OTHER_HOST_PREFIX = ["unshare", "--uts", "sh", "-c", 'hostname elsewhere && exec "$@"', "sh"]


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class MlflowServer:
    def __init__(self, database, artifacts):
        self.port = find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._options = [
            f"--backend-store-uri={database}",
            f"--artifacts-destination={artifacts}",
            f"--port={self.port}",
            "--workers=1",
        ]

    def start(self):
        command = [sys.executable, "-m", "mlflow", "server", *self._options]
        env = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        self._process = subprocess.Popen(command, env=env, start_new_session=True, stdout=subprocess.DEVNULL)
        wait_until(self._is_healthy)

    def _is_healthy(self):
        with suppress(OSError):
            return urllib.request.urlopen(f"{self.url}/health", timeout=5).read()

    def kill(self):
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


@pytest.fixture(scope="module")
def server():
    programs, port = max(Path("/usr/lib/postgresql").glob("*/bin")), find_free_port()
    with tempfile.TemporaryDirectory() as directory, pytest.MonkeyPatch.context() as patch:
        shutil.chown(directory, "postgres")
        as_owner = {"user": "postgres", "cwd": directory}
        run_command([programs / "initdb", "-A", "trust", "db"], **as_owner)
        options = ["-D", "db", "-h", "127.0.0.1", "-p", str(port), "-k", directory]
        with subprocess.Popen([programs / "postgres", *options], **as_owner) as postgres:
            try:
                ready_command = [programs / "pg_isready", "-qh", directory, "-p", str(port)]
                wait_until(lambda: subprocess.run(ready_command).returncode == 0)
                database_uri = f"postgresql+psycopg2://postgres@127.0.0.1:{port}/postgres"
                server = MlflowServer(database_uri, Path(directory, "artifacts"))
                server.start()
                patch.setenv("MLFLOW_TRACKING_URI", server.url)
                yield server
                server.kill()
            finally:
                postgres.send_signal(signal.SIGINT)


def read_statuses(name, output_directory):
    with suppress(Exception):
        return read_runs(name, output_directory).status.tolist()
    return []


def test_training_continues_during_a_server_outage_and_loses_no_result(
    server, dataset_path, stimuli, tmp_path
):
    command = build_sweep_command(dataset_path, stimuli, tmp_path, seed="0,1,2,3", steps=500)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as driver:
        wait_until(lambda: "running" in read_statuses("lr_wd", tmp_path))
        server.kill()
        wait_until(lambda: len(list(tmp_path.glob("runs/*/result-*"))) == 4)
        server.start()
        assert "will be tried again" in driver.stdout.read()
    assert driver.returncode == 0
    assert [run.data.tags["status"] for run in read_mlflow_runs(tmp_path)] == ["finished"] * 4
    assert read_runs("lr_wd", tmp_path).shape_hits.tolist() == [6] * 4
    copied = run_command(
        [*build_sweep_command(dataset_path, stimuli, tmp_path / "new", steps=500), "--name=copy"]
    )
    assert "1 to copy, 0 to train" in copied.stdout


def test_lease_blocks_a_second_driver_until_the_first_dies(server, dataset_path, stimuli, tmp_path):
    def build_command(output_directory):
        return [
            *build_sweep_command(dataset_path, stimuli, tmp_path / output_directory, steps=6000),
            "--name=two",
            f"--storage={tmp_path}/runs",
            "--checkpoint-seconds=1",
        ]

    with subprocess.Popen([*OTHER_HOST_PREFIX, *build_command("first")], stdout=subprocess.DEVNULL) as first:
        wait_until(lambda: read_statuses("two", tmp_path) == ["running"])
        assert (
            "already running on elsewhere" in run_command(build_command("second"), expected_status=2).stderr
        )
        assert read_statuses("two", tmp_path) == ["running"]
        first.kill()
    run_command(build_command("second"))
    (run,) = read_mlflow_runs(tmp_path, "two")
    assert run.data.tags["status"] == "finished" and int(run.data.tags["resumed_at_step"]) > 0
