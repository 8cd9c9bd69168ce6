"""Writes the hang report from the ranks' snapshots.

Ranks in the same state form one group. The report begins with the group that is the likeliest culprit, and
shows only a few groups however many ranks there are.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from ...util import counted, name_ranks
from .snapshots import SLOW_PHASES, Snapshot, waiting_among

Group = list[Snapshot]
Suspicion = Callable[[Group], tuple[int, ...]]  # A sort key: the likelier culprit has the smaller value.

_MOST_GROUPS = 4
_PHASE_NAMES = {"data": "data loading", "step": "a step", "idle": "code outside training"}
_NONE_DIFFERS = (
    "All ranks have queued equally many collectives, so none can be named. They may disagree on what those "
    "are, or a GPU or the network may be stuck. NCCL_DEBUG=INFO makes NCCL say more."
)


def headline(snapshots: Sequence[Snapshot]) -> str:
    """Return one sentence that says what each group of ranks is doing, the likeliest culprit first."""
    groups, is_tie = _groups_by_state(snapshots)
    shown, omitted = _shown_groups(groups)
    clauses = [_clause(group, is_first=group is shown[0], is_tie=is_tie) for group in shown]
    if omitted:
        clauses.append(f"{omitted} more ranks are elsewhere")
    text = "; ".join(clauses)
    return f"no rank stands out: {text}" if is_tie else text


def culprit(snapshots: Sequence[Snapshot]) -> int | None:
    """Return the rank that the report begins with, or None if no single rank stands out."""
    groups, is_tie = _groups_by_state(snapshots)
    if is_tie or len(groups[0]) > 1:
        return None
    return groups[0][0].rank


def report(snapshots: Sequence[Snapshot]) -> str:
    """Return the whole report: the headline, and the stacks of the ranks that answer."""
    paragraphs = [f"Training hangs: {headline(snapshots)}."]
    if len(snapshots) > 1 and snapshots[0].counts and len(set(map(_state, snapshots))) == 1:
        paragraphs.append(_NONE_DIFFERS)
    answering = [snapshot for snapshot in snapshots if snapshot.stack and not snapshot.silence]
    groups = _grouped(answering, lambda snapshot: snapshot.stack, _suspicion(snapshots))
    shown, omitted = _shown_groups(groups)
    for group in shown:
        paragraphs.append(f"Stack of {_ranks_and_host(group)}:\n{group[0].stack}")
    if omitted:
        paragraphs.append(f"{omitted} more ranks have other stacks.")
    return "\n\n".join(paragraphs)


def _groups_by_state(snapshots: Sequence[Snapshot]) -> tuple[list[Group], bool]:
    """Return the groups, the likeliest culprit first, and whether the first two are equally suspect."""
    suspicion = _suspicion(snapshots)
    groups = _grouped(snapshots, _state, suspicion)
    is_tie = len(groups) > 1 and not groups[0][0].silence and suspicion(groups[0]) == suspicion(groups[1])
    return groups, is_tie


def _state(snapshot: Snapshot) -> object:
    """Return a value that is equal for ranks which one clause of the headline can describe."""
    return snapshot.silence or (snapshot.whereabouts, _progress(snapshot), snapshot.called_at)


def _progress(snapshot: Snapshot) -> object:
    """Return a value that is equal for ranks which have got equally far with their collectives."""
    return snapshot.ahead, frozenset(snapshot.lags.items()), snapshot.unfinished


def _suspicion(snapshots: Sequence[Snapshot]) -> Suspicion:
    """Return the sort key for groups of these ranks.

    Silent ranks come first, then ranks that are behind and wait for nobody, and then the fewest ranks that
    differ from the rest.
    """
    waiters = waiting_among(snapshots)
    waiters_progress = {_progress(snapshot) for snapshot in snapshots if snapshot.rank in waiters}
    ranks_by_progress = Counter(_progress(snapshot) for snapshot in snapshots if not snapshot.silence)

    def key(group: Group) -> tuple[int, ...]:
        first = group[0]
        # This outweighs the group's size: if a file server stops, all but one rank may be stuck in loaders.
        holds_others_up = (
            bool(first.behind) and not first.waiting and _progress(first) not in waiters_progress
        )
        return (
            not first.silence,
            not holds_others_up,
            ranks_by_progress[_progress(first)],
            len(group),
            bool(first.waiting),
            first.waiting == "backward",
            first.iteration or 0,
        )

    return key


def _grouped(
    snapshots: Iterable[Snapshot], key: Callable[[Snapshot], object], suspicion: Suspicion
) -> list[Group]:
    """Group the snapshots that have equal keys, the likeliest culprit first."""
    groups: dict[object, Group] = {}
    for snapshot in snapshots:
        groups.setdefault(key(snapshot), []).append(snapshot)
    return sorted(groups.values(), key=lambda group: (suspicion(group), group[0].rank))


def _shown_groups(groups: list[Group]) -> tuple[list[Group], int]:
    """Return the first few groups and the last, and the number of ranks that this leaves out."""
    if len(groups) <= _MOST_GROUPS:
        return groups, 0
    omitted = groups[_MOST_GROUPS - 1 : -1]
    return [*groups[: _MOST_GROUPS - 1], groups[-1]], sum(map(len, omitted))


def _clause(group: Group, is_first: bool, is_tie: bool) -> str:
    """Return the headline's clause about one group."""
    first = group[0]
    if first.silence:
        return _silence_clause(group)
    activity = _activity(first)
    if is_first or is_tie:
        activity += _distance(first)
    if first.unfinished and not first.waiting:  # Otherwise the stack shows the collective.
        activity += f", waiting for {first.unfinished}"
        if first.called_at:
            activity += f" from {first.called_at}"
    seconds = min(snapshot.stalled for snapshot in group)
    if is_first and seconds >= 1:
        have = "has" if len(group) == 1 else "have"
        spent = "waited" if first.waiting or first.phase == "data" else "spent"
        return f"{_ranks_and_host(group)} {have} {spent} {seconds:.0f} s in {activity}"
    are = "is" if len(group) == 1 else "are"
    return f"{_ranks(group)} {are} in {activity}"


def _silence_clause(group: Group) -> str:
    first = group[0]
    if len(group) > 1:
        return f"{_ranks_and_host(group)} do not answer ({first.silence})"
    text = f"{_ranks_and_host(group)} does not answer ({first.silence})"
    if first.place:
        text += f", last seen in {_activity(first)}"
    return text


def _activity(snapshot: Snapshot) -> str:
    """Return a phrase such as "data loading at mapper.py:41, iteration 26"."""
    text = _PHASE_NAMES.get(snapshot.phase, snapshot.phase)
    if snapshot.waiting and snapshot.phase in SLOW_PHASES:
        text = f"{snapshot.waiting} during {text}"
    elif snapshot.waiting:
        text = snapshot.waiting
    text += f" at {snapshot.place}"
    if snapshot.iteration is not None:
        text += f", iteration {snapshot.iteration}"
    return text


def _distance(snapshot: Snapshot) -> str:
    """Return a phrase such as ", 3 collectives behind", or "" for a rank that is level with the others."""
    count = snapshot.ahead or snapshot.behind
    if not count:
        return ""
    distance = counted(count, "collective")
    if not snapshot.ahead:
        return f", {distance} behind"
    if not snapshot.behind:
        return f", {distance} ahead"
    return f", {distance} ahead of some ranks and {snapshot.behind} behind"


def _ranks_and_host(group: Group) -> str:
    """Name a group's ranks, and their host if they all have the same."""
    hosts = {snapshot.host for snapshot in group}
    if len(hosts) == 1 and group[0].host:
        return f"{_ranks(group)} on {group[0].host}"
    return _ranks(group)


def _ranks(group: Group) -> str:
    return name_ranks(snapshot.rank for snapshot in group)
