"""Prepares the fork server from which a spawned rank starts its loader workers.

Only the fork server imports this module, and it does so before anything that starts a thread.

A signal to the whole job must not end the workers while the rank finishes its step. But they must end with
the rank. torch cannot see to that, since their parent is the fork server.
"""

import gc
import importlib
import multiprocessing
import multiprocessing.util
import signal
import sys

from ..ranks.signals import outlive_signals, stop_signals


def _in_worker(_: object) -> None:
    rank = multiprocessing.parent_process()
    if rank and rank.pid:
        outlive_signals(rank.pid, lambda: not rank.is_alive())


def _preload() -> None:
    """Import torch and detectron2 once for all workers, and keep the garbage collector off their objects.

    Garbage collection takes a fifth of the import's time. In a worker it would also copy the shared pages.
    """
    gc.disable()
    try:
        for name in ("torch", "detectron2.data", "detectron2.engine"):
            importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()


if "multiprocessing.forkserver import main" in " ".join(sys.orig_argv):
    if hasattr(signal, "sigtimedwait"):
        signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals())
        multiprocessing.util.register_after_fork(_in_worker, _in_worker)
    _preload()
