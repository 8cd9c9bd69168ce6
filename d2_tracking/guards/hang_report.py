"""From what each rank says of itself to a verdict, and to a report that stays short on many ranks."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from itertools import groupby

SLOW_PHASES = ("start-up", "evaluation", "checkpoint")
_MOST_GROUPS = 4
_MOST_RANGES = 6


@dataclass(frozen=True)
class Snapshot:
    rank: int
    phase: str = "start-up"  # Or "data", "step", "evaluation", "checkpoint"; "idle" outside training.
    waiting: str | None = None  # The collective that it is in, or "backward".
    place: str = ""
    iteration: int | None = None
    stalled: float = 0  # Seconds since it last made progress.
    stack: str = ""
    host: str = ""
    beat: int = 0  # Tells a new snapshot from an old one.
    silence: str | None = None  # Why it does not answer. The rest is then what it said last.

    @classmethod
    def decode(cls, text: str) -> "Snapshot":
        return cls(**json.loads(text))

    def encode(self) -> str:
        return json.dumps(asdict(self))


STOPPED, DEAD = "stopped by SIGSTOP or a debugger", "dead"
UNKNOWN = "stopped, dead, cut off or holding the GIL"
UNGUARDED = f"it never has: no watchdog, or from the start {UNKNOWN}"


def is_hang(snapshots: Iterable[Snapshot], seconds: float) -> bool:
    """Return whether no rank can be expected to get any further."""
    return all(
        # COCO's metrics are computed with the GIL held.
        snapshot.silence in (STOPPED, DEAD) or snapshot.phase not in ("evaluation", "checkpoint")
        if snapshot.silence
        else snapshot.stalled >= seconds
        for snapshot in snapshots
    )


def headline(snapshots: Sequence[Snapshot]) -> str:
    groups = _grouped(
        snapshots, lambda s: (s.silence,) if s.silence else (s.phase, s.waiting, s.place, s.iteration)
    )
    shown, others = _selection(groups)
    clauses = [_clause(group, is_first=group is shown[0]) for group in shown]
    return "; ".join(clauses + ([f"{others} more ranks are elsewhere"] if others else []))


def report(snapshots: Sequence[Snapshot]) -> str:
    answering = [snapshot for snapshot in snapshots if snapshot.stack and not snapshot.silence]
    shown, others = _selection(_grouped(answering, lambda snapshot: snapshot.stack))
    stacks = [f"Stack of {_ranks(group)}{_host(group)}:\n{group[0].stack}" for group in shown]
    rest = [f"{others} more ranks have other stacks."] if others else []
    return "\n\n".join([f"Training hangs: {headline(snapshots)}.", *stacks, *rest])


def _grouped(snapshots: Iterable[Snapshot], key: Callable[[Snapshot], object]) -> list[list[Snapshot]]:
    """Group ranks, the likeliest culprits first: the silent, then the few, then those that do not wait."""
    groups: dict[object, list[Snapshot]] = {}
    for snapshot in snapshots:
        groups.setdefault(key(snapshot), []).append(snapshot)
    return sorted(
        groups.values(),
        key=lambda group: (
            not group[0].silence,
            len(group),
            bool(group[0].waiting),
            group[0].waiting == "backward",
            group[0].rank,
        ),
    )


def _selection(groups: list[list[Snapshot]]) -> tuple[list[list[Snapshot]], int]:
    """Return the first groups and the largest, and how many ranks that leaves out."""
    if len(groups) <= _MOST_GROUPS:
        return groups, 0
    return [*groups[: _MOST_GROUPS - 1], groups[-1]], sum(map(len, groups[_MOST_GROUPS - 1 : -1]))


def _clause(group: list[Snapshot], is_first: bool) -> str:
    one, first = len(group) == 1, group[0]
    if first.silence:
        seen = f", last seen in {_doing(first)}" if one and first.place else ""
        return f"{_ranks(group)}{_host(group)} {'does' if one else 'do'} not answer ({first.silence}){seen}"
    seconds = min(snapshot.stalled for snapshot in group)
    if is_first and seconds >= 1:
        verb = f"{'has' if one else 'have'} {'waited' if first.waiting or first.phase == 'data' else 'spent'}"
        return f"{_ranks(group)} {verb} {seconds:.0f} s in {_doing(first)}"
    return f"{_ranks(group)} {'is' if one else 'are'} in {_doing(first)}"


def _doing(snapshot: Snapshot) -> str:
    what = {"data": "data loading", "step": "a step", "idle": "code outside training"}.get(
        snapshot.phase, snapshot.phase
    )
    if snapshot.waiting:
        what = f"{snapshot.waiting} during {what}" if snapshot.phase in SLOW_PHASES else snapshot.waiting
    iteration = "" if snapshot.iteration is None else f", iteration {snapshot.iteration}"
    return f"{what} at {snapshot.place}{iteration}"


def _host(group: list[Snapshot]) -> str:
    return f" on {group[0].host}" if len({snapshot.host for snapshot in group}) == 1 and group[0].host else ""


def _ranks(group: list[Snapshot]) -> str:
    numbers = sorted(snapshot.rank for snapshot in group)
    runs = [
        [rank for _, rank in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    ]
    ranges = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:_MOST_RANGES]]
    more = sum(map(len, runs[_MOST_RANGES:]))
    return f"rank{'s' * (len(numbers) > 1)} {', '.join(ranges)}{f' and {more} more' if more else ''}"
