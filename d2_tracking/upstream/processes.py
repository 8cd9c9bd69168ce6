"""Using the private names of `multiprocessing`, and of the worker processes of torch's data loaders."""

import multiprocessing
import multiprocessing.util
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from multiprocessing import resource_tracker
from multiprocessing.reduction import ForkingPickler
from typing import Any

from torch.utils.data._utils import signal_handling

from .patches import afterwards, wrapped


def start_resource_tracker() -> bool:
    """Start `multiprocessing`'s resource tracker. Return False if it was running already.

    The tracker's process inherits this thread's signal mask.
    """
    tracker: Any = resource_tracker._resource_tracker
    missing = tracker._fd is None
    resource_tracker.ensure_running()
    return missing


def stop_resource_tracker() -> None:
    """Stop the resource tracker. Unlike its own `_stop`, this gives up if a process still holds its pipe."""
    tracker: Any = resource_tracker._resource_tracker
    pipe = tracker._fd
    pid = tracker._pid
    tracker._fd = tracker._pid = None
    with suppress(OSError, TypeError):
        os.close(pipe)
        deadline = time.monotonic() + 2
        while os.waitpid(pid, os.WNOHANG) == (0, 0) and time.monotonic() < deadline:
            time.sleep(0.01)


@contextmanager
def start_method_kept() -> Iterator[None]:
    """Put the start method back after the block.

    Spawning a process pins the start method, and the script's own `set_start_method` would then raise.
    """
    method = multiprocessing.get_start_method(allow_none=True)
    try:
        yield
    finally:
        multiprocessing.set_start_method(method, force=True)


def release_resources() -> None:
    """Free what `os._exit` would leak: named semaphores, sockets and their temporary directory."""
    registry = multiprocessing.util._finalizer_registry  # type: ignore[attr-defined]
    for key, finalizer in reversed(list(registry.items())):
        if key[0] in (0, -100):  # The other priorities wait for threads and processes.
            with suppress(OSError):
                finalizer()


def pass_to_children(value: object) -> None:
    """Have each process that this one spawns unpickle the value, before it unpickles its target."""
    multiprocessing.current_process()._config["d2_tracking"] = value  # type: ignore[attr-defined]


def override_pickling(reduce: Callable[[Any], Any]) -> None:
    """Let `reduce` pickle each object for other processes. It returns NotImplemented for the usual way."""
    ForkingPickler.reducer_override = staticmethod(reduce)  # type: ignore[assignment, method-assign]


def on_loader_worker_start(started: Callable[[], None]) -> AbstractContextManager[None]:
    """Have `started` run in each forked worker, after torch has set its signal handlers."""
    return wrapped(signal_handling, "_set_worker_signal_handlers", afterwards(lambda result: started()))


def around_loader_worker_check(around: Callable[[Callable[[], None]], None]) -> AbstractContextManager[None]:
    """Wrap the check by which torch's SIGCHLD handler raises when a loader worker has died."""
    return wrapped(signal_handling, "_error_if_any_worker_fails", around)
