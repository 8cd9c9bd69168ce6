"""Reads the environment variables by which torchrun, SLURM and submitit describe a job and its ranks."""

import os
import re
import signal
import socket
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from os import getenv
from pathlib import Path

import psutil

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # The steps of batch scripts and interactive shells are numbered from here.
_JOB_IDS = {"SLURM": "SLURM_JOB_ID", "PBS": "PBS_JOBID", "LSF": "LSB_JOBID"}
_ARRAY_INDICES = ("SLURM_ARRAY_TASK_ID", "PBS_ARRAY_INDEX", "PBS_ARRAYID")
_ERROR_FILE = "TORCHELASTIC_ERROR_FILE"  # torchrun sets it to LOGS/ATTEMPT/RANK/error.json for each worker.


@dataclass(frozen=True)
class ClusterTask:
    """This process's place among those that an outside launcher, such as srun or torchrun, has started."""

    rank: int
    size: int  # The number of tasks.
    local_rank: int
    machine: str  # An id that all tasks of one machine share.
    machines: int | None  # None if the launcher does not say.
    host: str | None  # The address of the first task.
    port: int | None = None
    from_srun: bool = False
    nodes: str | None = None  # The machines of an srun step, in SLURM's notation.

    @property
    def is_alone_on_its_machine(self) -> bool:
        return self.machines == self.size

    @property
    def job(self) -> str:
        """A name that the tasks of one srun step share, and that no other job, step or restart has.

        It is "" unless one step has started all tasks, since people also join jobs and steps by hand.
        """
        tasks = _number("SLURM_STEP_NUM_TASKS") or 0
        spans_job = tasks > 1 and tasks in (self.size, self.machines)
        is_one_step = self.from_srun or (is_srun_step() and spans_job)
        job_id = getenv("SLURM_JOB_ID")
        if not (is_one_step and job_id):
            return ""
        restarts = _number("SLURM_RESTART_COUNT")
        name = f"SLURM job {job_id}.{_step() or 0}"
        if restarts:
            name += f" (restart {restarts})"
        return name

    @property
    def has_agents_store(self) -> bool:
        """Whether torchrun's agent hosts the store at `host` and `port`, and keeps it over restarts."""
        return not self.from_srun and getenv("TORCHELASTIC_USE_AGENT_STORE") == "True"


def current_task() -> ClusterTask | None:
    """Return this process's place in a job of an outside launcher, or None if no such launcher started it.

    RANK and WORLD_SIZE, as torchrun sets them, come before SLURM's variables.
    """
    host = getenv("MASTER_ADDR") or None
    port = _number("MASTER_PORT")
    rank = _number("RANK")
    size = _number("WORLD_SIZE")
    local_rank = _number("LOCAL_RANK")
    if rank is None or rank < 0 or not size:
        return _srun_task(host, port)
    # Schedulers that start one process on each machine set no LOCAL_RANK.
    local_size = 1 if local_rank is None else _number("LOCAL_WORLD_SIZE")
    machines = size // local_size if local_size else None
    machine = getenv("GROUP_RANK") or socket.gethostname()
    return ClusterTask(rank, size, local_rank or 0, machine, machines, host, port)


def _srun_task(host: str | None, port: int | None) -> ClusterTask | None:
    rank = _number("SLURM_PROCID")
    size = _number("SLURM_STEP_NUM_TASKS") or _number("SLURM_NTASKS")
    if rank is None or not size or not is_srun_step():
        return None
    machines = _number("SLURM_STEP_NUM_NODES") or _number("SLURM_NNODES") or _number("SLURM_JOB_NUM_NODES")
    nodes = getenv("SLURM_STEP_NODELIST") or getenv("SLURM_JOB_NODELIST") or getenv("SLURM_NODELIST")
    if not host and nodes and machines != 1:
        host = first_host(nodes)
    machine = getenv("SLURM_NODEID") or socket.gethostname()
    local_rank = _number("SLURM_LOCALID") or 0
    return ClusterTask(rank, size, local_rank, machine, machines, host, port, from_srun=True, nodes=nodes)


def attempt() -> dict[str, str]:
    """Return the ids that a scheduler and torchrun have given this job, and how often they have restarted it.

    A run records these with its environment. Those that do not apply are left out.
    """
    facts = {}
    for scheduler, variable in _JOB_IDS.items():
        if getenv(variable):
            facts = {"scheduler": scheduler, "scheduler_job": os.environ[variable]}
            break
    facts["array_job"] = getenv("SLURM_ARRAY_JOB_ID", "")
    facts["array_index"] = next((os.environ[name] for name in _ARRAY_INDICES if name in os.environ), "")
    error_file = getenv(_ERROR_FILE)
    if error_file:
        # torchrun's own run id is "none" by default, but the name of its log folder is unique.
        facts["torchrun_job"] = Path(error_file).parent.parent.parent.name
        facts["torchrun_worker"] = str(_torchrun_worker())
    counts = [getenv("SLURM_RESTART_COUNT", ""), getenv("TORCHELASTIC_RESTART_COUNT", "")]
    if "scheduler" in facts or any(counts):
        facts["restart_count"] = str(sum(int(count) for count in counts if count.isdigit()))
    return {name: text for name, text in facts.items() if text}


def can_be_restarted() -> bool:
    """Return whether this may be a restart of the job: torchrun has started it, or SLURM has requeued it."""
    return bool(getenv(_ERROR_FILE)) or _is_requeued()


def is_this_job(other: Mapping[str, str]) -> bool:
    """Return whether another process's `attempt()` describes this job, before or after any restart."""
    return _shares(other, "torchrun_job") or (_is_requeued() and _shares(other, "scheduler_job"))


def is_this_attempt(other: Mapping[str, str]) -> bool:
    """Return whether the job has not been restarted since one of its processes got `other` from `attempt`."""
    if _shares(other, "torchrun_job"):
        # torchrun's restart count leaves out restarts for a failure on another machine.
        return _shares(other, "torchrun_worker")
    return _shares(other, "restart_count")


def requeue_signal() -> signal.Signals | None:
    """Return the signal on which submitit requeues the job, or None if submitit has not started it."""
    if not getenv("SUBMITIT_EXECUTOR"):
        return None
    return signal.Signals.__members__.get("SIG" + getenv("SUBMITIT_PREEMPT_SIGNAL", "USR2"))


def batch_process() -> int | None:
    """Return the process id of SLURM's batch script, or None unless this process runs in it without srun."""
    if getenv("ENVIRONMENT") != "BATCH" or is_srun_step():
        return None
    return _number("SLURM_TASK_PID")


def usable_cores() -> set[int]:
    """Return the numbers of the cores that this process may run on, which a scheduler may have limited."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def first_host(nodes: str) -> str:
    """Return the first host of a SLURM list such as "gpu[07-09,12],cpu1"."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def is_srun_step() -> bool:
    """Return whether this process is a task that srun has started.

    A batch script and an interactive shell have SLURM_PROCID too, but each runs alone.
    """
    if "SLURM_PROCID" not in os.environ:
        return False
    step = _step()
    if step is None:
        return getenv("ENVIRONMENT") != "BATCH" and "SLURM_SUBMIT_DIR" not in os.environ
    return 0 <= step < _FIRST_SPECIAL_STEP and "SLURM_PTY_PORT" not in os.environ


def _is_requeued() -> bool:
    return bool(_number("SLURM_RESTART_COUNT"))


def _shares(other: Mapping[str, str], name: str) -> bool:
    """Return whether another process's `attempt()` has this fact, with the same value as ours."""
    return name in other and other[name] == attempt().get(name)


def _torchrun_worker() -> int:
    """Return the id of the process that torchrun has started, which is this process or an ancestor."""
    worker = psutil.Process()
    with suppress(psutil.Error):
        parent = worker.parent()
        while parent and parent.environ().get(_ERROR_FILE) == os.environ[_ERROR_FILE]:
            worker = parent
            parent = worker.parent()
    return int(worker.pid)


def _step() -> int | None:
    if "SLURM_STEP_ID" in os.environ:
        return _number("SLURM_STEP_ID")
    return _number("SLURM_STEPID")


def _number(variable: str) -> int | None:
    """Return an environment variable as a whole number, or None if it is unset or empty."""
    text = getenv(variable, "").strip()
    if not text:
        return None
    try:
        return int(text)
    except ValueError:
        raise ValueError(
            f"The environment variable {variable} must be a whole number, not {text!r}."
        ) from None
