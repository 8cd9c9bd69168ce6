"""Where a job runs, and that machine's statistics: CPU, memory, disk and GPUs."""

import os
import platform
import socket
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import detectron2
import psutil
import torch
from detectron2.utils import comm

from ..upstream import distributed
from . import cluster

_MOST_HOSTS = 16

_GB = 1e9


def describe_environment(hosts: Sequence[str]) -> dict[str, str]:
    """Return the facts that apply. `hosts` is empty if another launcher has brought the ranks together."""
    ranks = int(comm.get_world_size())
    names = Counter(torch.cuda.get_device_properties(device).name for device in gpus_in_use())
    models = ", ".join(f"{count} x {name}" for name, count in names.items())
    machines = len(hosts) or (ranks // comm.get_local_size() if distributed.has_local_group() else 1)
    facts = {
        "hosts": _listed(hosts[:_MOST_HOSTS], machines) if hosts else _guessed_hosts(ranks, machines),
        "ranks": str(ranks),
        "gpus": f"{models} on the first machine" if models and machines > 1 else models or "none",
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda or "none",
        "detectron2": str(detectron2.__version__),
    }
    return facts | cluster.attempt()


def _listed(hosts: Sequence[str], machines: int) -> str:
    more = machines - len(hosts)
    return ", ".join(hosts) + (f" and {more} more" if more > 0 else "")


def _guessed_hosts(ranks: int, machines: int) -> str:
    task = cluster.current_task() if ranks > 1 else None
    if task and task.nodes:
        return task.nodes
    return _listed([socket.gethostname()], machines)


def gpus_in_use() -> list[int]:
    """Return torch's numbers of those that hold this rank's tensors, or belong to this machine's other ranks.

    Call it on the training thread. It starts no CUDA context and waits for no device.
    """
    if not torch.cuda.is_initialized():
        return []
    ranks = comm.get_local_size() if distributed.has_local_group() else 1
    shared = ranks if ranks > 1 else 0
    return [n for n in range(torch.cuda.device_count()) if n < shared or torch.cuda.memory_reserved(n)]


def gpu_identities(devices: Sequence[int]) -> list[str]:
    """Return devices' UUIDs. NVML numbers all of the machine's GPUs, whatever CUDA_VISIBLE_DEVICES says.

    Older torch does not tell the UUID. That variable's entry then stands in, which may be a number.
    """
    listed = [each.strip() for each in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")]
    fallback = dict(enumerate(filter(None, listed)))
    return [str(getattr(torch.cuda.get_device_properties(n), "uuid", fallback.get(n, n))) for n in devices]


class GpuReadings:
    """NVML needs no CUDA context, so this neither takes GPU memory nor synchronises."""

    def __init__(self, wanted: Sequence[str]) -> None:
        self._gpus: dict[int, Any] = {}
        if not wanted:
            return
        import pynvml as nvml

        self._errors = nvml.NVMLError, AttributeError
        self._quantities: dict[str, Callable[[Any], float]] = {
            "utilization_percent": lambda gpu: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu,
            "memory_used_gb": lambda gpu: nvml.nvmlDeviceGetMemoryInfo(gpu).used / 1e9,
            "temperature_celsius": lambda gpu: _temperature(nvml, gpu),
            "power_watts": lambda gpu: nvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
        }
        with suppress(nvml.NVMLError):  # No driver.
            nvml.nvmlInit()
            for index in range(nvml.nvmlDeviceGetCount()):
                with suppress(nvml.NVMLError):  # A GPU that has fallen off the bus, perhaps another job's.
                    gpu = nvml.nvmlDeviceGetHandleByIndex(index)
                    if any(_is_named(each, index, nvml.nvmlDeviceGetUUID(gpu)) for each in wanted):
                        self._gpus[index] = gpu

    def sample(self) -> dict[str, float]:
        """Return the readings that work, under the numbers that `nvidia-smi` gives the GPUs."""
        values = {}
        for index, gpu in self._gpus.items():
            for name, read in self._quantities.items():
                with suppress(*self._errors):  # Not every GPU has every sensor, nor every binding.
                    values[f"gpu{index}/{name}"] = read(gpu)
        return values


def _temperature(nvml: Any, gpu: Any) -> float:
    """Older drivers and bindings lack the first function, and CUDA 14 drops the second."""
    with suppress(AttributeError, nvml.NVMLError):
        return float(nvml.nvmlDeviceGetTemperatureV(gpu, nvml.NVML_TEMPERATURE_GPU))
    return float(nvml.nvmlDeviceGetTemperature(gpu, nvml.NVML_TEMPERATURE_GPU))


def _is_named(identity: str, index: int, uuid: str | bytes) -> bool:
    """CUDA_VISIBLE_DEVICES may give just the beginning of a UUID."""
    if identity.isdigit():
        return int(identity) == index
    return os.fsdecode(uuid).removeprefix("GPU-").startswith(identity.removeprefix("GPU-"))


class MachineStatistics:
    """Samples the machine's load as series under `machine/`."""

    def __init__(self, directory: Path, gpus: Sequence[str]) -> None:
        self._directory = directory
        self._gpus = GpuReadings(gpus)
        self._cpu = _cpu_seconds()

    def sample(self) -> dict[str, float]:
        memory = psutil.virtual_memory()
        before, self._cpu = self._cpu, _cpu_seconds()
        busy, total = (now - then for now, then in zip(self._cpu, before, strict=True))
        values = {
            "cpu_percent": 100 * min(1, max(0, busy / total)) if total > 0 else 0,
            "memory_used_gb": (memory.total - memory.available) / _GB,
            "memory_percent": memory.percent,
        }
        with suppress(OSError):
            values["disk_free_gb"] = psutil.disk_usage(str(self._directory)).free / _GB
        values |= self._gpus.sample()
        return {f"machine/{name}": round(float(value), 3) for name, value in values.items()}


def _cpu_seconds() -> tuple[float, float]:
    """Busy, and in all. `psutil.cpu_percent` keeps its baseline for each thread, and we sample on two."""
    times = psutil.cpu_times()._asdict()
    total = sum(seconds for kind, seconds in times.items() if not kind.startswith("guest"))
    return total - times["idle"] - times.get("iowait", 0), total
