"""The installed package: its files, its network connections and its use of the home directory."""

import os
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
import urllib.request
from contextlib import suppress

import pytest

from tests.support import REPOSITORY_ROOT, run_command, wait_until
from texbias.tracking.store import TrackingStore
from texbias.tracking.table import read_runs

IN_NETWORK_NAMESPACE = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
PIP = [sys.executable, "-m", "pip"]
OFFLINE_OPTIONS = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]


def copy_source(destination):
    ignore = shutil.ignore_patterns(".*", "results", "build", "*.egg-info", "__pycache__")
    return shutil.copytree(REPOSITORY_ROOT, destination, ignore=ignore)


def install_into_venv(venv, requirement):
    """Return an interpreter that can import `requirement` and this one's libraries, but not the checkout."""
    run_command([sys.executable, "-m", "venv", "--without-pip", venv])
    site_packages, python = next(venv.glob("lib/*/site-packages")), venv / "bin/python"
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    run_command([*PIP, "--python", python, "install", *OFFLINE_OPTIONS, "--ignore-installed", requirement])
    return python


def read_package(directory):
    files = (path for path in directory.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(directory): path.read_bytes() for path in files}


def assert_has_every_file(python):
    site = next(python.parents[1].glob("lib/*/site-packages"))
    for package, source in (("texbias", "texbias"), ("texbias_sweeps", "sweeps")):
        assert read_package(site / package) == read_package(REPOSITORY_ROOT / source)


@pytest.fixture(scope="module")
def installed_python(tmp_path_factory):
    """The interpreter of a virtual environment in which the wheel is installed."""
    root = tmp_path_factory.mktemp("wheel")
    run_command([*PIP, "wheel", *OFFLINE_OPTIONS, "-w", root, copy_source(root / "source")])
    return install_into_venv(root / "venv", next(root.glob("*.whl")))


def test_a_wheel_has_every_file(installed_python):
    assert_has_every_file(installed_python)


def test_a_git_url_installs_every_file_and_the_command(tmp_path):
    source = copy_source(tmp_path / "source")
    shutil.copy(REPOSITORY_ROOT / ".gitignore", source)
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Add the source"]):
        run_command([*git, *arguments])
    python = install_into_venv(tmp_path / "venv", f"git+{source.as_uri()}")
    assert_has_every_file(python)
    process = run_command([python.with_name("texbias"), "run", "lr_w"], expected_status=2, cwd=tmp_path)
    assert "Did you mean lr_wd" in process.stderr


def test_installed_demo_uses_only_loopback_and_does_not_write_to_home(installed_python, tmp_path):
    if (
        not shutil.which("strace")
        or subprocess.run([*IN_NETWORK_NAMESPACE, "true"], capture_output=True).returncode
    ):
        pytest.skip("needs strace, and permission to create a network namespace")
    (home := tmp_path / "home").mkdir()
    # No inherited variable may disable telemetry. MLflow also disables it for those of pytest and CI.
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "MPLCONFIGDIR": str(tmp_path / "matplotlib")}
    trace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,bind,sendto", "-o", "calls"]
    fields = {"lr": 0.04, "lr_wd": 1e-4, "seed": 0, "evaluations": 1}  # one of the demo's runs
    demo = [
        "-m",
        "texbias",
        "run",
        "lr_wd",
        "--max-gpus=0",
        *(f"--set={name}={value}" for name, value in fields.items()),
    ]
    clean_env = ["env", "-i", *(f"{name}={value}" for name, value in env.items())]
    process = run_command([*IN_NETWORK_NAMESPACE, *clean_env, *trace, installed_python, *demo], cwd=tmp_path)

    assert "DEMO" in process.stdout
    (run,) = read_runs("lr_wd-demo", tmp_path / "results").itertuples()
    assert run.val_accuracy > 0.9 and 0.2 < run.shape_bias < 0.8
    calls = (tmp_path / "calls").read_text().splitlines()
    inet_calls = [call for call in calls if re.search(r"sa_family=AF_INET", call)]
    external_calls = [call for call in inet_calls if not re.search(r'"(::ffff:)?127\.0\.0\.1"|"::1"', call)]
    assert inet_calls and not external_calls
    assert not list(home.iterdir())


@pytest.mark.cluster
def test_ui_serves_the_runs(tmp_path):
    TrackingStore(tmp_path, create=True).ensure_experiment("my-sweep", "s", False, "[]")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]

    def fetch_experiments():
        with suppress(OSError):
            url = f"http://127.0.0.1:{port}/api/2.0/mlflow/experiments/search?max_results=9"
            return urllib.request.urlopen(url, timeout=5).read().decode()

    command = [sys.executable, "-m", "texbias", "ui", "--out", tmp_path, "--port", str(port)]
    with subprocess.Popen(command) as server:
        try:
            assert "my-sweep" in wait_until(fetch_experiments)
        finally:
            server.terminate()
    wait_until(lambda: not fetch_experiments(), 30)
