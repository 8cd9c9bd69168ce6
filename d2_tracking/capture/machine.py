"""Describes the machines that a job runs on, and samples the load of the CPU, memory, disk and GPUs."""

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
    """Return the job's hosts, ranks, GPUs, library versions and scheduler ids, as a run records them.

    `hosts` is empty if another launcher than ours has brought the ranks together.
    """
    ranks = int(comm.get_world_size())
    models = Counter(torch.cuda.get_device_properties(device).name for device in gpus_in_use())
    gpus = ", ".join(f"{count} x {model}" for model, count in models.items())
    machines = len(hosts) or 1
    if not hosts and distributed.has_local_group():
        machines = ranks // comm.get_local_size()
    if gpus and machines > 1:
        gpus += " on the first machine"
    facts = {
        "hosts": _describe_hosts(hosts, ranks, machines),
        "ranks": str(ranks),
        "gpus": gpus or "none",
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda or "none",
        "detectron2": str(detectron2.__version__),
    }
    return facts | cluster.attempt()


def _describe_hosts(hosts: Sequence[str], ranks: int, machines: int) -> str:
    """Name the first hosts and count the rest. Without `hosts`, use SLURM's node list or this host's name."""
    if not hosts and ranks > 1:
        task = cluster.current_task()
        if task and task.nodes:
            return task.nodes
    named = hosts[:_MOST_HOSTS] or [socket.gethostname()]
    text = ", ".join(named)
    if machines > len(named):
        text += f" and {machines - len(named)} more"
    return text


def gpus_in_use() -> list[int]:
    """Return torch's indices of the GPUs that hold this rank's tensors or belong to this machine's ranks.

    Call it on the training thread. It starts no CUDA context and waits for no device.
    """
    if not torch.cuda.is_initialized():
        return []
    ranks = comm.get_local_size() if distributed.has_local_group() else 1
    # Each of several ranks has the GPU of its local rank. A single process may use any.
    return [
        device
        for device in range(torch.cuda.device_count())
        if (ranks > 1 and device < ranks) or torch.cuda.memory_reserved(device)
    ]


def gpu_identities(devices: Sequence[int]) -> list[str]:
    """Return the UUIDs of torch's devices, by which `GpuReadings` finds them in NVML.

    torch's indices would not do, since NVML numbers all of the machine's GPUs and ignores
    CUDA_VISIBLE_DEVICES. Older torch has no UUIDs. That variable's entry then stands in, and may be a number.
    """
    listed = [each.strip() for each in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")]
    fallback = dict(enumerate(filter(None, listed)))
    return [str(getattr(torch.cuda.get_device_properties(n), "uuid", fallback.get(n, n))) for n in devices]


class GpuReadings:
    """Reads the load, memory, temperature and power of the GPUs that `gpu_identities` has named.

    It uses NVML, which needs no CUDA context, so it neither takes GPU memory nor synchronises a device.
    """

    def __init__(self, wanted: Sequence[str]) -> None:
        self._gpus: dict[int, Any] = {}  # NVML's handles, by its indices.
        if not wanted:
            return
        import pynvml as nvml

        self._errors = (nvml.NVMLError, AttributeError)
        self._quantities: dict[str, Callable[[Any], float]] = {
            "utilization_percent": lambda gpu: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu,
            "memory_used_gb": lambda gpu: nvml.nvmlDeviceGetMemoryInfo(gpu).used / _GB,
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
        """Return the readings that succeed. The GPUs are numbered as in `nvidia-smi`."""
        values = {}
        for index, gpu in self._gpus.items():
            for name, read in self._quantities.items():
                with suppress(*self._errors):  # A GPU may lack a sensor, and pynvml a function.
                    values[f"gpu{index}/{name}"] = read(gpu)
        return values


def _temperature(nvml: Any, gpu: Any) -> float:
    """Read a GPU's temperature. Older drivers and bindings lack the first call. CUDA 14 drops the second."""
    with suppress(AttributeError, nvml.NVMLError):
        return float(nvml.nvmlDeviceGetTemperatureV(gpu, nvml.NVML_TEMPERATURE_GPU))
    return float(nvml.nvmlDeviceGetTemperature(gpu, nvml.NVML_TEMPERATURE_GPU))


def _is_named(identity: str, index: int, uuid: str | bytes) -> bool:
    """Return whether an identity is a GPU's index or UUID. CUDA_VISIBLE_DEVICES may abbreviate a UUID."""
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
        """Return the value of each series. The CPU's is its mean load since the previous sample."""
        memory = psutil.virtual_memory()
        values = {
            "cpu_percent": 100 * self._cpu_load(),
            "memory_used_gb": (memory.total - memory.available) / _GB,
            "memory_percent": memory.percent,
        }
        with suppress(OSError):
            values["disk_free_gb"] = psutil.disk_usage(str(self._directory)).free / _GB
        values |= self._gpus.sample()
        return {f"machine/{name}": round(float(value), 3) for name, value in values.items()}

    def _cpu_load(self) -> float:
        """Return the busy share of the CPU's time since the last call.

        `psutil.cpu_percent` would not do: it keeps a baseline for each thread, and we sample on two.
        """
        busy_before, total_before = self._cpu
        self._cpu = _cpu_seconds()
        busy, total = self._cpu
        if total <= total_before:
            return 0
        return min(1, max(0, (busy - busy_before) / (total - total_before)))


def _cpu_seconds() -> tuple[float, float]:
    """Return the busy and the total seconds of all cores."""
    times = psutil.cpu_times()._asdict()
    total = sum(seconds for kind, seconds in times.items() if not kind.startswith("guest"))
    return total - times["idle"] - times.get("iowait", 0), total
