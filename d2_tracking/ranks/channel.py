"""A rank's line to the others, through the process group's store and never through a collective."""

import json
import os
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Protocol, TypeVar

import torch.distributed as dist

from ..delivery.faults import log_errors
from ..journal import process
from ..upstream import distributed
from ..util import CallThread
from .lifelines import MOST_RANKS, Lifelines

T = TypeVar("T")

SESSION = "d2_tracking/session"  # Where our `launch` says which job and attempt the store serves.

_PATIENCE = 2.0
_NEIGHBOURS = 16
_NEWS = ("ending", "released", "closing", "question")


@dataclass(frozen=True)
class Seat:
    """A rank's place in its job. Our `launch` knows it before there is a process group."""

    store: Any
    rank: int
    size: int
    is_at_own_launcher: bool = False  # Whether the process that has spawned this rank hosts the store.


def board(store: Any, attempt: str, name: str) -> Any:
    """Return the keys of one guarded block. torchrun keeps its store when it restarts the ranks."""
    return dist.PrefixStore(f"d2_tracking/{attempt}/{name}", store)


def attempt_at(store: Any, rank: int, size: int) -> str:
    """Return a name that the ranks of this attempt share, and no earlier one at this store had.

    Without a session of our `launch`, that is the first number which no earlier process has used. torchrun's
    count of restarts will not do, since it differs from machine to machine.
    """
    if session := peek(store, SESSION):
        return str(json.loads(session)[0])
    claims = {f"rank/{rank}": json.dumps(process.identify(os.getpid()))}
    if machine := os.environ.get("GROUP_RANK"):  # For a rank whose last process died before its claim.
        claims[f"machine/{machine}"] = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    number = 0
    while True:
        keys = board(store, attempt := f"{size}-{number}", "claims")
        if not keys.add("over", 0) and all(announce(keys, key, own) == own for key, own in claims.items()):
            return attempt
        keys.add("over", 1)
        number += 1


def announce(store: Any, key: str, text: str) -> str:
    """Put a text under a key unless it has one, and return the text that stands."""
    # Not with `compare_set`, which in torch 1.13 builds its result without the GIL, and crashes.
    if store.add(f"{key}/claims", 1) == 1:
        put(store, key, text)
        store.add("news", 1)
    return str(store.get(key).decode())


def put(store: Any, key: str, text: str) -> None:
    store.set(key, text)
    store.add(f"{key}/writes", 1)


def peek(store: Any, key: str) -> str:
    """Read a key that may be missing. `get` would wait for it, and older torch has no `check`."""
    return str(store.get(key).decode()) if store.add(f"{key}/writes", 0) else ""


class RankChannel:
    """Reads and writes texts that all ranks share. Its methods return None if the store does not answer.

    A call to a store whose host is stopped blocks for half an hour, so calls run on a thread of their own.
    """

    def __init__(self, name: str, seat: Seat | None = None) -> None:
        seat = seat or Seat(distributed.default_store(), int(dist.get_rank()), int(dist.get_world_size()))
        self.rank, self.size, self.is_at_own_launcher = seat.rank, seat.size, seat.is_at_own_launcher
        is_possible = isinstance(seat.store, dist.TCPStore) and self.size <= MOST_RANKS
        self.lifelines = Lifelines(self.rank, seat.store.host if is_possible else "")
        self._is_attached = not is_possible
        self.lost = False  # For good: the store's host has left, or is about to.
        self.broken = False  # Lost without notice.
        self._store: Any = None
        self._news = 0
        self._late: Future[Any] | None = None
        self._calls = CallThread("channel")
        self._calls.call_within(0, lambda: self._connect(seat.store, name))

    @property
    def answers(self) -> bool:
        return not self.lost and (self._late is None or self._late.done())

    def news(self) -> list[str] | None:
        """Return the texts of "ending", "released", "closing" and "question", if any has changed."""
        count = self._call(lambda store: store.add("news", 0))
        if count in (None, self._news) or (texts := self.read(_NEWS)) is None:
            return None
        self._news = int(count or 0)
        return texts

    def tend_lifelines(self) -> None:
        """Connect them once rank 0 is ready for that, and look for ranks that have died."""
        if self.answers and not self._is_attached:
            with log_errors("reach the other ranks", lambda error: None):
                if self.rank == 0:
                    self._is_attached = True
                    self.write("lifelines", self.lifelines.listen())
                elif invitation := self.read_one("lifelines"):
                    self._is_attached = True
                    self.lifelines.attach(invitation)
        self.lifelines.check()

    def announce(self, key: str, text: str) -> str | None:
        return self._call(lambda store: announce(store, key, text), insist=True)

    def broadcast(self, key: str, text: str) -> None:
        """Replace a text of the news."""
        self.write(key, text)
        self._call(lambda store: store.add("news", 1))

    def write(self, key: str, text: str) -> None:
        self._call(lambda store: put(store, key, text))

    def read(self, keys: Iterable[str]) -> list[str] | None:
        return self._call(lambda store: [peek(store, key) for key in keys])

    def read_one(self, key: str) -> str:
        """Return an empty text if the key is missing, or the store does not answer."""
        return (self.read([key]) or [""])[0]

    def neighbours(self) -> dict[int, Any]:
        """Return the process ids of the ranks that may be on this machine and have not left in good order."""
        ranks = range(max(0, self.rank - _NEIGHBOURS), min(self.size, self.rank + _NEIGHBOURS))
        texts = self.read(f"process/{rank}" for rank in ranks) or []
        return {rank: json.loads(text) for rank, text in zip(ranks, texts, strict=False) if text}

    def close(self) -> None:
        """Hang up. Rank 0 lets the others go first, since torch prints a trace for each broken connection."""
        self.lifelines.close()
        self._call(lambda store: (store.set(f"process/{self.rank}", ""), store.add("linked", -1)))
        if self.rank == 0 and self.answers:
            self.announce("closing", "1")
            deadline = time.monotonic() + _PATIENCE
            while self._call(lambda store: store.add("linked", 0)) and time.monotonic() < deadline:
                time.sleep(0.02)
        answered, self.lost = self.answers, True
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

    def _connect(self, shared: Any, name: str) -> None:
        with log_errors("reach the other ranks", self._lose):
            own = shared
            if isinstance(shared, dist.TCPStore):  # Its one connection is busy while torch waits for a key.
                own = dist.TCPStore(shared.host, shared.port, timeout=timedelta(minutes=30))
            self._store = board(own, attempt_at(own, self.rank, self.size), name)
            put(self._store, f"process/{self.rank}", json.dumps(process.identify(os.getpid())))
            self._store.add("linked", 1)

    def _lose(self, error: Exception) -> None:
        self.lost = self.broken = True


class Questions:
    """Sends requests to other ranks and answers theirs, in JSON. All waiting ends once `is_over` says so."""

    def __init__(self, channel: RankChannel, is_over: Callable[[], bool]) -> None:
        self._channel, self._is_over = channel, is_over

    def ask(self, ranks: Iterable[int], request: Any, seconds: float) -> dict[int, Any]:
        """Return the answers that come in time. Only one rank may be asking at any moment."""
        name, asked = os.urandom(6).hex(), list(ranks)
        self._channel.write(f"request/{name}", json.dumps(request))
        self._channel.broadcast("question", json.dumps([name, asked]))
        texts = self._await({rank: f"answer/{name}/{rank}" for rank in asked}, seconds)
        return {rank: json.loads(text) for rank, text in texts.items()}

    def answer(self, question: str, respond: Callable[[Any], Any]) -> None:
        """Answer a question that the channel's news has brought, if it is for this rank."""
        (name, asked), channel = json.loads(question), self._channel
        if channel.rank in asked and (request := channel.read_one(f"request/{name}")):
            channel.write(f"answer/{name}/{channel.rank}", json.dumps(respond(json.loads(request))))

    def lead(self, work: Callable[[], str], seconds: float) -> str:
        """Of the ranks that call this at about the same time, one does the work. Each gets its text.

        The text is empty if it does not come in time.
        """
        channel = self._channel
        number = int(channel.read_one("rounds") or 0)
        leader = channel.announce(f"leader/{number}", str(channel.rank))
        if leader not in (None, str(channel.rank)):
            return str(json.loads(self._await({0: f"result/{number}"}, seconds).get(0, '""')))
        result = ""
        try:
            return (result := work())
        finally:
            channel.write(f"result/{number}", json.dumps(result))
            channel.write("rounds", str(number + 1))

    def _await(self, keys: dict[int, str], seconds: float) -> dict[int, str]:
        deadline, found = time.monotonic() + seconds, {}
        while True:
            is_last_look = self._is_over() or self._channel.lost or time.monotonic() > deadline
            missing = [rank for rank in keys if rank not in found]
            texts = self._channel.read([keys[rank] for rank in missing]) or []
            found.update({rank: text for rank, text in zip(missing, texts, strict=False) if text})
            if is_last_look or len(found) == len(keys):
                return found
            time.sleep(0.05)


class Peers(Protocol):
    """The guards' monitor is one. It emits `QuestionHeard`."""

    @property
    def rank(self) -> int: ...

    @property
    def channel(self) -> RankChannel | None:
        """None in a job of one process."""

    @property
    def shutdown(self) -> object:
        """Something true once the job is known to end."""
