"""Where a job runs: its hosts, ranks, GPUs, versions and scheduler."""

import platform
import socket
from collections import Counter
from collections.abc import Sequence

import detectron2
import torch
from detectron2.utils import comm

from ..compat import distributed
from ..ranks import cluster
from . import gpus

_MOST_HOSTS = 16


def describe(hosts: Sequence[str]) -> dict[str, str]:
    """Return the facts that apply. `hosts` is empty if another launcher has brought the ranks together."""
    ranks = int(comm.get_world_size())
    names = Counter(torch.cuda.get_device_properties(device).name for device in gpus.in_use())
    models = ", ".join(f"{count} x {name}" for name, count in names.items())
    machines = len(hosts) or (ranks // comm.get_local_size() if distributed.has_local_group() else 1)
    facts = {
        "hosts": _listed(hosts) if hosts else _guessed_hosts(ranks, machines),
        "ranks": str(ranks),
        "gpus": f"{models} on the first machine" if models and machines > 1 else models or "none",
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda or "none",
        "detectron2": str(detectron2.__version__),
    }
    return facts | cluster.attempt()


def _listed(hosts: Sequence[str]) -> str:
    more = len(hosts) - _MOST_HOSTS
    return ", ".join(hosts[:_MOST_HOSTS]) + (f" and {more} more" if more > 0 else "")


def _guessed_hosts(ranks: int, machines: int) -> str:
    task = cluster.current_task() if ranks > 1 else None
    if task and task.from_srun and task.nodes:
        return task.nodes
    return socket.gethostname() + (f" and {machines - 1} more" if machines > 1 else "")
