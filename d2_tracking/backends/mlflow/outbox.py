"""Records that become artifacts wait here, so that a broken artifact store holds no scalar back.

The queue is on disk, beside the cursor: what it holds counts as confirmed, and the next uploader
finds it. The run's final status counts as delivered only once the queue is empty.
"""

import hashlib
import json
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from ...journal.records import Confusion, Histogram, PrecisionRecall, Table, Text
from ...util import replace_file
from ..base import Refused

Document = Confusion | Histogram | PrecisionRecall | Table | Text
_KINDS: dict[str, Callable[..., Document]] = {
    kind.kind: kind for kind in (Confusion, Histogram, PrecisionRecall, Table, Text)
}
_PAUSE_SECONDS = 5  # Each round sends the growing part of the log again.
_SILENT_SECONDS = 15


class Outbox:
    """Keeps documents in a folder, and delivers them on a thread of its own."""

    def __init__(
        self, folder: Path, deliver: Callable[[str, Document], None], refuse: Callable[[str, int], None]
    ) -> None:
        self._folder = folder
        self._deliver = deliver
        self._refuse = refuse
        self._lock = threading.Lock()
        self._thread = ThreadPoolExecutor(1, "d2_tracking artifacts")
        self._round: Future[None] | None = None
        self._next_round = 0.0
        self._closed = False
        self._trying: tuple[str, float] | None = None  # The file that is on its way, and since when.
        self._failing_since: float | None = None  # When the first of the tries began that failed in a row.
        self._failure: str | None = None  # Set once they have gone on for long enough to be reported.

    def put(self, path: str, document: Document) -> None:
        """Replaces whatever still waits to go to the same path."""
        self._folder.mkdir(parents=True, exist_ok=True)
        file = self._folder / f"{hashlib.sha256(path.encode()).hexdigest()[:32]}.json"
        with self._lock:
            replace_file(file, json.dumps([path, document.kind, vars(document)]))

    def nudge(self) -> None:
        """Start a round if one is due. What fails in it stays for the next."""
        if (self._round is None or self._round.done()) and time.monotonic() >= self._next_round:
            self._round = self._thread.submit(self._drain)

    def flush(self) -> None:
        """Deliver everything, or raise the reason why not."""
        self._thread.submit(self._drain).result()

    def trouble(self) -> str | None:
        """Name a file that has been failing or stuck for a while.

        The pause after a failed try does not count, since the server may have come back during it.
        """
        if (trying := self._trying) and time.monotonic() - trying[1] > _SILENT_SECONDS:
            return f"the upload of {trying[0]} is stuck. Check the artifact store"
        return self._failure

    def close(self) -> None:
        """Wait for the upload that is under way, since the next outbox takes over this folder."""
        self._closed = True
        self._thread.shutdown(cancel_futures=True)

    def _drain(self) -> None:
        try:
            for file in sorted(self._folder.glob("[!.]*.json"), key=lambda file: file.stat().st_mtime_ns):
                if not self._closed:
                    self._deliver_one(file)
        finally:
            self._next_round = time.monotonic() + _PAUSE_SECONDS

    def _deliver_one(self, file: Path) -> None:
        content = file.read_bytes()
        try:
            self._try(*_parse(content))
        except Refused as refusal:
            self._refuse(str(refusal), 1)
        self._failing_since = self._failure = None
        with self._lock:
            if file.read_bytes() == content:
                file.unlink()

    def _try(self, path: str, document: Document) -> None:
        self._trying = path, (began := time.monotonic())
        try:
            self._deliver(path, document)
        except Refused:
            raise
        except Exception as error:
            self._failing_since = began if self._failing_since is None else self._failing_since
            if time.monotonic() - self._failing_since > _SILENT_SECONDS:
                self._failure = f"the upload of {path} failed: {error}"
            raise
        finally:
            self._trying = None


def _parse(content: bytes) -> tuple[str, Document]:
    try:
        path, kind, fields = json.loads(content)
        return path, _KINDS[kind](**fields)
    except (ValueError, KeyError, TypeError):
        raise Refused("a file that waited for the artifact store is damaged") from None
