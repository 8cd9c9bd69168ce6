"""One process at a time for a piece of work, such as a delivery, on file systems that have no locks."""

import json
import os
import time
from contextlib import suppress
from pathlib import Path

from ..journal import process
from ..journal.folder import RunFolder
from ..journal.progress import progress_path

STALE_SECONDS = 60
_SECOND_LOOK_SECONDS = 1  # A holder renews four times in it.


class DirectoryLease:
    """The highest-numbered file is the lease, and its modification time is its holder's pulse.

    Taking over creates the next number exclusively, so two takers cannot both succeed.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._mine: Path | None = None

    def acquire(self) -> bool:
        self._directory.mkdir(parents=True, exist_ok=True)
        older = self._files()
        if older and _in_force(older[-1]):
            return False
        path = self._directory / f"{int(older[-1].stem) + 1 if older else 1:06d}.lease"
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            return False
        self._mine = path
        with suppress(OSError):  # On a full disk the pulse alone must do.
            path.write_text(json.dumps(process.identify(os.getpid())))
        for old in older:
            old.unlink(missing_ok=True)
        return self.renew()

    def renew(self) -> bool:
        """False once another process has taken over."""
        self._pulse(time.time())
        return self._files()[-1:] == [self._mine]

    def release(self) -> None:
        if self._mine:
            with suppress(OSError):  # In the content too, since a copy of the folder may get new times.
                self._mine.write_text("null")
        self._pulse(0)
        self._mine = None

    def pulse(self) -> float:
        """When the holder last gave a sign of life."""
        with suppress(OSError, IndexError):
            return self._files()[-1].stat().st_mtime
        return 0

    def _pulse(self, when: float) -> None:
        if self._mine:
            with suppress(OSError):
                os.utime(self._mine, (when, when))

    def _files(self) -> list[Path]:
        return sorted(
            self._directory / name for name in os.listdir(self._directory) if name.endswith(".lease")
        )


class Lease(DirectoryLease):
    """The right to deliver one run to one tracker."""

    def __init__(self, folder: RunFolder, tracker: str) -> None:
        super().__init__(progress_path(folder, tracker).parent)


def _in_force(path: Path) -> bool:
    with suppress(OSError, ValueError):
        holder = json.loads(path.read_bytes())
        if holder is None or process.is_alive(holder) is False:
            return False
    with suppress(OSError):
        pulse = _pulse_of(path)
        if abs(time.time() - pulse) > STALE_SECONDS:
            # Either the holder is gone, or a clock has stepped. In that case the pulse goes on.
            time.sleep(_SECOND_LOOK_SECONDS if pulse else 0)
            return _pulse_of(path) != pulse
    return True


def _pulse_of(path: Path) -> float:
    with path.open("rb") as file:  # On NFS, opening a file gets past the cache of its attributes.
        return os.fstat(file.fileno()).st_mtime
