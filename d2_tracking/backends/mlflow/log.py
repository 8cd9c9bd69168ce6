"""Uploads the training log as artifacts. Those cannot be appended to, so the log goes in numbered parts.

The last part is uploaded again whenever it has grown. A request that got no answer may still be stored after
a later one, and would then take the newer lines away. So a part ends with its first unanswered upload.
"""

from collections.abc import Callable
from typing import NamedTuple

from ...journal.folder import RunFolder
from ...journal.records import End, Entry, Log, Record
from ...journal.segment import Segment
from .. import display
from ..base import Refused, Target

_PART_BYTES = 256_000


class _Part(NamedTuple):
    """A segment's latest part, as the offsets between which the journal has its lines."""

    number: int = 1
    start: int = 0
    end: int = 0
    is_unanswered: bool = False  # Whether its last upload was begun and got no answer.

    def following(self) -> "_Part":
        return _Part(self.number + 1, self.end, self.end)


class LogParts:
    """Uploads a run's log from its journal. `put` takes a segment's number, a file's name and its content."""

    def __init__(self, target: Target, put: Callable[[int, str, bytes], None]) -> None:
        self._target = target
        self._put = put
        self._folder = RunFolder(target.directory)

    def upload_through(self, entry: Entry) -> None:
        """Make sure that the log is uploaded up to this entry. Later lines that fit in its part go along."""
        part = _Part(*self._target.memory.get(_memory_key(entry.segment), ()))
        is_uploaded = part.end >= entry.offset and not part.is_unanswered
        if is_uploaded or not _lines_of(entry.record):
            return
        segment = next(each for each in self._folder.segments() if each.number == entry.segment)
        if part.is_unanswered:  # Repeat that upload with the same lines, which ends the part.
            part = self._upload(segment, part, part.end)
        while part.end < entry.offset:
            part = self._upload(segment, part, segment.size())

    def _upload(self, segment: Segment, part: _Part, limit: int) -> _Part:
        """Upload a part with the lines up to the offset `limit`, as far as they fit.

        Return the part that takes the next lines: this one, or a new one if this one has ended.
        """
        text = bytearray()
        end = part.start
        for end, entries in segment.read(part.start, (Log.kind, End.kind)):
            text += b"".join(_lines_of(entry.record) for entry in entries)
            if end >= limit or len(text) >= _PART_BYTES:
                break
        grown = _Part(part.number, part.start, end)
        self._target.memory[_memory_key(segment.number)] = grown._replace(is_unanswered=True)
        self._target.save()  # Beforehand, since the uploader may be killed while it waits.
        try:
            self._put(segment.number, f"log-{part.number:03d}.txt", bytes(text))
        except Refused as refusal:
            self._target.refuse(str(refusal), 1)
        if part.is_unanswered or len(text) >= _PART_BYTES:
            grown = grown.following()
        self._target.memory[_memory_key(segment.number)] = grown
        return grown


def _memory_key(segment: int) -> str:
    return f"log part {segment}"


def _lines_of(record: Record) -> bytes:
    """Return the whole lines that a record adds to the log, which may be none."""
    text = display.log_text(record)
    if text is None:
        return b""
    return text.removesuffix("\n").encode(errors="replace") + b"\n"
