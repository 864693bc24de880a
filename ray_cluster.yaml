# A small head and spot GPU workers on AWS. From the checkout: ray up ray_cluster.yaml
# docs/cluster.md explains it. This file has not been run on AWS.
#
# Once for each AWS account, after the first `ray up`, let the head give workers their role and find their image:
#   aws iam put-role-policy --role-name ray-autoscaler-v1 --policy-name texbias \
#     --policy-document file://cluster/aws_head_policy.json
# Once for each region, raise the EC2 quota "All G and VT Spot Instance Requests" to 4 vCPUs per worker: 32 for 8.

# ---- Edit these ----------------------------------------------------------------------------------------
setup_commands:
  # The data (best a pack), and where weights and checkpoints go.
  - bash ~/texbias/cluster/setup.sh 's3://YOUR-BUCKET/imagenet.pack' 's3://YOUR-BUCKET/texbias'
provider:
  region: us-west-2
  type: aws
  cache_stopped_nodes: false  # a worker that is not needed is ended, and its disk with it
max_workers: &most 8
# --------------------------------------------------------------------------------------------------------

cluster_name: texbias
idle_timeout_minutes: 5
auth:
  ssh_user: ubuntu

# With no security group named, Ray makes one that admits ssh, and traffic between the nodes.
head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config:
      InstanceType: m6i.xlarge
      # Ubuntu 26.04 has Python 3.14, and an NVIDIA driver that is recent enough for torch.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-26.04/latest/ami-id
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3}
  gpu:
    min_workers: 0
    max_workers: *most
    resources: {CPU: 4, GPU: 1}
    node_config:
      InstanceType: g6e.xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: ray-autoscaler-v1}  # the head's, which Ray makes; it can use S3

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
worker_setup_commands:
  # Packs go on the instance's local NVMe disk, which the image mounts here, and not on the slower EBS volume.
  - sudo install -d -o "$USER" /opt/dlami/nvme/texbias
  - echo 'export TEXBIAS_NODE_CACHE=/opt/dlami/nvme/texbias' >> ~/.texbias_env
head_start_ray_commands:
  - bash ~/texbias/cluster/start.sh --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=$HOME/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - bash ~/texbias/cluster/start.sh --address=$RAY_HEAD_IP:6379
