"""cluster/create_venv.sh, which make runs before every target."""

import shutil
import sys
from pathlib import Path

import pytest

from tests.support import REPOSITORY_ROOT, run_command


@pytest.fixture
def checkout(tmp_path):
    shutil.copytree(REPOSITORY_ROOT / "cluster", tmp_path / "a checkout/cluster")
    for name in ("Makefile", ".python-version"):
        shutil.copy(REPOSITORY_ROOT / name, tmp_path / "a checkout")
    return tmp_path / "a checkout"


def create_venv(checkout, python="", expected_status=0, binary_directory=Path(sys.executable).parent):
    path = f"{binary_directory}:/usr/bin:/bin"
    command = ["make", "--no-print-directory", ".venv/pyvenv.cfg", f"PYTHON={python}"]
    return run_command(command, expected_status, env={"PATH": path, "MAKEFLAGS": ""}, cwd=checkout)


def get_version(python):
    return run_command([python, "-c", "import sys; print(*sys.version_info[:2], sep='.')"]).stdout


def test_a_complete_venv_is_reused_and_outdates_no_target(checkout):
    create_venv(checkout)
    assert get_version(checkout / ".venv/bin/python") == (REPOSITORY_ROOT / ".python-version").read_text()
    modification_time = (checkout / ".venv/pyvenv.cfg").stat().st_mtime_ns
    create_venv(checkout)
    create_venv(checkout, sys.executable)
    assert (checkout / ".venv/pyvenv.cfg").stat().st_mtime_ns == modification_time


def interrupt_install(venv):
    (venv / "incomplete").touch()


def interrupt_creation(venv):
    (venv / "bin/activate").unlink()


def remove_interpreter(venv):
    (venv / "bin/python").unlink()
    (venv / "bin/python").symlink_to("/missing/python")


def use_system_python(venv):
    if get_version("/usr/bin/python3") == get_version(sys.executable):
        pytest.skip("needs a system Python of another version")
    run_command(["/usr/bin/python3", "-m", "venv", "--clear", "--without-pip", venv.resolve()])


@pytest.mark.parametrize(
    "break_venv", [interrupt_install, interrupt_creation, remove_interpreter, use_system_python]
)
def test_an_unusable_venv_is_replaced_behind_its_symbolic_link(checkout, tmp_path, break_venv):
    (tmp_path / "scratch").mkdir()
    (venv := checkout / ".venv").symlink_to(tmp_path / "scratch")
    create_venv(checkout)
    break_venv(venv)
    (venv / "install.done").touch()
    assert "Replacing .venv" in create_venv(checkout).stdout
    assert get_version(venv / "bin/python") == get_version(sys.executable)
    assert venv.is_symlink() and not {"install.done", "incomplete"} & {path.name for path in venv.iterdir()}


def test_a_directory_that_is_not_a_venv_is_kept(checkout):
    (checkout / ".venv").mkdir()
    (checkout / ".venv/notes.txt").touch()
    assert "is not a virtual environment" in create_venv(checkout, expected_status=2).stderr
    assert [path.name for path in (checkout / ".venv").iterdir()] == ["notes.txt"]


def test_an_unusable_python_argument_is_refused_before_anything_is_deleted(checkout):
    create_venv(checkout)
    assert "PYTHON=python2.1 is not Python 3." in create_venv(checkout, "python2.1", expected_status=2).stderr
    assert (checkout / ".venv/bin/python").exists()


@pytest.mark.cluster  # it downloads from PyPI and conda-forge
def test_a_missing_python_is_installed_with_its_headers(checkout, tmp_path):
    version = (REPOSITORY_ROOT / ".python-version").read_text().strip()
    (binary_directory := tmp_path / "bin").mkdir()
    (binary_directory / "python3").symlink_to(Path(sys.executable).resolve())
    (binary_directory / f"python{version}").symlink_to("/bin/false")
    assert "from conda-forge" in create_venv(checkout, binary_directory=binary_directory).stdout
    assert get_version(checkout / ".venv/bin/python").strip() == version
    assert (checkout / f".venv/python/include/python{version}/Python.h").exists()
    assert not create_venv(checkout, binary_directory=binary_directory).stdout
