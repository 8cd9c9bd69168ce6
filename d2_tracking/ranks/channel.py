"""The monitor's line to the other ranks, which never blocks, and asking them questions over it."""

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

_PATIENCE = 2.0
_NEIGHBOURS = 16
_NEWS = ("ending", "released", "closing", "question")


class RankChannel(Exchange):
    """An `Exchange` whose methods give up if the store does not answer, and the ranks' lifelines.

    A call to a store whose host is stopped blocks for half an hour, so calls run on a thread of their own.
    """

    def __init__(self, name: str, seat: Seat | None = None) -> None:
        seat = seat or Seat.in_process_group()
        self.is_at_own_launcher = seat.is_at_own_launcher
        is_possible = isinstance(seat.store, dist.TCPStore) and seat.size <= MOST_RANKS
        self.lifelines = Lifelines(seat.rank, seat.store.host if is_possible else "")
        self._is_attached = not is_possible
        self.broken = False  # Whether the store was lost without notice.
        self._news = 0
        self._late: Future[Any] | None = None
        self._calls = CallThread("channel")
        super().__init__(name, seat)

    @property
    def answers(self) -> bool:
        return not self.lost and (self._late is None or self._late.done())

    def news(self) -> list[Any] | None:
        """Return the values of "ending", "released", "closing" and "question", if any has changed."""
        count = self._call(lambda store: store.add("news", 0))
        if count is None or count == self._news:
            return None
        texts = self._call(lambda store: [peek(store, key) for key in _NEWS])
        if texts is None:
            return None
        self._news = count
        return [json.loads(text or "null") for text in texts]

    def announce(self, key: str, value: Any) -> Any:
        """Write a value unless the key has one. Return the one that stands, or None without an answer."""
        standing = self._call(lambda store: announce(store, key, json.dumps(value)), insist=True)
        return json.loads(standing or "null")

    def broadcast(self, key: str, value: Any) -> None:
        """Replace a value of the news."""
        self.write(key, value)
        self._call(lambda store: store.add("news", 1))

    def tend_lifelines(self) -> None:
        """Connect them once rank 0 is ready for that, and look for ranks that have died."""
        if self.answers and not self._is_attached:
            with log_errors("reach the other ranks", lambda error: None):
                if self.rank == 0:
                    self._is_attached = True
                    self.write("lifelines", self.lifelines.listen())
                elif invitation := self.read("lifelines"):
                    self._is_attached = True
                    self.lifelines.attach(*invitation)
        self.lifelines.check()

    def neighbours(self) -> dict[int, Any]:
        """Return the process ids of the ranks that may be on this machine and have not left in good order."""
        ranks = range(max(0, self.rank - _NEIGHBOURS), min(self.size, self.rank + _NEIGHBOURS))
        return self.latest("process", ranks) or {}

    def close(self) -> None:
        """Hang up. Rank 0 lets the others go first, since torch prints a trace for each broken connection."""
        self.lifelines.close()
        self._call(lambda store: (store.set(f"process/{self.rank}", ""), store.add("linked", -1)))
        if self.rank == 0 and self.answers:
            self.announce("closing", True)
            for _ in self._turns(_PATIENCE):
                if not self._call(lambda store: store.add("linked", 0)):
                    break
        answered = self.answers
        self.lost = True
        self._calls.call_within(0, lambda: setattr(self, "_store", None))
        self._calls.close()
        self._calls.thread.join(_PATIENCE if answered else 0.1)

    def _call(self, call: Callable[[Any], T], insist: bool = False) -> T | None:
        if self.lost or not (self.answers or insist):
            return None

        def ask() -> T | None:
            with log_errors("reach the other ranks", self._lose):
                return None if self.lost else call(self._store)
            return None

        if (answer := self._calls.call_within(_PATIENCE, ask)).done():
            return answer.result()
        self._late = answer
        return None

    def _connect(self, store: Any, name: str) -> None:
        self._calls.call_within(0, lambda: self._link(store, name))

    def _link(self, store: Any, name: str) -> None:
        with log_errors("reach the other ranks", self._lose):
            if isinstance(store, dist.TCPStore):  # Its one connection is busy while torch waits for a key.
                store = dist.TCPStore(store.host, store.port, timeout=timedelta(minutes=30))
            super()._connect(store, name)
            put(self._store, f"process/{self.rank}", json.dumps(process.identify(os.getpid())))
            self._store.add("linked", 1)

    def _lose(self, error: Exception) -> None:
        self.lost = self.broken = True


class Questions:
    """Sends requests to other ranks and answers theirs. All waiting ends once `is_over` says so."""

    def __init__(self, channel: RankChannel, is_over: Callable[[], object]) -> None:
        self._channel = channel
        self._is_over = is_over

    def ask(self, ranks: list[int], request: Any, seconds: float) -> dict[int, Any]:
        """Return the answers that come in time. Only one rank may be asking at any moment."""
        name = os.urandom(6).hex()
        self._channel.write(f"request/{name}", request)
        self._channel.broadcast("question", [name, ranks])
        return self._channel.gather(f"answer/{name}", ranks, seconds, self._is_over)

    def answer(self, question: Any, respond: Callable[[Any], Any]) -> None:
        """Answer a question that the channel's news has brought, if it is for this rank."""
        name, asked = question
        if self._channel.rank in asked and (request := self._channel.read(f"request/{name}")):
            self._channel.post(f"answer/{name}", respond(request))

    def lead(self, work: Callable[[], str], seconds: float) -> str:
        """Of the ranks that call this at about the same time, one does the work. Each gets its text.

        The text is empty if it does not come in time.
        """
        channel = self._channel
        number = channel.read("rounds") or 0
        leader = channel.announce(f"leader/{number}", channel.rank)
        if leader not in (None, channel.rank):
            return str(channel.gather(f"result/{number}", [leader], seconds, self._is_over).get(leader, ""))
        result = ""
        try:
            result = work()
        finally:
            channel.post(f"result/{number}", result)
            channel.write("rounds", number + 1)
        return result
