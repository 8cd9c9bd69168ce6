"""From the ranks' snapshots to a report that begins with the likeliest culprit, and stays short."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from ...util import name_ranks
from .snapshots import SLOW_PHASES, Snapshot, waiting_among

_MOST_GROUPS = 4
_NONE_DIFFERS = (
    "All ranks have queued equally many collectives, so none can be named. They may disagree on what those "
    "are, or a GPU or the network may be stuck. NCCL_DEBUG=INFO makes NCCL say more."
)


def headline(snapshots: Sequence[Snapshot]) -> str:
    groups, is_tie = _groups_by_state(snapshots)
    shown, others = _selection(groups)
    clauses = [_clause(group, is_first=group is shown[0], is_tie=is_tie) for group in shown]
    opening = "no rank stands out: " if is_tie else ""
    return opening + "; ".join(clauses + ([f"{others} more ranks are elsewhere"] if others else []))


def culprit(snapshots: Sequence[Snapshot]) -> int | None:
    """Return the rank that the report begins with, if it stands out alone."""
    groups, is_tie = _groups_by_state(snapshots)
    return groups[0][0].rank if len(groups[0]) == 1 and not is_tie else None


def report(snapshots: Sequence[Snapshot]) -> str:
    answering = [snapshot for snapshot in snapshots if snapshot.stack and not snapshot.silence]
    shown, others = _selection(_grouped(answering, lambda snapshot: snapshot.stack, _suspicion(snapshots)))
    stacks = [f"Stack of {_ranks(group)}{_host(group)}:\n{group[0].stack}" for group in shown]
    rest = [f"{others} more ranks have other stacks."] if others else []
    are_alike = len(snapshots) > 1 and snapshots[0].counts and len(set(map(_state, snapshots))) == 1
    return "\n\n".join(
        [f"Training hangs: {headline(snapshots)}.", *([_NONE_DIFFERS] if are_alike else []), *stacks, *rest]
    )


def _state(snapshot: Snapshot) -> object:
    return snapshot.silence or (snapshot.whereabouts, _progress(snapshot), snapshot.called_at)


def _progress(snapshot: Snapshot) -> object:
    return snapshot.ahead, frozenset(snapshot.lags.items()), snapshot.unfinished


Suspicion = Callable[[list[Snapshot]], tuple[int, ...]]


def _suspicion(snapshots: Sequence[Snapshot]) -> Suspicion:
    """Return the order of groups of ranks, the likeliest culprits first."""
    waiters = waiting_among(snapshots)
    of_waiters = {_progress(snapshot) for snapshot in snapshots if snapshot.rank in waiters}
    alike = Counter(_progress(snapshot) for snapshot in snapshots if not snapshot.silence)

    def key(group: list[Snapshot]) -> tuple[int, ...]:
        first = group[0]
        # However many they are: if a file server stops, all but one rank may be stuck in their loaders.
        holds_up = bool(first.behind) and not first.waiting and _progress(first) not in of_waiters
        return (
            not first.silence,
            not holds_up,
            alike[_progress(first)],
            len(group),
            bool(first.waiting),
            first.waiting == "backward",
            first.iteration or 0,
        )

    return key


def _grouped(
    snapshots: Iterable[Snapshot], key: Callable[[Snapshot], object], suspicion: Suspicion
) -> list[list[Snapshot]]:
    groups: dict[object, list[Snapshot]] = {}
    for snapshot in snapshots:
        groups.setdefault(key(snapshot), []).append(snapshot)
    return sorted(groups.values(), key=lambda group: (suspicion(group), group[0].rank))


def _groups_by_state(snapshots: Sequence[Snapshot]) -> tuple[list[list[Snapshot]], bool]:
    suspicion = _suspicion(snapshots)
    groups = _grouped(snapshots, _state, suspicion)
    is_tie = len(groups) > 1 and not groups[0][0].silence and suspicion(groups[0]) == suspicion(groups[1])
    return groups, is_tie


def _selection(groups: list[list[Snapshot]]) -> tuple[list[list[Snapshot]], int]:
    """Return the first groups and the last, and how many ranks that leaves out."""
    if len(groups) <= _MOST_GROUPS:
        return groups, 0
    return [*groups[: _MOST_GROUPS - 1], groups[-1]], sum(map(len, groups[_MOST_GROUPS - 1 : -1]))


def _clause(group: list[Snapshot], is_first: bool, is_tie: bool) -> str:
    one, first = len(group) == 1, group[0]
    if first.silence:
        seen = f", last seen in {_doing(first)}" if one and first.place else ""
        return f"{_ranks(group)}{_host(group)} {'does' if one else 'do'} not answer ({first.silence}){seen}"
    seconds = min(snapshot.stalled for snapshot in group)
    doing = _doing(first) + (_distance(first) if is_first or is_tie else "") + _awaited(first)
    if is_first and seconds >= 1:
        verb = f"{'has' if one else 'have'} {'waited' if first.waiting or first.phase == 'data' else 'spent'}"
        return f"{_ranks(group)}{_host(group)} {verb} {seconds:.0f} s in {doing}"
    return f"{_ranks(group)} {'is' if one else 'are'} in {doing}"


def _doing(snapshot: Snapshot) -> str:
    what = {"data": "data loading", "step": "a step", "idle": "code outside training"}.get(
        snapshot.phase, snapshot.phase
    )
    if snapshot.waiting:
        what = f"{snapshot.waiting} during {what}" if snapshot.phase in SLOW_PHASES else snapshot.waiting
    iteration = "" if snapshot.iteration is None else f", iteration {snapshot.iteration}"
    return f"{what} at {snapshot.place}{iteration}"


def _distance(snapshot: Snapshot) -> str:
    ahead, behind = (f"{n} collective{'s' * (n > 1)}" for n in (snapshot.ahead, snapshot.behind))
    if snapshot.ahead and snapshot.behind:
        return f", {ahead} ahead of some ranks and {snapshot.behind} behind"
    return f", {ahead} ahead" if snapshot.ahead else f", {behind} behind" if snapshot.behind else ""


def _awaited(snapshot: Snapshot) -> str:
    """Name the unfinished collective, unless the stack shows it."""
    if not snapshot.unfinished or snapshot.waiting:
        return ""
    return f", waiting for {snapshot.unfinished}" + (f" from {snapshot.called_at}" * bool(snapshot.called_at))


def _host(group: list[Snapshot]) -> str:
    return f" on {group[0].host}" if len({snapshot.host for snapshot in group}) == 1 and group[0].host else ""


def _ranks(group: list[Snapshot]) -> str:
    return name_ranks(snapshot.rank for snapshot in group)
