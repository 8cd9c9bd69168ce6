"""`launch`: detectron2's, for CPUs, notebooks and other launchers too."""

import multiprocessing
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch

from ..compat import distributed
from ..plumbing.messages import logger
from ..recording.job import job
from ..recording.outcome import Stopped
from . import cluster, notebook, rendezvous
from .rank import Plan, meeting_of, run_joined
from .rank_processes import RankProcesses
from .rendezvous import Address


def launch(
    main_func: Callable[..., Any],
    num_gpus_per_machine: int,
    num_machines: int = 1,
    machine_rank: int = 0,
    dist_url: str | None = None,
    args: Sequence[Any] = (),
    timeout: timedelta = timedelta(minutes=30),
    worker_start_method: str | None = None,
) -> None:
    """Run `main_func(*args)` on every rank, with NCCL on GPUs and gloo otherwise. Call it on every machine.

    A process that torchrun or srun has started as a rank joins the others instead of spawning.

    Args:
        num_gpus_per_machine: ranks on each machine, also where there are no GPUs.
        num_machines, machine_rank: how many machines there are, and which this is.
        dist_url: "tcp://HOST:PORT" on the first machine. With one machine, None and "auto" pick a port.
        timeout: for the ranks to meet, and for each collective.
        worker_start_method: how the loader workers of spawned ranks start. By default "forkserver".

    Raises:
        torch.multiprocessing.ProcessRaisedException: with the traceback of the rank that failed first.
        SystemExit: with a rank's own exit code, or 128 + signal.
        KeyboardInterrupt: for a stop in a notebook.
    """
    size = num_gpus_per_machine
    _check(main_func, size, num_machines, machine_rank, worker_start_method)
    meeting, task = Address.parse(dist_url), cluster.current_task()
    if distributed.has_group():
        return run_joined(task, dist_url, timeout, main_func, args)
    if task and task.size > 1:
        if not (task.is_alone_on_its_machine and size > 1):
            return run_joined(task, dist_url, timeout, main_func, args)
        # Every task was given the same arguments.
        num_machines, machine_rank, meeting = task.size, task.rank, meeting_of(task, dist_url)
    if size * num_machines <= 1:
        main_func(*args)
        return None
    if meeting and not meeting.port and num_machines > 1:
        raise ValueError("Several machines need the first one's address: give --dist-url tcp://HOST:PORT.")
    if torch.cuda.is_available() and size > torch.cuda.device_count():
        raise ValueError(
            f"{size} ranks need {size} GPUs, but this machine shows {torch.cuda.device_count()}. "
            'For ranks on the CPU, set CUDA_VISIBLE_DEVICES="".'
        )
    by_value = notebook.needs_parcel(main_func)
    parcel = notebook.pack(main_func, args) if by_value else b""
    store = None
    try:
        if meeting and machine_rank == 0:
            store, meeting = rendezvous.host(meeting, timeout, may_move=num_machines == 1)
        handed_over = job.adoption.for_ranks()
        method = worker_start_method or _chosen_start_method()
        plan = Plan(
            size,
            num_machines,
            machine_rank,
            meeting or str(dist_url),
            timeout,
            method,
            handed_over,
            job.rank_contexts,
        )
        processes = RankProcesses(
            plan, lambda outcome: rendezvous.announce(meeting, outcome, store) if meeting else outcome
        )
        processes.run(None if by_value else (main_func, args), parcel)
    finally:
        store = None  # A notebook keeps the frames of a traceback, and with them the port.
    return _pass_on_outcome(processes)


def _check(main_func: Any, size: Any, machines: Any, machine_rank: Any, worker_start_method: Any) -> None:
    if not callable(main_func):
        raise TypeError(f"main_func must be a function, not {main_func!r}.")
    # As in detectron2, `--num-gpus 0` runs the function in this process.
    for name, value, least in (("num_gpus_per_machine", size, 0), ("num_machines", machines, 1)):
        if not isinstance(value, int) or value < least:
            raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    if machine_rank not in range(machines):
        raise ValueError(f"machine_rank must be from 0 to {machines - 1}, not {machine_rank!r}.")
    if worker_start_method not in (None, *(methods := multiprocessing.get_all_start_methods())):
        raise ValueError(f"worker_start_method must be one of {methods}, not {worker_start_method!r}.")


def _chosen_start_method() -> str | None:
    """Return the script's choice. The platform's default is none, since any use of the module sets it."""
    method = multiprocessing.get_start_method(allow_none=True)
    return None if method == multiprocessing.get_all_start_methods()[0] else method


def _pass_on_outcome(processes: RankProcesses) -> None:
    if (outcome := processes.outcome) is None:
        return
    if outcome.status == "stopped":
        raise outcome.exception()
    if outcome.raised:
        reason = outcome.reason.removeprefix(f"rank {outcome.rank}: ")
        message = f"\n\n-- Rank {outcome.rank} failed first:\n{reason}"
        raise torch.multiprocessing.ProcessRaisedException(
            message, outcome.rank, processes.pid_of(outcome.rank)
        )
    logger.error("The job ends: %s", outcome.reason.splitlines()[0])
    raise Stopped(outcome.code)
