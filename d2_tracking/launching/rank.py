"""The life of one rank, whether `launch` spawned it or another launcher did."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist
from detectron2.utils import comm

from ..compat import distributed
from ..delivery.boundary import contain
from ..guards.monitored import monitored
from ..guards.signals import STOP_SIGNALS
from ..journal.records import TrackerSettings
from ..recording.job import job
from . import notebook, rendezvous
from .cluster import Task, job_port
from .rendezvous import Address

Context = Callable[[], AbstractContextManager[Any]]


@dataclass(frozen=True)
class Plan:
    """What the ranks of one machine have in common."""

    size: int  # On each machine.
    machines: int
    machine_rank: int
    meeting: Address | str  # Or a URL that is left to torch.
    timeout: timedelta
    worker_start_method: str | None
    handed_over: dict[str, TrackerSettings]
    contexts: list[Context]


def run_spawned(
    plan: Plan, local_rank: int, launcher: Connection, output: Sequence[Connection], call: Any
) -> None:
    """Be a spawned rank, whose stop signals start out blocked. With no `call`, the launcher sends it."""
    notebook.redirect(output)
    job.adoption.handed_over.update(plan.handed_over)
    _choose_start_method(plan.worker_start_method)
    try:
        parcel = launcher.recv_bytes()
    except (EOFError, OSError):
        return
    # The launcher shows the traceback of the rank that failed first, and the others' are noise.
    with contain("run", lambda error: sys.exit(1)), ExitStack() as undo:
        monitor = undo.enter_context(monitored(fatal=True, launcher=launcher))
        undo.enter_context(monitor.signals.held(over_users=False))
        monitor.tell_launcher("ready")
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        main_func, args = call or notebook.unpack(parcel)
        store = plan.meeting.connect(plan.timeout) if isinstance(plan.meeting, Address) else None
        rank, size = plan.machine_rank * plan.size + local_rank, plan.machines * plan.size
        _init_group(rank, size, local_rank, plan.timeout, store, None if store else str(plan.meeting))
        monitor.connect()
        distributed.create_local_group([list(range(n, n + plan.size)) for n in range(0, size, plan.size)])
        comm.synchronize()
        undo.enter_context(_as_rank())
        for context in plan.contexts:
            undo.enter_context(context())
        main_func(*args)
    if dist.is_initialized() and dist.get_backend() == "nccl":
        with suppress(RuntimeError):
            dist.destroy_process_group()  # Or torch warns of a leak at exit.


def run_joined(
    task: Task | None, url: str | None, timeout: timedelta, main_func: Callable[..., Any], args: Sequence[Any]
) -> None:
    """Be a rank that another launcher has started. With no `task`, the process group exists already."""
    if task and not distributed.has_group():
        _join_group(task, url, timeout)
    with monitored(fatal=True) as monitor, monitor.signals.held(over_users=False), _as_rank():
        if not distributed.has_local_group():
            names = comm.all_gather(task.machine if task else os.uname().nodename)
            machines = [
                [rank for rank, name in enumerate(names) if name == each] for each in dict.fromkeys(names)
            ]
            distributed.create_local_group(machines)
            comm.synchronize()
        main_func(*args)


def meeting_of(task: Task, url: str | None) -> Address | None:
    """Return where the tasks of another launcher meet. The stock tools default to a loopback URL."""
    given = Address.parse(url)
    if given is None or not given.is_loopback:
        return given
    port = task.port if task.from_srun else None  # torchrun's is the agent's own.
    return Address(task.host or given.host, port or given.port or job_port())


def _join_group(task: Task, url: str | None, timeout: timedelta) -> None:
    store = None
    if not task.from_srun and task.host and task.port:
        url = "env://"
    elif address := meeting_of(task, url):
        store = (
            rendezvous.host(address, timeout, may_move=False)[0]
            if task.rank == 0
            else address.connect(timeout)
        )
    _init_group(task.rank, task.size, task.local_rank, timeout, store, None if store else url)


def _init_group(
    rank: int, size: int, local_rank: int, timeout: timedelta, store: Any, url: str | None
) -> None:
    if gpus := torch.cuda.is_available():
        torch.cuda.set_device(local_rank % torch.cuda.device_count())  # srun may show each task only its own.
    backend = "nccl" if gpus else "gloo"
    dist.init_process_group(backend, url, timeout=timeout, world_size=size, rank=rank, store=store)


def _as_rank() -> AbstractContextManager[None]:
    job.is_main  # noqa: B018 (it remembers the rank, for when the group is gone)
    return distributed.cpu_ddp_allowed()


def _choose_start_method(method: str | None) -> None:
    """Replace the inherited "spawn", under which every loader worker imports torch anew."""
    if method is None and multiprocessing.get_start_method() != "spawn":
        return  # The script has chosen, while this rank imported it.
    multiprocessing.set_start_method(method or "forkserver", force=True)
    multiprocessing.set_forkserver_preload([f"{__package__}.forkserver"])
