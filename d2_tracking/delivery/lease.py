"""Leases, which let one process at a time do a piece of work, also on file systems that have no locks."""

import json
import os
import time
from contextlib import suppress
from pathlib import Path

from ..journal import process
from ..journal.folder import RunFolder
from ..journal.progress import progress_path

STALE_SECONDS = 60  # A lease that has not been renewed for this long may be taken over.
_SECOND_LOOK_SECONDS = 1  # A live holder renews its lease four times within this time.


class DirectoryLease:
    """A lease that is kept as numbered files in a directory. The file with the highest number counts.

    That file names the holder's process. Its modification time is the holder's pulse, which `renew` updates.
    A process takes over by creating the next number exclusively, so two cannot both succeed.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._own_file: Path | None = None

    def acquire(self) -> bool:
        """Try to take the lease. Return False if another process holds it."""
        self._directory.mkdir(parents=True, exist_ok=True)
        older = self._files()
        number = 1
        if older:
            if _in_force(older[-1]):
                return False
            number += int(older[-1].stem)
        path = self._directory / f"{number:06d}.lease"
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            return False
        self._own_file = path
        with suppress(OSError):  # On a full disk the file stays empty, and others go by the pulse alone.
            path.write_text(json.dumps(process.identify(os.getpid())))
        for old in older:
            old.unlink(missing_ok=True)
        return self.renew()

    def renew(self) -> bool:
        """Update the pulse. Return False if another process has taken the lease over."""
        self._set_pulse(time.time())
        return self._files()[-1:] == [self._own_file]

    def release(self) -> None:
        """Give the lease up, if it is held, by setting its pulse to 0."""
        if self._own_file:
            with suppress(OSError):  # The content shows it too, since a copy of the folder may get new times.
                self._own_file.write_text("null")
        self._set_pulse(0)
        self._own_file = None

    def pulse(self) -> float:
        """Return when the holder last renewed the lease, or 0 if it was released or never taken."""
        with suppress(OSError, IndexError):
            return self._files()[-1].stat().st_mtime
        return 0

    def _set_pulse(self, when: float) -> None:
        if self._own_file:
            with suppress(OSError):
                os.utime(self._own_file, (when, when))

    def _files(self) -> list[Path]:
        return sorted(
            self._directory / name for name in os.listdir(self._directory) if name.endswith(".lease")
        )


class Lease(DirectoryLease):
    """The right to deliver one run to one tracker."""

    def __init__(self, folder: RunFolder, tracker: str) -> None:
        super().__init__(progress_path(folder, tracker).parent)


def _in_force(path: Path) -> bool:
    """Return whether a lease is still held: not released, its holder not dead, and its pulse not stale."""
    with suppress(OSError, ValueError):
        holder = json.loads(path.read_bytes())
        if holder is None or process.is_alive(holder) is False:
            return False
    with suppress(OSError):
        pulse = _pulse_of(path)
        if abs(time.time() - pulse) > STALE_SECONDS:
            # Either the holder is gone or a clock has stepped. If it is the clock, the pulse still changes.
            if pulse:
                time.sleep(_SECOND_LOOK_SECONDS)
            return _pulse_of(path) != pulse
    return True


def _pulse_of(path: Path) -> float:
    with path.open("rb") as file:  # On NFS, opening a file gets past the cache of its attributes.
        return os.fstat(file.fileno()).st_mtime
