"""Writes a TensorBoard event file in which the steps of each series only increase.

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
_HEADER_BYTES = 12  # A TFRecord begins with its length and the length's checksum.
_FOOTER_BYTES = 4  # It ends with the data's checksum.
_EMPTY_FILE_SECONDS = 600  # How long a replaced file stays, empty, before it is deleted.

Series = tuple[str, str]  # A tag, and the kind of its values.
Framed = tuple[bytes, Any]  # An event's TFRecord, and the event.


def series_of(event: Any) -> Series:
    """Return the series of an event's only summary value."""
    value = event.summary.value[0]
    return value.tag, value.WhichOneof("value")


class EventFile:
    """The one live event file of a directory. It is appended to, and rewritten to replace or remove events.

    With `fresh`, the events that the directory already has are discarded.
    """

    def __init__(self, directory: Path, fresh: bool) -> None:
        self.last: dict[Series, Any] = {}  # Each series' latest event.
        self._directory = directory
        directory.mkdir(exist_ok=True)
        files = list(directory.glob(f"{_PREFIX}*"))
        self._path = max(files, default=self._numbered_path(0))
        self._size = 0  # Where the last complete record ends.
        for draft in directory.glob(f"{DRAFT_PREFIX}*"):  # An uploader was killed while it rewrote the file.
            draft.unlink(missing_ok=True)
        self._retire_older_files()
        if fresh or not files:
            self._rewrite([])
            return
        for frame, event in self._read():
            self._size += len(frame)
            self._note(event)

    def add(self, events: Sequence[Any]) -> None:
        """Write events that hold one value each. An event replaces any other of its series and step."""
        new = {(series_of(event), event.step): event for event in events}
        goes_back_to: dict[Series, int] = {}  # The lowest new step, for each series that cannot be appended.
        for series, step in new:
            if series in self.last and step <= self.last[series].step:
                goes_back_to[series] = min(step, goes_back_to.get(series, step))
        if goes_back_to:
            self._rewrite(self._merged(new, goes_back_to))
        else:
            self.append(*_by_step(new.values()))

    def append(self, *events: Any) -> None:
        """Append events, even if they repeat a step of their series."""
        with self._path.open("r+b") as file:
            if file.seek(0, os.SEEK_END) > self._size:
                file.truncate(self._size)  # A record that a crash or a full disk tore.
            file.seek(self._size)
            size = file.write(b"".join(map(_frame, events)))
            file.flush()
            os.fsync(file.fileno())
        self._size += size
        for event in events:
            self._note(event)

    def remove(self, unwanted: Callable[[Any], bool]) -> None:
        """Remove the unwanted events. Nothing is done unless the latest event of some series is unwanted."""
        if any(unwanted(event) for event in self.last.values()):
            self._rewrite((frame, event) for frame, event in self._events() if not unwanted(event))

    def _merged(
        self, new: dict[tuple[Series, int], Any], goes_back_to: dict[Series, int]
    ) -> Iterator[Framed]:
        """Yield the file's events and the new ones. Those that must follow a new event are moved to `new`."""
        for frame, event in self._events():
            series = series_of(event)
            if series in goes_back_to and event.step >= goes_back_to[series]:
                new.setdefault((series, event.step), event)
            else:
                yield frame, event
        for event in _by_step(new.values()):
            yield _frame(event), event

    def _rewrite(self, framed: Iterable[Framed]) -> None:
        """Write these events to a file with the next number, which replaces the present file."""
        last = {}
        number = int(self._path.name.removeprefix(_PREFIX).partition(".")[0])
        path = self._numbered_path(number + 1)
        with replacing(path) as draft, draft.open("wb") as file:
            file.write(_frame(Event(file_version="brain.Event:2")))
            # Makes a running Python loader forget the previous file. The Rust loader does not need it.
            file.write(_frame(Event(session_log=SessionLog(status=SessionLog.START))))
            for frame, event in framed:
                file.write(frame)
                last[series_of(event)] = event
            file.flush()
            os.fsync(file.fileno())
            size = file.tell()
        self._path = path
        self._size = size
        self.last = last
        self._retire_older_files()

    def _numbered_path(self, number: int) -> Path:
        return self._directory / f"{_PREFIX}{number:010d}.d2_tracking"

    def _retire_older_files(self) -> None:
        """Empty the replaced files, and delete those that have long been empty.

        They are not deleted at once, since a running Python loader never moves on from a vanished file.
        """
        for path in set(self._directory.glob(f"{_PREFIX}*")) - {self._path}:
            status = path.stat()
            if status.st_size:
                os.truncate(path, 0)
            elif time.time() - status.st_mtime > _EMPTY_FILE_SECONDS:
                path.unlink()

    def _note(self, event: Any) -> None:
        if event.summary.value:
            self.last[series_of(event)] = event

    def _events(self) -> Iterator[Framed]:
        """Return the file's events that hold a summary, so without the two that begin it."""
        return ((frame, event) for frame, event in self._read() if event.summary.value)

    def _read(self) -> Iterator[Framed]:
        """Yield the file's records, up to the first that is torn or empty."""
        with self._path.open("rb") as file:
            bytes_left = os.fstat(file.fileno()).st_size
            while True:
                header = file.read(_HEADER_BYTES)
                if len(header) < _HEADER_BYTES:
                    return
                (length,) = struct.unpack_from("<Q", header)
                bytes_left -= _HEADER_BYTES + length + _FOOTER_BYTES
                if bytes_left < 0 or not length:
                    return
                rest = file.read(length + _FOOTER_BYTES)
                yield header + rest, Event.FromString(rest[:length])


def _by_step(events: Iterable[Any]) -> list[Any]:
    return sorted(events, key=lambda event: event.step)


def _frame(event: Any) -> bytes:
    """Return an event as a TFRecord.

    TensorBoard's own `RecordWriter` computes checksums in Python, which takes 0.2 s a megabyte of images.
    """
    data: bytes = event.SerializeToString()
    length = struct.pack("<Q", len(data))
    return length + _checksum(length) + data + _checksum(data)


def _checksum(data: bytes) -> bytes:
    """Return the masked CRC-32C that the TFRecord format prescribes."""
    crc = google_crc32c.value(data)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)
