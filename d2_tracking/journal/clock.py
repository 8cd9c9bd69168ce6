"""The time that records carry. Trackers order by it, so it never goes back, even if the wall clock does."""

import time

_last = (0.0, time.monotonic())  # The latest time that was given, and when.


def now() -> float:
    """Return the wall clock's time. After that steps back, go on at half speed until it has caught up."""
    global _last
    given, at = _last
    moment = time.monotonic()
    result = max(time.time(), given + (moment - at) / 2)
    _last = result, moment
    return result


def move_past(earlier: float) -> None:
    """Make all later times follow one that another process recorded, perhaps by another clock."""
    global _last
    _last = max(now(), earlier + 0.001), time.monotonic()  # Trackers keep milliseconds.
