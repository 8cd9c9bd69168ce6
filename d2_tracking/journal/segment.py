"""Reading the file that one process appended to. Each record is one line of strict JSON, with a checksum."""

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
JOB_LOG, JOB_METRICS = "log.txt", "metrics.json"  # What detectron2 appends to in an output directory.
_TAIL_BYTES = 1 << 16  # Holds any `End`.
_ENDINGS: tuple[Status, ...] = ("completed", "failed", "stopped")
_MOST_LOST = 10**10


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
    """The record on a complete line, or None if the line is damaged."""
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
    """Bytes that every line with a record of this kind contains."""
    return _OPENING + kind.encode() + b'"'


def salvage_line(line: bytes) -> records.Record | None:
    """The whole record at the end of a damaged line: damage to a newline joins two lines."""
    for opening in re.finditer(re.escape(_OPENING), line):
        if record := decode_line(line[opening.start() :]):
            return record
    return None


@dataclass(frozen=True, kw_only=True)
class Damaged(Record):
    """Stands for a line that could not be read."""


class Segment:
    """Reads one file of a run, and tells how the process that wrote it has ended."""

    def __init__(self, path: Path, start: Start) -> None:
        self.path = path
        self.number = int(path.stem)
        self.start = start
        self._end: End | None = None
        self._searched = -1
        # The last pulse, and when it was seen to change.
        self._heard: tuple[float, float | None] | None = None

    @classmethod
    def open(cls, path: Path) -> "Segment | None":
        """None until the first line is complete."""
        with path.open("rb") as file:
            line = file.readline()
        if not line.endswith(b"\n"):
            return None
        first = decode_line(line)
        return cls(path, first if isinstance(first, Start) else Start(time=0))

    def read(self, offset: int = 0, kinds: tuple[str, ...] = ()) -> Iterator[tuple[int, list[Entry]]]:
        """For each complete line after `offset`: where it ends, and what it holds.

        With `kinds`, lines that hold none of them are passed over without being parsed.
        """
        marks = [line_opening(kind) for kind in kinds]
        if self.path.stat().st_size <= offset:
            return
        with self.path.open("rb") as file:
            file.seek(offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                offset += len(line)
                found: list[Record | None] = []
                if not marks or any(mark in line for mark in marks):
                    record = decode_line(line)
                    found = [record] if record else [Damaged(), salvage_line(line)]
                yield offset, [Entry(self.number, offset, record) for record in found if record]

    def entries(self, *kinds: str, offset: int = 0) -> Iterator[Entry]:
        """Yield the entries that `read` finds, one at a time."""
        for _, entries in self.read(offset, kinds):
            yield from entries

    def records(self, *kinds: str, offset: int = 0) -> Iterator[Record]:
        return (entry.record for entry in self.entries(*kinds, offset=offset))

    def scalars_at(self, iteration: int) -> dict[str, float]:
        mark, found = b'"iteration":%d,"values"' % iteration, {}
        with self.path.open("rb") as file:
            for record in (decode_line(line) for line in file if mark in line):
                if isinstance(record, Scalars):
                    found.update(record.values)
        return found

    def size(self) -> int:
        """Where the last complete line ends."""
        with self.path.open("rb") as file:
            stop = file.seek(0, os.SEEK_END)
            while stop:
                begin = file.seek(max(0, stop - _TAIL_BYTES))
                if (newline := file.read(stop - begin).rfind(b"\n")) >= 0:
                    return begin + newline + 1
                stop = begin
        return 0

    def latest_time(self) -> float:
        tail = self.records(offset=max(0, self.size() - _TAIL_BYTES))
        return max([self.start.time, *(record.time for record in tail if not isinstance(record, Damaged))])

    def written_end(self) -> End | None:
        if self._end is None and (size := self.path.stat().st_size) != self._searched:
            self._searched = size
            for record in self.records(End.kind, offset=max(0, size - _TAIL_BYTES)):
                if isinstance(record, End):
                    self._end = record
        if self._end is None and (pulse := self._pulse()) < 0:
            status, lost = divmod(-int(pulse), _MOST_LOST)
            reason = f"the disk never took its last {lost} records"
            self._end = End(time=self.path.stat().st_mtime, status=_ENDINGS[status - 1], reason=reason)
        return self._end

    def end(self) -> End | None:
        """How the segment ended, also if its process could not say so. None while it runs."""
        if self._end:
            return self._end
        if self.is_imported() and self._pulse():
            return self.written_end() or self._end_of_import()
        # In this order, so that a process that writes its end and exits just now is not taken for killed.
        cause = self._cause_of_death()
        return self.written_end() or (End(status="failed", reason=cause) if cause else None)

    def is_imported(self) -> bool:
        """Return whether `d2-tracking import` made it from the files of an untracked job."""
        return self.start.process is None and self.path.with_name(IMPORT_NOTE).exists()

    def mark_dead(self) -> None:
        """Leave what this machine knows for readers on others."""
        write_pulse(self.path, 0)

    def _end_of_import(self) -> End | None:
        """The job outlives the import, so it counts as running while its own files change."""
        heard = self._pulse()
        for name in (JOB_LOG, JOB_METRICS):
            with suppress(OSError):
                heard = max(heard, Path(self.start.output_dir, name).stat().st_mtime)
        if self._silence(heard) <= SILENCE_SECONDS:
            return None
        reason = "the job was still running when it was last imported. Import it again to learn how it ended"
        return End(time=heard, status="stopped", reason=reason)

    def _cause_of_death(self) -> str | None:
        owner = self.start.process
        alive = process.is_alive(owner) if owner else None
        if alive:
            return None
        pulse = self._pulse()
        who = f"process {owner['pid']} on {owner['host']}" if owner else "the process"
        if alive is False or pulse == 0:
            return f"killed: {who} died without ending the run (SIGKILL, out of memory or another signal)"
        if self._silence(pulse) > SILENCE_SECONDS:
            return f"killed: {who} fell silent without ending the run (its machine may have died)"
        return None

    def _silence(self, pulse: float) -> float:
        """Return the pulse's age. Clocks can differ, so having seen it change counts for more."""
        if self._heard is None or self._heard[0] != pulse:
            self._heard = pulse, time.monotonic() if self._heard else None
        changed = self._heard[1]
        return time.time() - pulse if changed is None else time.monotonic() - changed

    def _pulse(self) -> float:
        with suppress(OSError, ValueError):
            pulse = int(self.path.with_suffix(".pulse").read_bytes())
            if pulse >= 0 or 1 <= -pulse // _MOST_LOST <= len(_ENDINGS):
                return pulse
        return self.start.time


def write_end_as_pulse(segment: Path, status: Status, lost: int) -> None:
    """For an `End` that found no room."""
    write_pulse(segment, -((_ENDINGS.index(status) + 1) * _MOST_LOST + min(lost, _MOST_LOST - 1)))


def write_pulse(segment: Path, when: float) -> None:
    # In place and at a fixed width: a reader never sees it empty, and a full disk still takes it.
    with (
        suppress(OSError),
        open(os.open(segment.with_suffix(".pulse"), os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file,
    ):
        file.write(b"%012d" % when)
