"""One import at a time for each output directory."""

import hashlib
import threading
from contextlib import suppress

from ...delivery.lease import DirectoryLease
from ...journal.place import Place

_RENEW_SECONDS = 0.25


class BusyError(OSError):
    """Another process is importing the directory."""


class ImportLock:
    """A lease that a thread renews, since reading a large file or waiting for a tracker can take minutes."""

    def __init__(self, place: Place) -> None:
        # Several output directories may share a `journal_dir`.
        mark = hashlib.sha256(place.directory.encode(errors="replace")).hexdigest()[:16]
        self._lease = DirectoryLease(place.journal / (f"import-{mark}" if place.journal_dir else "import"))
        self._directory = place.directory
        if not self._lease.acquire():
            raise BusyError(f"Another process is importing {self._directory}, and adds all that is new.")
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._renew, name="d2_tracking: import", daemon=True)
        self._thread.start()

    def check(self) -> None:
        """Raise if another import has taken over, as it may while this process is suspended."""
        if not self._lease.renew():
            raise BusyError(f"Another process has taken over the import of {self._directory}.")

    def release(self) -> None:
        self._released.set()
        self._thread.join()
        self._lease.release()

    def _renew(self) -> None:
        while not self._released.wait(_RENEW_SECONDS):
            with suppress(OSError):
                self._lease.renew()
