"""A real Slurm and real ssh servers on test hosts, with all their state in a temporary folder.

They run until their network closes, which kills all that is on its hosts.
"""

import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from harness import ROOT, wait_for

UNPACKED = ROOT / "build/servers"


def find(program):
    folders = [UNPACKED / "usr/sbin", UNPACKED / "usr/bin", *os.get_exec_path(), "/usr/sbin"]
    # Debian adds a suffix to the names of Slurm's servers, and links to them on installing.
    places = [Path(folder, program + suffix) for folder in folders for suffix in ("", "-wlm")]
    path = next(filter(None, map(shutil.which, places)), None)
    if path is None:
        pytest.skip(f"{program} is missing; run scripts/install-packages for test and engines")
    return str(path)


class Servers:
    def __init__(self, folder):
        self.folder = Path(folder)
        self._started = []

    def start(self, host, *command, **options):
        with (self.folder / "log").open("a") as log:
            self._started.append(
                subprocess.Popen(
                    [*host.prefix, *map(str, command)],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    **options,
                )
            )

    def wait_for(self, condition, what):
        def done():
            ended = [server.args for server in self._started if server.poll() is not None]
            assert not ended, f"{ended} ended:\n{(self.folder / 'log').read_text()}"
            return condition()

        wait_for(done, what)

    def wait_for_port(self, host, port):
        def listens():
            with host.inside(), socket.socket() as probe:
                return probe.connect_ex((host.address, port)) == 0

        self.wait_for(listens, f"port {port}")

    def stop(self):
        for server in self._started:
            server.kill()
            server.wait()


class Slurm(Servers):
    """A node on each host, and the controller on the first. Clients need `environment`."""

    def __init__(self, hosts, folder):
        super().__init__(folder)
        programs = {name: find(name) for name in ("munged", "slurmctld", "slurmd", "slurmstepd")}
        key = self.folder / "munge.key"
        key.touch(0o600)
        key.write_bytes(os.urandom(64))
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        self.start(hosts[0], programs["munged"], "-F", "-f", f"--socket={folder}/munge", *files)
        self.wait_for((self.folder / "munge").exists, "munged")

        nodes = [f"NodeName=n{k} NodeAddr={one.address} CPUs=8" for k, one in enumerate(hosts)]
        settings = [
            "ClusterName=test",
            f"SlurmctldHost={socket.gethostname().split('.')[0]}({hosts[0].address})",
            f"AuthInfo=socket={folder}/munge",
            f"StateSaveLocation={folder}/state",
            f"SlurmctldPidFile={folder}/controller.pid",
            f"SlurmdPidFile={folder}/%n.pid",
            f"SlurmdSpoolDir={folder}/%n",
            f"TmpFS={folder}",
            "SlurmUser=root",
            "ProctrackType=proctrack/linuxproc",
            "SelectType=select/cons_tres",
            "SelectTypeParameters=CR_CPU",
            "SchedulerParameters=batch_sched_delay=0",
            "SlurmdParameters=config_overrides",
            "MpiDefault=none",
            *nodes,
            "PartitionName=all Nodes=ALL Default=YES OverSubscribe=FORCE:8",
        ]
        (self.folder / "slurm.conf").write_text("\n".join(settings) + "\n")
        (self.folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        self.environment = {"SLURM_CONF": f"{folder}/slurm.conf"}
        environment = {**os.environ, **self.environment}
        self.start(hosts[0], programs["slurmctld"], "-D", env=environment)
        self.wait_for_port(hosts[0], 6817)
        for k, host in enumerate(hosts):
            command = [programs["slurmd"], "-D", "-N", f"n{k}", "-d", programs["slurmstepd"]]
            self.start(host, *command, env=environment)

        def idle():
            command = [*hosts[0].prefix, find("sinfo"), "-h", "-N", "-o", "%t"]
            states = subprocess.run(command, env=environment, capture_output=True, text=True)
            return states.stdout.split() == ["idle"] * len(hosts)

        self.wait_for(idle, "Slurm's nodes")


class Ssh(Servers):
    """An sshd on each host, which `config` names a, b and so on. It takes only `key`."""

    PORT = 2222

    def __init__(self, hosts, folder):
        super().__init__(folder)
        sshd = find("sshd")
        self.key, self.config = self.folder / "key", self.folder / "config"
        for key in (self.key, self.folder / "host"):
            subprocess.run([find("ssh-keygen"), "-qN", "", "-t", "ed25519", "-f", key], check=True)
        (self.folder / "known").write_text("* " + (self.folder / "host.pub").read_text())
        names = "".join(
            f"Host {n}\nHostName {h.address}\n" for n, h in zip("abcd", hosts, strict=False)
        )
        self.config.write_text(
            f"{names}Host *\nPort {self.PORT}\nIdentityFile {self.key}\nIdentityAgent none\n"
            f"UserKnownHostsFile {folder}/known\n"
        )

        settings = [
            f"Port {self.PORT}",
            f"HostKey {folder}/host",
            f"AuthorizedKeysFile {self.key}.pub",
            "StrictModes no",
            "PidFile none",
            # No password is right, but the server asks for one.
            "PermitRootLogin yes",
            "PasswordAuthentication yes",
        ]
        # From OpenSSH 9.8 the server is several programs.
        for part in ("Session", "Auth"):
            path = Path(sshd).parents[1] / f"lib/openssh/sshd-{part.lower()}"
            settings += [f"Sshd{part}Path {path}"] if path.exists() else []
        (self.folder / "sshd_config").write_text("\n".join(settings) + "\n")
        # sshd needs a user and a folder that only installing it would make.
        users = f"root:*:0:0::{folder}:/bin/sh\nsshd:*:65534:65534::/run/sshd:/bin/false\n"
        (self.folder / "passwd").write_text(users)
        script = (
            'mount -t tmpfs none /run && mkdir -m 755 /run/sshd && mount --bind "$1/passwd" '
            '/etc/passwd && exec "$2" -D -e -f "$1/sshd_config"'
        )
        for host in hosts:
            self.start(host, "unshare", "--mount", "sh", "-c", script, "sh", folder, sshd)
        for host in hosts:
            self.wait_for_port(host, self.PORT)
