"""`launch`: detectron2's, for CPUs and notebooks, and under torchrun and srun too."""

import multiprocessing
import re
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from ..capture import cluster
from ..capture.cluster import ClusterTask
from ..core.dispatcher import dispatcher
from ..core.events import RanksSpawning
from ..core.job import job
from ..core.monitoring import monitored
from ..delivery.supervisor import notebook_credentials
from ..ranks.outcome import Stopped
from ..upstream import distributed
from ..util import logger
from . import notebook
from .rank import Plan, run_joined, watched_start
from .rank_processes import RankProcesses
from .rendezvous import Address, Meeting, Member, RollCall, addresses_of

_OUTPUT_KEY = re.compile(r"(.*\.|--)?output[-_]dir", re.IGNORECASE)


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
    given, task = Address.parse(dist_url), None if job.ranks.is_apart else cluster.current_task()
    if distributed.has_group():
        return run_joined(task, None, timeout, partial(main_func, *args))
    task = task if task and task.size > 1 else None
    is_rank = task is not None and not (task.is_alone_on_its_machine and size > 1)
    if not (task or size * num_machines > 1):
        main_func(*args)
        return None
    if not is_rank:
        _check_gpus(size)
    parcel = notebook.pack(main_func, args) if not is_rank and notebook.needs_parcel(main_func) else b""
    try:
        if task:
            meeting = _meet_tasks(task, 1 if is_rank else size, given, timeout, may_part=num_machines == 1)
        else:
            meeting = _meet_machines(machine_rank, num_machines, size, given, timeout)
        if job.ranks.is_apart and task:
            return launch(main_func, size, 1, 0, dist_url, args, timeout, worker_start_method)
        if is_rank:
            return run_joined(task, meeting or dist_url, timeout, partial(main_func, *args))
        spawning = RanksSpawning([])
        dispatcher.emit(spawning)
        plan = Plan(
            size,
            task.size if task else num_machines,  # Every task was given the same arguments.
            task.rank if task else machine_rank,
            meeting.address if meeting else str(dist_url),
            meeting.hosts if meeting else [],
            timeout,
            worker_start_method or _chosen_start_method(),
            job.adoption.for_ranks(),
            spawning.contexts,
            notebook_credentials(),
        )
        processes = RankProcesses(plan, lambda outcome: meeting.announce(outcome) if meeting else outcome)
        processes.run(None if parcel else (main_func, args), parcel)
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


def _meet_tasks(
    task: ClusterTask, ranks_each: int, given: Address | None, timeout: timedelta, may_part: bool
) -> Meeting | None:
    """Return None for a URL that is left to torch. With `may_part`, tasks may prove to be separate jobs."""
    is_at_master = ranks_each == 1 and not task.from_srun
    job.ranks.take(task.rank * ranks_each, [])
    if is_at_master and task.host and task.port:
        addresses = [Address(task.host, task.port)]
    elif given:
        addresses = addresses_of(task, given)
    else:
        return None
    output = named_output(sys.argv[1:]) if may_part and task.from_srun else ""
    me = Member(task.rank, task.size, ranks_each, task.job, output)
    meeting = _meet(me, addresses, timeout, is_borrowed=is_at_master and task.has_agents_store)
    if meeting.is_apart:
        job.ranks.stand_apart()
        logger.warning("srun's tasks name different output directories, so each is a job of its own.")
    else:
        job.ranks.take(task.rank * ranks_each, meeting.hosts)
    return meeting


def _meet_machines(
    index: int, count: int, size: int, given: Address | None, timeout: timedelta
) -> Meeting | None:
    """Return None for a URL that is left to torch."""
    if given and not given.port and count > 1:
        raise ValueError("Several machines need the first one's address: give --dist-url tcp://HOST:PORT.")
    return _meet(Member(index, count, size, ""), [given], timeout) if given else None


def named_output(arguments: Sequence[str]) -> str:
    """Return the output directory on a command line in the style of yacs, LazyConfig or argparse."""
    pairs = (
        word.split("=", 1) if "=" in word else (word, after) for word, after in pairwise([*arguments, ""])
    )
    return ["", *(value for key, value in pairs if _OUTPUT_KEY.fullmatch(key))][-1]


def _meet(me: Member, addresses: Sequence[Address], timeout: timedelta, is_borrowed: bool = False) -> Meeting:
    with monitored() as monitor, watched_start(monitor):
        return RollCall(me, timeout, monitor, is_borrowed).meet(addresses)
