#!/usr/bin/env bash
# Creates .venv with the Python of .python-version, unless a complete one exists: create_venv.sh [INTERPRETER]
set -euo pipefail

version=$(<.python-version)
requested=${1:-}

fail() {
  echo "$*" >&2
  exit 1
}

# Prints the base executable of an interpreter, or fails if texbias cannot be installed with it.
# FFCV and Triton compile against the headers. Ray has no free-threaded build.
check_interpreter() {
  "$1" -I -c '
import ensurepip, os, sys, sysconfig
if sysconfig.get_python_version() + sys.abiflags != sys.argv[1]: sys.exit(1)
if not os.path.exists(sysconfig.get_path("include") + "/Python.h"): sys.exit(1)
print(os.path.realpath(sys._base_executable))' "$version" 2>/dev/null
}

install_python() {
  echo "Installing Python $version from conda-forge into .venv/python"
  local venv=$PWD/.venv
  # Outside the checkout, because pyenv's python3 follows .python-version to a release that is missing.
  (cd / && python3 -c 'import ensurepip' 2>/dev/null) || bash cluster/install_apt_packages.sh python3 python3-venv
  (cd / && python3 -m venv "$venv/bootstrap")
  .venv/bootstrap/bin/python -m pip install --quiet --disable-pip-version-check 'py-rattler>=0.30.2,<0.31'
  .venv/bootstrap/bin/python cluster/install_python.py "$version" "$venv/python"
  rm -r .venv/bootstrap
}

if [[ -n $requested ]]; then
  interpreter=$(check_interpreter "$requested") ||
    fail "PYTHON=$requested is not Python $version with its headers and ensurepip. Without PYTHON, make installs one."
fi

# `python -m venv` writes the activation scripts last.
if [[ -f .venv/bin/activate && ! -e .venv/incomplete ]] && current=$(check_interpreter .venv/bin/python); then
  [[ $current != "${interpreter:-$current}" ]] || exit 0
fi

if [[ -f .venv/pyvenv.cfg || -f .venv/incomplete ]]; then
  echo "Replacing .venv, which is incomplete or has another Python"
elif [[ -e .venv && -n $(ls -A .venv) ]]; then
  fail "$PWD/.venv is not a virtual environment: it has no pyvenv.cfg. Move it, then run make again."
fi

# The marker remains after an interrupted deletion, and .venv itself may be a symbolic link to a larger disk.
mkdir -p .venv
touch .venv/incomplete
find .venv/ -mindepth 1 ! -path .venv/incomplete -delete

if ! [[ -x ${interpreter:-} ]] && ! interpreter=$(check_interpreter "python$version"); then
  install_python
  interpreter=.venv/python/bin/python$version
fi
"$interpreter" -m venv --without-pip "$(realpath .venv)"
rm .venv/incomplete
