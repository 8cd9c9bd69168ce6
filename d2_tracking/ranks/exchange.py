"""Passing values between ranks through the process group's store.

No collective is used. It would pair with one of the training's own, and under NCCL it would block for as long
as any rank is missing.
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

SESSION = "d2_tracking/session"  # The key under which our `launch` names the job and attempt of a store.

_LONGEST_PAUSE = 0.25


def _never() -> bool:
    return False


@dataclass(frozen=True)
class Seat:
    """A job's store, this process's rank and the world size.

    Our `launch` knows these before there is a process group.
    """

    store: Any
    rank: int
    size: int
    is_at_own_launcher: bool = False  # Whether the process that spawned this rank hosts the store.

    @classmethod
    def in_process_group(cls) -> "Seat":
        """Return this process's seat in the default process group."""
        return cls(distributed.default_store(), int(dist.get_rank()), int(dist.get_world_size()))


class Exchange:
    """Shares JSON values with the other ranks that have opened an exchange of the same name.

    Each rank `post`s its own value under a topic, and any rank may `gather` the values of others:

        exchange.post("host", socket.gethostname())
        if exchange.rank == 0:
            hosts = exchange.gather("host", exchange.others, seconds=3)  # {1: "node1", 2: "node1"}

    Calls go straight to the store. They block while its host is stopped, and raise once the host has gone.
    `RankChannel` is the subclass that does neither.
    """

    def __init__(self, name: str, seat: Seat) -> None:
        self.rank = seat.rank
        self.size = seat.size
        self.others = [rank for rank in range(seat.size) if rank != seat.rank]
        self.lost = False  # Whether the store's host has left for good, or is about to.
        self._store: Any = None
        self._connect(seat.store, name)

    def post(self, topic: str, value: Any) -> None:
        """Set or replace this rank's value under a topic."""
        self.write(f"{topic}/{self.rank}", value)

    def latest(self, topic: str, ranks: Iterable[int]) -> dict[int, Any] | None:
        """Return the values that these ranks have posted, by rank, or None if the store does not answer."""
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
        """Wait for these ranks to post under a topic, and return the values that have arrived, by rank.

        Args:
            seconds: the longest wait.
            is_over: returns true to end the wait early, as when the job is ending.
            is_current: returns whether a value is the awaited one, and not an older one of the same topic.
        """
        missing = set(ranks)
        found: dict[int, Any] = {}
        for _ in self._polls(seconds, is_over, len(missing)):
            posted = self.latest(topic, sorted(missing)) or {}
            found |= {rank: value for rank, value in posted.items() if is_current(value)}
            missing -= found.keys()
            if not missing:
                break
        return dict(sorted(found.items()))

    def write(self, key: str, value: Any) -> None:
        """Set or replace the value of a key that all ranks share."""
        text = json.dumps(value)
        self._call(lambda store: put(store, key, text))

    def read(self, key: str) -> Any:
        """Return the value of a shared key, or None if it has no value or the store does not answer."""
        text = self._call(lambda store: peek(store, key))
        return json.loads(text or "null")

    def _polls(self, seconds: float, is_over: Callable[[], object] = _never, keys: int = 1) -> Iterator[None]:
        """Yield each time that the caller should poll the store, and once more when the wait has ended.

        The pauses grow with the wait and with the number of polled keys, since one process serves all ranks.
        """
        began = time.monotonic()
        waited = 0.0
        while waited < seconds and not self.lost and not is_over():
            time.sleep(min(0.005 + keys / 1000 + waited / 4, _LONGEST_PAUSE))
            yield
            waited = time.monotonic() - began
        yield

    def _connect(self, store: Any, name: str) -> None:
        self._store = prefixed_store(store, attempt_at(store, self.rank, self.size), name)

    def _call(self, call: Callable[[Any], T]) -> T | None:
        """Return `call(store)`. Every use of the store goes through here, so that a subclass can limit it."""
        return call(self._store)


def prefixed_store(store: Any, attempt: str, name: str) -> Any:
    """Return a view of the store that holds only the keys of one attempt and one exchange.

    The attempt is part of the prefix because torchrun keeps its store when it restarts the ranks.
    """
    return dist.PrefixStore(f"d2_tracking/{attempt}/{name}", store)


def attempt_at(store: Any, rank: int, size: int) -> str:
    """Return a name that all ranks of this attempt share, and that no earlier attempt at this store had.

    Under our `launch` that is the session's id. Otherwise each rank takes the first number that no earlier
    process has claimed. torchrun's count of restarts will not do, since it differs from machine to machine.
    """
    session = peek(store, SESSION)
    if session:
        return str(json.loads(session)[0])
    claims = {f"rank/{rank}": json.dumps(process.identify(os.getpid()))}
    machine = os.environ.get("GROUP_RANK")
    if machine:  # This rank's previous process may have died before it made its claim.
        claims[f"machine/{machine}"] = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    number = 0
    while True:
        attempt = f"{size}-{number}"
        keys = prefixed_store(store, attempt, "claims")
        is_over = keys.add("over", 0)
        if not is_over and all(announce(keys, key, claim) == claim for key, claim in claims.items()):
            return attempt
        keys.add("over", 1)
        number += 1


def announce(store: Any, key: str, text: str) -> str:
    """Set a key unless another process has set it first, and return the text that the key then holds."""
    # `compare_set` would do this, but in torch 1.13 it builds its result without the GIL, and crashes.
    if store.add(f"{key}/claims", 1) == 1:
        put(store, key, text)
        store.add("news", 1)
    return str(store.get(key).decode())


def put(store: Any, key: str, text: str) -> None:
    """Set a key, and count the write so that `peek` knows that the key exists."""
    store.set(key, text)
    store.add(f"{key}/writes", 1)


def peek(store: Any, key: str) -> str:
    """Return the text that was `put` under a key, or "" if there is none.

    The store's `get` would wait for a missing key, and older torch has no `check`.
    """
    if not store.add(f"{key}/writes", 0):
        return ""
    return str(store.get(key).decode())
