"""Passing values between ranks through the process group's store, and never through a collective.

A collective would pair with one of the training's own, and NCCL's block for as long as any rank is missing.
"""

import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist

from ..journal import process
from ..upstream import distributed

T = TypeVar("T")

SESSION = "d2_tracking/session"  # Where our `launch` says which job and attempt the store serves.

_LONGEST_PAUSE = 0.25


def _never() -> bool:
    return False


@dataclass(frozen=True)
class Seat:
    """A rank's place in its job. Our `launch` knows it before there is a process group."""

    store: Any
    rank: int
    size: int
    is_at_own_launcher: bool = False  # Whether the process that has spawned this rank hosts the store.

    @classmethod
    def in_process_group(cls) -> "Seat":
        return cls(distributed.default_store(), int(dist.get_rank()), int(dist.get_world_size()))


class Exchange:
    """One rank's side of the keys that the ranks share under a name. Values are anything that JSON holds.

    Each rank `post`s its own value under a topic, and any rank may `gather` those of others:

        exchange.post("host", socket.gethostname())
        if exchange.rank == 0:
            hosts = exchange.gather("host", exchange.others, seconds=3)  # {1: "node1", 2: "node1"}

    Calls go straight to the store, so they block while its host is stopped, and raise once it has gone.
    `RankChannel` is the exchange that does neither.
    """

    def __init__(self, name: str, seat: Seat) -> None:
        self.rank = seat.rank
        self.size = seat.size
        self.others = [rank for rank in range(seat.size) if rank != seat.rank]
        self.lost = False  # Whether the store's host has left for good, or is about to.
        self._store: Any = None
        self._connect(seat.store, name)

    def post(self, topic: str, value: Any) -> None:
        """Replace this rank's value under a topic."""
        self.write(f"{topic}/{self.rank}", value)

    def latest(self, topic: str, ranks: Iterable[int]) -> dict[int, Any] | None:
        """Return the value of each of these ranks that has posted one. None if the store does not answer."""
        texts = self._call(lambda store: {rank: peek(store, f"{topic}/{rank}") for rank in ranks})
        if texts is None:
            return None
        return {rank: json.loads(text) for rank, text in texts.items() if text}

    def gather(
        self,
        topic: str,
        ranks: Iterable[int],
        seconds: float,
        is_over: Callable[[], object] = _never,
        is_current: Callable[[Any], bool] = lambda value: True,
    ) -> dict[int, Any]:
        """Wait for these ranks to post under a topic, and return the values that have come, by rank.

        Args:
            seconds: the longest wait.
            is_over: ends the wait sooner, as when the job is ending.
            is_current: tells the awaited value from an earlier one under the same topic.
        """
        missing = set(ranks)
        found: dict[int, Any] = {}
        for _ in self._turns(seconds, is_over, len(missing)):
            posted = self.latest(topic, sorted(missing)) or {}
            found |= {rank: value for rank, value in posted.items() if is_current(value)}
            missing -= found.keys()
            if not missing:
                break
        return dict(sorted(found.items()))

    def write(self, key: str, value: Any) -> None:
        """Replace a value that belongs to no rank in particular."""
        text = json.dumps(value)
        self._call(lambda store: put(store, key, text))

    def read(self, key: str) -> Any:
        """Return what was written under a key. None if nothing was, or the store does not answer."""
        return json.loads(self._call(lambda store: peek(store, key)) or "null")

    def _turns(self, seconds: float, is_over: Callable[[], object] = _never, keys: int = 1) -> Iterator[None]:
        """Yield whenever it is time to look at some keys again, and once more when the wait has ended.

        The pauses grow with the wait and with the number of keys, since one process serves all ranks.
        """
        began = time.monotonic()
        waited = 0.0
        while waited < seconds and not self.lost and not is_over():
            time.sleep(min(0.005 + keys / 1000 + waited / 4, _LONGEST_PAUSE))
            yield
            waited = time.monotonic() - began
        yield

    def _connect(self, store: Any, name: str) -> None:
        self._store = board(store, attempt_at(store, self.rank, self.size), name)

    def _call(self, call: Callable[[Any], T]) -> T | None:
        return call(self._store)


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
