"""A run's history rows, and the marker that keeps a row from being logged twice.

W&B acknowledges nothing. So each of our rows carries a marker, such as `p1.3fa2:5120 f1.3fa2:980`: for
points and for images in each segment of the journal, the offset that has been logged. The last marker
that can be read back says what the server has.
"""

import threading
from collections import deque
from functools import cache
from pathlib import Path
from typing import Any

from ...journal.folder import RunFolder

Marker = dict[str, int]
Row = dict[str, Any]
# The first letter of a marker's keys, for two of the uploader's lanes.
POINTS = "p"
IMAGES = "f"


@cache
def marker_key(lane: str, journal: Path, number: int) -> str:
    """Return a marker's key for a segment. It has the start time, as copies of a journal share numbers."""
    (start,) = (segment.start for segment in RunFolder(journal).segments() if segment.number == number)
    return f"{lane}{number}.{int(start.time * 1e6) % 16**4:x}"


def parse_marker(text: str) -> Marker:
    pairs = (part.split(":") for part in text.split())
    return {key: int(offset) for key, offset in pairs}


def covers(marker: Marker, other: Marker) -> bool:
    return all(marker.get(key, 0) >= offset for key, offset in other.items())


def advance(marker: Marker, other: Marker) -> None:
    for key, offset in other.items():
        marker[key] = max(offset, marker.get(key, 0))


class History:
    """Logs our rows, and fits them in between the script's if the script opened the run.

    A run has one step counter. Every committed row advances it, and W&B drops a row whose `step=` is behind
    it. A row of ours would also commit one that the script is still filling. So once a script does either,
    our rows wait, and take the steps that it passes over, or join its rows.
    """

    def __init__(self, run: Any) -> None:
        self.markers: dict[str, Marker] = {}  # What wandb-core has been given, by the marker's column.
        self.waiting: deque[Row] = deque()
        self._lock = threading.RLock()
        self._free_step: int | None = None  # Known once the script has given a step.
        self._row_is_open = False
        self._log = run.log

    @classmethod
    def shared_with_script(cls, run: Any) -> "History":
        """Return the history of the script's own run, through which its `wandb.log` calls then pass."""
        # A private name: `wandb.log` is bound already, so replacing `run.log` would miss it.
        if isinstance(run._log, cls):
            return run._log
        history = cls(run)
        history._log = run._log
        run._log = history
        return history

    def add(self, column: str, position: Marker, row: Row) -> None:
        """Log the row of the entry at `position`, unless the marker in `column` has passed it."""
        with self._lock:
            marker = self.markers[column]
            if covers(marker, position):
                return
            marker |= position
            self.waiting.append(row | {column: " ".join(f"{key}:{at}" for key, at in marker.items())})
            self._release_if_free()

    def release(self) -> None:
        """Log the rows that wait."""
        with self._lock:
            while self.waiting:
                self._log(self.waiting.popleft())
            self._free_step = None
            self._row_is_open = False

    def __call__(self, data: Row, step: int | None = None, commit: bool | None = None) -> None:
        """Stand in for the script's own `wandb.log`."""
        with self._lock:
            if isinstance(step, int):
                free = step if self._free_step is None else self._free_step
                while self.waiting and free <= step:
                    self._log(self.waiting.popleft(), free, free < step)
                    free += 1
                self._free_step = max(free, step + 1)
            self._log(data, step, commit)
            self._row_is_open = commit is False
            if self._free_step is not None and step is None and not self._row_is_open:
                self._free_step += 1
            self._release_if_free()

    def _release_if_free(self) -> None:
        if self._free_step is None and not self._row_is_open:
            self.release()
