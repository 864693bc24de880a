# A lab's own machines, which need Debian or Ubuntu, ssh, rsync and sudo without a password.
# From the checkout: ray up docs/lab_cluster.yaml

# ---- Edit these ----------------------------------------------------------------------------------------
setup_commands:
  # The data, and where weights and checkpoints go. Every machine must see both at these paths.
  - bash ~/texbias/cluster/setup.sh '/shared/imagenet.pack' '/shared/texbias'
provider:
  head_ip: HEAD-ADDRESS
  worker_ips: [WORKER-ADDRESS-1, WORKER-ADDRESS-2]
  type: local
auth:
  ssh_user: YOUR-USER
  ssh_private_key: ~/.ssh/texbias_cluster  # it is copied to the head, so make one for this alone
# --------------------------------------------------------------------------------------------------------

cluster_name: texbias-lab

# Only the product's own files: no .venv, results or history.
file_mounts:
  ~/texbias/.python-version: .python-version
  ~/texbias/Makefile: Makefile
  ~/texbias/README.md: README.md
  ~/texbias/pyproject.toml: pyproject.toml
  ~/texbias/analysis: analysis
  ~/texbias/cluster: cluster
  ~/texbias/sweeps: sweeps
  ~/texbias/texbias: texbias
rsync_exclude: ["**/__pycache__"]

head_setup_commands:
  - source ~/.texbias_env && texbias fetch cue-conflict
worker_setup_commands: []
head_start_ray_commands:
  - bash ~/texbias/cluster/start.sh --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=$HOME/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - bash ~/texbias/cluster/start.sh --address=$RAY_HEAD_IP:6379
