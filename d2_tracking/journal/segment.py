"""The format of a segment's lines, and reading a segment: the file of records that one process appended to.

Each record is one line of strict JSON, with a checksum. Beside a segment lies its pulse file, which holds
one number. That is the last time at which the process was alive, or 0 once it was seen dead. A negative
number stands for an `End` that the disk refused; see `write_end_as_pulse`.
"""

import json
import os
import re
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path

from ..util import strict_json
from . import process, records
from .records import End, Entry, Record, Scalars, Start, Status

_TYPES: dict[str, type[records.Record]] = {
    cls.kind: cls for cls in vars(records).values() if isinstance(cls, type) and hasattr(cls, "kind")
}
_FIELDS = {kind: [field.name for field in fields(cls)] for kind, cls in _TYPES.items()}
_OPENING = b'{"kind":"'
_CLOSING = b',"crc":"%08x"}\n'
_CLOSING_SIZE = len(_CLOSING % 0)
_to_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode

SILENCE_SECONDS = 300  # A process on another machine is taken for dead after this long without a pulse.
IMPORT_NOTE = "imported.json"  # In the folder of a run that has imported segments.
# The files that detectron2 appends to in an output directory.
JOB_LOG = "log.txt"
JOB_METRICS = "metrics.json"
_TAIL_BYTES = 1 << 16  # Enough of a segment's end to hold any `End` record.
_ENDINGS: tuple[Status, ...] = ("completed", "failed", "stopped")
_STATUS_DIGIT = 10**10  # The place value of the status in a negative pulse.


def encode_line(record: records.Record) -> bytes:
    """Return a record as one line of strict JSON, with a checksum."""
    content = {"kind": record.kind, **vars(record)}
    try:
        text = _to_json(content)
    except ValueError:  # JSON has no NaN or infinity, so they become the strings that `float` reads back.
        text = _to_json(strict_json(content, json.dumps))
    body = text[:-1].encode("utf-8", "replace")
    return body + _CLOSING % zlib.crc32(body)


def decode_line(line: bytes) -> records.Record | None:
    """Return the record on a complete line, or None if the line is damaged."""
    body = line[:-_CLOSING_SIZE]
    if line[-_CLOSING_SIZE:] != _CLOSING % zlib.crc32(body):
        return None
    try:
        content = json.loads(body + b"}")
        kind = content["kind"]
        if kind in ("scalars", "summary"):
            content["values"] = {name: float(value) for name, value in content["values"].items()}
        return _TYPES[kind](**{name: content[name] for name in _FIELDS[kind] if name in content})
    except (ValueError, TypeError, KeyError, AttributeError):
        return None


def line_opening(kind: str) -> bytes:
    """Return the bytes with which a record of this kind begins."""
    return _OPENING + kind.encode() + b'"'


def salvage_line(line: bytes) -> records.Record | None:
    """Return the intact record at the end of a damaged line, or None. A damaged newline joins two lines."""
    for opening in re.finditer(re.escape(_OPENING), line):
        record = decode_line(line[opening.start() :])
        if record:
            return record
    return None


@dataclass(frozen=True, kw_only=True)
class Damaged(Record):
    """Stands for a line that could not be read."""


class Segment:
    """A reader of one segment, which may still be growing. It also tells how the segment has ended."""

    def __init__(self, path: Path, start: Start) -> None:
        self.path = path
        self.number = int(path.stem)
        self.start = start
        self._end: End | None = None
        self._searched_size = -1  # The file's size when it was last searched for an `End`.
        # The last pulse that was read, and the monotonic time at which it was seen to change, if it was.
        self._last_pulse: tuple[float, float | None] | None = None

    @classmethod
    def open(cls, path: Path) -> "Segment | None":
        """Return a file's segment, or None until its first line is complete."""
        with path.open("rb") as file:
            line = file.readline()
        if not line.endswith(b"\n"):
            return None
        start = decode_line(line)
        if not isinstance(start, Start):  # The line is damaged, but the others can still be read.
            start = Start(time=0)
        return cls(path, start)

    def read(self, offset: int = 0, kinds: tuple[str, ...] = ()) -> Iterator[tuple[int, list[Entry]]]:
        """Yield, for each complete line after `offset`, the offset at which it ends and its entries.

        A damaged line gives a `Damaged`, and then the record that can be salvaged from it, if any. With
        `kinds`, a line of another kind is not parsed and gives no entries.
        """
        openings = [line_opening(kind) for kind in kinds]
        if self.path.stat().st_size <= offset:
            return
        with self.path.open("rb") as file:
            file.seek(offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                offset += len(line)
                found: list[Record | None] = []
                if not openings or any(opening in line for opening in openings):
                    record = decode_line(line)
                    found = [record] if record else [Damaged(), salvage_line(line)]
                yield offset, [Entry(self.number, offset, record) for record in found if record]

    def entries(self, *kinds: str, offset: int = 0) -> Iterator[Entry]:
        """Yield the entries that `read` finds, one at a time."""
        for _, entries in self.read(offset, kinds):
            yield from entries

    def records(self, *kinds: str, offset: int = 0) -> Iterator[Record]:
        """Yield the records that `read` finds. They include `Damaged` ones, and abandoned ones."""
        return (entry.record for entry in self.entries(*kinds, offset=offset))

    def scalars_at(self, iteration: int) -> dict[str, float]:
        """Return the scalars of one iteration, without parsing the other lines."""
        marker = b'"iteration":%d,"values"' % iteration
        found = {}
        with self.path.open("rb") as file:
            for record in (decode_line(line) for line in file if marker in line):
                if isinstance(record, Scalars):
                    found.update(record.values)
        return found

    def size(self) -> int:
        """Return the offset at which the last complete line ends."""
        with self.path.open("rb") as file:
            stop = file.seek(0, os.SEEK_END)
            while stop:
                begin = file.seek(max(0, stop - _TAIL_BYTES))
                newline = file.read(stop - begin).rfind(b"\n")
                if newline >= 0:
                    return begin + newline + 1
                stop = begin
        return 0

    def latest_time(self) -> float:
        """Return the latest time among the segment's first record and its last few."""
        tail = self.records(offset=max(0, self.size() - _TAIL_BYTES))
        return max([self.start.time, *(record.time for record in tail if not isinstance(record, Damaged))])

    def written_end(self) -> End | None:
        """Return the `End` that the process wrote, as a line or as a negative pulse, or None."""
        if self._end is None:
            self._search_for_end_line()
        if self._end is None:
            self._search_for_end_pulse()
        return self._end

    def end(self) -> End | None:
        """Return how the segment ended, or None while it runs. If its process was killed, it has failed."""
        if self._end:
            return self._end
        if self.is_imported() and self._pulse():
            return self.written_end() or self._end_of_import()
        # Look at the process before the file. Otherwise a process that writes its end and exits between
        # the two looks would be taken for killed.
        cause = self._cause_of_death()
        end = self.written_end()
        if end is None and cause:
            return End(status="failed", reason=cause)
        return end

    def is_imported(self) -> bool:
        """Return whether `d2-tracking import` made the segment from the files of an untracked job."""
        return self.start.process is None and self.path.with_name(IMPORT_NOTE).exists()

    def mark_dead(self) -> None:
        """Note that the segment's process has died, for readers on other machines, which cannot see that."""
        write_pulse(self.path, 0)

    def _search_for_end_line(self) -> None:
        size = self.path.stat().st_size
        if size != self._searched_size:
            self._searched_size = size
            for record in self.records(End.kind, offset=max(0, size - _TAIL_BYTES)):
                if isinstance(record, End):
                    self._end = record

    def _search_for_end_pulse(self) -> None:
        pulse = self._pulse()
        if pulse < 0:
            status, lost = divmod(-int(pulse), _STATUS_DIGIT)
            reason = f"the disk never took its last {lost} records"
            self._end = End(time=self.path.stat().st_mtime, status=_ENDINGS[status - 1], reason=reason)

    def _end_of_import(self) -> End | None:
        """Return the end of an imported job that was still running, or None while its own files change."""
        last_active = self._pulse()
        for name in (JOB_LOG, JOB_METRICS):
            with suppress(OSError):
                last_active = max(last_active, Path(self.start.output_dir, name).stat().st_mtime)
        if self._silence(last_active) <= SILENCE_SECONDS:
            return None
        reason = "the job was still running when it was last imported. Import it again to learn how it ended"
        return End(time=last_active, status="stopped", reason=reason)

    def _cause_of_death(self) -> str | None:
        """Return the reason to give for a process that is gone, or None if it may still be running."""
        owner = self.start.process
        if owner:
            alive = process.is_alive(owner)
            who = f"process {owner['pid']} on {owner['host']}"
        else:
            alive = None
            who = "the process"
        if alive:
            return None
        pulse = self._pulse()
        if alive is False or pulse == 0:
            return f"killed: {who} died without ending the run (SIGKILL, out of memory or another signal)"
        if self._silence(pulse) > SILENCE_SECONDS:
            return f"killed: {who} fell silent without ending the run (its machine may have died)"
        return None

    def _silence(self, pulse: float) -> float:
        """Return the age of a pulse in seconds.

        Machines' clocks can differ. So once this reader has seen the pulse change, it counts from then.
        """
        if self._last_pulse is None:
            self._last_pulse = pulse, None
        elif self._last_pulse[0] != pulse:
            self._last_pulse = pulse, time.monotonic()
        _, changed_at = self._last_pulse
        if changed_at is None:
            return time.time() - pulse
        return time.monotonic() - changed_at

    def _pulse(self) -> float:
        """Return the number in the pulse file or, without a valid one, the time of the segment's start."""
        with suppress(OSError, ValueError):
            pulse = int(self.path.with_suffix(".pulse").read_bytes())
            if pulse >= 0 or 1 <= -pulse // _STATUS_DIGIT <= len(_ENDINGS):
                return pulse
        return self.start.time


def write_end_as_pulse(segment: Path, status: Status, lost: int) -> None:
    """Store a segment's status in its pulse file, when the disk has no room for the `End` record.

    The pulse is negative. Its first digit is the status, and the other ten count the records that were lost.
    """
    digit = _ENDINGS.index(status) + 1
    write_pulse(segment, -(digit * _STATUS_DIGIT + min(lost, _STATUS_DIGIT - 1)))


def write_pulse(segment: Path, when: float) -> None:
    """Write a number to a segment's pulse file, and ignore any `OSError`.

    It is written in place and at a fixed width, so no reader sees it empty and a full disk still takes it.
    """
    with (
        suppress(OSError),
        open(os.open(segment.with_suffix(".pulse"), os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file,
    ):
        file.write(b"%012d" % when)
