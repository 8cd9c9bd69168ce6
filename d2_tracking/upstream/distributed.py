"""Using the private names of process groups, and asking torch about this rank's collectives.

Any thread may ask about the collectives, also during a hang.
"""

import math
import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from detectron2.utils import comm
from torch.distributed import distributed_c10d
from torch.nn.parallel import DistributedDataParallel

from ..util import counted
from .patches import wrapped

_BUFFER_SIZE = "TORCH_FR_BUFFER_SIZE"
_NCCL_BUFFER_SIZE = "TORCH_NCCL_TRACE_BUFFER_SIZE"
_RETHROW = "TORCH_NCCL_RETHROW_CUDA_ERRORS"


def has_group() -> bool:
    return bool(dist.is_available() and dist.is_initialized())


def has_local_group() -> bool:
    return comm._LOCAL_PROCESS_GROUP is not None


def create_local_group(machines: list[list[int]]) -> None:
    """Give detectron2 a process group for each machine. Every rank must call this.

    Args:
        machines: the global ranks on each machine.
    """
    size = len(machines[0])
    even = [list(range(first, first + size)) for first in range(0, dist.get_world_size(), size)]
    if machines == even and hasattr(comm, "create_local_process_group"):
        comm.create_local_process_group(size)  # Cached, so the script may call it again.
        return
    for ranks in machines:
        group = dist.new_group(ranks)
        if dist.get_rank() in ranks:
            comm._LOCAL_PROCESS_GROUP = group


def default_store() -> Any:
    """Return the process group's store, without its prefixes where torch lets us remove them."""
    store = dist.distributed_c10d._get_default_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return store


def cpu_ddp_allowed() -> AbstractContextManager[None]:
    """Drop the `device_ids` that detectron2 always gives DDP, which refuses them for a model on the CPU."""

    def construct(original: Callable[..., None], ddp: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        if all(parameter.device.type == "cpu" for parameter in module.parameters()):
            args = (None,) * len(args[:2]) + args[2:]
            kwargs = {key: kwargs[key] for key in kwargs.keys() - {"device_ids", "output_device"}}
        original(ddp, module, *args, **kwargs)

    return wrapped(DistributedDataParallel, "__init__", construct)


@dataclass(frozen=True)
class Unfinished:
    """A collective that this rank has queued, and that has not ended."""

    operation: str  # Such as "all_reduce of 6 values".
    frames: list[tuple[str, int, str]]  # The file, line and function of each call, the innermost first.


def collective_counts() -> dict[str, int]:
    """Return how many collectives this rank has queued, for each of its groups by name.

    Only differences between ranks mean anything, since older gloo starts from a random number.
    """
    if not has_group():
        return {}
    found = {}
    world = getattr(distributed_c10d, "_world", None)
    names = getattr(world, "pg_names", distributed_c10d._pg_names)
    for group, name in list(names.items()):
        with suppress(RuntimeError, AttributeError):  # Not every backend counts.
            found[str(name)] = int(group._get_sequence_number_for_group())
    return found


def switch_recorder_on() -> None:
    """Have torch's flight recorder follow the groups made from now on, unless the user has set it up."""
    is_set_up = _BUFFER_SIZE in os.environ or _NCCL_BUFFER_SIZE in os.environ
    if not is_set_up and torch.__version__ >= (2, 5):
        records_any_backend = hasattr(torch._C._distributed_c10d, "_dump_fr_trace")
        variable = _BUFFER_SIZE if records_any_backend else _NCCL_BUFFER_SIZE
        os.environ[variable] = "2000"  # As many collectives as newer versions keep for NCCL by default.


@contextmanager
def cuda_errors_left_to_python() -> Iterator[None]:
    """Keep the watchdogs of NCCL groups made in the block from aborting the process for a CUDA error.

    A watchdog meets such an error within 100 ms, before anyone could report it. The training thread meets it
    too, at its next call to the device.
    """
    if _RETHROW in os.environ:
        yield
        return
    os.environ[_RETHROW] = "0"
    try:
        yield
    finally:
        os.environ.pop(_RETHROW, None)


def unfinished_collective() -> list[Unfinished] | None:
    """Return the collectives that have not ended, the oldest first, or None without a flight recorder."""
    entries = []
    for name in ("_dump_nccl_trace", "_dump_fr_trace"):
        with suppress(AttributeError, RuntimeError):
            entries += pickle.loads(getattr(torch._C._distributed_c10d, name)()).get("entries", ())
    if not entries or not all("retired" in entry and "profiling_name" in entry for entry in entries):
        return None
    waiting = filter(_is_waiting_collective, entries)
    return [
        Unfinished(
            _operation(entry["profiling_name"], entry.get("input_sizes", ())),
            [(frame["filename"], frame["line"], frame["name"]) for frame in entry.get("frames", ())],
        )
        for entry in sorted(waiting, key=lambda entry: entry.get("time_created_ns", 0))
    ]


def _is_waiting_collective(entry: dict[str, Any]) -> bool:
    """Return whether an entry of the flight recorder has not ended, and is no send or receive."""
    has_ended = entry["retired"] or entry.get("state") == "completed"  # gloo's `state` stays "scheduled".
    return not has_ended and not entry.get("is_p2p")


def _operation(profiling_name: str, sizes: list[list[int]]) -> str:
    name = profiling_name.rpartition(":")[2]
    if "barrier" in name:
        return "barrier"
    values = sum(map(math.prod, sizes))
    if values == 0:
        return name
    return f"{name} of {counted(values, 'value')}"
