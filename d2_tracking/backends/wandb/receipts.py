"""Asking the server whether a batch has arrived, without asking too often."""

import threading
import time
from contextlib import suppress

from ..base import Busy, Unavailable
from .ledger import Expected, Seen
from .link import Link
from .sessions import Session

_PATIENCE = 90  # Seconds at the head of the queue. wandb-core sends about every 15.
_PATIENCE_AFTER_FINISH = 10  # For the server to show what it has accepted.


class ReadBack:
    """One view of the server for all receipts."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._lock = threading.Lock()
        self._seen = Seen()
        self._awaited: dict[str, None] = {}  # Files, oldest first.
        self._read_at = 0.0

    def expect(self, expected: Expected) -> None:
        with self._lock:
            self._awaited |= dict.fromkeys(expected.files)

    def has_arrived(self, expected: Expected, session: Session, since: float) -> bool:
        pace = self._link.pace
        with self._lock:
            now = time.monotonic()
            since = max(since, session.finished_at, pace.held_until)
            is_stale = now - self._read_at > min(3, max(0.1, (now - since) / 4))
            if expected.missing(self._seen) and is_stale and pace.is_due():
                with suppress(Busy):
                    self._refresh(expected)
            if not (missing := expected.missing(self._seen)):
                self._seen.files -= expected.files
                return True
        if not session.finished_at:
            session.check()
        pace.check()
        held = session.shared and session.shared.waiting
        if not held and self._read_at - since > (
            _PATIENCE_AFTER_FINISH if session.finished_at else _PATIENCE
        ):
            if not session.finished_at:
                self._link.store.check_stream()  # wandb-core may only be waiting as it was told.
            raise Unavailable(
                f"{missing} that were sent never arrived. Check that this login may write to the "
                "project, and that W&B's file store can be reached"
            )
        return False

    def _refresh(self, expected: Expected) -> None:
        seen = self._link.glance(dict.fromkeys(expected.files - self._seen.files) | self._awaited)
        self._read_at = time.monotonic()
        self._awaited = {name: None for name in self._awaited if name not in seen.files}
        seen.files |= self._seen.files
        self._seen = seen
