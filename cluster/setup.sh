#!/usr/bin/env bash
# Sets up one node, head or worker: setup.sh DATA STORAGE
set -euo pipefail

if [[ "$*" == *YOUR-BUCKET* ]]; then
  echo "Replace YOUR-BUCKET in the data and storage at the top of the cluster file, then run ray up again." >&2
  exit 1
fi

# Every node installs the same pinned Ray and torch, with FFCV and the libraries for s3:// and gs://.
PIP_CONSTRAINT=~/texbias/cluster/constraints.txt make -C ~/texbias cloud

{
  echo 'export PATH="$HOME/texbias/.venv/bin:$PATH"'
  echo 'export RAY_USAGE_STATS_ENABLED=0 MLFLOW_DISABLE_TELEMETRY=true'
  # Workers that start days apart may get another patch release of Python, which Ray refuses by default.
  echo 'export RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL=minor'
  echo 'export TEXBIAS_OUT="$HOME/results"'
  printf 'export TEXBIAS_DATA=%q TEXBIAS_STORAGE=%q\n' "$1" "$2"
} > ~/.texbias_env
grep -qs texbias_env ~/.bashrc || echo 'source ~/.texbias_env' >> ~/.bashrc
