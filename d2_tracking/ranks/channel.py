"""The monitor's connection to the other ranks, and requests from one rank to others over that connection."""

import json
import os
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from ..delivery.faults import log_errors
from ..journal import process
from ..util import CallThread
from .exchange import Exchange, Seat, announce, peek, put
from .lifelines import MOST_RANKS, Lifelines

T = TypeVar("T")

_CALL_SECONDS = 2.0  # How long a caller waits for the store.
_NEIGHBOURS = 16  # Ranks whose numbers are further apart are taken to be on different machines.
_NEWS_KEYS = ("ending", "released", "closing", "question")


class RankChannel(Exchange):
    """An `Exchange` whose methods give up if the store does not answer. It also owns the rank's `Lifelines`.

    A call to a store whose host is stopped blocks for half an hour, so calls run on a thread of their own.
    """

    def __init__(self, name: str, seat: Seat | None = None) -> None:
        seat = seat or Seat.in_process_group()
        self.is_at_own_launcher = seat.is_at_own_launcher
        has_lifelines = isinstance(seat.store, dist.TCPStore) and seat.size <= MOST_RANKS
        main_host = seat.store.host if has_lifelines else ""
        self.lifelines = Lifelines(seat.rank, main_host)
        self._must_connect_lifelines = has_lifelines
        self.broken = False  # Whether the store was lost without notice.
        self._news_count = 0
        self._overdue_call: Future[Any] | None = None
        self._calls = CallThread("channel")
        super().__init__(name, seat)

    @property
    def answers(self) -> bool:
        """Whether the store answers: it is not lost, and no call to it is overdue."""
        return not self.lost and (self._overdue_call is None or self._overdue_call.done())

    def news(self) -> list[Any] | None:
        """Return the values of the keys "ending", "released", "closing" and "question", in that order.

        Returns None if nothing was announced or asked since the last news, or the store does not answer.
        """
        count = self._call(lambda store: store.add("news", 0))
        if count is None or count == self._news_count:
            return None
        texts = self._call(lambda store: [peek(store, key) for key in _NEWS_KEYS])
        if texts is None:
            return None
        self._news_count = count
        return [json.loads(text or "null") for text in texts]

    def announce(self, key: str, value: Any) -> Any:
        """Set a key unless a rank has set it already. Return its value, or None without an answer."""
        text = self._call(lambda store: announce(store, key, json.dumps(value)), insist=True)
        return json.loads(text or "null")

    def ask(
        self, ranks: list[int], request: Any, seconds: float, is_over: Callable[[], object]
    ) -> dict[int, Any]:
        """Send a request to these ranks, and `gather` their answers. Only one rank may ask at a time."""
        name = os.urandom(6).hex()
        self.write(f"request/{name}", request)
        self.write("question", [name, ranks])
        self._call(lambda store: store.add("news", 1))
        return self.gather(f"answer/{name}", ranks, seconds, is_over)

    def answer(self, question: Any, respond: Callable[[Any], Any]) -> None:
        """Answer a question from the `news` with `respond(request)`, if it is for this rank."""
        name, ranks = question
        if self.rank not in ranks:
            return
        request = self.read(f"request/{name}")
        if request:
            self.post(f"answer/{name}", respond(request))

    def lead(self, work: Callable[[], str], seconds: float, is_over: Callable[[], object]) -> str:
        """Run `work` on only the first of the ranks that call this at about the same time.

        Returns its result on each of those ranks, or "" on a rank that it does not reach within `seconds`
        and before `is_over()`.
        """
        number = self.read("rounds") or 0
        leader = self.announce(f"leader/{number}", self.rank)
        if leader not in (None, self.rank):
            results = self.gather(f"result/{number}", [leader], seconds, is_over)
            return str(results.get(leader, ""))
        result = ""
        try:
            result = work()
        finally:
            self.post(f"result/{number}", result)
            self.write("rounds", number + 1)
        return result

    def tend_lifelines(self) -> None:
        """Connect the lifelines if that is still to do, and check them for ranks that have died."""
        if self.answers and self._must_connect_lifelines:
            with log_errors("reach the other ranks", lambda error: None):
                self._connect_lifelines()
        self.lifelines.check()

    def neighbours(self) -> dict[int, Any]:
        """Return the `ProcessId` of each rank that may be on this machine and has not closed its channel."""
        ranks = range(max(0, self.rank - _NEIGHBOURS), min(self.size, self.rank + _NEIGHBOURS))
        return self.latest("process", ranks) or {}

    def close(self) -> None:
        """Disconnect from the other ranks and from the store.

        Rank 0 lets the others go first, since torch prints a trace for each broken connection.
        """
        self.lifelines.close()
        self._call(self._unregister)
        if self.rank == 0 and self.answers:
            self.announce("closing", True)
            for _ in self._polls(_CALL_SECONDS):
                if not self._call(lambda store: store.add("linked", 0)):
                    break
        join_seconds = _CALL_SECONDS if self.answers else 0.1
        self.lost = True
        self._calls.call_within(0, lambda: setattr(self, "_store", None))
        self._calls.close()
        self._calls.thread.join(join_seconds)

    def _call(self, call: Callable[[Any], T], insist: bool = False) -> T | None:
        """Return `call(store)`, made on the channel's thread, or None if it fails or takes too long.

        While an earlier call is overdue, a new call is dropped. With `insist` it is queued all the same.
        """
        if self.lost or not (self.answers or insist):
            return None

        def call_unless_lost() -> T | None:
            with log_errors("reach the other ranks", self._mark_broken):
                if not self.lost:
                    return call(self._store)
            return None

        future = self._calls.call_within(_CALL_SECONDS, call_unless_lost)
        if future.done():
            return future.result()
        self._overdue_call = future
        return None

    def _connect(self, store: Any, name: str) -> None:
        self._calls.call_within(0, lambda: self._register(store, name))

    def _register(self, store: Any, name: str) -> None:
        """Connect to the store, publish this rank's process id, and count it among the connected ranks."""
        with log_errors("reach the other ranks", self._mark_broken):
            if isinstance(store, dist.TCPStore):
                # The given store has one connection, which is busy while torch waits for a key.
                store = dist.TCPStore(store.host, store.port, timeout=timedelta(minutes=30))
            super()._connect(store, name)
            put(self._store, f"process/{self.rank}", json.dumps(process.identify(os.getpid())))
            self._store.add("linked", 1)

    def _unregister(self, store: Any) -> None:
        store.set(f"process/{self.rank}", "")
        store.add("linked", -1)

    def _connect_lifelines(self) -> None:
        """Listen on rank 0. On another rank, connect to rank 0 if it has published its port."""
        if self.rank == 0:
            self._must_connect_lifelines = False
            self.write("lifelines", self.lifelines.listen())
            return
        invitation = self.read("lifelines")
        if invitation:
            self._must_connect_lifelines = False
            self.lifelines.attach(*invitation)

    def _mark_broken(self, error: Exception) -> None:
        self.lost = self.broken = True
