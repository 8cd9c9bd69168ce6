"""What torchrun, SLURM and submitit tell a process about its job, and its place in it."""

import os
import re
import signal
import socket
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # The steps of batch scripts and interactive shells are numbered from here.
_JOB_IDS = {"SLURM": "SLURM_JOB_ID", "PBS": "PBS_JOBID", "LSF": "LSB_JOBID"}
_ERROR_FILE = "TORCHELASTIC_ERROR_FILE"
_ARRAY_INDICES = ("SLURM_ARRAY_TASK_ID", "PBS_ARRAY_INDEX", "PBS_ARRAYID")


@dataclass(frozen=True)
class ClusterTask:
    """One of the processes that another launcher has started."""

    rank: int
    size: int
    local_rank: int
    machine: str  # The same for all tasks of one machine.
    machines: int | None
    host: str | None  # Of the first task.
    port: int | None = None
    from_srun: bool = False
    nodes: str | None = None  # In SLURM's notation.

    @property
    def is_alone_on_its_machine(self) -> bool:
        return self.machines == self.size

    @property
    def job(self) -> str:
        """The same for all tasks that belong together, and another for any other job, step or attempt.

        It is empty unless one srun step has started them all, since people also join jobs and steps by hand.
        """
        tasks = _number("SLURM_STEP_NUM_TASKS") or 0
        is_one_step = self.from_srun or (is_srun_step() and tasks > 1 and tasks in (self.size, self.machines))
        if not (is_one_step and (job := os.environ.get("SLURM_JOB_ID"))):
            return ""
        restarts = _number("SLURM_RESTART_COUNT")
        return f"SLURM job {job}.{_step() or 0}" + (f" (restart {restarts})" if restarts else "")

    @property
    def has_agents_store(self) -> bool:
        """Whether torchrun's agent hosts the store at `host` and `port`, and keeps it over restarts."""
        return not self.from_srun and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def current_task() -> ClusterTask | None:
    env = os.environ
    host, port = env.get("MASTER_ADDR") or None, _number("MASTER_PORT")
    rank, size, local_rank = _number("RANK"), _number("WORLD_SIZE"), _number("LOCAL_RANK")
    if rank is not None and rank >= 0 and size:
        # Schedulers that start one process a machine set no LOCAL_RANK.
        local_size = 1 if local_rank is None else _number("LOCAL_WORLD_SIZE")
        machines = size // local_size if local_size else None
        machine = env.get("GROUP_RANK") or socket.gethostname()
        return ClusterTask(rank, size, local_rank or 0, machine, machines, host, port)
    rank, size = _number("SLURM_PROCID"), _number("SLURM_STEP_NUM_TASKS") or _number("SLURM_NTASKS")
    if rank is None or not size or not is_srun_step():
        return None
    machines = _number("SLURM_STEP_NUM_NODES") or _number("SLURM_NNODES") or _number("SLURM_JOB_NUM_NODES")
    nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST") or env.get("SLURM_NODELIST")
    host = host or (first_host(nodes) if nodes and machines != 1 else None)
    machine = env.get("SLURM_NODEID") or socket.gethostname()
    return ClusterTask(rank, size, _number("SLURM_LOCALID") or 0, machine, machines, host, port, True, nodes)


def attempt() -> dict[str, str]:
    """Return what a scheduler and torchrun call this job, and how often they have started it anew."""
    env = os.environ
    scheduler = next((name for name, variable in _JOB_IDS.items() if env.get(variable)), "")
    counts = [env.get(variable, "") for variable in ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")]
    facts = {
        "scheduler": scheduler,
        "scheduler_job": env[_JOB_IDS[scheduler]] if scheduler else "",
        "array_job": env.get("SLURM_ARRAY_JOB_ID", ""),
        "array_index": next((env[variable] for variable in _ARRAY_INDICES if variable in env), ""),
        # The run's id is "none" by default. The folder for its logs, above attempt/rank/file, is unique.
        "torchrun_job": Path(env.get(_ERROR_FILE, "")).parent.parent.parent.name,
        "torchrun_worker": str(_torchrun_worker()) if env.get(_ERROR_FILE) else "",
        "restart_count": str(sum(map(int, filter(str.isdigit, counts)))) if scheduler or any(counts) else "",
    }
    return {name: text for name, text in facts.items() if text}


def can_be_restarted() -> bool:
    """Return whether there may have been an earlier attempt of this job."""
    return bool(os.environ.get(_ERROR_FILE)) or _is_requeued()


def is_this_job(other: Mapping[str, str]) -> bool:
    """Return whether what another process got from `attempt` describes this job, at any attempt."""
    return _shares(other, "torchrun_job") or (_is_requeued() and _shares(other, "scheduler_job"))


def is_this_attempt(other: Mapping[str, str]) -> bool:
    """Tell this job's attempts apart. torchrun counts only the restarts for failures on its own machine."""
    return _shares(other, "torchrun_worker" if _shares(other, "torchrun_job") else "restart_count")


def requeue_signal() -> signal.Signals | None:
    """Return the signal from whose handler submitit requeues the job, if submitit has started it."""
    name = f"SIG{os.environ.get('SUBMITIT_PREEMPT_SIGNAL', 'USR2')}"
    return signal.Signals.__members__.get(name) if os.environ.get("SUBMITIT_EXECUTOR") else None


def batch_process() -> int | None:
    """Return the process id of SLURM's batch script, if this process runs in it and not under srun."""
    is_batch = os.environ.get("ENVIRONMENT") == "BATCH" and not is_srun_step()
    return _number("SLURM_TASK_PID") if is_batch else None


def usable_cores() -> set[int]:
    """Return the numbers of the cores that this process may run on, which a scheduler may have limited."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def first_host(nodes: str) -> str:
    """Return the first host of a SLURM list such as "gpu[07-09,12],cpu1"."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def is_srun_step() -> bool:
    """Tell srun's tasks from a batch script or a shell, which have SLURM_PROCID too but are alone."""
    if "SLURM_PROCID" not in os.environ:
        return False
    if (step := _step()) is None:
        return os.environ.get("ENVIRONMENT") != "BATCH" and "SLURM_SUBMIT_DIR" not in os.environ
    return 0 <= step < _FIRST_SPECIAL_STEP and "SLURM_PTY_PORT" not in os.environ


def _is_requeued() -> bool:
    return bool(_number("SLURM_RESTART_COUNT"))


def _shares(other: Mapping[str, str], name: str) -> bool:
    return name in other and other[name] == attempt().get(name)


def _torchrun_worker() -> int:
    """Return the id of the process that torchrun has started, which is this one or an ancestor."""
    worker = psutil.Process()
    with suppress(psutil.Error):
        while (parent := worker.parent()) and parent.environ().get(_ERROR_FILE) == os.environ[_ERROR_FILE]:
            worker = parent
    return int(worker.pid)


def _step() -> int | None:
    return _number("SLURM_STEP_ID") if "SLURM_STEP_ID" in os.environ else _number("SLURM_STEPID")


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    try:
        return int(text) if text else None
    except ValueError:
        raise ValueError(
            f"The environment variable {variable} must be a whole number, not {text!r}."
        ) from None
