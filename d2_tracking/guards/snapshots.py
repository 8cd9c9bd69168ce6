"""What each rank says of itself, and what follows once the ranks' collectives are compared."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace

SLOW_PHASES = ("start-up", "evaluation", "checkpoint")
STOPPED, DEAD = "stopped by SIGSTOP or a debugger", "dead"
UNKNOWN = "stopped, dead, cut off or holding the GIL"
LEFT = "it has finished, or is outside both `track` and training"
UNGUARDED = f"it never has: no watchdog, or from the start {UNKNOWN}"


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
    beat: int = 0  # Tells a new snapshot from an old one.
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

    @classmethod
    def decode(cls, text: str) -> "Snapshot":
        return cls(**json.loads(text))

    def encode(self) -> str:
        return json.dumps(asdict(self))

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
        snapshot.silence in (STOPPED, DEAD) or snapshot.phase not in ("evaluation", "checkpoint")
        if snapshot.silence
        else snapshot.stalled >= seconds and not snapshot.is_partial
        for snapshot in snapshots
    )
