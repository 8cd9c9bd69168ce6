"""`launch`: detectron2's, for CPUs, notebooks and other launchers too."""

import multiprocessing
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch

from ..compat import distributed
from ..delivery.handles import notebook_credentials
from ..plumbing.messages import logger
from ..ranks import cluster
from ..recording.job import job
from ..recording.outcome import Stopped
from . import notebook
from .meeting import meet_machines, meet_tasks
from .rank import Plan, run_joined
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
        timeout: for the ranks to meet, and for each collective of the default group.
        worker_start_method: how the loader workers of spawned ranks start. By default "forkserver".

    Raises:
        OSError: if the port belongs to another job.
        torch.multiprocessing.ProcessRaisedException: with the traceback of the rank that failed first.
        SystemExit: with a rank's own exit code, or 128 + signal.
        optuna.TrialPruned: if that has left a rank.
        KeyboardInterrupt: for a stop in a notebook.
    """
    size = num_gpus_per_machine
    _check(main_func, size, num_machines, machine_rank, worker_start_method)
    given, task = Address.parse(dist_url), None if job.membership.is_apart else cluster.current_task()
    if distributed.has_group():
        return run_joined(task, None, timeout, partial(main_func, *args))
    task = task if task and task.size > 1 else None
    is_rank = task is not None and not (task.is_alone_on_its_machine and size > 1)
    if not (task or size * num_machines > 1):
        main_func(*args)
        return None
    if not is_rank:
        _check_gpus(size)
    by_value = not is_rank and notebook.needs_parcel(main_func)
    parcel = notebook.pack(main_func, args) if by_value else b""
    try:
        if task:
            meeting = meet_tasks(task, 1 if is_rank else size, given, timeout, may_part=num_machines == 1)
        else:
            meeting = meet_machines(machine_rank, num_machines, size, given, timeout)
        if job.membership.is_apart and task:
            return launch(main_func, size, 1, 0, dist_url, args, timeout, worker_start_method)
        if is_rank:
            return run_joined(task, meeting or dist_url, timeout, partial(main_func, *args))
        plan = Plan(
            size,
            task.size if task else num_machines,  # Every task was given the same arguments.
            task.rank if task else machine_rank,
            meeting.address if meeting else str(dist_url),
            meeting.hosts if meeting else [],
            timeout,
            worker_start_method or _chosen_start_method(),
            job.adoption.for_ranks(),
            job.rank_contexts,
            notebook_credentials(),
        )
        processes = RankProcesses(plan, lambda outcome: meeting.announce(outcome) if meeting else outcome)
        processes.run(None if by_value else (main_func, args), parcel)
    finally:
        meeting = None  # A notebook keeps the frames of a traceback, and with them the port.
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


def _check_gpus(size: int) -> None:
    if torch.cuda.is_available() and size > torch.cuda.device_count():
        raise ValueError(
            f"{size} ranks need {size} GPUs, but this machine shows {torch.cuda.device_count()}. "
            'For ranks on the CPU, set CUDA_VISIBLE_DEVICES="".'
        )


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
