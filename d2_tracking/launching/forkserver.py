"""Imported only by the fork server of a rank, and before anything that starts a thread.

A signal to the whole job must not end the loader workers while the rank finishes its step. And they
must end with the rank, which torch cannot see to, since their parent is the fork server.
"""

import multiprocessing
import multiprocessing.util
import signal
import sys

from ..guards.signals import STOP_SIGNALS, outlive_signals


def _in_worker(_: object) -> None:
    if (rank := multiprocessing.parent_process()) and rank.pid:
        outlive_signals(rank.pid, lambda: not rank.is_alive())


if "multiprocessing.forkserver import main" in " ".join(sys.orig_argv) and hasattr(signal, "sigtimedwait"):
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    multiprocessing.util.register_after_fork(_in_worker, _in_worker)
