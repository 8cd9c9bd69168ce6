"""State that is spread over the ranks, so that no rank can save it alone."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.distributed import distributed_c10d as c10d
from torch.nn import Module
from torch.optim import Optimizer

from . import distributed, frames
from .models import search
from .patches import Original, wrapped, wrapped_for

# By name, since they come from several libraries, which need not be installed.
_SHARDED_MODULES = {"FullyShardedDataParallel", "FSDPModule", "DeepSpeedEngine"}
_SHARDED_TENSORS = {"DTensor", "ShardedTensor", "FlatParameter"}
_SHARDED_OPTIMIZERS = {"ZeroRedundancyOptimizer", "OSS", "DistributedFusedAdam", "DistributedFusedLAMB"}


class NeedsOtherRanks(Exception):
    """A collective was called where only one rank is at work."""


def sharded_model(models: Iterable[Module]) -> str | None:
    """Return the name of what shards any of the models."""
    for model in models:
        for thing in (*model.modules(), *model.parameters()):
            if names := _class_names(thing) & (_SHARDED_MODULES | _SHARDED_TENSORS):
                return min(names)
    return None


def sharded_optimizers(holders: Iterable[object]) -> list[Optimizer]:
    """Return the sharded optimizers among these things and their attributes, as in an inner trainer."""
    return search(holders, lambda thing: bool(_class_names(thing) & _SHARDED_OPTIMIZERS), depth=3)


@contextmanager
def without_state(optimizers: Iterable[Optimizer]) -> Iterator[None]:
    """Have the optimizers' `state_dict` give only their settings, which load as if no step had been taken."""

    def settings(optimizer: Optimizer, original: Original, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {**Optimizer.state_dict(optimizer), "state": {}}

    with ExitStack() as undo:
        for optimizer in optimizers:
            undo.enter_context(wrapped_for(optimizer, "state_dict", partial(settings, optimizer)))
        yield


@contextmanager
def no_collectives() -> Iterator[None]:
    """Keep this thread out of collectives, which would pair with whatever the other ranks are doing.

    A barrier is passed over, and any other raises `NeedsOtherRanks`.
    """
    thread = threading.get_ident()

    def barrier(original: Original, *args: Any, **kwargs: Any) -> Any:
        return None if threading.get_ident() == thread else original(*args, **kwargs)

    # Every collective begins with this check, also one that a script has imported by name.
    def check(original: Callable[[Any], bool], group: Any) -> bool:
        caller = sys._getframe(2)
        name = frames.collective(caller.f_globals["__name__"], caller.f_code.co_name)
        if name and threading.get_ident() == thread:
            raise NeedsOtherRanks(name)
        return original(group)

    with ExitStack() as undo:
        if distributed.has_group() and torch.distributed.get_world_size() > 1:
            undo.enter_context(wrapped(torch.distributed, "barrier", barrier))
            undo.enter_context(wrapped(c10d, "_rank_not_in_group", check))
        yield


def _class_names(thing: object) -> set[str]:
    return {kind.__name__ for kind in type(thing).__mro__}
