"""What an exception means for a run's status."""

import sys
import traceback
from collections.abc import Callable

from ..journal.records import Status
from . import limits

Verdict = tuple[Status, str]

# Asked when an exception ends this rank, which may be a mere effect of another rank's end.
witnesses: list[Callable[[], Verdict | None]] = []


def first_failure() -> Verdict | None:
    return next(filter(None, (witness() for witness in witnesses)), None)


def verdict_on(error: BaseException | None) -> Verdict | None:
    """None if it is no sign of trouble."""
    if isinstance(error, SystemExit):
        if error.code in (None, 0):
            return None
        # torch's spawn turns a rank's exception into `sys.exit(1)`.
        return verdict_on(error.__context__) or ("failed", f"exited with {error.code!r}")
    if isinstance(error, KeyboardInterrupt):
        return "stopped", "SIGINT (KeyboardInterrupt)"
    if error is None or isinstance(error, GeneratorExit):
        return None
    summary = f"{type(error).__name__}: {error}".splitlines()[0][:500]
    return "failed", f"{summary}\n\n{''.join(traceback.format_exception(error))}"


def shortened(reason: str) -> str:
    """A traceback's last lines matter most."""
    if len(reason) <= limits.REASON_LENGTH:
        return reason
    return f"{reason[:1000]}\n...\n{reason[1005 - limits.REASON_LENGTH :]}"


def fatal_error() -> BaseException | None:
    """While the process exits: the exception that ends it, if one can be seen."""
    interactive = hasattr(sys, "ps1")
    return sys.exc_info()[1] or (None if interactive else getattr(sys, "last_value", None))
