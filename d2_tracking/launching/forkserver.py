"""Imported only by the fork server of a rank, and before anything that starts a thread.

A signal to the whole job must not end the loader workers while the rank finishes its step. And they
must end with the rank, which torch cannot see to, since their parent is the fork server.
"""

import gc
import importlib
import multiprocessing
import multiprocessing.util
import signal
import sys

from ..ranks.signals import outlive_signals, stop_signals


def _in_worker(_: object) -> None:
    if (rank := multiprocessing.parent_process()) and rank.pid:
        outlive_signals(rank.pid, lambda: not rank.is_alive())


def _preload() -> None:
    """Collections take a fifth of the import's time. In a worker they would copy the shared pages too."""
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
