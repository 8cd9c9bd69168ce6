"""A thread that steps one lane, and tries again after a failure."""

import threading
import time

from ..backends import TRACKERS
from ..backends.base import Busy, Gone, Unavailable
from .boundary import contain
from .delivery import Delivery
from .lane import Lane

_TICK = 0.25
_HURRIED_TICK = 0.02


class Worker:
    """Delivers one lane on a thread, and pauses longer the longer that keeps failing."""

    def __init__(self, delivery: Delivery, lane: Lane) -> None:
        self.lane = lane
        self.gone = False
        self.unsuitable = False  # Whether the SDK lacks something, so that trying again is of no use.
        self.failures = 0
        self.failed_at = 0.0
        self.busy_since: float | None = None
        self._delivery = delivery
        self._failing_since = 0.0
        self._pause = 0.0
        self._hurried_since: float | None = None
        self._stopped = False
        self._wake = threading.Event()
        threading.Thread(target=self._run, name=f"d2_tracking {lane.name}", daemon=True).start()

    def hurry(self) -> None:
        self._hurried_since = time.monotonic()
        self._wake.set()

    def stop(self) -> None:
        self._stopped = True
        self._wake.set()

    def _run(self) -> None:
        delivery, lane = self._delivery, self.lane
        while not self._stopped and not self.gone:
            self.busy_since = now = time.monotonic()
            self._pause = min(30, max(0.5, (now - self._failing_since) / 10)) if self.failures else 0.5
            with contain("deliver", self._failed):
                stepped = delivery.step_points() if lane is delivery.points else delivery.step_files(lane)
                self._pause = 0 if stepped else pause(self._hurried_since)
                if delivery.opened and lane.healthy:
                    self.failures = 0
                    delivery.set_problem(lane.name, None)
            self.busy_since = None
            if self._wake.wait(self._pause):
                self._wake.clear()

    def _failed(self, error: Exception) -> None:
        delivery, now = self._delivery, time.monotonic()
        if isinstance(error, Busy):  # The connection is sound, so it stays.
            self.lane.rewind()
            self._pause = max(self._pause, min(60, error.seconds))
        else:
            delivery.fail(self.lane)
        if not self.failures:
            self._failing_since = now
        delivery.progress.gone |= isinstance(error, Gone)
        lack = TRACKERS[delivery.tracker].sdk.explain(error)
        # One failure may be a lost reply or a restarting server, which nobody needs to hear of.
        if self.failures or lack or isinstance(error, Gone | Busy):
            plain = isinstance(error, Gone | Unavailable)
            problem = lack or (str(error) if plain else f"{type(error).__name__}: {error}")
            if (name := delivery.failed_uploads.pop(self.lane.name, None)) and not isinstance(error, Gone):
                problem = f"the upload of {name} failed: {problem}"
            delivery.set_problem(self.lane.name, problem)
        self.failures += 1
        self.failed_at = now
        self.gone = isinstance(error, Gone)
        self.unsuitable = bool(lack) and self.lane is delivery.points


def pause(hurried_since: float | None) -> float:
    """Short when the end begins, then longer: behind a long backlog, polling takes CPU from sending."""
    if hurried_since is None:
        return _TICK
    return min(_TICK, max(_HURRIED_TICK, (time.monotonic() - hurried_since) / 50))
