"""What each rank says of itself in a hang, and what follows from comparing the ranks' collectives."""

import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace

import psutil

from ...delivery.faults import log_errors
from ...journal import process
from ...ranks.channel import RankChannel
from ...ranks.stacks import StackPosition
from ...upstream import distributed
from ...util import call_within

SLOW_PHASES = ("start-up", "evaluation", "checkpoint")
STOPPED, _DEAD = "stopped by SIGSTOP or a debugger", "dead"
UNKNOWN = "stopped, dead, cut off or holding the GIL"
LEFT = "it has finished, or is outside both `track` and training"
_UNGUARDED = f"it never has: no watchdog, or from the start {UNKNOWN}"

_READING_SECONDS = 20


@dataclass(frozen=True)
class Snapshot:
    """What one rank is doing at one moment, as its watchdog publishes it."""

    rank: int
    phase: str = "start-up"  # Or "data", "step", "evaluation", "checkpoint"; "idle" outside training.
    waiting: str | None = None  # The collective that its stack shows, or "backward".
    place: str = ""
    iteration: int | None = None
    stalled: float = 0  # Seconds since it last made progress.
    stack: str = ""
    host: str = ""
    taken_at: float = 0  # By the rank's own clock. It only tells a new snapshot from an old one.
    silence: str | None = None  # Why it does not answer. The rest is then what it said last.
    still: float = 0  # Seconds for which neither its stack nor its counts have changed.
    counts: dict[str, int] = field(default_factory=dict)  # Of the collectives that it has queued, by group.
    # Its oldest collective that has not ended, and where that was called. None without a flight recorder.
    unfinished: str | None = None
    called_at: str = ""
    is_partial: bool = False  # Whether it is still reading its flight recorder.
    # `compared` sets these: by how many collectives it leads the last rank, and lags the first in each group.
    ahead: int = 0
    lags: dict[str, int] = field(default_factory=dict)

    @property
    def behind(self) -> int:
        return sum(self.lags.values())

    @property
    def whereabouts(self) -> tuple[object, ...]:
        return self.phase, self.waiting, self.place, self.iteration


def compared(snapshots: Sequence[Snapshot]) -> list[Snapshot]:
    """Add how far each rank is ahead or behind, and count one that waits for others as stalled.

    NCCL's collectives return once they are queued, so a rank that waits may be at any line, in any phase.
    """
    answering = [snapshot for snapshot in snapshots if not snapshot.silence]
    by_group = defaultdict(list)
    for snapshot in (each for each in snapshots if each.silence in (None, LEFT)):
        for group, count in snapshot.counts.items():
            by_group[group].append(count)
    spans = {group: (min(counts), max(counts)) for group, counts in by_group.items()}
    all_record = all(snapshot.unfinished is not None for snapshot in answering)
    found = [
        snapshot
        if snapshot.silence
        else replace(
            snapshot,
            ahead=sum(count - spans[group][0] for group, count in snapshot.counts.items()),
            lags={group: spans[group][1] - n for group, n in snapshot.counts.items() if n < spans[group][1]},
            unfinished=snapshot.unfinished if all_record else None,
            called_at=snapshot.called_at if all_record else "",
        )
        for snapshot in snapshots
    ]
    waiters = waiting_among(found)
    return [replace(s, stalled=max(s.stalled, s.still)) if s.rank in waiters else s for s in found]


def waiting_among(snapshots: Sequence[Snapshot]) -> set[int]:
    """Return the ranks that wait for a collective.

    Without a flight recorder, take those that are ahead, and those at the same line unless it computes much.
    """
    places = {each.whereabouts for each in snapshots if each.ahead and each.waiting != "backward"}
    return {
        each.rank
        for each in snapshots
        if not each.silence
        and ((each.ahead or each.whereabouts in places) if each.unfinished is None else each.unfinished)
    }


def is_hang(snapshots: Sequence[Snapshot], seconds: float) -> bool:
    """Return whether no rank can be expected to get any further."""
    is_awaited = waiting_among(snapshots) or any(each.waiting for each in snapshots if not each.silence)
    if not is_awaited and any(each.silence == LEFT for each in snapshots):
        return False  # The job is ending, and some rank has more to do than the others.
    return all(
        # COCO's metrics are computed with the GIL held.
        snapshot.silence in (STOPPED, _DEAD) or snapshot.phase not in ("evaluation", "checkpoint")
        if snapshot.silence
        else snapshot.stalled >= seconds and not snapshot.is_partial
        for snapshot in snapshots
    )


class Stillness:
    """Adds to a snapshot how long the rank has stood still, and which collective it waits for.

    torch's flight recorder is slow to read, so it is read only after `patience` seconds without a change.
    """

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._seen: object = None
        self._since = 0.0
        self._reading: Future[list[distributed.Unfinished] | None] | None = None

    def forget(self) -> None:
        self._seen = None

    def added_to(self, snapshot: Snapshot, position: StackPosition, now: float) -> Snapshot:
        counts = distributed.collective_counts()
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
        caller = StackPosition.of_recorded(unfinished[0].frames, position.hooks)
        return replace(snapshot, unfinished=unfinished[0].operation, called_at=caller.place())


def _read() -> list[distributed.Unfinished] | None:
    with log_errors("read the flight recorder", lambda error: None):  # Its format is private to torch.
        return distributed.unfinished_collective()
    return None


class SnapshotCollector:
    """Reads the ranks' snapshots during one stall. A rank whose snapshot stops changing counts as silent."""

    def __init__(self, channel: RankChannel, silent_seconds: float) -> None:
        self._channel = channel
        self._silent_seconds = silent_seconds
        self._heard: dict[int, tuple[float, Snapshot]] = {}  # Each rank's latest, and when that was new.
        self._answered = time.monotonic()

    @property
    def cut_off(self) -> bool:
        return time.monotonic() - self._answered > self._silent_seconds

    def collect(self, ranks: Sequence[int]) -> list[Snapshot] | None:
        """Return the snapshots of these ranks, or None if the store does not answer."""
        posted = self._channel.latest("snapshot", ranks)
        if posted is None:
            return None
        now = self._answered = time.monotonic()
        snapshots = []
        for rank in ranks:
            snapshot = Snapshot(**posted.get(rank, {"rank": rank}))
            if rank not in self._heard or self._heard[rank][1] != snapshot:
                self._heard[rank] = now, snapshot
            when = self._heard[rank][0]
            if now - when > self._silent_seconds:
                why = UNKNOWN if rank in posted else _UNGUARDED
                snapshot = replace(snapshot, silence=snapshot.silence or why)
            elif now - when > self._silent_seconds / 2:
                snapshot = replace(snapshot, stalled=0, still=0)  # Too old to convict it on.
            snapshots.append(snapshot)
        return self._diagnosed(snapshots) if any(snapshot.silence for snapshot in snapshots) else snapshots

    def kill(self, snapshots: Sequence[Snapshot]) -> None:
        """Kill the stopped ranks of this machine, which cannot end themselves."""
        stopped = {snapshot.rank for snapshot in snapshots if snapshot.silence == STOPPED}
        for rank, identity in self._channel.neighbours().items():
            if rank in stopped and process.is_alive(identity):
                with suppress(psutil.Error):
                    psutil.Process(identity["pid"]).kill()

    def _diagnosed(self, snapshots: list[Snapshot]) -> list[Snapshot]:
        causes = {}
        for rank, identity in self._channel.neighbours().items():
            with suppress(psutil.Error):
                if (alive := process.is_alive(identity)) is False:
                    causes[rank] = _DEAD
                elif alive and "stop" in psutil.Process(identity["pid"]).status():
                    causes[rank] = STOPPED
        return [replace(s, silence=causes.get(s.rank, s.silence)) if s.silence else s for s in snapshots]
