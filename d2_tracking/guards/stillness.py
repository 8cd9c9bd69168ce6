"""How long a rank has stood at one line with the same collectives, and which of those it waits for."""

from concurrent.futures import Future
from dataclasses import replace

from ..compat import collectives
from ..delivery.boundary import contain
from ..plumbing.time_limit import call_within
from .snapshots import Snapshot
from .stacks import Position

_READING_SECONDS = 20


class Stillness:
    """Adds to a snapshot how long the rank has stood still, and which collective it waits for.

    torch's flight recorder is slow to read, so it is read only after `patience` seconds without a change.
    """

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._seen: object = None
        self._since = 0.0
        self._reading: Future[list[collectives.Unfinished] | None] | None = None

    def forget(self) -> None:
        self._seen = None

    def added_to(self, snapshot: Snapshot, position: Position, now: float) -> Snapshot:
        counts = collectives.counts()
        if (seen := (position.calls, counts, snapshot.iteration)) != self._seen:
            self._seen, self._since, self._reading = seen, now, None
        snapshot = replace(snapshot, counts=counts, still=now - self._since)
        if not counts or snapshot.still < self._patience:
            return snapshot
        snapshot = replace(snapshot, stack=snapshot.stack or position.stack())
        self._reading = self._reading or call_within(0.1, _read)
        if not self._reading.done():
            return replace(snapshot, is_partial=snapshot.still < self._patience + _READING_SECONDS)
        if not (unfinished := self._reading.result()):
            return replace(snapshot, unfinished=None if unfinished is None else "")
        caller = Position.of_recorded(unfinished[0].frames)
        return replace(snapshot, unfinished=unfinished[0].operation, called_at=caller.place())


def _read() -> list[collectives.Unfinished] | None:
    with contain("read the flight recorder", lambda error: None):  # Its format is private to torch.
        return collectives.unfinished()
    return None
