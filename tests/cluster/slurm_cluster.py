"""Debian's slurmctld and slurmd on machines of a `NamespaceNetwork`. No Slurm command runs outside them."""

import os
import re
import time

from tests.cluster.namespaces import NamespaceNetwork
from tests.support import REPOSITORY_ROOT, run_command, wait_until

NODE_NAMES = ("node1", "node2")

# No plugin confines a job to its allocation, so texbias must do that. The nodes' resources are fictional.
SLURM_CONFIG = """
ClusterName=test
SlurmctldHost=login
SlurmUser=root
AuthInfo=cred_expire=5
StateSaveLocation=/run/slurm-state
SlurmdSpoolDir=/run/slurm-spool
SlurmctldLogFile={root}/slurmctld.log
SlurmdLogFile={root}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=node[1-2] CPUs=4 RealMemory=16000 Gres=gpu:2
PartitionName=DEFAULT Nodes=ALL PriorityTier=1
PartitionName=batch Default=YES
PartitionName=grace GraceTime=120
PartitionName=cancel PreemptMode=CANCEL
PartitionName=urgent PriorityTier=2
"""


class SlurmCluster:
    def __init__(self, root):
        self.root, self._network = root, NamespaceNetwork(root, ["login", *NODE_NAMES])
        self.machines = self._network.machines

    def start(self):
        (self.root / "slurm.conf").write_text(SLURM_CONFIG.format(root=self.root))
        (self.root / "gres.conf").write_text("Name=gpu File=/dev/zero\nName=gpu File=/dev/full\n")
        (self.root / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # v2 would create a systemd scope
        (key_path := self.root / "munge.key").touch(0o600)
        key_path.write_bytes(os.urandom(128))
        munged = (
            f"munged --force --key-file={key_path} --log-file=/run/munged.log --seed-file=/run/munged.seed"
        )
        for name in self._network.addresses:
            self._network.boot_machine(name).working_directory = self.root
            daemon = "slurmd" if name in NODE_NAMES else "slurmctld"
            self.run("sh", "-ec", f"mkdir /run/munge; {munged}; {daemon}", machine=name)
        wait_until(lambda: self.run("sinfo", "-hp", "batch", "-o", "%D %t").stdout == "2 idle\n", 60)

    def close(self):
        self._network.close()

    def run(self, *arguments, machine="login", **options):
        variables = [f"SLURM_CONF={self.root}/slurm.conf", f"PYTHONPATH={REPOSITORY_ROOT}"]
        return run_command(self.machines[machine].build_command(*variables, *arguments), **options)

    def get_job_field(self, job_id, name):
        return re.search(rf"\b{name}=(\S*)", self.run("scontrol", "show", "job", job_id).stdout)[1]

    def read_log(self, job_id):
        path = self.root / f"slurm-{job_id}.out"
        return path.read_text() if path.exists() else ""

    def wait_for_end(self, job_id):
        """Return the job's final state."""
        wait_until(lambda: time.sleep(1) or job_id not in self.run("squeue", "-ho", "%i").stdout.split())
        return self.get_job_field(job_id, "JobState")
