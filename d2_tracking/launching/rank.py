"""The rank's side of `launch`: joining the process group and calling the script's main function."""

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
    """The settings that a launcher gives to each rank that it spawns."""

    size: int  # The number of ranks on each machine.
    machines: int
    machine_rank: int
    address: Address | str  # That of the store, or a URL that is left to torch.
    hosts: list[str]
    timeout: timedelta
    worker_start_method: str | None
    handed_over: dict[str, TrackerSettings]  # Active runs and settings of the SDKs in the launcher.
    contexts: list[Context]  # Blocks that each rank enters around the main function, such as `track`'s.
    variables: dict[str, str]  # For the ranks' environment.

    def rank_of(self, local_rank: int) -> int:
        """Return the global rank of one of this machine's ranks."""
        return self.machine_rank * self.size + local_rank


def run_spawned(
    plan: Plan, local_rank: int, launcher: Connection, output: Sequence[Connection], call: Any
) -> None:
    """Run a rank that our launcher has spawned. The process starts with its stop signals blocked.

    Args:
        launcher: the pipe to the launcher.
        output: pipes for stdout and stderr under a notebook. Otherwise empty.
        call: the main function and its arguments. If None, they come pickled through `launcher`.
    """
    notebook.redirect(output)
    os.environ.update(plan.variables)
    job.adoption.handed_over.update(plan.handed_over)
    _choose_start_method(plan.worker_start_method)
    try:
        pickled_call = launcher.recv_bytes()
    except (EOFError, OSError):
        return
    rank = plan.rank_of(local_rank)
    size = plan.machines * plan.size
    job.ranks.take(rank, plan.hosts)
    # The launcher shows the traceback of the rank that failed first, so a rank exits without one.
    with log_errors("run", _exit_quietly), ExitStack() as undo:
        monitor = undo.enter_context(monitored(fatal=True, launcher=launcher))
        undo.enter_context(monitor.signals.installed(over_users=False))
        monitor.tell_launcher("ready")
        signal.pthread_sigmask(signal.SIG_UNBLOCK, stop_signals())
        main_func, args = call or notebook.unpack(pickled_call)
        store = url = seat = None
        if isinstance(plan.address, Address):
            store = plan.address.connect(plan.timeout)
            seat = Seat(store, rank, size, is_at_own_launcher=plan.machine_rank == 0)
        else:
            url = plan.address
        monitor.connect(seat)
        undo.enter_context(distributed.cpu_ddp_allowed())
        for context in plan.contexts:
            undo.enter_context(context())
        with watched_start(monitor):
            _init_group(rank, size, local_rank, plan.timeout, store, url)
            monitor.connect()
            machines = [list(range(first, first + plan.size)) for first in range(0, size, plan.size)]
            distributed.create_local_group(machines)
            comm.synchronize()
        main_func(*args)
    # As in detectron2, the group is not destroyed: under NCCL that blocks for ever if one rank skips it.


def _exit_quietly(error: Exception) -> None:
    """Exit without a traceback: with code 1, or with 0 for an end that all ranks have agreed on."""
    outcome = Outcome.by_error(error)
    if outcome and outcome.is_agreed:
        sys.exit(0)  # Rank 0 tells the launcher of that end.
    sys.exit(1)


def run_joined(
    task: ClusterTask | None, meeting: Meeting | str | None, timeout: timedelta, main: Callable[[], Any]
) -> None:
    """Run `main` in a rank that another launcher has started, after making any missing process groups.

    `meeting` is the result of the roll call, or a URL that is left to torch. It is None if the default group
    exists already.
    """
    with monitored(fatal=True) as monitor, monitor.signals.installed(over_users=False):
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
                machine = task.machine if task else os.uname().nodename
                _create_local_groups(machine)
        job.ranks.take(comm.get_rank(), job.ranks.hosts)  # In case the script destroys the group.
        with distributed.cpu_ddp_allowed():
            main()


def watched_start(monitor: Monitor) -> AbstractContextManager[object]:
    """Return a block with a watchdog, for the ranks' meeting, which comes before any hook.

    Inside `track` the block does nothing, so that `track`'s watchdog and options hold.
    """
    if job.clients.block:
        return nullcontext()
    return watching(monitor, Options.resolve({}), job)


def _create_local_groups(machine: str) -> None:
    """Make a process group for the ranks of each machine. `machine` names this rank's."""
    ranks_by_machine: dict[str, list[int]] = {}
    for rank, name in enumerate(comm.all_gather(machine)):
        ranks_by_machine.setdefault(name, []).append(rank)
    distributed.create_local_group(list(ranks_by_machine.values()))
    comm.synchronize()


def _init_group(
    rank: int, size: int, local_rank: int, timeout: timedelta, store: Any, url: str | None
) -> None:
    """Make the default process group from a store or a URL, with NCCL if there are GPUs and else gloo."""
    backend = "gloo"
    if torch.cuda.is_available():
        backend = "nccl"
        # srun may show each task only its own GPU.
        torch.cuda.set_device(local_rank % torch.cuda.device_count())
    distributed.switch_recorder_on()
    dist.init_process_group(backend, url, timeout=timeout, world_size=size, rank=rank, store=store)


def _choose_start_method(method: str | None) -> None:
    """Set how this rank starts its loader workers, by default from a fork server.

    A spawned rank inherits "spawn", under which every worker would import torch anew.
    """
    if method is None and multiprocessing.get_start_method() != "spawn":
        return  # The script has set a start method while this rank imported it.
    multiprocessing.set_start_method(method or "forkserver", force=True)
    multiprocessing.set_forkserver_preload([f"{__package__}.forkserver"])
