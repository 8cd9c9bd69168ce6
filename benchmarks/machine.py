"""The machine that the benchmarks run on, and what its processes cost."""

import os
import platform
import socket
import time
from collections.abc import Iterable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[1]
MB = 1e6


def isolate() -> socket.socket:
    """Keep the SDKs from the user's accounts and from calling home, for as long as the socket is open."""
    for name in list(os.environ):
        if name == "RANK" or name.startswith(
            ("CLEARML_", "TRAINS_", "MLFLOW_", "WANDB_", "D2_TRACKING_", "SLURM_")
        ):
            del os.environ[name]
    dead_end = socket.socket()  # It never listens, so connections are refused.
    dead_end.bind(("127.0.0.1", 0))
    nowhere = f"http://127.0.0.1:{dead_end.getsockname()[1]}"
    for name, value in {"http_proxy": nowhere, "https_proxy": nowhere, "no_proxy": "127.0.0.1"}.items():
        os.environ[name] = os.environ[name.upper()] = value  # ClearML's update check has no switch.
    os.environ.update(
        DO_NOT_TRACK="true",
        MLFLOW_DISABLE_TELEMETRY="true",
        WANDB_ERROR_REPORTING="false",
        WANDB_BASE_URL=nowhere,
        WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL=nowhere,
        CLEARML_API_HOST=nowhere,
        CLEARML_WEB_HOST=nowhere,
        CLEARML_FILES_HOST=nowhere,
        CLEARML_AGENT_HOST_IP="127.0.0.1",
        CUDA_VISIBLE_DEVICES="",
        OMP_NUM_THREADS="1",
        PYTHONPATH=os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)])),
    )
    return dead_end


def describe() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = next((line.partition(": ")[2] for line in lines if "model name" in line), platform.machine())
    packages = ("torch", "detectron2", "clearml", "mlflow", "tensorboard", "wandb")
    return (
        f"{len(os.sched_getaffinity(0))} cores of {cpu}, {psutil.virtual_memory().total / 2**30:.0f} GiB of "
        f"memory, no GPU used.\nPython {platform.python_version()}, "
        + ", ".join(f"{name} {version(name)}" for name in packages)
        + "."
    )


def family(process: psutil.Process) -> list[psutil.Process]:
    return [process, *process.children(recursive=True)]


def cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    """From each process's CPU clock. psutil counts in ticks of 10 ms, too coarse for an idle one."""
    total = 0.0
    for process in processes:
        with suppress(OSError):
            total += time.clock_gettime(~process.pid << 3 | 2)  # What clock_getcpuclockid(3) returns.
    return total


def resident_mb(processes: Iterable[psutil.Process]) -> float:
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total / MB


def wait_until_quiet(processes: list[psutil.Process], seconds: float = 1, limit: float = 60) -> None:
    """Until none of them has used a tenth of a core for that long."""
    deadline = time.monotonic() + limit
    while time.monotonic() < deadline:
        before = [cpu_seconds([process]) for process in processes]
        time.sleep(seconds)
        if all(cpu_seconds([p]) - then < seconds / 10 for p, then in zip(processes, before, strict=True)):
            return
