"""Ending the runs that are still open when the process exits."""

import atexit
import multiprocessing.util
import os
from typing import Protocol

from .outcome import fatal_error


class _Finishes(Protocol):
    @property
    def recording(self) -> object: ...

    def finish_at_exit(self, error: BaseException | None, is_latest: bool) -> None: ...


_recorders: list[_Finishes] = []
_registered_in: int | None = None
_old_error: BaseException | None = None


def remember(recorder: _Finishes) -> None:
    global _registered_in, _old_error
    _recorders[:] = [*(other for other in _recorders if other.recording and other is not recorder), recorder]
    _old_error = fatal_error()
    # Anew each time: handlers run last to first, and detectron2's closes the log that we still write to.
    atexit.unregister(_finish_all)
    atexit.register(_finish_all)
    if _registered_in != os.getpid():
        _registered_in = os.getpid()
        # In a rank this one comes first, while the exception that ends the rank can still be seen.
        multiprocessing.util.Finalize(None, _finish_all, exitpriority=100)


def _finish_all() -> None:
    error = fatal_error()
    for recorder in list(_recorders):
        recorder.finish_at_exit(None if error is _old_error else error, recorder is _recorders[-1])
    _recorders.clear()
