"""The GPUs that this job uses on this machine, and their readings from NVML."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from detectron2.utils import comm

from ..compat import distributed


def in_use() -> list[int]:
    """Return torch's numbers of those that hold this rank's tensors, or belong to this machine's other ranks.

    Call it on the training thread. It starts no CUDA context and waits for no device.
    """
    if not torch.cuda.is_initialized():
        return []
    ranks = comm.get_local_size() if distributed.has_local_group() else 1
    shared = ranks if ranks > 1 else 0
    return [n for n in range(torch.cuda.device_count()) if n < shared or torch.cuda.memory_reserved(n)]


def identities(devices: Sequence[int]) -> list[str]:
    """Return their UUIDs. NVML numbers all of the machine's GPUs, whatever CUDA_VISIBLE_DEVICES says.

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
        count = 0
        with suppress(nvml.NVMLError):  # No driver.
            nvml.nvmlInit()
            count = nvml.nvmlDeviceGetCount()
        for index in range(count):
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
