"""CPU, memory, disk and GPU statistics of the machine that records."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from .gpus import GpuReadings

_GB = 1e9


class Machine:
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
