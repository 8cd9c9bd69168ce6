"""Snapshots of what each rank is doing: taking them, collecting them, and deciding if they show a hang."""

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

SLOW_PHASES = ("start-up", "evaluation", "checkpoint")  # A rank at work in these may take any time.

# The values of `Snapshot.silence`, as the report quotes them.
STOPPED = "stopped by SIGSTOP or a debugger"
_DEAD = "dead"
UNKNOWN = "stopped, dead, cut off or holding the GIL"
LEFT = "it has finished, or is outside both `track` and training"
_UNGUARDED = f"it never has: no watchdog, or from the start {UNKNOWN}"

_RECORDER_SECONDS = 20  # The longest that a report waits for a rank to read its flight recorder.


@dataclass(frozen=True)
class Snapshot:
    """What one rank is doing at one moment, as its watchdog publishes it."""

    rank: int
    phase: str = "start-up"  # Or "data", "step", "evaluation", "checkpoint"; "idle" outside training.
    waiting: str | None = None  # The collective that its stack shows, or "backward".
    place: str = ""  # Such as "train.py:88".
    iteration: int | None = None
    stalled: float = 0  # Seconds since it last made progress.
    stack: str = ""
    host: str = ""
    taken_at: float = 0  # By the rank's own clock. It only tells a new snapshot from an old one.
    silence: str | None = None  # Why the rank does not answer. The other fields are then its last known ones.
    still: float = 0  # Seconds for which its stack, its counts and its iteration have not changed.
    counts: dict[str, int] = field(default_factory=dict)  # The collectives it has queued, by process group.
    unfinished: str | None = None  # Its oldest unfinished collective, or "". None without a flight recorder.
    called_at: str = ""  # The place that called that collective.
    is_partial: bool = False  # Whether the rank is still reading its flight recorder.
    # `compared` sets these two.
    ahead: int = 0  # Its lead over each process group's last rank, in collectives, summed over the groups.
    lags: dict[str, int] = field(default_factory=dict)  # Its lag behind the first rank, by process group.

    @property
    def behind(self) -> int:
        return sum(self.lags.values())

    @property
    def whereabouts(self) -> tuple[object, ...]:
        """A value that is equal for ranks at the same line in the same iteration."""
        return self.phase, self.waiting, self.place, self.iteration


def compared(snapshots: Sequence[Snapshot]) -> list[Snapshot]:
    """Return the snapshots with `ahead` and `lags` filled in, and with waiting ranks counted as stalled.

    NCCL's collectives return once they are queued, so a rank that waits may be at any line, in any phase.
    """
    spans = _count_spans(snapshots)
    all_have_recorders = all(each.silence or each.unfinished is not None for each in snapshots)
    result = []
    for snapshot in snapshots:
        if not snapshot.silence:
            snapshot = _with_distances(snapshot, spans)
            if not all_have_recorders:  # Compare all ranks by the same evidence.
                snapshot = replace(snapshot, unfinished=None, called_at="")
        result.append(snapshot)
    waiters = waiting_among(result)
    for index, snapshot in enumerate(result):
        if snapshot.rank in waiters:
            result[index] = replace(snapshot, stalled=max(snapshot.stalled, snapshot.still))
    return result


def _count_spans(snapshots: Sequence[Snapshot]) -> dict[str, tuple[int, int]]:
    """Return each process group's lowest and highest count, among the ranks that answer or have left."""
    by_group = defaultdict(list)
    for snapshot in snapshots:
        if snapshot.silence in (None, LEFT):
            for group, count in snapshot.counts.items():
                by_group[group].append(count)
    return {group: (min(counts), max(counts)) for group, counts in by_group.items()}


def _with_distances(snapshot: Snapshot, spans: dict[str, tuple[int, int]]) -> Snapshot:
    ahead = 0
    lags = {}
    for group, count in snapshot.counts.items():
        lowest, highest = spans[group]
        ahead += count - lowest
        if count < highest:
            lags[group] = highest - count
    return replace(snapshot, ahead=ahead, lags=lags)


def waiting_among(snapshots: Sequence[Snapshot]) -> set[int]:
    """Return the answering ranks that wait for a collective.

    The flight recorder tells, if there is one. Otherwise a rank counts as waiting if it is ahead, or at the
    same line as a rank that is. The backward pass is no such line, since a rank may be computing there.
    """
    lines_of_waiters = {each.whereabouts for each in snapshots if each.ahead and each.waiting != "backward"}

    def is_waiting(snapshot: Snapshot) -> bool:
        if snapshot.unfinished is not None:
            return bool(snapshot.unfinished)
        return bool(snapshot.ahead) or snapshot.whereabouts in lines_of_waiters

    return {each.rank for each in snapshots if not each.silence and is_waiting(each)}


def is_hang(snapshots: Sequence[Snapshot], seconds: float) -> bool:
    """Return whether no rank can be expected to get any further. `seconds` is the option `hang_seconds`."""
    some_wait = waiting_among(snapshots) or any(each.waiting for each in snapshots if not each.silence)
    if not some_wait and any(each.silence == LEFT for each in snapshots):
        return False  # The job is ending, and some rank has more to do than the others.
    return all(_is_stuck(snapshot, seconds) for snapshot in snapshots)


def _is_stuck(snapshot: Snapshot, seconds: float) -> bool:
    if snapshot.silence:
        # A rank may fall silent while it works, since COCO's metrics are computed with the GIL held.
        return snapshot.silence in (STOPPED, _DEAD) or snapshot.phase not in ("evaluation", "checkpoint")
    return snapshot.stalled >= seconds and not snapshot.is_partial


class CollectiveProbe:
    """Adds to this rank's snapshots its counts of collectives, its time standing still, and what it awaits.

    torch's flight recorder is slow to read, so it is read only after `patience` seconds without a change,
    once, and on another thread.
    """

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._state: object = None
        self._changed_at = 0.0
        self._reading: Future[list[distributed.Unfinished] | None] | None = None

    def reset(self) -> None:
        """Count the time of standing still from the next snapshot."""
        self._state = None

    def complete(self, snapshot: Snapshot, position: StackPosition, now: float) -> Snapshot:
        """Return the snapshot with `counts` and `still`, and after a while with `stack` and `unfinished`."""
        counts = distributed.collective_counts()
        state = (position.calls, counts, snapshot.iteration)
        if state != self._state:
            self._state = state
            self._changed_at = now
            self._reading = None
        snapshot = replace(snapshot, counts=counts, still=now - self._changed_at)
        if not counts or snapshot.still < self._patience:
            return snapshot
        snapshot = replace(snapshot, stack=position.stack())
        if self._reading is None:
            self._reading = call_within(0.1, _read_flight_recorder)
        if not self._reading.done():
            return replace(snapshot, is_partial=snapshot.still < self._patience + _RECORDER_SECONDS)
        unfinished = self._reading.result()
        if unfinished is None:
            return snapshot
        if not unfinished:
            return replace(snapshot, unfinished="")
        caller = StackPosition.of_recorded(unfinished[0].frames, position.hooks)
        return replace(snapshot, unfinished=unfinished[0].operation, called_at=caller.place())


def _read_flight_recorder() -> list[distributed.Unfinished] | None:
    with log_errors("read the flight recorder", lambda error: None):  # Its format is private to torch.
        return distributed.unfinished_collective()
    return None


class SnapshotCollector:
    """Reads the ranks' snapshots during one stall.

    A rank whose snapshot has not changed for `silent_seconds` counts as silent.
    """

    def __init__(self, channel: RankChannel, silent_seconds: float) -> None:
        self._channel = channel
        self._silent_seconds = silent_seconds
        self._latest: dict[int, tuple[float, Snapshot]] = {}  # By rank, with the time it was first read.
        self._store_answered_at = time.monotonic()

    @property
    def is_cut_off(self) -> bool:
        """Whether the process group's store has not answered for `silent_seconds`."""
        return time.monotonic() - self._store_answered_at > self._silent_seconds

    def collect(self, ranks: Sequence[int]) -> list[Snapshot] | None:
        """Return the snapshots of these ranks, or None if the store does not answer."""
        posted = self._channel.latest("snapshot", ranks)
        if posted is None:
            return None
        now = time.monotonic()
        self._store_answered_at = now
        snapshots = []
        for rank in ranks:
            snapshot = Snapshot(**posted.get(rank, {"rank": rank}))
            if rank not in self._latest or self._latest[rank][1] != snapshot:
                self._latest[rank] = now, snapshot
            age = now - self._latest[rank][0]
            if age > self._silent_seconds:
                why = UNKNOWN if rank in posted else _UNGUARDED
                snapshot = replace(snapshot, silence=snapshot.silence or why)
            elif age > self._silent_seconds / 2:
                snapshot = replace(snapshot, stalled=0, still=0)  # It is too old to be evidence of a hang.
            snapshots.append(snapshot)
        if any(snapshot.silence for snapshot in snapshots):
            causes = self._causes_of_silence()
            for index, snapshot in enumerate(snapshots):
                if snapshot.silence and snapshot.rank in causes:
                    snapshots[index] = replace(snapshot, silence=causes[snapshot.rank])
        return snapshots

    def kill_stopped(self, snapshots: Sequence[Snapshot]) -> None:
        """Kill the stopped ranks of this machine, which cannot end themselves."""
        stopped = {snapshot.rank for snapshot in snapshots if snapshot.silence == STOPPED}
        for rank, identity in self._channel.neighbours().items():
            if rank in stopped and process.is_alive(identity):
                with suppress(psutil.Error):
                    psutil.Process(identity["pid"]).kill()

    def _causes_of_silence(self) -> dict[int, str]:
        """Return the value of `Snapshot.silence` for each rank of this machine that is dead or stopped."""
        causes = {}
        for rank, identity in self._channel.neighbours().items():
            with suppress(psutil.Error):
                is_alive = process.is_alive(identity)
                if is_alive is False:
                    causes[rank] = _DEAD
                elif is_alive and "stop" in psutil.Process(identity["pid"]).status():
                    causes[rank] = STOPPED
        return causes
