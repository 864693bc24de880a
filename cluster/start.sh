#!/usr/bin/env bash
# Restarts Ray on one node, with the given options of `ray start`. Jobs inherit this environment.
set -euo pipefail
source ~/.texbias_env

# Ray's newer autoscaler never starts the workers of the `local` provider.
export RAY_enable_autoscaler_v2=0

ray stop
ulimit -n "$(ulimit -Hn)"
ray start --disable-usage-stats "$@"
