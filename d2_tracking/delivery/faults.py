"""`log_errors`, the one place that catches broad exceptions, so that no bug of ours stops a training."""

import os
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from types import TracebackType

from ..journal.redaction import redact
from ..util import is_first_time, logger, state_directory

_MAX_LOG_BYTES = 1 << 20  # A larger fault log is started afresh.


class log_errors:
    """A context manager that swallows any `Exception` that its block raises.

    Where errors are expected, pass `on_error`, which is called with each. Without it, an error is taken for
    a bug of ours: it is logged as "Tracking could not {doing}", and its traceback is added to the fault log.
    That happens once for each `doing` and type of error.
    """

    def __init__(self, doing: str, on_error: Callable[[Exception], None] | None = None) -> None:
        self._doing = doing
        self._on_error = on_error

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> bool:
        return error is not None and self.swallows(error)

    def swallows(self, error: BaseException) -> bool:
        """Handle an error as if the block had raised it. Return False if the caller must raise it again.

        Code that runs in every step calls this from an `except`, which saves the two calls of a `with`.
        """
        if not isinstance(error, Exception):
            return False
        if self._on_error:
            self._on_error(error)
        elif is_first_time((self._doing, type(error).__name__)):
            message = f"Tracking could not {self._doing} ({type(error).__name__}: {error})."
            logger.warning("%s Training goes on. %s", message, _keep_traceback(message, error))
        return True


def fault_log() -> Path:
    """Return the file of tracebacks. It is kept per user and not per run, as most processes have no run."""
    return state_directory() / "faults.log"


def _keep_traceback(message: str, error: Exception) -> str:
    """Add a traceback to the fault log and return a sentence on where it is, or else return the traceback."""
    path = fault_log()
    trace = "".join(traceback.format_exception(error))
    entry = f"[{time.strftime('%Y-%m-%d %H:%M:%S')}] process {os.getpid()}: {message}\n{trace}\n"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        is_full = path.exists() and path.stat().st_size > _MAX_LOG_BYTES
        mode = "w" if is_full else "a"
        with path.open(mode, encoding="utf-8", errors="backslashreplace") as file:
            file.write(redact(entry))
    except OSError:
        return f"\n{trace}"
    return f"For a bug report, the traceback is in {path}."
