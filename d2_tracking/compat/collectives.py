"""What torch knows of this rank's collectives. Any thread may ask, also during a hang."""

import math
import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch
from torch.distributed import distributed_c10d

from . import distributed

_BUFFER_SIZES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_RETHROW = "TORCH_NCCL_RETHROW_CUDA_ERRORS"


@dataclass(frozen=True)
class Unfinished:
    operation: str  # Such as "all_reduce of 6 values".
    frames: list[tuple[str, int, str]]  # The file, line and function of each call, the innermost first.


def counts() -> dict[str, int]:
    """Return how many collectives this rank has queued, for each of its groups by name.

    Only differences between ranks mean anything, since older gloo starts from a random number.
    """
    found = {}
    names = getattr(getattr(distributed_c10d, "_world", None), "pg_names", distributed_c10d._pg_names)
    for group, name in list(names.items()) if distributed.has_group() else ():
        with suppress(RuntimeError, AttributeError):  # Not every backend counts.
            found[str(name)] = int(group._get_sequence_number_for_group())
    return found


def switch_recorder_on() -> None:
    """Have torch's flight recorder follow the groups made from now on, unless the user has set it up."""
    if os.environ.keys().isdisjoint(_BUFFER_SIZES) and torch.__version__ >= (2, 5):
        is_for_nccl_only = not hasattr(torch._C._distributed_c10d, "_dump_fr_trace")
        os.environ[_BUFFER_SIZES[is_for_nccl_only]] = "2000"  # What newer versions keep for NCCL unasked.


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


def unfinished() -> list[Unfinished] | None:
    """Return the collectives that have not ended, the oldest first, or None without a flight recorder."""
    entries = []
    for name in ("_dump_nccl_trace", "_dump_fr_trace"):
        with suppress(AttributeError, RuntimeError):
            entries += pickle.loads(getattr(torch._C._distributed_c10d, name)()).get("entries", ())
    if not entries or not all("retired" in entry and "profiling_name" in entry for entry in entries):
        return None
    # On gloo, `state` stays "scheduled" for ever.
    ended = [each["retired"] or each.get("state") == "completed" or each.get("is_p2p") for each in entries]
    waiting = (entry for entry, has_ended in zip(entries, ended, strict=True) if not has_ended)
    return [
        Unfinished(
            _operation(entry["profiling_name"], entry.get("input_sizes", ())),
            [(frame["filename"], frame["line"], frame["name"]) for frame in entry.get("frames", ())],
        )
        for entry in sorted(waiting, key=lambda entry: entry.get("time_created_ns", 0))
    ]


def _operation(profiling_name: str, sizes: list[list[int]]) -> str:
    name, values = profiling_name.rpartition(":")[2], sum(map(math.prod, sizes))
    if "barrier" in name:
        return "barrier"
    return f"{name} of {values} value{'s' * (values != 1)}" if values else name
