"""The life of one rank, whether `launch` spawned it or another launcher did."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist
from detectron2.utils import comm

from ..capture.cluster import ClusterTask
from ..core.job import job
from ..core.monitoring import monitored
from ..core.options import Options
from ..delivery.faults import log_errors
from ..features.hangs.watchdog import watching
from ..journal.records import TrackerSettings
from ..ranks.exchange import Seat
from ..ranks.monitor import Monitor
from ..ranks.outcome import Outcome
from ..ranks.signals import stop_signals
from ..upstream import distributed
from . import notebook
from .rendezvous import Address, Meeting

Context = Callable[[], AbstractContextManager[Any]]


@dataclass(frozen=True)
class Plan:
    """What the ranks of one machine have in common."""

    size: int  # On each machine.
    machines: int
    machine_rank: int
    meeting: Address | str  # Or a URL that is left to torch.
    hosts: list[str]
    timeout: timedelta
    worker_start_method: str | None
    handed_over: dict[str, TrackerSettings]
    contexts: list[Context]
    variables: dict[str, str]  # For the ranks' environment.


def run_spawned(
    plan: Plan, local_rank: int, launcher: Connection, output: Sequence[Connection], call: Any
) -> None:
    """Be a spawned rank, whose stop signals start out blocked. With no `call`, the launcher sends it."""
    notebook.redirect(output)
    os.environ.update(plan.variables)
    job.adoption.handed_over.update(plan.handed_over)
    _choose_start_method(plan.worker_start_method)
    try:
        parcel = launcher.recv_bytes()
    except (EOFError, OSError):
        return
    rank, size = plan.machine_rank * plan.size + local_rank, plan.machines * plan.size
    job.ranks.take(rank, plan.hosts)
    # The launcher shows the traceback of the rank that failed first, and the others' are noise.
    with log_errors("run", _exit_after), ExitStack() as undo:
        monitor = undo.enter_context(monitored(fatal=True, launcher=launcher))
        undo.enter_context(monitor.signals.held(over_users=False))
        monitor.tell_launcher("ready")
        signal.pthread_sigmask(signal.SIG_UNBLOCK, stop_signals())
        main_func, args = call or notebook.unpack(parcel)
        store = plan.meeting.connect(plan.timeout) if isinstance(plan.meeting, Address) else None
        monitor.connect(Seat(store, rank, size, is_at_own_launcher=plan.machine_rank == 0) if store else None)
        undo.enter_context(distributed.cpu_ddp_allowed())
        for context in plan.contexts:
            undo.enter_context(context())
        with watched_start(monitor):
            _init_group(rank, size, local_rank, plan.timeout, store, None if store else str(plan.meeting))
            monitor.connect()
            distributed.create_local_group([list(range(n, n + plan.size)) for n in range(0, size, plan.size)])
            comm.synchronize()
        main_func(*args)
    # As in detectron2, the group is not destroyed: under NCCL that blocks for ever if one rank skips it.


def _exit_after(error: Exception) -> None:
    """Exit with no traceback. What all ranks have agreed on is no failure, and rank 0 tells the launcher."""
    sys.exit(0 if (outcome := Outcome.by_error(error)) and outcome.is_agreed else 1)


def run_joined(
    task: ClusterTask | None, meeting: Meeting | str | None, timeout: timedelta, main: Callable[[], Any]
) -> None:
    """Be a rank that another launcher has started. With no `meeting` or URL, the group exists already."""
    with monitored(fatal=True) as monitor, monitor.signals.held(over_users=False):
        with watched_start(monitor):
            if task and isinstance(meeting, Meeting):
                monitor.connect(Seat(meeting.store, task.rank, task.size))
                # The store may hold an earlier attempt's keys.
                store = dist.PrefixStore(meeting.session, meeting.store)
                _init_group(task.rank, task.size, task.local_rank, timeout, store, None)
            elif task and isinstance(meeting, str):
                _init_group(task.rank, task.size, task.local_rank, timeout, None, meeting)
            monitor.connect()
            if not distributed.has_local_group():
                _create_local_groups(task.machine if task else os.uname().nodename)
        job.ranks.take(comm.get_rank(), job.ranks.hosts)  # For when the group is gone.
        with distributed.cpu_ddp_allowed():
            main()


def watched_start(monitor: Monitor) -> AbstractContextManager[object]:
    """Watch the ranks' meeting, which comes before any hook. Inside `track`, that block's options hold."""
    if job.clients.block:
        return nullcontext()
    return watching(monitor, Options.resolve({}), job)


def _create_local_groups(machine: str) -> None:
    names = comm.all_gather(machine)
    machines = [[rank for rank, name in enumerate(names) if name == each] for each in dict.fromkeys(names)]
    distributed.create_local_group(machines)
    comm.synchronize()


def _init_group(
    rank: int, size: int, local_rank: int, timeout: timedelta, store: Any, url: str | None
) -> None:
    if gpus := torch.cuda.is_available():
        torch.cuda.set_device(local_rank % torch.cuda.device_count())  # srun may show each task only its own.
    backend = "nccl" if gpus else "gloo"
    distributed.switch_recorder_on()
    dist.init_process_group(backend, url, timeout=timeout, world_size=size, rank=rank, store=store)


def _choose_start_method(method: str | None) -> None:
    """Replace the inherited "spawn", under which every loader worker imports torch anew."""
    if method is None and multiprocessing.get_start_method() != "spawn":
        return  # The script has chosen, while this rank imported it.
    multiprocessing.set_start_method(method or "forkserver", force=True)
    multiprocessing.set_forkserver_preload([f"{__package__}.forkserver"])
