"""Reads a text file to which a running job may still be appending."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from ..util import without_colours
from .attempts import Line, Row

L = TypeVar("L", Line, Row)


class GrowingFile:
    """Reads a file line by line, and remembers how far it has read. A missing file counts as empty."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.offset = 0  # Where the next line begins.
        self.modified = 0.0  # The file's modification time after the last read.
        self.tail = b""  # A last line that has no newline yet.
        self._first_line = b""

    def new_lines(self) -> Iterator[tuple[int, str]]:
        """Yield the offset and the text of each complete line that has not been read yet."""
        self.tail = b""
        # Open the file before asking for its attributes. On NFS, that gets past their cache.
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(self.offset)
            for line in file:
                if not line.endswith(b"\n"):
                    self.tail = line
                    break
                self._first_line = self._first_line or line
                yield self.offset, to_text(line)
                self.offset += len(line)
            self.modified = self.path.stat().st_mtime

    def texts(self, lines: Iterable[L]) -> Iterator[tuple[L, str]]:
        """Read these lines again, and yield each with its text."""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            for line in lines:
                file.seek(line.offset)
                yield line, to_text(file.readline())

    def was_replaced(self) -> bool:
        """Return whether the file was removed, has shrunk, or has another first line since it was read."""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            return not file.readline().startswith(self._first_line) or self.path.stat().st_size < self.offset
        return self.offset > 0


def to_text(data: bytes) -> str:
    """Decode bytes, without colours, the last newline, and the zeros that a machine's crash leaves."""
    return without_colours(data.decode("utf-8-sig", "replace")).lstrip("\0").rstrip("\r\n")
