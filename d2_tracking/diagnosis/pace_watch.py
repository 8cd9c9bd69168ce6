"""The thread that sums up a rank's steps, and on rank 0 compares all ranks and reports."""

import json
import socket
import threading
import time
from queue import SimpleQueue
from typing import Any

from ..delivery.boundary import contain
from ..plumbing.messages import logger
from ..ranks.cluster import usable_cores
from ..recording.console import AS_FINDING
from ..recording.findings import Finding
from . import pace
from .outlet import Outlet
from .pace import Bottleneck, Machine, RankPace
from .peers import Peers
from .stopwatch import Timing
from .windows import Window, Windows

_KEPT_WINDOWS = 5  # For a rank 0 that reads late.
_PATIENCE = 3.0  # For ranks that have not ended a window yet, or are not diagnosed.
_REST_PER_RANK = 0.025  # Between two comparisons, so that these take a small share of a core at any size.
_CLOSING_SECONDS = 0.5

Said = tuple[Machine, dict[int, Window]]  # By one rank. The windows are numbered from the training's start.


class PaceWatch:
    """Takes one training's timings from the training thread, and does all the work on a thread of its own."""

    def __init__(self, peers: Peers, outlet: Outlet) -> None:
        self._peers, self._outlet = peers, outlet
        self._queue: SimpleQueue[tuple[int, int, list[Timing], int | None] | None] = SimpleQueue()
        self.windows = Windows(peers.channel is not None)
        self._own: dict[int, Window] = {}
        self._standing: Bottleneck | None = None
        self._rested_at = 0.0
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="d2_tracking: pace", daemon=True)
        self._thread.start()

    def add(self, number: int, iteration: int, timings: list[Timing], workers: int | None) -> None:
        """Take the steps of a window that ends at this iteration. The training thread does no more."""
        self._queue.put((number, iteration, timings, workers))

    def close(self, has_failed: bool) -> None:
        """Stop. A training that has ended well first gives its last window a moment."""
        self._queue.put(None)
        self._thread.join(0 if has_failed else _CLOSING_SECONDS)
        self._is_closed = True

    def _run(self) -> None:
        with contain("watch the pace"):
            self._publish("")  # An earlier training's windows have the same numbers.
        machine = _machine()
        for number, iteration, timings, workers in iter(self._queue.get, None):
            if self._is_closed or self._peers.departure:
                continue
            with contain("watch the pace"):
                self._take(number, iteration, timings, machine._replace(workers=workers))

    def _take(self, number: int, iteration: int, timings: list[Timing], machine: Machine) -> None:
        window = None
        with contain("read the GPU's clock", lambda error: None):  # A broken GPU is for the script to meet.
            window = self.windows.summarise(number, timings)
        self._own = {each: kept for each, kept in self._own.items() if each > number - _KEPT_WINDOWS}
        self._own |= {number: window} if window else {}
        self._publish(json.dumps([number, machine, list(self._own.items())]))
        size = self._peers.channel.size if self._peers.channel else 1
        if self._peers.rank or not window or self._queue.qsize() > 2 or time.monotonic() < self._rested_at:
            return
        said = {0: (machine, self._own), **self._gather(number)}
        self._rested_at = time.monotonic() + _REST_PER_RANK * size if size > 8 and number > 1 else 0
        if not self._is_closed:
            self._compare(number, iteration, said, size)

    def _compare(self, number: int, iteration: int, said: dict[int, Said], size: int) -> None:
        latest = [windows[number] for _, windows in said.values() if number in windows]
        self._outlet.add_scalars(iteration, pace.series(latest))
        reports = {
            rank: RankPace(machine, windows[number - 1], windows[number])
            for rank, (machine, windows) in said.items()
            if {number - 1, number} <= windows.keys()
        }
        if not reports or (found := pace.bottleneck(reports, size, self._standing)) is self._standing:
            return
        self._standing = found
        if found:
            logger.warning("%s", found.text, extra=AS_FINDING)
            self._outlet.add_finding(Finding(found.kind, found.rank, iteration, found.text))
        else:
            logger.info("Nothing holds training back any more, as of iteration %d.", iteration)

    def _publish(self, text: str) -> None:
        if (channel := self._peers.channel) and channel.rank:
            channel.write(f"pace/{channel.rank}", text)

    def _gather(self, number: int) -> dict[int, Said]:
        """Read the other ranks' windows, once they have got as far as this one."""
        channel, found = self._peers.channel, dict[int, Said]()
        missing = list(range(1, channel.size)) if channel else []
        deadline, pause = time.monotonic() + _PATIENCE, 0.01 + len(missing) / 1000
        while channel and missing and time.monotonic() < deadline and not self._is_closed:
            time.sleep(pause)
            texts = channel.read([f"pace/{rank}" for rank in missing]) or []
            for rank, text in zip(missing, texts, strict=False):
                if text and (content := json.loads(text))[0] >= number:
                    found[rank] = _decoded(content)
            missing, pause = [rank for rank in missing if rank not in found], min(2 * pause, 1)
        return found


def _decoded(content: list[Any]) -> Said:
    return Machine(*content[1]), {number: Window(*window) for number, window in content[2]}


def _machine() -> Machine:
    cores = usable_cores()
    return Machine(socket.gethostname(), len(cores), min(cores), None)
