"""The backend: decides when to connect, what counts as delivered, and how a run ends."""

import re
import shutil
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

from PIL import UnidentifiedImageError
from wandb.errors import CommError

from ...journal.records import Artifact, Checkpoint, Entry, Status
from .. import WANDB_OFFLINE_MODES, display, is_wrong_call
from ..base import Backend, Receipt, Refused, Target, Unavailable
from ..display import SharedNames
from . import content, names
from .connection import OwnConnection, UsersConnection, log_in
from .history import IMAGES, POINTS, Marker, Server, covers
from .privacy import PrivacyByAttempt
from .settings import is_in_sweep, offline_marker, place_of, prepare_init, take_over_folder
from .writer import Writer

_ARTIFACTS = "a"  # The queue that needs no marker, since the server acknowledges an artifact.
_FINISH_SECONDS = 5
_ARRIVAL_SECONDS = 90  # For the server to show a marker. wandb-core sends about every 15.
_MOVING_BYTES = 1 << 18  # A wandb-core that has read less may only be talking to its server.
# The exit code that gives a run each of these states, and whether pre-emption is announced first.
_ENDINGS = {"finished": (0, False), "failed": (1, False), "preempted": (1, True), "killed": (255, False)}


class WandbBackend(Backend):
    """Delivers one run to one W&B run. An entry counts once its marker has been read back.

    Files and the config travel apart from the marker. So the run's final status counts only once the SDK has
    finished, and what an unfinished connection left in its folder is uploaded again by the next. Offline
    there is nothing to read back, and an unfinished folder is written anew.
    """

    _privacy: PrivacyByAttempt

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        # Keys are never added later, as another thread may be saving them.
        blank = {"place": {}, "created": False, "state": None, "run_folder": None}
        target.memory.update(blank | {"offline_marker": None, "offline_axes": {}} | target.memory)
        self._server = Server(target)
        self._names = SharedNames(target.memory)
        self._connection: Any = None  # An `OwnConnection`, or in the training process a `UsersConnection`.
        self._writer: Writer | None = None  # Once the connection has a run.
        self._sent: dict[str, Marker] = {}  # How far each queue has come.
        self._lock = threading.RLock()
        self._uploading = False
        self._ending: tuple[Status, str] | None = None  # What the connection is finishing with.

    def open(self) -> None:
        target = self.target
        with self._lock:
            self._sent.pop(POINTS, None)  # That queue has been rewound.
            self._server.opened_at = time.monotonic()
            if self._writer and self._core_works():
                self._server.read()  # The connection stays, since wandb-core sits out an outage by itself.
            else:
                self._prepare()
                if not self._server.state:
                    self._start()
            if not self._server.offline:
                path = "{entity}/{project}/runs/{run}".format_map(self._server.place())
                target.url = f"{self._connection.settings.app_url}/{quote(path)}"

    def send(self, entries: Sequence[Entry]) -> Receipt | None:
        with self._turn(POINTS) as writer:
            named = [self._named(entry) for entry in entries]
            return self._receipt(self._connection.call(lambda: writer.points(named)))

    def upload(self, entry: Entry, file: Path) -> Receipt | None:
        if isinstance(entry.record, Checkpoint | Artifact):
            self._upload_artifact(entry.record, file)
            return None
        with self._turn(IMAGES) as writer:
            named = self._named(entry)
            try:
                return self._receipt(self._connection.call(lambda: writer.image(named, file)))
            except (UnidentifiedImageError, TypeError) as error:
                if is_wrong_call(error):
                    raise
                raise Refused(f"image that W&B cannot show ({type(error).__name__})") from error

    def set_status(self, status: Status, reason: str) -> None:
        target = self.target
        state = target.memory["state"]  # An adopted run that `sync` has resumed is ended again as it was.
        if target.adopted and (target.in_process or not state):
            return
        with self._lock:
            if not target.adopted:
                in_sweep = is_in_sweep(target, self._connection.settings)
                state = state_for(status, reason, in_sweep, self._connection.stop_requested.is_set())
            if self._ending != (status, reason):
                self._send_status(status, reason, state)
            if not self._ending:
                return
            if state in _ENDINGS and not self._server.offline:
                # Uploads may be slow, and `finish` returns normally after a refusal. `end` is answered.
                self._connection.wait(self._connection.finishing, _FINISH_SECONDS)
                self._server.read()
                if self._server.state != state:
                    self._server.end(*_ENDINGS[state])
            if not self._uploading:  # Otherwise the status is set again after the upload.
                self._await_finish()

    def poll(self) -> bool:
        with self._turn(POINTS):  # A run without a wandb-core soon shows as crashed.
            return bool(self._connection.stop_requested.is_set())

    def close(self) -> None:
        if self._connection:
            self._connection.drop()

    def _core_works(self) -> bool:
        with suppress(Unavailable):
            self._connection.check()
            return True
        return False

    def _named(self, entry: Entry) -> Entry:
        return replace(entry, record=self._names.apart(entry.record))

    def _prepare(self) -> None:
        """Replace the connection by one that has no run yet, and find the run. The login is read anew."""
        target = self.target
        server = self._server
        self.close()
        self._writer = self._ending = None
        self._connection = (UsersConnection if target.in_process else OwnConnection)(server.look, target)
        with self._connection.dropped_on_error():
            settings = server.settings = self._connection.settings
            self._privacy = PrivacyByAttempt(target, settings)  # Before anything can fail: for `sync`.
            self._connection.check()
            server.offline = settings.mode in WANDB_OFFLINE_MODES
            target.offline = server.offline and not target.adopted  # The user uploads their own folder.
            place = place_of(target, settings)
            if not (server.offline or target.in_process):
                log_in(settings)
            if not (server.offline or (target.adopted and place["entity"])):
                default, may_save_code = server.account()
                place["entity"] = place["entity"] or default
                if not place["entity"]:
                    raise Unavailable("the account has no default entity. Set WANDB_ENTITY")
                if not may_save_code:
                    self._privacy.withhold("code")
            target.memory["place"] = place
            target.id = target.id or settings.run_id or names.run_id(target.key)
            server.read()

    def _start(self) -> None:
        """Open the run on the prepared connection."""
        target = self.target
        server = self._server
        connection = self._connection
        had = dict(server.marker)
        if target.in_process:
            self._writer = Writer(target, connection, self._privacy, had)
            return
        if target.adopted and (server.state in _ENDINGS or not target.memory["state"]):
            # Resuming sets a run running. A state that is no ending may be the work of an earlier resume.
            target.memory["state"] = server.state or "running"
            target.save()
        with connection.dropped_on_error():
            axes = server.axes() if server.state else []
            if server.offline:
                had = offline_marker(target)
                axes = [{"1": key, "4": axis} for key, axis in target.memory["offline_axes"].items()]
            settings = connection.settings
            # A sweep makes its runs before their trials start.
            is_old = had or target.adopted or (server.state and not is_in_sweep(target, settings))
            prepare_init(target, settings, is_new=not is_old)
            settings.ignore_globs = self._privacy.globs()
            settings.x_skip_transaction_log = not server.offline
            settings.x_update_finish_state = not target.adopted or target.memory["state"] in _ENDINGS
            settings.init_timeout *= server.slowness
            try:
                connection.start()
            except CommError:
                server.allow_more_time()
                raise
            take_over_folder(target, Path(connection.run.dir))
            if not server.offline:
                target.memory["created"] = True
                if had or connection.run.resumed:
                    server.read()
                    # wandb-core numbers its rows from what it found, so it would overwrite any others.
                    if server.marker != had or not connection.run.resumed:
                        raise Unavailable("rows of an earlier connection are still arriving")
            writer = Writer(target, connection, self._privacy, had)
            connection.call(lambda: writer.restore(axes))
        self._writer = writer

    @contextmanager
    def _turn(self, queue: str) -> Iterator[Writer]:
        """Give one queue the writer of a working connection."""
        with self._lock:
            if self._writer and self._ending and self._core_works():
                self._await_finish()
                has_arrived = self._receipt(self._writer.marker)
                while not has_arrived():  # A new connection would take what shows late for lost.
                    time.sleep(0.1)
                self.close()
            if self._server.offline and self.target.memory["run_folder"]:
                self._connection.check()  # Only `open` can ask for an unfinished folder's entries again.
            if not self._core_works():
                self._prepare()
            if not self._writer:
                self._start()
            writer = self._writer
            assert writer
            # Or the markers of later entries would vouch for lost ones. The error rewinds the queue.
            if not covers(writer.marker, self._sent.pop(queue, {})):
                raise Unavailable("wandb-core ended before it had sent everything")
            try:
                yield writer
            finally:
                self._sent[queue] = {key: at for key, at in writer.marker.items() if key.startswith(queue)}

    def _receipt(self, expected: Marker) -> Receipt:
        connection = self._connection
        server = self._server
        asked_at = 0.0

        def has_arrived() -> bool:
            nonlocal asked_at
            if server.offline:
                return not connection.history.waiting
            if not asked_at or connection.history.waiting:
                asked_at = time.monotonic()
            if not covers(server.marker, expected):
                server.look()
            if covers(server.marker, expected):
                return True
            connection.check()
            if server.read_at - asked_at > _ARRIVAL_SECONDS * server.slowness:
                server.allow_more_time()
                connection.drop()
                raise Unavailable("rows that were sent never arrived. Check your access to the project")
            return False

        return has_arrived

    def _upload_artifact(self, record: Checkpoint | Artifact, file: Path) -> None:
        with self._turn(_ARTIFACTS):
            connection = self._connection
        # Hashing a checkpoint takes long, so the other queues go on meanwhile.
        artifact = connection.call(lambda: content.artifact(record, file, self.target))
        aliases = ["latest", f"iteration-{record.iteration}"]
        try:
            with self._turn(_ARTIFACTS):
                connection = self._connection
                connection.call(lambda: connection.run.log_artifact(artifact, aliases=aliases))
                self._uploading = not self._server.offline
            if self._uploading:  # The server commits an artifact, and never the same twice.
                connection.call(artifact.wait)
        finally:
            self._uploading = False

    def _send_status(self, status: Status, reason: str, state: str) -> None:
        with self._turn(POINTS):
            connection = self._connection
            if not self.target.adopted:
                summary = {names.STATUS: status, names.REASON: display.reason_line(reason)}
                connection.call(lambda: connection.run.summary.update(summary))
            if status != "running":
                connection.finish(*_ENDINGS.get(state, (0, False)))
                self._ending = status, reason

    def _await_finish(self) -> None:
        """Wait until the SDK has finished the run, and then count the connection's folder as done."""
        connection = self._connection
        assert self._writer
        read = connection.bytes_read()
        while not connection.wait(connection.finishing):
            if connection.bytes_read() - read > _MOVING_BYTES:
                read = connection.bytes_read()
                self.target.answered()
        connection.call(connection.finishing.result)
        memory = self.target.memory
        if self._server.offline:
            memory["offline_marker"] = dict(self._writer.marker)
            memory["offline_axes"] = memory["offline_axes"] | self._writer.axes
        else:
            shutil.rmtree(Path(connection.run.dir).parent, ignore_errors=True)  # The journal has it all.
        memory["run_folder"] = memory["state"] = None


def state_for(status: Status, reason: str, in_sweep: bool, stop_requested: bool) -> str:
    """Return the state in which W&B is to show a run that has ended.

    A sweep queues a pre-empted run again, so only a scheduler's signal may lead to that state.
    """
    if status != "stopped":
        return "finished" if status == "completed" else "failed"
    signal = re.search(r"\b(SIG[A-Z0-9]+|signal \d+)\b", reason)
    if stop_requested or not signal or signal[1] in ("SIGINT", "SIGHUP", "SIGQUIT"):
        return "killed"
    # `wandb agent` ends a trial early with SIGTERM, which the trial cannot tell from a scheduler's.
    return "killed" if in_sweep and signal[1] == "SIGTERM" else "preempted"
