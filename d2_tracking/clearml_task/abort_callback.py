"""The function that a user gives to `Task.register_abort_callback`."""

import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

from ..delivery.boundary import contain
from ..plumbing.messages import logger
from ..plumbing.time_limit import call_within


class AbortCallback:
    """Calls the user's function on a thread of its own, as the SDK does, while training stops."""

    def __init__(self, function: Callable[[], Any], seconds: float) -> None:
        if not callable(function):
            raise TypeError(f"callback_function must be a function, not {function!r}.")
        if not seconds > 0:
            raise ValueError(f"callback_execution_timeout must be a positive number, not {seconds}.")
        self._function, self._seconds = function, seconds
        self._call: Future[None] | None = None
        self._deadline = 0.0

    def start(self) -> None:
        if self._call is None:
            self._deadline = time.monotonic() + self._seconds
            self._call = call_within(0, self._run)

    def wait(self, seconds: float = float("inf")) -> None:
        """If it has started, wait until it returns, its own time is up, or `seconds` have passed."""
        if self._call:
            wait([self._call], max(0, min(seconds, self._deadline - time.monotonic())))

    def _run(self) -> None:
        with contain("call back", lambda error: logger.warning("The abort callback raised %r.", error)):
            self._function()
