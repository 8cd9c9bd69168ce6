"""Watching an upload that is under way. The SDKs report no progress, and cannot be interrupted."""

import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_LOOK_SECONDS = 3
_SLOW_BYTES_A_SECOND = 10_000_000  # For the part that cannot be seen, as when a server passes the file on.
_STEP_BYTES = 1 << 18  # A helper process that reads less than this may only be talking to its server.


@contextmanager
def current_save(checkpoint: Path) -> Iterator[Path]:
    """Yield a path to a checkpoint's present content, which stays valid if the file is replaced or deleted.

    An SDK opens a file by name more than once: W&B to hash it and then to send it, a multipart upload for
    each part. So the file is held open here, and the path is a link of the same name to that descriptor.
    """
    with checkpoint.open("rb") as held, tempfile.TemporaryDirectory(prefix="d2-tracking-") as scratch:
        descriptor = Path("/proc/self/fd").resolve() / str(held.fileno())  # wandb-core is another process.
        link = Path(scratch, checkpoint.name)
        link.symlink_to(descriptor)
        yield link if link.exists() else checkpoint  # Only Linux has /proc.


class Transfer:
    """An upload that is under way. Of a small one, only its age is known."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._moved_at = time.monotonic()

    def is_moving(self) -> bool:
        return self.silence() <= _LOOK_SECONDS

    def describe(self) -> str:
        return self.name

    def silence(self) -> float:
        return time.monotonic() - self._moved_at

    def must_end(self) -> bool:
        return False


class FileTransfer(Transfer):
    """The upload of a file that is on disk already.

    It reads the user's own file, since a copy would take room that training may need. So training can
    rewrite, replace or delete the file meanwhile.
    """

    def __init__(self, file: Path, name: str) -> None:
        self._file = file.resolve()
        self._before = file.stat()
        size = self._before.st_size
        super().__init__(f"{name} ({size / 1e6:,.0f} MB)" if size >= 10**6 else name)
        self._looked_at = self._moved_at
        self._places: list[int] = []

    def describe(self) -> str:
        """Return the file's name and size, and how much of it has been read, if that shows."""
        read = self._places[0] if len(self._places) == 1 else 0
        return f"{self.name}, {100 * read // self._before.st_size} %" if read else self.name

    def silence(self) -> float:
        """Return for how long nothing has read on in the file, less what is normal for its size."""
        now = time.monotonic()
        if now - self._looked_at > _LOOK_SECONDS:
            self._looked_at = now
            if (places := self._reading_places()) != self._places:
                self._places, self._moved_at = places, now
        return now - self._moved_at - self._before.st_size / _SLOW_BYTES_A_SECOND

    def was_rewritten(self) -> bool:
        """Return whether the file has been written to in place, so that the upload may mix two saves."""
        with suppress(OSError):
            now, before = self._file.stat(), self._before
            has_changed = (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns)
            return has_changed and now.st_ino == before.st_ino
        return False

    def must_end(self) -> bool:
        """Return whether going on would send a mix of two saves, or hold room that training has freed."""
        with suppress(OSError):
            if self._file.stat().st_ino == self._before.st_ino:
                return self.was_rewritten()
        with suppress(OSError):  # A deleted file keeps its blocks for as long as it is open.
            return shutil.disk_usage(self._file.parent).free < 4 * self._before.st_size
        return False

    def _reading_places(self) -> list[int]:
        """Return numbers that change while this process, or a helper such as wandb-core, reads the file."""
        own = psutil.Process()
        places: list[int] = []
        for process in [own, *own.children()]:
            with suppress(psutil.Error, OSError):
                found = [file.position for file in process.open_files() if file.path == str(self._file)]
                if process is own:
                    places += filter(None, found)  # The descriptor of `current_save` stays at 0.
                elif found:  # Go reads at offsets, which moves no position.
                    places += [*found, process.io_counters().read_chars // _STEP_BYTES]
        return places
