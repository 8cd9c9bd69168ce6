"""The private side of process groups, and what differs between detectron2's versions about them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch.distributed as dist
from detectron2.utils import comm
from torch.nn.parallel import DistributedDataParallel

from .patches import wrapped


def has_group() -> bool:
    return bool(dist.is_available() and dist.is_initialized())


def has_local_group() -> bool:
    return comm._LOCAL_PROCESS_GROUP is not None


def create_local_group(machines: list[list[int]]) -> None:
    """Make each machine's group, in a collective. `machines` lists the ranks of each."""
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
