"""What a tracker has yet to receive."""

import math
import time

from ..backends import TRACKERS
from ..journal.folder import RunFolder, Standing
from ..journal.progress import Progress
from ..journal.records import Checkpoint
from .lane import LANES, unsent

Goal = dict[str, int]  # An offset for each segment.
# Unless the user sets a limit, delivery is awaited until it has stood still for so long.
DRAIN_SECONDS = 30.0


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


def status_mark(standing: Standing) -> str:
    return f"{standing.segment}:{standing.status}"


def status_is_due(folder: RunFolder, standing: Standing, progress: Progress) -> bool:
    if progress.status != status_mark(standing):
        return True
    # Some trackers reopen a run to take more, so its status is repeated once the run is quiet.
    return not progress.settled and all(segment.end() for segment in folder.segments())


def has_reached(folder: RunFolder, progress: Progress, goal: Goal) -> bool:
    short = any(bytes_short(progress.cursors[lane], goal) for lane in LANES)
    return not short and not status_is_due(folder, folder.standing(), progress)


def count_pending(folder: RunFolder, tracker: str, progress: Progress) -> int:
    """Records not yet confirmed. A status that the tracker lacks counts as one."""
    horizons = folder.horizons()
    wants_checkpoints = tracker not in TRACKERS or TRACKERS[tracker].stores_checkpoints
    return status_is_due(folder, folder.standing(), progress) + sum(
        wants_checkpoints or not isinstance(entry.record, Checkpoint)
        for lane in LANES
        for segment in folder.segments()
        for _, entries in unsent(lane, segment, progress.cursors[lane].get(str(segment.number), 0), horizons)
        for entry in entries
    )
