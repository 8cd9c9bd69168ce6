"""What a forward pass in training mode touches."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from detectron2.engine import TrainerBase
from detectron2.utils import events

from . import distributed
from .patches import diverted

_NOISY = (torch.nn.modules.batchnorm._NormBase, torch.nn.modules.dropout._DropoutNd)


def is_noisy(module: torch.nn.Module) -> bool:
    """Return whether its training mode keeps statistics, talks to other ranks or drops activations."""
    return isinstance(module, _NOISY) or type(module).__name__ in ("DropPath", "StochasticDepth")


class ModelState:
    """A copy of a model's buffers and attributes, which a forward pass in training mode may change.

    RetinaNet, for one, keeps a moving loss normaliser in a plain attribute. Parameters are not copied.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self._tables = [(t, dict(t)) for module in model.modules() for t in (vars(module), module._buffers)]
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
    """Hide the process group from this thread. DETR's losses all-reduce, which uneven shards deadlock on."""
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
    executor = getattr(getattr(trainer, "_trainer", trainer), "concurrent_executor", None)
    if executor is not None and not executor._shutdown:
        executor.submit(int).result()
