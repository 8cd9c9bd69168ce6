"""`launch`: replaces detectron2's, and also works on CPUs, in notebooks, and under torchrun and srun."""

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
from ..ranks.outcome import Outcome, Stopped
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
    _check_arguments(main_func, size, num_machines, machine_rank, worker_start_method)
    given = Address.parse(dist_url)
    task = None if job.ranks.is_apart else cluster.current_task()
    if distributed.has_group():
        return run_joined(task, None, timeout, partial(main_func, *args))
    if task and task.size <= 1:
        task = None  # It has no other tasks to join.
    if not task and size * num_machines <= 1:
        main_func(*args)
        return None

    # Another launcher's task is a rank, unless it is alone on its machine and is asked for several ranks.
    is_rank = task is not None and not (task.is_alone_on_its_machine and size > 1)
    pickled_call = b""
    if not is_rank:
        _check_gpus(size)
        if notebook.must_send_by_value(main_func):
            pickled_call = notebook.pack(main_func, args)

    def announce(outcome: Outcome) -> Outcome:
        return meeting.announce(outcome) if meeting else outcome

    try:
        if task:
            ranks_each = 1 if is_rank else size
            meeting = _meet_tasks(task, ranks_each, given, timeout, may_be_apart=num_machines == 1)
            if job.ranks.is_apart:
                return launch(main_func, size, 1, 0, dist_url, args, timeout, worker_start_method)
            if is_rank:
                return run_joined(task, meeting or dist_url, timeout, partial(main_func, *args))
            # Every task was given the same arguments, so those cannot tell the machines apart.
            num_machines = task.size
            machine_rank = task.rank
        else:
            meeting = _meet_machines(machine_rank, num_machines, size, given, timeout)
        address = meeting.address if meeting else str(dist_url)
        hosts = meeting.hosts if meeting else []
        spawning = RanksSpawning([])
        dispatcher.emit(spawning)
        plan = Plan(
            size=size,
            machines=num_machines,
            machine_rank=machine_rank,
            address=address,
            hosts=hosts,
            timeout=timeout,
            worker_start_method=worker_start_method or _chosen_start_method(),
            handed_over=job.adoption.for_ranks(),
            contexts=spawning.contexts,
            variables=notebook_credentials(),
        )
        call = None if pickled_call else (main_func, args)
        processes = RankProcesses(plan, announce)
        processes.run(call, pickled_call)
    finally:
        # A notebook keeps a traceback's frames. This variable would keep the store, and so its port.
        meeting = None
    return _raise_unless_completed(processes)


def _check_arguments(
    main_func: Any, size: Any, machines: Any, machine_rank: Any, worker_start_method: Any
) -> None:
    if not callable(main_func):
        raise TypeError(f"main_func must be a function, not {main_func!r}.")
    # As in detectron2, `--num-gpus 0` runs the function in this process.
    for name, value, least in (("num_gpus_per_machine", size, 0), ("num_machines", machines, 1)):
        if not isinstance(value, int) or value < least:
            raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    if machine_rank not in range(machines):
        raise ValueError(f"machine_rank must be from 0 to {machines - 1}, not {machine_rank!r}.")
    methods = multiprocessing.get_all_start_methods()
    if worker_start_method not in (None, *methods):
        raise ValueError(f"worker_start_method must be one of {methods}, not {worker_start_method!r}.")


def _check_gpus(size: int) -> None:
    if torch.cuda.is_available() and size > torch.cuda.device_count():
        raise ValueError(
            f"{size} ranks need {size} GPUs, but this machine shows {torch.cuda.device_count()}. "
            'For ranks on the CPU, set CUDA_VISIBLE_DEVICES="".'
        )


def _chosen_start_method() -> str | None:
    """Return the start method that the script has set, or None.

    The platform's default does not count as a choice, since any use of `multiprocessing` sets it.
    """
    method = multiprocessing.get_start_method(allow_none=True)
    default = multiprocessing.get_all_start_methods()[0]
    return None if method == default else method


def _raise_unless_completed(processes: RankProcesses) -> None:
    """Raise in the launcher for ranks that have failed or were stopped."""
    outcome = processes.outcome
    if outcome is None:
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
    task: ClusterTask, ranks_each: int, given: Address | None, timeout: timedelta, may_be_apart: bool
) -> Meeting | None:
    """Meet the other tasks of torchrun or srun. Return None if the URL is left to torch.

    With `may_be_apart`, srun's tasks become separate jobs if each names its own output directory.
    """
    # A rank that srun has not started, as under torchrun, meets the others at MASTER_ADDR and MASTER_PORT.
    is_at_master = ranks_each == 1 and not task.from_srun
    first_rank = task.rank * ranks_each
    job.ranks.take(first_rank, [])
    if is_at_master and task.host and task.port:
        addresses = [Address(task.host, task.port)]
    elif given:
        addresses = addresses_of(task, given)
    else:
        return None
    output = named_output(sys.argv[1:]) if may_be_apart and task.from_srun else ""
    me = Member(task.rank, task.size, ranks_each, task.job, output)
    meeting = _meet(me, addresses, timeout, is_borrowed=is_at_master and task.has_agents_store)
    if meeting.is_apart:
        job.ranks.stand_apart()
        logger.warning("srun's tasks name different output directories, so each is a job of its own.")
    else:
        job.ranks.take(first_rank, meeting.hosts)
    return meeting


def _meet_machines(
    machine_rank: int, machines: int, size: int, given: Address | None, timeout: timedelta
) -> Meeting | None:
    """Meet the launchers of the other machines, if there are any. Return None if the URL is left to torch."""
    if not given:
        return None
    if not given.port and machines > 1:
        raise ValueError("Several machines need the first one's address: give --dist-url tcp://HOST:PORT.")
    return _meet(Member(machine_rank, machines, size, job=""), [given], timeout)


def named_output(arguments: Sequence[str]) -> str:
    """Return the last output directory on a command line of yacs, LazyConfig or argparse, or "" if none."""
    directory = ""
    for word, next_word in pairwise([*arguments, ""]):
        key, equals, value = word.partition("=")
        if _OUTPUT_KEY.fullmatch(key):
            directory = value if equals else next_word
    return directory


def _meet(me: Member, addresses: Sequence[Address], timeout: timedelta, is_borrowed: bool = False) -> Meeting:
    with monitored() as monitor, watched_start(monitor):
        return RollCall(me, timeout, monitor, is_borrowed).meet(addresses)
