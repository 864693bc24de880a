# python sweeps/lr_wd.py --data /shared/imagenet.pack --slurm cluster/slurm.yaml
# Each key is a long option of sbatch, except `setup` and `max-requeues`. docs/slurm.md explains them.
partition: gpu
nodes: 2
gpus-per-node: 4
cpus-per-task: 16  # for each node
mem: 96G           # for each node
time: 04:00:00
setup: []          # shell commands that run first, such as [module load gcc]
