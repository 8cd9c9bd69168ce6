"""The one place that catches broad exceptions, so that no fault of tracking reaches training."""

import os
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from types import TracebackType

from ..journal.redaction import redact
from ..util import is_first_time, logger, state_directory

_MOST_BYTES = 1 << 20


class log_errors:
    """Swallows any `Exception` that the block raises.

    Where errors are to be expected, `on_error` is given each. Without it, an error is taken for a bug of
    ours: there is one warning, and its traceback is added to the fault log.
    """

    def __init__(self, doing: str, on_error: Callable[[Exception], None] | None = None) -> None:
        self._doing = doing
        self._on_error = on_error

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> bool:
        return error is not None and self.swallows(error)

    def swallows(self, error: BaseException) -> bool:
        """Treat an error as the block would. Code that runs in every step saves two calls by this."""
        if not isinstance(error, Exception):
            return False
        if self._on_error:
            self._on_error(error)
        elif is_first_time((self._doing, type(error).__name__)):
            message = f"Tracking could not {self._doing} ({type(error).__name__}: {error})."
            logger.warning("%s Training goes on. %s", message, _keep_traceback(message, error))
        return True


def fault_log() -> Path:
    """Return the file of tracebacks. It is the user's, not a run's, since most processes have no run."""
    return state_directory() / "faults.log"


def _keep_traceback(message: str, error: Exception) -> str:
    """Return where the traceback now is, or the traceback itself if it could not be written."""
    path, trace = fault_log(), "".join(traceback.format_exception(error))
    entry = f"[{time.strftime('%Y-%m-%d %H:%M:%S')}] process {os.getpid()}: {message}\n{trace}\n"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        mode = "w" if path.exists() and path.stat().st_size > _MOST_BYTES else "a"
        with path.open(mode, encoding="utf-8", errors="backslashreplace") as file:
            file.write(redact(entry))
    except OSError:
        return f"\n{trace}"
    return f"For a bug report, the traceback is in {path}."
