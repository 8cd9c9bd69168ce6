"""How often the server may be asked. A team's runs share one limit on requests."""

import math
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from ..base import Busy, Target

# Seconds between looks while training goes on; the last repeats. The first come sooner, to find a wrong
# set-up. With the two requests that open a new run, no minute has more than six.
_GAPS = (3, 6, 17)
_GAPS_AFTER_FAILURE = (2, 2, 2, *_GAPS)  # The warning stands until a look has confirmed something.
_DEFAULT_PAUSE = 15  # After an HTTP 429 that does not say.
_QUIET_SECONDS = 60  # A limit that lasts longer is reported.


class Pace:
    """Spaces the requests that can wait, and makes all of them wait when the server says so."""

    def __init__(self, target: Target) -> None:
        self.held_until = -math.inf
        self._target = target
        self._limited_since: float | None = None
        self._asked_at, self._looks = -math.inf, 0
        self._gaps: tuple[int, ...] = ()

    def restart(self) -> None:
        """Begin afresh for a new connection. Every one but the first follows a failure."""
        self._looks, self._gaps = 0, _GAPS_AFTER_FAILURE if self._gaps else _GAPS

    def note_request(self, is_look: bool) -> None:
        """A look is a request that could wait, unlike those that open or end a run."""
        self._asked_at = time.monotonic()
        self._looks += is_look

    def note_answer(self) -> None:
        self._limited_since = None

    def is_due(self, idle_seconds: float = 0) -> bool:
        """Return whether it is time for a look. In training it must also have been quiet for this long."""
        now, gap = time.monotonic(), self._gaps[min(self._looks, len(self._gaps) - 1)]
        is_wanted = self._target.hurried or now - self._asked_at > max(gap, idle_seconds)
        return is_wanted and now >= self.held_until

    def hold(self, headers: Any) -> Busy:
        """Note an HTTP 429 that came with these headers, and return the error for it."""
        now = time.monotonic()
        self.held_until = now + max(1, _told_seconds(headers))
        self._limited_since = now if self._limited_since is None else self._limited_since
        return self._error()

    def check(self) -> None:
        """Raise `Busy` during a pause, if the limit lasts too long to pass over in silence."""
        since = self._limited_since
        if since is not None and self.held_until > max(time.monotonic(), since + _QUIET_SECONDS):
            raise self._error()

    def wait(self) -> None:
        """Sit out a short pause."""
        self.check()
        while (left := self.held_until - time.monotonic()) > 0:
            self._target.answered()
            time.sleep(min(1, left))

    def _error(self) -> Busy:
        seconds = self.held_until - time.monotonic()
        return Busy(
            f"the server limits the rate of requests (HTTP 429), and asks for a pause of {seconds:.0f} s. "
            "The limit is shared with your team's other runs",
            seconds,
        )


def _told_seconds(headers: Any) -> float:
    told = headers.get("Retry-After") or headers.get("RateLimit-Reset") or ""
    with suppress(ValueError):
        return float(told) if math.isfinite(float(told)) else _DEFAULT_PAUSE
    with suppress(ValueError, TypeError):  # A date, which the server's own clock goes with.
        sent = parsedate_to_datetime(headers["Date"]).timestamp() if "Date" in headers else time.time()
        return float(parsedate_to_datetime(told).timestamp() - sent)
    return _DEFAULT_PAUSE
