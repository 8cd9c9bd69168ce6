"""What a forward pass in training mode touches, and the inside of the loaders that feed it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from detectron2.utils import events

from .patches import Patches

_NOISY = (torch.nn.modules.batchnorm._NormBase, torch.nn.modules.dropout._DropoutNd)


def is_noisy(module: Any) -> bool:
    """Whether its training mode keeps statistics, talks to other ranks or drops activations."""
    return isinstance(module, _NOISY) or type(module).__name__ in ("DropPath", "StochasticDepth")


class ModelState:
    """All but the parameters. RetinaNet, for one, keeps a moving loss normaliser in a plain attribute."""

    def __init__(self, model: Any) -> None:
        self._tables = [(t, dict(t)) for module in model.modules() for t in (vars(module), module._buffers)]
        self._buffers = [[buffer, buffer.clone(), buffer._version] for buffer in model.buffers()]

    def restore(self, thorough: bool = False) -> None:
        """`thorough` also finds writes through `.data`, at the price of waiting for the device."""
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
    """Takes what the model puts. Entering it would look like a new training to those who watch storages."""
    events._CURRENT_STORAGE_STACK.append(events.EventStorage(iteration))
    try:
        yield
    finally:
        events._CURRENT_STORAGE_STACK.pop()


@contextmanager
def alone() -> Iterator[None]:
    """This thread sees no process group. DETR's losses all-reduce, and uneven shards would deadlock there."""
    thread = threading.get_ident()
    patches = Patches()
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        patches.wrap(
            torch.distributed, "is_initialized", lambda real: threading.get_ident() != thread and real()
        )
    try:
        yield
    finally:
        patches.undo()


def await_metrics(trainer: Any) -> None:
    """main can write metrics on a thread, which uses the current storage and a collective."""
    executor = getattr(getattr(trainer, "_trainer", trainer), "concurrent_executor", None)
    if executor is not None and not executor._shutdown:
        executor.submit(int).result()


def mapped(loader: Any) -> tuple[Any, Callable[[Any], Any]] | None:
    """A loader's records and their mapper."""
    while loader is not None and not hasattr(loader, "_map_func"):
        loader = getattr(loader, "dataset", getattr(loader, "_dataset", None))
    return None if loader is None else (loader._dataset, getattr(loader._map_func, "_obj", loader._map_func))
