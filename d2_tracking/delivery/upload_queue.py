"""The queues of records that a tracker has yet to receive, and measuring how much is left in them.

A queue keeps no records. It is a cursor into the journal, which advances when the tracker confirms. The queue
"points" takes all records but the files. `backends.TRACKERS` lists each tracker's other queues.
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

_MAX_UNCONFIRMED = 200  # Batches. Bounds what an SDK that buffers can hold during an outage.
_MAX_BATCH_BYTES = 1 << 20  # A batch ends once it spans this much of the journal.

Goal = dict[str, int]  # The offset to reach in each segment, by the segment's number.
# Unless the user sets a limit, delivery is awaited until it has stood still for so long.
DRAIN_SECONDS = 30.0


def queues_of(tracker: str) -> dict[str, Kinds]:
    """Return the kinds of record in each of a tracker's queues. For "points", the kinds are empty."""
    uploads = TRACKERS[tracker].uploads if tracker in TRACKERS else UPLOADS
    return {"points": (), **uploads}


def _unsent(
    kinds: Kinds, segment: Segment, offset: int, abandoned_from: dict[int, float]
) -> Iterator[tuple[int, list[Entry]]]:
    """Yield lines as `Segment.read` does, with only the entries that the queue of these kinds has to send."""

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
    """A batch that was sent: where it ends, and the receipts that tell when it has arrived."""

    segment: str
    offset: int
    receipts: list[Receipt]


class UploadQueue:
    """Sends some kinds of a run's records in batches, and remembers which batches are not yet confirmed.

    `cursor` holds the confirmed offset of each segment, and is changed in place. `deliver` sends a batch, and
    `refuse` counts a record that the tracker will never accept. `batch_size` counts scalars and other
    records. A queue with a `leader` begins a segment only after the leader has.
    """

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
        self.sent = dict(cursor)  # Like the cursor, but with the unconfirmed batches too.
        self._folder = folder
        self._cursor = cursor
        self._deliver = deliver
        self._refuse = refuse
        self._batch_size = batch_size
        self._unconfirmed: deque[_Sent] = deque()

    @property
    def waiting(self) -> bool:
        """Whether a batch has been sent and is not yet confirmed."""
        return bool(self._unconfirmed)

    def send(self) -> bool:
        """Send the next batch. Return False if there is none, or if too many are still unconfirmed."""
        if len(self._unconfirmed) >= _MAX_UNCONFIRMED:
            return False
        abandoned_from = self._folder.abandoned_from()
        for segment in self._folder.segments():
            key = str(segment.number)
            if self._leader and key not in self._leader.sent:
                break  # A segment's `Start` comes first, since it may remove what the tracker has.
            begin = self.sent.get(key, 0)
            batch, end = self._read_batch(segment, begin, abandoned_from)
            if end > begin:
                receipts = self._hand_over(batch)
                if not receipts and self._unconfirmed and self._unconfirmed[-1].segment == key:
                    # Lines without a receipt join the batch before them, and take no place of their own.
                    receipts = self._unconfirmed.pop().receipts
                self._unconfirmed.append(_Sent(key, end, receipts))
                self.sent[key] = end
                return True
        return False

    def confirm(self) -> bool:
        """Advance the cursor over the batches that have arrived. Return whether it has advanced."""
        before = len(self._unconfirmed)
        while self._unconfirmed and all(arrived() for arrived in self._unconfirmed[0].receipts):
            done = self._unconfirmed.popleft()
            self._cursor[done.segment] = done.offset
        advanced = len(self._unconfirmed) < before
        if advanced or not self._unconfirmed:
            self.healthy = True
        return advanced

    def rewind(self) -> None:
        """Go back to the cursor after a failure, so that the unconfirmed batches are sent again."""
        self.healthy = False
        self._unconfirmed.clear()
        self.sent = dict(self._cursor)

    def _read_batch(
        self, segment: Segment, begin: int, abandoned_from: dict[int, float]
    ) -> tuple[list[Entry], int]:
        """Return the batch at offset `begin`, and where it ends. It is empty if no line is for this queue."""
        batch: list[Entry] = []
        end = begin
        size = 0
        for line_end, entries in _unsent(self._kinds, segment, begin, abandoned_from):
            for entry in entries:
                size += len(entry.record.values) if isinstance(entry.record, Scalars) else 1
            if batch and size > self._batch_size:
                break  # A few points over would cost a request of their own.
            batch += entries
            end = line_end
            if end - begin >= _MAX_BATCH_BYTES:
                break
        return batch, end

    def _hand_over(self, batch: list[Entry]) -> list[Receipt]:
        """Deliver a batch, and return its receipts.

        A refused batch is halved again and again, down to single records and then single scalars. So only
        what the tracker refuses is set aside.
        """
        if not batch:
            return []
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
            half = len(batch) // 2
            return self._hand_over(batch[:half]) + self._hand_over(batch[half:])
        return [receipt] if receipt else []


class Movement:
    """Tells whether a delivery is making progress, by watching the counter `Progress.moves`."""

    def __init__(self, progress: Progress) -> None:
        self._moves = progress.moves
        self._moved_at = -math.inf

    def note(self, progress: Progress) -> None:
        if progress.moves != self._moves:
            self._moves = progress.moves
            self._moved_at = time.monotonic()

    @property
    def is_recent(self) -> bool:
        """Whether `note` has seen the counter change in the last `DRAIN_SECONDS`."""
        return time.monotonic() - self._moved_at < DRAIN_SECONDS


def goal_now(folder: RunFolder) -> Goal:
    """Return the goal of delivering all that a run has recorded so far."""
    return {str(segment.number): segment.size() for segment in folder.segments()}


def bytes_short(cursor: dict[str, int], goal: Goal) -> int:
    """Return how many bytes of the journal lie between a cursor and a goal."""
    return sum(max(0, offset - cursor.get(segment, 0)) for segment, offset in goal.items())


def status_mark(run_status: RunStatus) -> str:
    """Return a run's status in the form of `Progress.status`."""
    return f"{run_status.segment}:{run_status.status}"


def status_is_due(folder: RunFolder, run_status: RunStatus, progress: Progress) -> bool:
    """Return whether the run's status has to be sent to the tracker, for the first time or again."""
    if progress.status != status_mark(run_status):
        return True
    # Some trackers reopen a run to take more records, so the status is repeated once all segments have ended.
    return not progress.settled and all(segment.end() for segment in folder.segments())


def bytes_left(tracker: str, progress: Progress, goal: Goal) -> int:
    """Return how much of the journal a tracker's queues have yet to get through, all together."""
    return sum(bytes_short(progress.cursor(queue), goal) for queue in queues_of(tracker))


def has_reached(folder: RunFolder, tracker: str, progress: Progress, goal: Goal) -> bool:
    """Return whether a tracker has confirmed everything up to the goal, and has the run's status."""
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
