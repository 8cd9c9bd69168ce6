"""Which entries W&B has, and which are on their way.

W&B acknowledges nothing, so each history row carries how far the lanes have come in every segment.
The last of our rows that can be read back therefore says what is there.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

from ...journal.folder import RunFolder
from ...journal.records import Entry

Lane = Literal["p", "f", "m"]
POINTS: Lane = "p"
FILES: Lane = "f"  # Images.
MODELS: Lane = "m"  # And the user's files.
Marks = dict[str, int]  # Offsets, by lane and segment.


def parse_marks(text: str) -> Marks:
    return {place: int(offset) for place, _, offset in (part.partition(":") for part in text.split())}


@dataclass
class Seen:
    """What could be read back of a run."""

    state: str | None = None  # None if there is no such run.
    marks: Marks = field(default_factory=dict)
    log_lines: int = 0
    stamp: int = 0  # See `Expected`.
    files: set[str] = field(default_factory=set)  # Of those asked for.


@dataclass
class Expected:
    """What must be seen before a batch counts as delivered. Each part travels by itself."""

    marks: Marks = field(default_factory=dict)
    log_lines: int = 0
    stamp: int = 0  # A counter in the run's config, which also holds axes, charts and box labels.
    files: set[str] = field(default_factory=set)

    def missing(self, seen: Seen) -> str | None:
        if any(seen.marks.get(place, 0) < offset for place, offset in self.marks.items()):
            return "history rows"
        if seen.log_lines < self.log_lines:
            return "log lines"
        if seen.stamp < self.stamp:
            return "config"
        return "files" if self.files - seen.files else None


class Ledger:
    """Tells the entries and log lines that W&B has from those that must be sent again."""

    def __init__(self, memory: dict[str, Any], folder: RunFolder) -> None:
        self._memory = memory
        self._folder = folder
        self._segments: dict[int, str] = {}
        self._marks: Marks = {}  # Handed to the SDK, or found on the server.
        self.stamp = 0
        self._lines_handed = 0
        self._lines_passed = 0  # Up to the last `Log` that came by, whether it was written or skipped.
        self._ahead: set[Lane] = set()  # Lanes whose next entry follows something unconfirmed.
        self._broken: set[Lane] = set()

    def restart(self, seen: Seen) -> None:
        """A new connection begins, and what the last one had not sent is lost."""
        if not self._memory["log"]:
            self._memory["log"] = {"lines": 0 if seen.marks else seen.log_lines, "places": {}}
        lost = {place[0] for place, offset in self._marks.items() if seen.marks.get(place, 0) < offset}
        if seen.log_lines < self._lines_handed:
            lost.add(POINTS)
        if seen.stamp < self.stamp:
            lost |= {POINTS, FILES}
        self.stamp = seen.stamp
        self._broken |= {lane for lane in self._ahead if lane in lost}
        self._marks = dict(seen.marks)
        self._lines_handed = seen.log_lines

    def turn_to(self, offline: bool, seen: Seen) -> None:
        """The server and the offline folders each have a count of log lines of their own."""
        memory = self._memory
        if offline and not memory["offline"]:
            memory["server_log"] = memory["log"]
            memory["log"] = memory["log"] and memory["log"] | {"lines": seen.log_lines}
        elif memory["offline"] and not offline:
            memory["log"] = memory["server_log"]
        memory["offline"] = offline

    def keep_marks_in(self, handed: Marks) -> None:
        """For a wandb-core that outlives our connections, and still sends what they gave it."""
        handed |= {place: max(offset, handed.get(place, 0)) for place, offset in self._marks.items()}
        self._marks = handed
        self._broken.clear()

    def rewind(self, lane: Lane) -> None:
        """The loop is about to start this lane again from its last confirmed entry."""
        self._ahead.discard(lane)
        self._broken.discard(lane)

    def begin(self, lane: Lane) -> bool:
        """False if earlier entries were lost: the marks of later ones would vouch for them."""
        if lane == POINTS and lane not in self._ahead:
            self._lines_passed = self._memory["log"]["lines"]
        self._ahead.add(lane)
        return lane not in self._broken

    def has(self, lane: Lane, entry: Entry) -> bool:
        return all(self._marks.get(name, 0) >= offset for name, offset in self.place(lane, entry).items())

    def place(self, lane: Lane, entry: Entry) -> Marks:
        if entry.segment not in self._segments:
            # Two copies of an output directory give their next segments the same number.
            self._segments = {
                s.number: f".{int(s.start.time * 1e6) % 16**4:x}" for s in self._folder.segments()
            }
        return {f"{lane}{entry.segment}{self._segments.setdefault(entry.segment, '')}": entry.offset}

    def mark(self, lane: Lane, entry: Entry) -> str:
        """For the entry's row."""
        self._marks |= self.place(lane, entry)
        return " ".join(f"{name}:{offset}" for name, offset in self._marks.items())

    def new_lines(self, entry: Entry, text: str) -> list[str]:
        """The log has no room for marks, so its lines are counted."""
        if self._memory["log"]["places"].get(str(entry.segment), 0) >= entry.offset:
            return []
        lines = text.removesuffix("\n").split("\n")
        there = max(0, self._lines_handed - self._lines_passed)
        self._lines_passed += len(lines)
        self._lines_handed = max(self._lines_handed, self._lines_passed)
        return lines[there:]

    @property
    def log_lines(self) -> int:
        return self._lines_passed

    def confirm_log(self, lines: int, entry: Entry) -> None:
        places = self._memory["log"]["places"]
        if entry.offset > places.get(str(entry.segment), 0):
            self._memory["log"] = {"lines": lines, "places": places | {str(entry.segment): entry.offset}}
