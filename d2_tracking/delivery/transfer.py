"""Watching an upload that is under way. The SDKs report no progress, and cannot be interrupted."""

import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_LOOK_SECONDS = 3  # How often the read positions in a file are checked.
# The speed assumed for the part of an upload that cannot be seen, as when a server passes the file on.
_SLOW_BYTES_A_SECOND = 10_000_000
_STEP_BYTES = 1 << 18  # A helper process that reads less than this may only be talking to its server.


@contextmanager
def current_save(checkpoint: Path) -> Iterator[Path]:
    """Yield a path to a checkpoint's present content, which stays valid if the file is replaced or deleted.

    An SDK opens a file by name more than once: W&B to hash it and then to send it, a multipart upload for
    each part. So the file is held open here, and the path is a link of the same name to that descriptor.
    """
    with checkpoint.open("rb") as file, tempfile.TemporaryDirectory(prefix="d2-tracking-") as scratch:
        # `self` is resolved to our pid, since wandb-core opens the link from another process.
        descriptor = Path("/proc/self/fd").resolve() / str(file.fileno())
        link = Path(scratch, checkpoint.name)
        link.symlink_to(descriptor)
        if link.exists():
            yield link
        else:  # Only Linux has /proc.
            yield checkpoint


class Transfer:
    """An upload in progress. This base class is for small documents, of which only the age is known."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._moved_at = time.monotonic()

    def is_moving(self) -> bool:
        """Return whether the upload has made progress in the last few seconds."""
        return self.silence() <= _LOOK_SECONDS

    def describe(self) -> str:
        """Return what the log says of the upload."""
        return self.name

    def silence(self) -> float:
        """Return for how many seconds the upload has made no progress."""
        return time.monotonic() - self._moved_at

    def must_end(self) -> bool:
        """Return whether the upload has to be cut off, which only ending the uploader can do."""
        return False


class FileTransfer(Transfer):
    """The upload of a file on disk. Its progress shows in the read positions of the file's descriptors.

    The SDK reads the user's own checkpoint, since a copy would take room that training may need. So training
    can rewrite, replace or delete the file meanwhile.
    """

    def __init__(self, file: Path, name: str) -> None:
        self._file = file.resolve()
        self._before = file.stat()
        size = self._before.st_size
        if size >= 10**6:
            name += f" ({size / 1e6:,.0f} MB)"
        super().__init__(name)
        self._looked_at = self._moved_at
        self._positions: list[int] = []

    def describe(self) -> str:
        """Return the file's name and size, and how much of it has been read, if that shows."""
        if len(self._positions) == 1:
            return f"{self.name}, {100 * self._positions[0] // self._before.st_size} %"
        return self.name

    def silence(self) -> float:
        """Return for how many seconds no read position has moved, less an allowance for the file's size."""
        now = time.monotonic()
        if now - self._looked_at > _LOOK_SECONDS:
            self._looked_at = now
            positions = self._read_positions()
            if positions != self._positions:
                self._positions = positions
                self._moved_at = now
        return now - self._moved_at - self._before.st_size / _SLOW_BYTES_A_SECOND

    def was_rewritten(self) -> bool:
        """Return whether the file has been written to in place, so that the upload may mix two saves."""
        with suppress(OSError):
            now = self._file.stat()
            before = self._before
            has_changed = (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns)
            return has_changed and now.st_ino == before.st_ino
        return False

    def must_end(self) -> bool:
        """Return whether going on would send a mix of two saves, or keep a deleted file on a full disk."""
        with suppress(OSError):
            if self._file.stat().st_ino == self._before.st_ino:
                return self.was_rewritten()
        with suppress(OSError):  # A deleted file keeps its blocks for as long as it is open.
            return shutil.disk_usage(self._file.parent).free < 4 * self._before.st_size
        return False

    def _read_positions(self) -> list[int]:
        """Return numbers that change while this process, or a helper such as wandb-core, reads the file."""
        own = psutil.Process()
        positions: list[int] = []
        for process in [own, *own.children()]:
            with suppress(psutil.Error, OSError):
                found = [file.position for file in process.open_files() if file.path == str(self._file)]
                if process is own:
                    positions += filter(None, found)  # The descriptor of `current_save` stays at 0.
                elif found:  # Go reads at offsets, which moves no position. So count the bytes read too.
                    positions += [*found, process.io_counters().read_chars // _STEP_BYTES]
        return positions
