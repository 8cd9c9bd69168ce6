"""Threads that keep slow work off the training thread."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from ..capture import limits
from ..delivery.faults import log_errors


class WorkQueue:
    """Makes calls in order on one thread, which lives only while calls wait. Their errors are logged.

    To bound the memory that waiting calls hold, ask `has_room` before `submit`.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._items: deque[tuple[str, Callable[[], None], int]] = deque()
        self._bytes = 0
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None

    def has_room(self, size: int) -> bool:
        """Return whether a call that holds so many bytes would stay within the limit."""
        return self._bytes + size <= limits.QUEUED_BYTES

    def submit(self, doing: str, work: Callable[[], None], size: int = 0) -> None:
        """Queue a call that holds `size` bytes. `doing` completes "Tracking could not ..." if it raises."""
        with self._changed:
            self._items.append((doing, work, size))
            self._bytes += size
            if self._thread is None:
                self._thread = _start(f"d2_tracking {self._name}", self._run)
            has_thread = self._thread is not None  # Read under the lock, since the thread may end at once.
        if not has_thread:
            self._run()

    def wait(self, seconds: float) -> bool:
        """Wait at most this long for the queued calls, and return whether all have been made."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._items, seconds)

    def finish(self, seconds: float) -> int:
        """Wait at most this long for the queued calls. Give up the rest, and return how many those are."""
        with self._changed:
            self.wait(seconds)
            left = len(self._items)
            self._items.clear()
            return left

    def _run(self) -> None:
        while True:
            with self._changed:
                if not self._items:
                    self._thread = None
                    self._changed.notify_all()
                    return
                doing, work, size = self._items[0]  # It stays queued while it runs, so that `wait` counts it.
            with log_errors(doing):
                work()
            with self._changed:
                self._bytes -= size
                if self._items:  # `finish` may have emptied the queue.
                    self._items.popleft()


class Ticker:
    """Calls a function on a thread of its own: at once, and then every so many seconds. Errors are logged."""

    def __init__(self, doing: str, seconds: float, tick: Callable[[], None]) -> None:
        self._stop = threading.Event()

        def run() -> None:
            while not self._stop.is_set():
                with log_errors(doing):
                    tick()
                self._stop.wait(seconds)

        self._thread = _start(f"d2_tracking: {doing}", run)

    def stop(self, seconds: float) -> None:
        """Make no more calls, and wait at most this long for one that is under way."""
        self._stop.set()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(seconds)


def _start(name: str, target: Callable[[], None]) -> threading.Thread | None:
    """Start a daemon thread and return it, or None if Python refuses to."""
    thread = threading.Thread(target=target, name=name, daemon=True)
    with suppress(RuntimeError):  # Python 3.12 starts no thread while it exits.
        thread.start()
        return thread
    return None
