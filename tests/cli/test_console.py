"""The version, and what a command prints as it exits."""

import sys
from importlib import metadata

import texbias
from tests.support import REPOSITORY_ROOT, run_cli_in_process, run_command


def test_version_is_the_installed_version():
    assert texbias.__version__ == metadata.version("texbias")
    assert run_cli_in_process("--version").stdout == f"texbias {texbias.__version__}\n"


def test_a_checkout_that_is_not_installed_imports(tmp_path):
    (tmp_path / "texbias").symlink_to(REPOSITORY_ROOT / "texbias")
    code = "import texbias; print(texbias.__version__)"
    assert run_command([sys.executable, "-S", "-c", code], cwd=tmp_path).stdout == "0+unknown\n"


def test_exit_prints_nothing_about_triton_and_keeps_the_output_of_exit_handlers():
    code = """
import atexit, sys, triton
from texbias.cli.main import main
atexit.register(lambda: print("exit handler", file=sys.stderr))
main()
"""
    assert run_command([sys.executable, "-c", code, "--version"]).stderr == "exit handler\n"
