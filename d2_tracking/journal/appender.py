"""Writing one segment, through whatever the disk does."""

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
    """Never raises `OSError`: what the disk will not take waits in bounded memory for the next call.

    It hides the secrets in each record, and is safe to share between threads.
    """

    def __init__(self, folder: RunFolder, start: Start, backlog_bytes: int = BACKLOG_BYTES) -> None:
        self.folder = folder
        self.path: Path | None = None  # Set once the segment's first line is on disk.
        self.error: OSError | None = None  # Set while records wait.
        self.dropped: Counter[str] = Counter()
        self._unreported: Counter[str] = Counter()
        self._backlog_bytes = backlog_bytes
        self._backlog = bytearray()
        self._claimed: Path | None = None
        self._descriptor: int | None = None
        self._size = 0
        self._ended = False
        self._lock = threading.RLock()
        with suppress(OSError):
            if (latest := folder.latest_time()) >= start.time:
                clock.move_past(latest)
                start = replace(start, time=clock.now())
        self.append(start)

    def append(self, *records: Record) -> None:
        encoded = [(record, encode_line(redactor.record(record))) for record in records]
        with self._lock:
            for record, line in encoded:
                # Half of the room is kept for scalars.
                room = self._backlog_bytes if isinstance(record, Scalars) else self._backlog_bytes // 2
                if self.error and len(self._backlog) + len(line) > room and not isinstance(record, End):
                    count = len(record.values) if isinstance(record, Scalars) else 1
                    self.count_dropped(f"{record.kind}: the disk was full", count)
                elif not self._ended:
                    self._backlog += line
            self._write()

    def count_dropped(self, what: str, count: int = 1) -> None:
        with self._lock:
            self.dropped[what] += count
            self._unreported[what] += count

    def flush(self) -> None:
        """Try the backlog again, and record what was dropped."""
        with self._lock:
            self._write()
            if not self.error:
                self._report_dropped()
                self._write()

    def pulse(self) -> None:
        if self.path:
            write_pulse(self.path, time.time())

    def close(self, end: End | None) -> int:
        """Returns how many records the disk never took."""
        with self._lock:
            self._report_dropped()
            self.append(*filter(None, [end]))
            self._ended = True
            if self._descriptor is not None:
                with suppress(OSError):
                    os.fsync(self._descriptor)
            self._let_go()
            lost = self._backlog.count(b"\n")
            self._backlog.clear()
            if lost and end and self.path:
                write_end_as_pulse(self.path, end.status, lost)
            return lost

    def _report_dropped(self) -> None:
        if self._unreported and not self._ended:
            self._backlog += encode_line(redactor.record(Dropped(counts=dict(self._unreported))))
            self._unreported.clear()

    def _write(self) -> None:
        try:
            while self._backlog:
                if self._descriptor is None:
                    self._descriptor = self._open()
                # Not O_APPEND, which mounts of object stores refuse. After a short write the rest of
                # the line follows, so a full disk tears nothing.
                written = os.pwrite(self._descriptor, self._backlog, self._size)
                if self.path is None and b"\n" in self._backlog[:written]:
                    self.path = self._claimed
                self._size += written
                del self._backlog[:written]
            self.error = None
        except OSError as error:
            self.error = error
            self._let_go()

    def _open(self) -> int:
        if self._claimed:
            return os.open(self._claimed, os.O_WRONLY)
        self.folder.create()
        number = max((int(path.stem) for path in self.folder.segment_paths()), default=0)
        while True:
            number += 1
            path = self.folder.path / f"{number:06d}.jsonl"
            with suppress(FileExistsError):
                descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
                self._claimed = path
                return descriptor

    def _let_go(self) -> None:
        if self._descriptor is not None:
            with suppress(OSError):
                os.close(self._descriptor)
            self._descriptor = None
