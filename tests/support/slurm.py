"""A private SLURM cluster of two nodes, in a network namespace of its own. It needs root.

The nodes have their own host names, and share the kernel and the files. Their GPUs are names for devices
that are none, so jobs run on the CPU.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from .waiting import wait_for

NODES = {"node1": "127.0.0.2", "node2": "127.0.0.3"}
_PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "unshare", "nsenter", "ip")
_PATH = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"], "/usr/sbin", "/sbin"])
_CONFIG = """
ClusterName=test
SlurmctldHost=head(127.0.0.1)
SlurmUser=root
AuthInfo=socket={root}/munge.socket
StateSaveLocation={root}/state
SlurmctldPidFile={root}/head.pid
SlurmctldLogFile={root}/head.log
SlurmdSpoolDir={root}/%n
SlurmdPidFile={root}/%n.pid
SlurmdLogFile={root}/%n.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
GresTypes=gpu
NodeName=node1 NodeAddr=127.0.0.2 Port=6831 CPUs=8 Gres=gpu:2
NodeName=node2 NodeAddr=127.0.0.3 Port=6832 CPUs=8 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES
"""


class Cluster:
    def __init__(self, root):
        self.root, self._daemons = root, []
        self.env = {"PATH": _PATH, "SLURM_CONF": f"{root}/slurm.conf", "GLOO_SOCKET_IFNAME": "lo"}
        (root / "slurm.conf").write_text(_CONFIG.format(root=root))
        (root / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\nCgroupAutomount=no\n")
        (root / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
        names = {"localhost": "127.0.0.1", "head": "127.0.0.1"} | NODES
        (root / "hosts").write_text("".join(f"{address} {name}\n" for name, address in names.items()))
        (root / "munge.key").write_bytes(os.urandom(64))
        (root / "munge.key").chmod(0o600)

    def start(self):
        root = self.root
        # With no address but 127.0.0.1, SLURM resolves no name.
        network = "ip link set lo up && ip address add 127.0.0.2/8 dev lo"
        files = " ".join(f"--{name}-file={root}/munge.{name}" for name in ("key", "pid", "seed"))
        munge = f"munged --foreground --force --socket={root}/munge.socket {files}"
        self._boot("head", f"{network} && exec {munge}", ["unshare", "--net"])
        wait_for((root / "munge.socket").exists, "munge")
        head = self._daemons[0].pid
        self._network = os.readlink(f"/proc/{head}/ns/net")
        self.login = [shutil.which("nsenter", path=_PATH), f"--target={head}", "--net", "--uts", "--mount"]
        join = ["nsenter", f"--target={head}", "--net"]
        self._boot("head", "exec slurmctld -D", join)
        wait_for(lambda: "Running as primary" in self.logs(), "slurmctld")
        for node in NODES:
            self._boot(node, f"exec slurmd -D -N {node}", join)
        wait_for(lambda: self.run("sinfo", "-h", "-t", "idle", "-o", "%D") == "2", "both nodes")

    def stop(self):
        """Ends the daemons, and whatever else is in the cluster's namespace."""
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        for daemon in self._daemons:
            daemon.kill()
            daemon.wait()

    def processes(self, job=None):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError, AttributeError):
                is_inside = os.readlink(f"/proc/{process.pid}/ns/net") == self._network
                if is_inside and job in (None, process.environ().get("SLURM_JOB_ID")):
                    found.append(process)
        return found

    def run(self, *command, cwd="/", env=None):
        """Runs a command on the login node, and returns its output."""
        done = subprocess.run(
            [*self.login, f"--wd={cwd}", *map(str, command)],
            env=os.environ | self.env | (env or {}),
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, f"{command}: {done.stdout}{done.stderr}\n{self.logs()[-3000:]}"
        return done.stdout.strip()

    def submit(self, directory, script, *options, env=None):
        """`script` is the text of a batch script."""
        file = Path(directory, "job.sh")
        file.write_text(script if script.startswith("#!") else f"#!/bin/bash\n{script}\n")
        number = self.run("sbatch", "--parsable", *options, file, cwd=directory, env=env)
        return BatchJob(self, number, Path(directory))

    def logs(self):
        return "".join(path.read_text() for path in sorted(self.root.glob("*.log")))

    def _boot(self, name, command, network):
        setup = f"echo {name} > /proc/sys/kernel/hostname && mount --bind {self.root}/hosts /etc/hosts"
        with (self.root / "daemons.log").open("a") as log:
            arguments = [*network, "unshare", "--uts", "--mount", "sh", "-c", f"{setup} && {command}"]
            self._daemons.append(
                subprocess.Popen(arguments, env=self.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            )


class BatchJob:
    """One job, or all of an array."""

    def __init__(self, cluster, number, directory):
        self.cluster, self.number, self._directory = cluster, number, directory

    @property
    def output(self):
        files = [*self._directory.rglob("*.out"), *self._directory.rglob("*.err")]
        return "".join(path.read_text(errors="replace") for path in sorted(files))

    @property
    def states(self):
        return set(self.cluster.run("squeue", "-h", "-t", "all", "-j", self.number, "-o", "%T").split())

    @property
    def has_ended(self):
        return self.states.isdisjoint({"PENDING", "CONFIGURING", "RUNNING", "COMPLETING"})

    def wait(self, state="COMPLETED"):
        wait_for(lambda: self.has_ended, "the job to end", 240, pause=0.5)
        assert self.states == {state}, f"{self.states}\n{self.output[-8000:]}"
        return self

    def wait_for_output(self, text, count=1):
        wait_for(lambda: self.output.count(text) >= count or self.has_ended, repr(text), 240, pause=0.5)
        assert self.output.count(text) >= count, self.output[-8000:]

    def start_again(self):
        """Waits for the requeue, and spares the job the two minutes that SLURM then holds it."""
        wait_for(lambda: self.states == {"PENDING"} or self.has_ended, "the requeue", 240, pause=0.5)
        assert self.states == {"PENDING"}, f"{self.states}\n{self.output[-8000:]}"
        self.cluster.run("scontrol", "update", f"job={self.number}", "StartTime=now")


@pytest.fixture
def slurm():
    if os.geteuid() or not all(shutil.which(name, path=_PATH) for name in _PROGRAMS):
        pytest.skip("needs root, and SLURM with munge")
    with tempfile.TemporaryDirectory(prefix="slurm-") as root:  # A socket's path must be short.
        cluster = Cluster(Path(root))
        try:
            cluster.start()
            yield cluster
        finally:
            cluster.stop()
