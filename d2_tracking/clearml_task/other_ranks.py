"""Ending every rank with code 0 when the main one calls `execute_remotely`.

Under `track` and our `launch` the monitors do that. This is for the ranks of any other launcher.
"""

import atexit
import multiprocessing.util
import os
import sys
import threading

from detectron2.utils import comm

from ..delivery.boundary import contain
from ..guards.monitored import is_monitored
from ..observe.events import TrainingStarted
from ..ranks.channel import RankChannel
from ..recording.job import job
from ..recording.subscribers import Order, Subscriber, on

_NAME, _KEY = "clearml", "leaving"
_TICK = 0.1


def listen() -> None:
    """On a rank other than the main one: until training starts, exit if `dismiss` is called there."""
    if _needs_telling() and not job.subscribers.find(_Listener):
        with contain(_Listener.purpose):
            job.subscribers.add(_Listener())


def dismiss() -> None:
    """On the main rank: have the others exit, and give them a moment for it."""
    if _needs_telling():
        channel = RankChannel(_NAME)
        channel.announce(_KEY, "1")
        channel.close()


def _needs_telling() -> bool:
    return comm.get_world_size() > 1 and not is_monitored()


class _Listener(Subscriber):
    """Waits on a thread for the main rank's word to exit, until training starts."""

    order, purpose = Order.TRACKING, "listen to the main rank"

    def __init__(self) -> None:
        self._channel, self._done, self._pid = RankChannel(_NAME), threading.Event(), os.getpid()
        self._thread = threading.Thread(target=self._listen, name="d2_tracking: ClearML", daemon=True)
        self._thread.start()
        atexit.register(self._stop)
        multiprocessing.util.Finalize(None, self._stop, exitpriority=99)

    @on(TrainingStarted)
    def _training_started(self, event: TrainingStarted) -> None:
        self._stop()
        job.subscribers.remove(self)

    def _stop(self) -> None:
        if self._pid == os.getpid():
            self._done.set()
            self._thread.join()

    def _listen(self) -> None:
        while not self._done.wait(_TICK) and not self._channel.lost:
            if self._channel.read([_KEY]) == ["1"]:
                sys.stdout.flush()
                self._channel.close()
                os._exit(0)  # The main thread may be in a collective, which the main rank will never join.
        self._channel.close()
