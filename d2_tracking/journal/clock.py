"""The clock that stamps records.

Trackers order records by their times, so this clock never goes back, even if the wall clock does.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_last = (0.0, time.monotonic())  # The latest result of `now`, and the monotonic clock at that moment.
_past: ContextVar[float | None] = ContextVar("past", default=None)


def now() -> float:
    """Return the time in epoch seconds.

    After the wall clock steps back, the result advances at half speed until the wall clock has caught up.
    """
    global _last
    past = _past.get()
    if past is not None:
        return past
    last_result, last_monotonic = _last
    monotonic = time.monotonic()
    result = max(time.time(), last_result + (monotonic - last_monotonic) / 2)
    _last = result, monotonic
    return result


def move_past(earlier: float) -> None:
    """Make `now` return only times after `earlier`, which may come from another machine's clock."""
    global _last
    _last = max(now(), earlier + 0.001), time.monotonic()  # Trackers keep milliseconds.


@contextmanager
def standing_at(moment: float) -> Iterator[None]:
    """Make `now` return `moment` on this thread during the block, to record what happened in the past."""
    token = _past.set(moment)
    try:
        yield
    finally:
        _past.reset(token)
