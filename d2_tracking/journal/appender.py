"""Writing records to a new segment of a run, also while the disk is full or failing."""

import os
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from . import clock
from .folder import RunFolder
from .records import Dropped, End, Record, Scalars, Start
from .redaction import redactor
from .segment import encode_line, write_end_as_pulse, write_pulse

BACKLOG_BYTES = 64 << 20


class Appender:
    """The only writer of one segment. The constructor creates the segment, with `start` as its first line.

    No method raises `OSError`. Lines that the disk refuses wait in a backlog of limited size, which the next
    call tries to write again. Every record is redacted. An appender is safe to share between threads.
    """

    def __init__(self, folder: RunFolder, start: Start) -> None:
        self.folder = folder
        self.path: Path | None = None  # Set once the segment's first line is on disk.
        self.error: OSError | None = None  # The last write's error, while the backlog waits for the disk.
        self.dropped: Counter[str] = Counter()  # By cause.
        self._unreported: Counter[str] = Counter()  # The part of `dropped` that no `Dropped` record has yet.
        self._backlog = bytearray()
        self._claimed: Path | None = None  # The segment's file, from the moment that it is created.
        self._descriptor: int | None = None
        self._size = 0
        self._ended = False
        self._lock = threading.RLock()
        with suppress(OSError):
            latest = folder.latest_time()
            if latest >= start.time:  # The clock has stepped back, or another machine's was ahead.
                clock.move_past(latest)
                start = replace(start, time=clock.now())
        self.append(start)

    def append(self, *records: Record) -> None:
        """Redact records and write them. Those that fit neither the disk nor the backlog count as dropped."""
        encoded = [(record, encode_line(redactor.record(record))) for record in records]
        with self._lock:
            for record, line in encoded:
                if self.error and not self._fits_backlog(record, line):
                    count = len(record.values) if isinstance(record, Scalars) else 1
                    self.count_dropped(f"{record.kind}: the disk was full", count)
                elif not self._ended:
                    self._backlog += line
            self._write()

    def count_dropped(self, what: str, count: int = 1) -> None:
        """Count what was left out of the journal. The next `flush` or `close` records the count."""
        with self._lock:
            self.dropped[what] += count
            self._unreported[what] += count

    def flush(self) -> None:
        """Try again to write the backlog. If that succeeds, record the counts of what was dropped."""
        with self._lock:
            self._write()
            if not self.error:
                self._report_dropped()
                self._write()

    def pulse(self) -> None:
        """Note the current time beside the segment, to show other machines that this process is alive."""
        if self.path:
            write_pulse(self.path, time.time())

    def close(self, end: End | None) -> int:
        """Write `end`, if given, and close the segment. Return how many records the disk never took."""
        with self._lock:
            self._report_dropped()
            if end:
                self.append(end)
            else:
                self._write()
            self._ended = True
            if self._descriptor is not None:
                with suppress(OSError):
                    os.fsync(self._descriptor)
            self._close_file()
            lost = self._backlog.count(b"\n")
            self._backlog.clear()
            if lost and end and self.path:
                write_end_as_pulse(self.path, end.status, lost)
            return lost

    def _fits_backlog(self, record: Record, line: bytes) -> bool:
        """Return whether a line may wait. Half of the room is kept for scalars, and an `End` always fits."""
        room = BACKLOG_BYTES
        if not isinstance(record, Scalars):
            room //= 2
        return len(self._backlog) + len(line) <= room or isinstance(record, End)

    def _report_dropped(self) -> None:
        if self._unreported and not self._ended:
            self._backlog += encode_line(redactor.record(Dropped(counts=dict(self._unreported))))
            self._unreported.clear()

    def _write(self) -> None:
        try:
            while self._backlog:
                if self._descriptor is None:
                    self._descriptor = self._open()
                # Mounts of object stores refuse O_APPEND, so the offset is given. After a short write, the
                # rest of the line stays in the backlog and follows later, so a full disk tears no line.
                written = os.pwrite(self._descriptor, self._backlog, self._size)
                if self.path is None and b"\n" in self._backlog[:written]:
                    self.path = self._claimed
                self._size += written
                del self._backlog[:written]
            self.error = None
        except OSError as error:
            self.error = error
            self._close_file()

    def _open(self) -> int:
        """Return a descriptor of the segment's file. The first call creates it, with the next free number."""
        if self._claimed:
            return os.open(self._claimed, os.O_WRONLY)
        self.folder.create()
        number = self.folder.last_number()
        while True:
            number += 1
            path = self.folder.path / f"{number:06d}.jsonl"
            with suppress(FileExistsError):
                descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
                self._claimed = path
                return descriptor

    def _close_file(self) -> None:
        if self._descriptor is not None:
            with suppress(OSError):
                os.close(self._descriptor)
            self._descriptor = None
