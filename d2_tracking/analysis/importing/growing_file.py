"""Reading a file to which a job may still be appending."""

from collections.abc import Iterator
from pathlib import Path


def to_text(data: bytes) -> str:
    return data.decode("utf-8-sig", "replace")


class GrowingFile:
    """Remembers how far it has been read. A file that does not exist counts as empty."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.offset = 0  # Where the next line begins.
        self.line_number = 0  # Of the last line that was read.
        self.modified = 0.0
        self.tail = b""  # A last line that has no newline yet.
        self._beginning = b""

    def new_lines(self) -> Iterator[tuple[int, bytes]]:
        """Yield each complete line that has not been read yet, after the offset at which it begins."""
        if not self.path.exists():
            return
        self.tail = b""
        with self.path.open("rb") as file:  # On NFS, opening a file gets past the cache of its attributes.
            file.seek(self.offset)
            for line in file:
                if not line.endswith(b"\n"):
                    self.tail = line
                    break
                self._beginning = self._beginning or line
                self.offset += len(line)
                self.line_number += 1
                yield self.offset - len(line), line
        self.modified = self.path.stat().st_mtime

    def take_tail(self) -> None:
        """Count the unfinished last line as read."""
        self.offset, self.tail = self.offset + len(self.tail), b""

    def lines(self, begin: int, end: int) -> Iterator[bytes]:
        """Yield again the lines that begin in this range."""
        if begin < end:
            with self.path.open("rb") as file:
                file.seek(begin)
                while begin < end and (line := file.readline()):
                    begin += len(line)
                    yield line

    def was_replaced(self) -> bool:
        """Return whether what has been read is no longer what the file begins with."""
        if not self.offset:
            return False
        if not self.path.exists() or self.path.stat().st_size < self.offset:
            return True
        return not next(self.lines(0, 1), b"").startswith(self._beginning)
