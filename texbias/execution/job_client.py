"""Submits and monitors jobs from outside a cluster, through Ray's Jobs API."""

import asyncio
import hashlib
import logging
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from texbias.config.user_source import SourceFile, copy_source_files
from texbias.errors import InputError
from texbias.execution.launch_state import create_state_directory, record_launch, sync_state_directory
from texbias.execution.signals import CHECKPOINT_TIMEOUT_SECONDS
from texbias.io.yaml_file import load_yaml

# The lines that Ray adds to a job's log.
_RAY_LOG_PATTERN = re.compile(r"[\d-]+ [\d:,]+\tINFO job_\w+\.py|Running entrypoint for job ")


@dataclass(frozen=True)
class RemoteCluster:
    """A cluster, identified by its `ray up` configuration file or by its dashboard's address."""

    cluster_file: Path | None = None
    address: str | None = None
    is_default: bool = False  # detected in the checkout, and not selected by an option

    def __post_init__(self) -> None:
        if self.cluster_file and self.address:
            raise InputError("--cluster and --address are mutually exclusive.")
        if self.cluster_file and not self.cluster_file.is_file():
            raise InputError(f"The cluster file {self.cluster_file} does not exist.")

    def __bool__(self) -> bool:
        return bool(self.cluster_file or self.address)

    def __str__(self) -> str:
        return "the cluster " + (f"of {self.cluster_file}" if self.cluster_file else f"at {self.address}")

    @property
    def cli_options(self) -> list[str]:
        """The options that select this cluster in another command."""
        if self.is_default:
            return []
        return ["--cluster" if self.cluster_file else "--address", str(self.cluster_file or self.address)]

    def build_ray_command(self, command: str, *arguments: str) -> list[str]:
        """Return the command line of `ray COMMAND CLUSTER_FILE ARGUMENTS`."""
        assert self.cluster_file
        load_yaml(self.cluster_file)  # Ray's loader does not limit aliases or nesting
        return [sys.executable, "-m", "ray.scripts.scripts", command, str(self.cluster_file), *arguments]

    def create_ray_environment(self) -> dict[str, str]:
        """Return variables for a `ray` command. Ray trusts its temporary files, so it gets private copies."""
        assert self.cluster_file
        sync_state_directory(self.cluster_file)
        directory = str(create_state_directory(self.cluster_file))
        return os.environ | {"RAY_USAGE_STATS_ENABLED": "0", "TMPDIR": directory, "RAY_TMPDIR": directory}

    @contextmanager
    def open_job_client(self) -> Iterator[JobClient]:
        with nullcontext(self.address) if self.address else self.forward_dashboard() as address:
            try:
                client = JobClient(address if "://" in address else f"http://{address}")
            except Exception as error:  # Ray raises its own types and those of requests
                raise self._create_unreachable_error(str(error)) from None
            if self.cluster_file:
                record_launch(self.cluster_file)
            yield client

    @contextmanager
    def forward_dashboard(self) -> Iterator[str]:
        """Open an ssh tunnel to the head's dashboard, and yield its local address."""
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        with tempfile.TemporaryFile("w+") as log:
            tunnel = subprocess.Popen(
                self.build_ray_command("dashboard", "--port", str(port)),
                env=self.create_ray_environment(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            try:
                while not _is_port_open(port):
                    if tunnel.poll() is not None:
                        log.seek(0)
                        raise self._create_unreachable_error(_extract_cause(log.read()))
                    time.sleep(0.2)
                yield f"127.0.0.1:{port}"
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(tunnel.pid, signal.SIGTERM)
                tunnel.wait()

    def _create_unreachable_error(self, cause: str) -> InputError:
        lines = [f"Cannot reach {self}: {cause}"]
        if self.cluster_file:
            lines.append(f"`{shlex.join(['ray', 'up', str(self.cluster_file)])}` starts or repairs it.")
        if self.is_default:
            lines.append(
                "--local works on this machine, and `texbias forget-cluster` makes that the default."
            )
        return InputError("\n".join(lines))


def _extract_cause(log: str) -> str:
    """Return the cause in the output of `ray dashboard`, without its generic advice about ports."""
    if match := re.search(r"^ssh: .*|^.*Permission denied.*", log, re.MULTILINE):
        return match[0].strip()
    return " ".join(log.rpartition("The exception is:")[2].split())


def _is_port_open(port: int) -> bool:
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", port)) == 0


class JobClient:
    def __init__(self, address: str) -> None:
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        os.environ["RAY_API_SERVER_ADDRESS"] = address  # otherwise RAY_ADDRESS overrides the argument
        from ray.job_submission import JobSubmissionClient

        logging.disable(logging.INFO)
        self._client = JobSubmissionClient(address)

    def submit(
        self, arguments: Sequence[str], file: Path | None = None, source_files: Sequence[SourceFile] = ()
    ) -> str:
        """Start `texbias ARGUMENTS [FILE]` on the head, and return the job's id.

        The job runs in the home directory, since its working directory is temporary. `file`, its sibling
        Python files and `source_files` are uploaded. If an identical job is running, its id is returned.
        """
        file_argument = f' "$OLDPWD"/{shlex.quote(file.name)}' if file else ""
        entrypoint = f"cd && PYTHONUNBUFFERED=1 texbias {shlex.join(arguments)}{file_argument}"
        file_digest = hashlib.sha256(file.read_bytes()).hexdigest() if file else ""
        metadata = {"texbias": arguments[0], "file": file_digest}
        for job in self._list_running_sweeps():
            if job.entrypoint == entrypoint and job.metadata["file"] == file_digest:
                return job.submission_id
        with tempfile.TemporaryDirectory() as directory:
            for path in {file, *file.parent.glob("*.py")} if file else ():
                shutil.copy(path, directory)
            copy_source_files(source_files, Path(directory))
            # Ray would kill a stopped job after 3 s, before it has saved its checkpoints.
            variables = {"RAY_JOB_STOP_WAIT_TIME_S": str(2 * CHECKPOINT_TIMEOUT_SECONDS)}
            runtime_env = {"working_dir": directory, "env_vars": variables} if file else {}
            return self._client.submit_job(entrypoint=entrypoint, runtime_env=runtime_env, metadata=metadata)

    def _list_running_sweeps(self) -> list[Any]:
        jobs = self._client.list_jobs()
        return [
            job
            for job in jobs
            if (job.metadata or {}).get("texbias") == "run" and not job.status.is_terminal()
        ]

    def stream_logs(self, job_id: str, print_line: Callable[[str], None]) -> int:
        """Call `print_line` with each line of the job's output, and return its exit status."""

        async def forward_logs() -> None:
            async for text in self._client.tail_job_logs(job_id):
                for line in text.splitlines():
                    if not _RAY_LOG_PATTERN.match(line):
                        print_line(line)

        try:
            asyncio.run(forward_logs())
            return self._wait_for_exit_status(job_id)
        except Exception as error:
            raise InputError(
                f"Disconnected from the cluster ({error}). The job continues: repeat the command to attach."
            ) from None

    def _wait_for_exit_status(self, job_id: str) -> int:
        while not (info := self._client.get_job_info(job_id)).status.is_terminal():
            time.sleep(0.2)
        if info.status == "FAILED" and info.driver_exit_code is None:
            print(info.message, file=sys.stderr)
        return 0 if info.status == "SUCCEEDED" else info.driver_exit_code or 1

    def capture_output(self, arguments: Sequence[str], file: Path | None = None) -> str:
        """Run `texbias ARGUMENTS [FILE]` on the head, and return its output."""
        job_id = self.submit(arguments, file)
        status, lines = self._wait_for_exit_status(job_id), self._client.get_job_logs(job_id).splitlines()
        self._client.delete_job(job_id)
        text = "\n".join(line for line in lines if not _RAY_LOG_PATTERN.match(line))
        if status:
            raise InputError(f"On the cluster: {text.removeprefix('Error: ')}")
        return text

    def stop_sweeps(self) -> int:
        job_ids = [job.submission_id for job in self._list_running_sweeps()]
        for job_id in job_ids:
            self._client.stop_job(job_id)
            self._wait_for_exit_status(job_id)
        return len(job_ids)
