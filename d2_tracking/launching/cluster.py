"""What torchrun and SLURM's srun tell a process about its place in the job."""

import os
import re
import socket
from dataclasses import dataclass

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # The steps of batch scripts and interactive shells are numbered from here.


@dataclass(frozen=True)
class Task:
    """One of the processes that another launcher has started."""

    rank: int
    size: int
    local_rank: int
    machine: str  # The same for all tasks of one machine.
    machines: int | None
    host: str | None  # Of the first task.
    port: int | None = None
    from_srun: bool = False

    @property
    def is_alone_on_its_machine(self) -> bool:
        return self.machines == self.size


def current_task() -> Task | None:
    env = os.environ
    host, port = env.get("MASTER_ADDR") or None, _number("MASTER_PORT")
    rank, size, local_rank = _number("RANK"), _number("WORLD_SIZE"), _number("LOCAL_RANK")
    if rank is not None and rank >= 0 and size:
        # Schedulers that start one process a machine set no LOCAL_RANK.
        local_size = 1 if local_rank is None else _number("LOCAL_WORLD_SIZE")
        machines = size // local_size if local_size else None
        machine = env.get("GROUP_RANK") or socket.gethostname()
        return Task(rank, size, local_rank or 0, machine, machines, host, port)
    rank, size = _number("SLURM_PROCID"), _number("SLURM_STEP_NUM_TASKS") or _number("SLURM_NTASKS")
    if rank is None or not size or not _is_srun_step():
        return None
    machines = _number("SLURM_STEP_NUM_NODES") or _number("SLURM_NNODES") or _number("SLURM_JOB_NUM_NODES")
    nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST") or env.get("SLURM_NODELIST")
    host = host or (first_host(nodes) if nodes and machines != 1 else None)
    machine = env.get("SLURM_NODEID") or socket.gethostname()
    return Task(rank, size, _number("SLURM_LOCALID") or 0, machine, machines, host, port, from_srun=True)


def job_port() -> int:
    """Return a port that all tasks of a job agree on, and that other jobs seldom choose."""
    return 20000 + (_number("SLURM_JOB_ID") or 0) % 10000


def first_host(nodes: str) -> str:
    """Return the first host of a SLURM list such as "gpu[07-09,12],cpu1"."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def _is_srun_step() -> bool:
    """Tell srun's tasks from a batch script or a shell, which have SLURM_PROCID too but are alone."""
    step = _number("SLURM_STEP_ID") if "SLURM_STEP_ID" in os.environ else _number("SLURM_STEPID")
    if step is None:
        return os.environ.get("ENVIRONMENT") != "BATCH" and "SLURM_SUBMIT_DIR" not in os.environ
    return 0 <= step < _FIRST_SPECIAL_STEP and "SLURM_PTY_PORT" not in os.environ


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    try:
        return int(text) if text else None
    except ValueError:
        raise ValueError(
            f"The environment variable {variable} must be a whole number, not {text!r}."
        ) from None
