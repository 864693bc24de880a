"""Machines for a test: each has its own network, process, mount and host-name namespaces, and runs sshd.

They are connected by a bridge in another namespace, so they can reach only each other.
"""

import os
import shutil
import signal
import subprocess
from pathlib import Path

from tests.support import REPOSITORY_ROOT, run_command, wait_until

BOOT_SCRIPT = """
set -e
ip link set lo up
hostname {name}
# The checkout, the test's directory and Python keep their paths, even under /tmp or /root.
mount -t tmpfs tmpfs /mnt
i=0; for path in {preserved}; do mkdir /mnt/$i; mount --rbind $path /mnt/$i; i=$((i+1)); done
for private in /tmp /run /dev/shm; do mount -t tmpfs tmpfs $private; done
i=0; for path in {preserved}; do mkdir -p $path; mount --rbind /mnt/$i $path; i=$((i+1)); done
mount --bind {directory}/passwd /etc/passwd
mount --bind {directory}/hosts /etc/hosts
mkdir /run/sshd
/usr/sbin/sshd -f {directory}/sshd_config
touch {directory}/up
while true; do sleep 3600 & wait $!; done
"""


class NamespaceNetwork:
    def __init__(self, root, names):
        self.root, self.machines = root, {}
        self.addresses = {name: f"192.0.2.{number}" for number, name in enumerate(names, start=1)}
        self.ssh_key_path = root / "key"
        run_command(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.ssh_key_path])
        self._switch = subprocess.Popen(["unshare", "--net", "sleep", "3600"])
        wait_until(lambda: Path(f"/proc/{self._switch.pid}/comm").read_text() == "sleep\n")
        self._configure_switch("link add switch up type bridge")

    def _configure_switch(self, command):
        run_command(["nsenter", "-t", self._switch.pid, "--net", "ip", *command.split()])

    def boot_machine(self, name):
        machine = self.machines[name] = Machine(self, name)
        self._configure_switch(
            f"link add {name} up master switch type veth peer name eth0 netns {machine.pid}"
        )
        for command in (
            f"addr add {machine.address}/24 dev eth0",
            "link set eth0 up",
            "route add default dev eth0",
        ):
            run_command(machine.build_command("ip", *command.split()))
        return machine

    def close(self):
        for machine in self.machines.values():
            machine.kill()
        self._switch.kill()
        self._switch.wait()


class Machine:
    def __init__(self, network, name):
        directory, self.address = network.root / name, network.addresses[name]
        (home := directory / "home").mkdir(parents=True)
        self.home_directory, self.working_directory = home, REPOSITORY_ROOT
        users = [
            line for line in Path("/etc/passwd").read_text().splitlines() if not line.startswith("root:")
        ]
        (directory / "passwd").write_text("\n".join([f"root:*:0:0::{home}:/bin/bash", *users, ""]))
        (directory / "hosts").write_text(
            "127.0.0.1 localhost\n" + "".join(f"{a} {n}\n" for n, a in network.addresses.items())
        )
        settings = [
            f"HostKey {network.ssh_key_path}",
            f"AuthorizedKeysFile {network.ssh_key_path}.pub",
            "StrictModes no",
            "PidFile none",
        ]
        (directory / "sshd_config").write_text("\n".join([*settings, "PasswordAuthentication no", ""]))
        (home / ".bash_profile").write_text("source ~/.bashrc\n")
        (home / ".bashrc").touch()
        script = BOOT_SCRIPT.format(
            name=name, directory=directory, preserved=f"{REPOSITORY_ROOT} {network.root}"
        )
        unshare = ["unshare", "--net", "--pid", "--uts", "--mount", "--fork", "--kill-child", "--mount-proc"]
        self._unshare = subprocess.Popen([*unshare, "bash", "-c", script])
        wait_until((directory / "up").exists, 20)
        self.pid = int(Path(f"/proc/{self._unshare.pid}/task/{self._unshare.pid}/children").read_text())

    def build_command(self, *arguments):
        """Return a command that runs `arguments` on this machine, in `working_directory`."""
        path = f"{REPOSITORY_ROOT}/.venv/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        nsenter = [shutil.which("nsenter"), "-t", self.pid, "--net", "--pid", "--uts", "--mount"]
        settings = [
            f"HOME={self.home_directory}",
            f"PATH={path}",
            "RAY_USAGE_STATS_ENABLED=0",
            "PYTHONUNBUFFERED=1",
        ]
        return list(map(str, [*nsenter, "env", "-i", "-C", self.working_directory, *settings, *arguments]))

    def kill(self):
        """Simulate a power failure: a PID namespace ends with its first process."""
        if self._unshare.poll() is None:
            os.kill(self.pid, signal.SIGKILL)
            self._unshare.wait()
