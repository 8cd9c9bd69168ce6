"""The backend: decides when to connect, what to send again, and how a run ends."""

import math
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from PIL import UnidentifiedImageError

from ...journal.folder import RunFolder
from ...journal.records import Artifact, Checkpoint, End, Entry, Log, Status
from .. import display
from ..base import Backend, Receipt, Refused, Target, Unavailable
from ..sdks import is_wrong_call
from ..shared_names import SharedNames
from . import content, names
from .endings import ENDINGS, state_for
from .ledger import FILES, MODELS, POINTS, Expected, Lane, Ledger, Seen
from .link import Link
from .offline import lasting_path
from .pace import Pace
from .receipts import ReadBack
from .sessions import OwnSession, Session
from .writing import Writing

_FINISH_SECONDS = 5


class WandbBackend(Backend):
    """Delivers one run to one W&B run, and confirms each batch by reading it back."""

    _link: Link
    _read_back: ReadBack
    _writing: Writing

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        # Keys are never added later, as another thread may be saving them.
        blank = {"place": {}, "created": False, "state": None, "core": None, "folders": [], "log": None}
        blank |= {"offline": False, "server_log": None, "run_folder": None, "notices": None}
        target.memory.update(blank | target.memory)
        self._ledger = Ledger(target.memory, RunFolder(target.directory))
        self._session: Session | None = None
        self._lock = threading.RLock()  # Rows of all lanes get their marks in the order they are written.
        self._closed = False
        self._pace = Pace(target)
        self._names = SharedNames(target.memory)

    def open(self) -> None:
        if self._session:
            self._session.drop()  # Frees the lock too, if an upload hangs in the SDK.
        with self._lock:
            self._drop()
            self._closed = False
            self._ledger.rewind(POINTS)
            self._pace.restart()
            self.target.memory["notices"] = None
            self._link = Link(self.target, self._pace)
            self._read_back = ReadBack(self._link)
            seen = self._link.read()
            exists = seen.state is not None
            if not self.target.adopted:  # Its offline folder is the user's to upload.
                self.target.offline = self._link.offline
                self._ledger.turn_to(self._link.offline, seen)
            self._link.note_run(exists)
            if not exists:
                self._connected(seen)
                self._link.note_run(True)

    def send(self, entries: Sequence[Entry]) -> Receipt | None:
        with self._turn(POINTS) as session:
            writing, entries = self._writing, [self._named(entry) for entry in entries]
            expected = session.call(lambda: writing.points(entries))
        logs = [entry for entry in entries if isinstance(entry.record, Log | End) and expected.log_lines]
        return self._receipt(POINTS, session, expected, logs[-1] if logs else None)

    def upload(self, entry: Entry, file: Path) -> Receipt | None:
        if (session := self._session) and session.finishing:
            session.wait(session.finishing, 60)  # Earlier uploads are still under way.
        if isinstance(entry.record, Checkpoint | Artifact):
            return self._upload_artifact(entry, entry.record, file)
        with self._turn(FILES) as session:
            writing, entry = self._writing, self._named(entry)
            try:
                expected = session.call(lambda: writing.image(entry, file))
            except (UnidentifiedImageError, TypeError) as error:
                if is_wrong_call(error):
                    raise
                raise Refused(f"image that W&B cannot show ({type(error).__name__})") from error
        return self._receipt(FILES, session, expected)

    def set_status(self, status: Status, reason: str) -> None:
        adopted = self.target.adopted
        if adopted and (self.target.in_process or not self.target.memory["state"]):
            return
        with self._turn(POINTS) as session:
            assert isinstance(session, OwnSession)
            if not adopted:
                summary = {names.STATUS: status, names.REASON: display.reason_line(reason)}
                session.call(lambda: session.run.summary.update(summary))
            if status == "running":
                return
            # Resuming sets a run running, so an adopted one is ended again as it was.
            ours = state_for(status, reason, self._link.in_sweep, session.stop_requested.is_set())
            state = self.target.memory["state"] if adopted else ours
            session.finish(*ENDINGS.get(state, (0, False)))
        with self._rewinding(POINTS):
            self._see_it_end(session, state)

    def _see_it_end(self, session: Session, state: str) -> None:
        ending = ENDINGS.get(state)
        assert session.finishing
        if session.wait(session.finishing, _FINISH_SECONDS):
            session.call(session.finishing.result)
            if not ending or self._link.offline or self._link.read().state == state:
                self.target.memory["state"] = None
                return
        if ending:
            # Uploads are slow, or `finish` returned after a refusal, as it does. This request is answered.
            self._link.store.end(*ending)

    def poll(self) -> bool:
        with self._turn(POINTS) as session:  # A run without a wandb-core soon shows as crashed.
            return isinstance(session, OwnSession) and session.stop_requested.is_set()

    def close(self) -> None:
        self._closed = True
        self._drop()

    def _named(self, entry: Entry) -> Entry:
        return replace(entry, record=self._names.apart(entry.record))

    def _upload_artifact(self, entry: Entry, record: Checkpoint | Artifact, file: Path) -> Receipt | None:
        offline = self._link.offline
        with self._turn(MODELS) as session:
            if self._ledger.has(MODELS, entry):
                return self._receipt(MODELS, session, self._writing.mark_upload(entry))
        if isinstance(record, Artifact):
            make = partial(content.artifact, record, file, session.run.id)
        else:
            if offline:
                file = lasting_path(file, record.fingerprint, self.target.directory / "wandb" / "checkpoints")
            make = partial(content.model, record, file, session.run.id, self.target.name)
        artifact = session.call(make, math.inf)
        with self._turn(MODELS) as session:
            aliases = ["latest", f"iteration-{record.iteration}"]
            session.call(lambda: session.run.log_artifact(artifact, aliases=aliases))
            if offline:
                return self._receipt(MODELS, session, session.call(lambda: self._writing.mark_upload(entry)))
        with self._rewinding(MODELS):
            session.call(artifact.wait, math.inf)  # The server commits an artifact, and never the same twice.
        return None

    @contextmanager
    def _turn(self, lane: Lane) -> Iterator[Session]:
        with self._lock, self._rewinding(lane):
            session = self._connected()
            if not self._ledger.begin(lane):
                raise Unavailable("wandb-core ended before it had sent everything")
            yield session

    @contextmanager
    def _rewinding(self, lane: Lane) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if not isinstance(error, Refused):
                self._ledger.rewind(lane)
            raise

    def _connected(self, just_seen: Seen | None = None) -> Session:
        if self._session and self._session.finishing:
            self._pace.wait()  # Its last messages may be waiting as well.
        if session := self._session:
            try:
                if not session.finishing:
                    session.check()
                    return session
                session.wait(session.finishing, _FINISH_SECONDS)
            except Unavailable:
                self._drop()
                raise
            self._drop()
        if self._closed:
            raise Unavailable("delivery has ended")
        before = just_seen or self._link.read()
        if self.target.adopted and not self.target.in_process:
            # A state that is no ending may be the work of an earlier, interrupted connection.
            earlier = None if before.state in ENDINGS else self.target.memory["state"]
            self.target.memory["state"] = earlier or before.state or "running"
            self.target.save()
        self._session = session = self._link.connect(before)
        try:
            self._begin(session, before)
        except BaseException:
            self._drop()
            raise
        return session

    def _begin(self, session: Session, before: Seen) -> None:
        if isinstance(session, OwnSession) and before.state:
            seen = self._link.read()
            if (seen.marks, seen.log_lines) != (before.marks, before.log_lines):
                # wandb-core numbers its rows from what it found, so it would overwrite these.
                raise Unavailable("rows of an earlier connection are still arriving")
        self._ledger.restart(before)
        if session.shared:
            self._ledger.keep_marks_in(session.shared.handed.setdefault(self._link.mark, {}))
        self._writing = Writing(self.target, self._ledger, session, self._link)
        self.target.save()

    def _drop(self) -> None:
        session, self._session = self._session, None
        if session:
            session.drop()

    def _receipt(self, lane: Lane, session: Session, expected: Expected, log: Entry | None = None) -> Receipt:
        self._read_back.expect(expected)
        since = 0.0
        arrived = False

        def receipt() -> bool:
            nonlocal since, arrived
            since = since or time.monotonic()
            with self._rewinding(lane):
                arrived = arrived or self._read_back.has_arrived(expected, session, since)
            if arrived and log:
                self._ledger.confirm_log(expected.log_lines, log)
            return arrived

        return receipt
