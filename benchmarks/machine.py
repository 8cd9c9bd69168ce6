"""The machine that the benchmarks run on, and what its processes cost."""

import os
import platform
import time
from collections.abc import Iterable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[1]
MB = 1e6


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
