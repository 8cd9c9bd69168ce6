"""One event file in which each series only moves forward.

TensorBoard's two loaders disagree about a repeated or earlier step: one keeps both points, the other
drops all of the series' later ones. So such a step is never appended. The file is written anew instead,
under a later name, which also makes resends harmless and lets a resume remove what it abandoned.
"""

import os
import struct
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import google_crc32c
from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from ...util import DRAFT_PREFIX, replacing

_PREFIX = "events.out.tfevents."
_HEADER_BYTES, _FOOTER_BYTES = 12, 4
_EMPTY_FILE_SECONDS = 600

Series = tuple[str, str]  # A tag, and the kind of its values.


def series_of(event: Any) -> Series:
    value = event.summary.value[0]
    return value.tag, value.WhichOneof("value")


class EventFile:
    """Appends events to a directory's one file, and rewrites that to replace or remove some."""

    def __init__(self, directory: Path, fresh: bool) -> None:
        self.last: dict[Series, Any] = {}  # Each series' latest event.
        self._directory = directory
        directory.mkdir(exist_ok=True)
        found = sorted(directory.glob(f"{_PREFIX}*"))
        self._path = found[-1] if found else directory / f"{_PREFIX}{0:010d}.d2_tracking"
        self._size = 0
        for draft in directory.glob(f"{DRAFT_PREFIX}*"):  # An uploader was killed while it rewrote the file.
            draft.unlink(missing_ok=True)
        self._retire_older_files()
        if fresh or not found:
            self._rewrite([])
            return
        for frame, event in self._read():
            self._size += len(frame)
            self._note(event)

    def add(self, events: Sequence[Any]) -> None:
        """Each event holds one value, which replaces any other of its series and step."""
        new = {(series_of(event), event.step): event for event in events}
        backwards: dict[Series, int] = {}
        for series, step in new:
            if series in self.last and step <= self.last[series].step:
                backwards[series] = min(step, backwards.get(series, step))

        def merged() -> Iterator[tuple[bytes, Any]]:
            for frame, event in self._events() if backwards else ():
                if event.step >= backwards.get(series_of(event), event.step + 1):
                    new.setdefault((series_of(event), event.step), event)
                else:
                    yield frame, event
            for event in sorted(new.values(), key=lambda event: event.step):
                yield _frame(event), event

        (self._rewrite if backwards else self._append)(merged())

    def append(self, event: Any) -> None:
        """For a series whose repeated steps are meant."""
        self._append([(_frame(event), event)])

    def remove(self, unwanted: Callable[[Any], bool]) -> None:
        if any(unwanted(event) for event in self.last.values()):
            self._rewrite((frame, event) for frame, event in self._events() if not unwanted(event))

    def _append(self, framed: Iterable[tuple[bytes, Any]]) -> None:
        framed = list(framed)
        with self._path.open("r+b") as file:
            if file.seek(0, os.SEEK_END) > self._size:
                file.truncate(self._size)  # A record that a crash or a full disk tore.
            file.seek(self._size)
            size = file.write(b"".join(frame for frame, _ in framed))
            file.flush()
            os.fsync(file.fileno())
        self._size += size
        for _, event in framed:
            self._note(event)

    def _rewrite(self, framed: Iterable[tuple[bytes, Any]]) -> None:
        last = {}
        number = int(self._path.name.removeprefix(_PREFIX).partition(".")[0]) + 1
        path = self._directory / f"{_PREFIX}{number:010d}.d2_tracking"
        with replacing(path) as draft, draft.open("wb") as file:
            file.write(_frame(Event(file_version="brain.Event:2")))
            # Makes a running Python loader forget the previous file. The Rust loader needs no such word.
            file.write(_frame(Event(session_log=SessionLog(status=SessionLog.START))))
            for frame, event in framed:
                file.write(frame)
                last[series_of(event)] = event
            file.flush()
            os.fsync(file.fileno())
            size = file.tell()
        self._path, self._size, self.last = path, size, last
        self._retire_older_files()

    def _retire_older_files(self) -> None:
        """Emptied at first: a running Python loader never moves on from a file that has vanished."""
        for path in set(self._directory.glob(f"{_PREFIX}*")) - {self._path}:
            status = path.stat()
            if status.st_size:
                os.truncate(path, 0)
            elif time.time() - status.st_mtime > _EMPTY_FILE_SECONDS:
                path.unlink()

    def _note(self, event: Any) -> None:
        if event.summary.value:
            self.last[series_of(event)] = event

    def _events(self) -> Iterator[tuple[bytes, Any]]:
        return ((frame, event) for frame, event in self._read() if event.summary.value)

    def _read(self) -> Iterator[tuple[bytes, Any]]:
        with self._path.open("rb") as file:
            left = os.fstat(file.fileno()).st_size
            while len(header := file.read(_HEADER_BYTES)) == _HEADER_BYTES:
                (length,) = struct.unpack_from("<Q", header)
                left -= _HEADER_BYTES + length + _FOOTER_BYTES
                if left < 0 or not length:
                    return
                rest = file.read(length + _FOOTER_BYTES)
                yield header + rest, Event.FromString(rest[:length])


def _frame(event: Any) -> bytes:
    """A TFRecord. TensorBoard's own `RecordWriter` sums in Python, at 0.2 s a megabyte of images."""
    data: bytes = event.SerializeToString()
    length = struct.pack("<Q", len(data))
    return length + _checksum(length) + data + _checksum(data)


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)
