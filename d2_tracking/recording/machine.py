"""CPU, memory, disk and GPU statistics of the machine that records."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil

_GB = 1e9


class Machine:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._gpus = _gpu_readers()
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
        values |= {name: read() for name, read in self._gpus.items()}
        return {f"machine/{name}": round(float(value), 3) for name, value in values.items()}


def _cpu_seconds() -> tuple[float, float]:
    """Busy, and in all. `psutil.cpu_percent` keeps its baseline for each thread, and we sample on two."""
    times = psutil.cpu_times()._asdict()
    total = sum(seconds for kind, seconds in times.items() if not kind.startswith("guest"))
    return total - times["idle"] - times.get("iowait", 0), total


def _gpu_readers() -> dict[str, Callable[[], float]]:
    """NVML needs no CUDA context, so this neither takes GPU memory nor synchronises."""
    import pynvml as nvml

    quantities: dict[str, Callable[[Any], float]] = {
        "utilization_percent": lambda gpu: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu,
        "memory_used_gb": lambda gpu: nvml.nvmlDeviceGetMemoryInfo(gpu).used / _GB,
        "temperature_celsius": lambda gpu: nvml.nvmlDeviceGetTemperature(gpu, nvml.NVML_TEMPERATURE_GPU),
        "power_watts": lambda gpu: nvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
    }
    readers: dict[str, Callable[[], float]] = {}
    with suppress(nvml.NVMLError):  # No driver.
        nvml.nvmlInit()
        for index in range(nvml.nvmlDeviceGetCount()):
            for name, read in quantities.items():
                with suppress(nvml.NVMLError):  # Not every GPU has every sensor.
                    reader = partial(read, nvml.nvmlDeviceGetHandleByIndex(index))
                    reader()
                    readers[f"gpu{index}/{name}"] = reader
    return readers
