"""The time that records carry. Trackers order by it, so it never goes back, even if the wall clock does."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_last = (0.0, time.monotonic())  # The latest time that was given, and when.
_past: ContextVar[float | None] = ContextVar("past", default=None)


def now() -> float:
    """Return the wall clock's time. After that steps back, go on at half speed until it has caught up."""
    global _last
    if (past := _past.get()) is not None:
        return past
    given, at = _last
    moment = time.monotonic()
    result = max(time.time(), given + (moment - at) / 2)
    _last = result, moment
    return result


def move_past(earlier: float) -> None:
    """Make all later times follow one that another process recorded, perhaps by another clock."""
    global _last
    _last = max(now(), earlier + 0.001), time.monotonic()  # Trackers keep milliseconds.


@contextmanager
def standing_at(moment: float) -> Iterator[None]:
    """Have `now` give this time on the calling thread, for recording what happened earlier."""
    token = _past.set(moment)
    try:
        yield
    finally:
        _past.reset(token)
