"""Hiding the side effects of our own calls of the script's code: its model, and its data sets' functions.

A forward pass in training mode changes buffers, draws random numbers, puts scalars, and may call other ranks.
"""

import random
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import numpy as np
import torch
from detectron2.engine import TrainerBase
from detectron2.utils import events

from . import distributed
from .models import instances_in
from .patches import diverted

_NOISY = (torch.nn.modules.batchnorm._NormBase, torch.nn.modules.dropout._DropoutNd)

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)


def is_noisy(module: torch.nn.Module) -> bool:
    """Return whether a layer is a batch norm, a dropout or the like, which should stay in eval mode."""
    return isinstance(module, _NOISY) or type(module).__name__ in ("DropPath", "StochasticDepth")


class ModelState:
    """A copy of a model's buffers and attributes, which a forward pass in training mode may change.

    RetinaNet, for one, keeps a moving loss normaliser in a plain attribute. Parameters are not copied.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        tables = [table for module in model.modules() for table in (vars(module), module._buffers)]
        self._tables = [(table, dict(table)) for table in tables]
        self._buffers = [[buffer, buffer.clone(), buffer._version] for buffer in model.buffers()]

    def restore(self, thorough: bool = False) -> None:
        """Put the state back. `thorough` also finds writes through `.data`, but waits for the device."""
        for table, saved in self._tables:
            for key in table.keys() - saved.keys():
                del table[key]
            table.update(saved)
        for entry in self._buffers:
            buffer, saved, version = entry
            if buffer._version != version or (thorough and not torch.equal(buffer, saved)):
                buffer.copy_(saved)
                entry[2] = buffer._version


@contextmanager
def scratch_storage(iteration: int) -> Iterator[None]:
    """Send what the model puts inside the block to a storage that is thrown away.

    The storage is not entered, since that would look like a new training to those who watch storages.
    """
    events._CURRENT_STORAGE_STACK.append(events.EventStorage(iteration))
    try:
        yield
    finally:
        events._CURRENT_STORAGE_STACK.pop()


def alone() -> AbstractContextManager[None]:
    """Hide the process group from this thread.

    DETR's losses call `all_reduce`, which deadlocks if the ranks have different numbers of batches.
    """
    thread = threading.get_ident()
    if not distributed.has_group():
        return nullcontext()
    return diverted(
        torch.distributed, "is_initialized", lambda real: threading.get_ident() != thread and real()
    )


def await_metrics(trainer: TrainerBase | None) -> None:
    """Wait until the trainer has written its metrics.

    detectron2's main branch can do that on a thread, which uses the current storage and a collective.
    """
    inner_trainer = getattr(trainer, "_trainer", trainer)
    executor = getattr(inner_trainer, "concurrent_executor", None)
    if executor is not None and not executor._shutdown:
        executor.submit(int).result()  # It has one worker, so this empty task ends last.


def random_state_preserved() -> AbstractContextManager[None]:
    """Put back the state of the global generators when the block is left."""
    return _preserved(_global_generators())


def own_generators_preserved(function: Callable[..., Any]) -> AbstractContextManager[None]:
    """Put back the state of the generators among a function's global and enclosed variables."""
    function = getattr(function, "func", function)  # Out of a `partial`.
    variables = list(getattr(function, "__globals__", {}).values())
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # The variable has no value yet.
            variables.append(cell.cell_contents)
    return _preserved(instances_in(variables, GENERATORS, depth=1))


@contextmanager
def _preserved(generators: list[Any]) -> Iterator[None]:
    with ExitStack() as undo:
        for each in generators:
            if isinstance(each, np.random.Generator):
                undo.callback(setattr, each.bit_generator, "state", each.bit_generator.state)
            elif hasattr(each, "set_state"):  # NumPy's older kind, or torch's.
                undo.callback(each.set_state, each.get_state())
            elif not isinstance(each, random.SystemRandom):
                undo.callback(each.setstate, each.getstate())
        yield


def seed_generators(value: int, own: Sequence[Any] = ()) -> None:
    """Seed the global generators with `value`, and each generator in `own` with a seed derived from it."""
    for generator in _global_generators():
        _seed_one(generator, value)
    seeds = np.random.SeedSequence(value).generate_state(len(own)).tolist()
    for generator, number in zip(own, seeds, strict=True):
        _seed_one(generator, number)


def _seed_one(generator: Any, value: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(value).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(value)
    else:
        generator.seed(value)


def _global_generators() -> list[Any]:
    # `torch.manual_seed` would queue a seed for a CUDA that is not in use yet, and that cannot be undone.
    on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return [random, np.random, torch.default_generator, *on_gpus]
