"""What a tracker has yet to receive.

Each kind of record has a queue. That reads from a cursor, and advances it when the tracker confirms.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from ..backends import TRACKERS, UPLOADS, Kinds
from ..backends.base import Receipt, Refused
from ..journal.folder import RunFolder, RunStatus
from ..journal.progress import Progress
from ..journal.records import Dropped, Entry, File, Scalars
from ..journal.rules import is_abandoned
from ..journal.segment import Damaged, Segment

_MOST_UNCONFIRMED = 200  # Batches. Bounds what an SDK that buffers can hold during an outage.
_MOST_BYTES = 1 << 20

Goal = dict[str, int]  # An offset for each segment.
# Unless the user sets a limit, delivery is awaited until it has stood still for so long.
DRAIN_SECONDS = 30.0


def queues_of(tracker: str) -> dict[str, Kinds]:
    """Return the kinds of record in each of a tracker's queues. That of points names none."""
    uploads = TRACKERS[tracker].uploads if tracker in TRACKERS else UPLOADS
    return {"points": (), **uploads}


def _unsent(
    kinds: Kinds, segment: Segment, offset: int, abandoned_from: dict[int, float]
) -> Iterator[tuple[int, list[Entry]]]:
    """Like `Segment.read`, with only the records of these kinds. Without any, that is all but the files."""

    def is_due(entry: Entry) -> bool:
        if is_abandoned(entry, abandoned_from):
            return False
        if kinds:
            return isinstance(entry.record, kinds)
        return not isinstance(entry.record, File | Damaged | Dropped)

    for end, entries in segment.read(offset, tuple(kind.kind for kind in kinds)):
        yield end, list(filter(is_due, entries))


@dataclass(frozen=True)
class _Sent:
    segment: str
    offset: int
    receipts: list[Receipt]


class UploadQueue:
    """Sends one kind of a run's records in batches, and remembers which are not yet confirmed."""

    def __init__(
        self,
        name: str,
        folder: RunFolder,
        cursor: dict[str, int],
        deliver: Callable[[list[Entry]], Receipt | None],
        refuse: Callable[[str, int], None],
        batch_size: int,
        kinds: Kinds = (),
        leader: "UploadQueue | None" = None,
    ) -> None:
        self.name = name
        self.healthy = True  # False from a failure until something is confirmed or nothing is left.
        self._kinds = kinds
        self._leader = leader
        self.sent = dict(cursor)
        self._folder = folder
        self._cursor = cursor
        self._deliver = deliver
        self._refuse = refuse
        self._batch_size = batch_size
        self._unconfirmed: deque[_Sent] = deque()

    @property
    def waiting(self) -> bool:
        return bool(self._unconfirmed)

    def send(self) -> bool:
        """Hand over one batch. False if there was none."""
        if len(self._unconfirmed) >= _MOST_UNCONFIRMED:
            return False
        abandoned_from = self._folder.abandoned_from()
        for segment in self._folder.segments():
            key = str(segment.number)
            if self._leader and key not in self._leader.sent:
                break  # A segment's `Start` comes first, since it may remove what the tracker has.
            begin = end = self.sent.get(key, 0)
            batch: list[Entry] = []
            size = 0
            for line_end, entries in _unsent(self._kinds, segment, begin, abandoned_from):
                size += sum(len(e.record.values) if isinstance(e.record, Scalars) else 1 for e in entries)
                if batch and size > self._batch_size:
                    break  # A few points over would cost a request of their own.
                batch += entries
                end = line_end
                if end - begin >= _MOST_BYTES:
                    break
            if end > begin:
                receipts = self._hand_over(batch) if batch else []
                if not receipts and self._unconfirmed and self._unconfirmed[-1].segment == key:
                    # Passed-over lines take no place in the queue.
                    receipts = self._unconfirmed.pop().receipts
                self._unconfirmed.append(_Sent(key, end, receipts))
                self.sent[key] = end
                return True
        return False

    def confirm(self) -> bool:
        """Advance the cursor over what has arrived. False if it stayed."""
        before = len(self._unconfirmed)
        while self._unconfirmed and all(arrived() for arrived in self._unconfirmed[0].receipts):
            done = self._unconfirmed.popleft()
            self._cursor[done.segment] = done.offset
        advanced = len(self._unconfirmed) < before
        self.healthy |= advanced or not self._unconfirmed
        return advanced

    def rewind(self) -> None:
        """After a failure, whatever was not confirmed goes again."""
        self.healthy = False
        self._unconfirmed.clear()
        self.sent = dict(self._cursor)

    def _hand_over(self, batch: list[Entry]) -> list[Receipt]:
        try:
            receipt = self._deliver(batch)
        except Refused as refusal:
            first = batch[0]
            if len(batch) == 1 and isinstance(first.record, Scalars) and len(first.record.values) > 1:
                batch = [
                    replace(first, record=replace(first.record, values={name: value}))
                    for name, value in first.record.values.items()
                ]
            if len(batch) == 1:
                self._refuse(str(refusal), 1)
                return []
            return self._hand_over(batch[: len(batch) // 2]) + self._hand_over(batch[len(batch) // 2 :])
        return [receipt] if receipt else []


class Movement:
    """Tells whether a delivery is getting anywhere, from the `Progress` that its uploader saves."""

    def __init__(self, progress: Progress) -> None:
        self._moves, self._moved_at = progress.moves, -math.inf

    def note(self, progress: Progress) -> None:
        if progress.moves != self._moves:
            self._moves, self._moved_at = progress.moves, time.monotonic()

    @property
    def is_recent(self) -> bool:
        return time.monotonic() - self._moved_at < DRAIN_SECONDS


def goal_now(folder: RunFolder) -> Goal:
    return {str(segment.number): segment.size() for segment in folder.segments()}


def bytes_short(cursor: dict[str, int], goal: Goal) -> int:
    return sum(max(0, offset - cursor.get(segment, 0)) for segment, offset in goal.items())


def status_mark(run_status: RunStatus) -> str:
    return f"{run_status.segment}:{run_status.status}"


def status_is_due(folder: RunFolder, run_status: RunStatus, progress: Progress) -> bool:
    if progress.status != status_mark(run_status):
        return True
    # Some trackers reopen a run to take more, so its status is repeated once the run is quiet.
    return not progress.settled and all(segment.end() for segment in folder.segments())


def bytes_left(tracker: str, progress: Progress, goal: Goal) -> int:
    """Return how much of the journal a tracker's queues have yet to get through, all together."""
    return sum(bytes_short(progress.cursor(queue), goal) for queue in queues_of(tracker))


def has_reached(folder: RunFolder, tracker: str, progress: Progress, goal: Goal) -> bool:
    if bytes_left(tracker, progress, goal):
        return False
    return not status_is_due(folder, folder.run_status(), progress)


def count_pending(folder: RunFolder, tracker: str, progress: Progress) -> int:
    """Return how many records are not yet confirmed. A status that the tracker lacks counts as one."""
    abandoned_from = folder.abandoned_from()
    pending: set[tuple[int, int]] = set()  # A record may wait in two queues.
    for queue, kinds in queues_of(tracker).items():
        for segment in folder.segments():
            confirmed = progress.cursor(queue).get(str(segment.number), 0)
            for _, entries in _unsent(kinds, segment, confirmed, abandoned_from):
                pending.update((entry.segment, entry.offset) for entry in entries)
    return len(pending) + status_is_due(folder, folder.run_status(), progress)
