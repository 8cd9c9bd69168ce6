"""The W&B backend, which decides when to connect, what counts as delivered, and how a run ends."""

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
from .settings import (
    PrivacyByAttempt,
    entity_and_project,
    is_in_sweep,
    offline_marker,
    prepare_init,
    take_over_folder,
)
from .writer import NAME, STEP_METRIC, Writer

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
        # Another thread may be saving the memory at any time, so its keys are all there from the start.
        defaults: dict[str, Any] = {
            "place": {},  # The run's entity and project.
            "created": False,  # Whether the server has had the run.
            "state": None,  # The state of an adopted run before `sync` resumed it.
            "run_folder": None,  # The name of the SDK's folder, until the SDK has finished it.
            "offline_marker": None,  # What the finished offline folders hold.
            "offline_axes": {},  # The x-axis of each series in those folders.
        }
        target.memory.update(defaults | target.memory)
        self._server = Server(target)
        self._names = SharedNames(target.memory)
        self._connection: Any = None  # An `OwnConnection`, or in the training process a `UsersConnection`.
        self._writer: Writer | None = None  # None until the connection has a run.
        self._sent: dict[str, Marker] = {}  # By queue, how far its entries have been given to wandb-core.
        self._lock = threading.RLock()
        self._uploading = False  # Whether an artifact is on its way to the server.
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
                # A run that exists is resumed only when there is something to send, as that sets it running.
                if not self._server.state:
                    self._start()
            if not self._server.offline:
                path = "{entity}/{project}/runs/{run}".format_map(self._server.place())
                target.url = f"{self._connection.settings.app_url}/{quote(path)}"

    def send(self, entries: Sequence[Entry]) -> Receipt | None:
        with self._writing(POINTS) as writer:
            named = [self._named(entry) for entry in entries]
            marker = self._connection.call(lambda: writer.points(named))
            return self._receipt(marker)

    def upload(self, entry: Entry, file: Path) -> Receipt | None:
        if isinstance(entry.record, Checkpoint | Artifact):
            self._upload_artifact(entry.record, file)
            return None
        with self._writing(IMAGES) as writer:
            named = self._named(entry)
            try:
                marker = self._connection.call(lambda: writer.image(named, file))
            except (UnidentifiedImageError, TypeError) as error:
                if is_wrong_call(error):
                    raise
                raise Refused(f"image that W&B cannot show ({type(error).__name__})") from error
            return self._receipt(marker)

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
                # The SDK's `finish` waits for slow uploads, and returns normally after a refusal. So if the
                # state does not arrive soon, it is sent directly, in a request that gets an answer.
                self._connection.wait(self._connection.finishing, _FINISH_SECONDS)
                self._server.read()
                if self._server.state != state:
                    self._server.end(*_ENDINGS[state])
            if not self._uploading:  # Otherwise the status is set again after the upload.
                self._await_finish()

    def poll(self) -> bool:
        # `_writing` keeps a wandb-core running, without which the run soon shows as crashed.
        with self._writing(POINTS):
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
        """Return the entry with its record under a name that no other kind of record has."""
        return replace(entry, record=self._names.apart(entry.record))

    def _prepare(self) -> None:
        """Replace the connection by one that has no run yet, and find the run. The login is read anew."""
        target = self.target
        server = self._server
        self.close()
        self._writer = None
        self._ending = None
        if target.in_process:
            self._connection = UsersConnection(server.look, target)
        else:
            self._connection = OwnConnection(server.look, target)
        with self._connection.dropped_on_error():
            settings = self._connection.settings
            server.settings = settings
            # This saves the privacy settings for a later `sync`, so it comes before anything that can fail.
            self._privacy = PrivacyByAttempt(target, settings)
            self._connection.check()
            server.offline = settings.mode in WANDB_OFFLINE_MODES
            target.offline = server.offline and not target.adopted  # The user uploads their own folder.
            place = entity_and_project(target, settings)
            if not server.offline:
                if not target.in_process:
                    log_in(settings)
                if not (target.adopted and place["entity"]):
                    self._apply_account(place)
            target.memory["place"] = place
            target.id = target.id or settings.run_id or names.run_id(target.key)
            server.read()

    def _apply_account(self, place: dict[str, Any]) -> None:
        """Fill in the account's default entity if `place` has none, and honour its setting on saving code."""
        default_entity, may_save_code = self._server.account()
        place["entity"] = place["entity"] or default_entity
        if not place["entity"]:
            raise Unavailable("the account has no default entity. Set WANDB_ENTITY")
        if not may_save_code:
            self._privacy.withhold("code")

    def _start(self) -> None:
        """Open the run on the prepared connection, and make its writer."""
        target = self.target
        server = self._server
        connection = self._connection
        delivered = dict(server.marker)
        if target.in_process:
            self._writer = Writer(target, connection, self._privacy, delivered)
            return
        if target.adopted and (server.state in _ENDINGS or not target.memory["state"]):
            # Resuming sets a run running, so its state is saved first. A saved state is replaced only by an
            # ending, since any other may be the work of an earlier resume.
            target.memory["state"] = server.state or "running"
            target.save()
        with connection.dropped_on_error():
            axes = server.axes() if server.state else []
            if server.offline:
                delivered = offline_marker(target)
                axes = [{NAME: key, STEP_METRIC: axis} for key, axis in target.memory["offline_axes"].items()]
            # A sweep creates its runs before their trials start, so those count as new.
            existed = server.state and not is_in_sweep(target, connection.settings)
            self._init_run(is_new=not (delivered or target.adopted or existed))
            if not server.offline:
                target.memory["created"] = True
                if delivered or connection.run.resumed:
                    server.read()
                    # wandb-core numbers its rows from what it found, so it would overwrite any others.
                    if server.marker != delivered or not connection.run.resumed:
                        raise Unavailable("rows of an earlier connection are still arriving")
            writer = Writer(target, connection, self._privacy, delivered)
            connection.call(lambda: writer.restore(axes))
        self._writer = writer

    def _init_run(self, is_new: bool) -> None:
        """Call `wandb.init` on our own connection. Only a new run is given a name, tags and notes."""
        target = self.target
        server = self._server
        settings = self._connection.settings
        prepare_init(target, settings, is_new)
        settings.ignore_globs = self._privacy.globs()
        settings.x_skip_transaction_log = not server.offline
        settings.x_update_finish_state = not target.adopted or target.memory["state"] in _ENDINGS
        settings.init_timeout *= server.slowness
        try:
            self._connection.start()
        except CommError:
            server.allow_more_time()
            raise
        take_over_folder(target, Path(self._connection.run.dir))

    @contextmanager
    def _writing(self, queue: str) -> Iterator[Writer]:
        """Hold the lock, and yield the writer of a working connection to one queue.

        A connection that has finished the run, or whose wandb-core has died, is replaced first.
        """
        with self._lock:
            if self._writer and self._ending and self._core_works():  # More has come after the run's end.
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
            # If a replaced connection has lost entries, the markers of later ones would vouch for them. The
            # error rewinds the queue.
            if not covers(writer.marker, self._sent.pop(queue, {})):
                raise Unavailable("wandb-core ended before it had sent everything")
            try:
                yield writer
            finally:
                self._sent[queue] = {key: at for key, at in writer.marker.items() if key.startswith(queue)}

    def _receipt(self, expected: Marker) -> Receipt:
        """Return a receipt for a marker. Offline, the receipt only waits until the rows are logged."""
        connection = self._connection
        server = self._server
        waiting_since = 0.0

        def has_arrived() -> bool:
            nonlocal waiting_since
            if server.offline:
                return not connection.history.waiting
            # The time limit runs from the first call, but not while rows wait for the script's `wandb.log`.
            if not waiting_since or connection.history.waiting:
                waiting_since = time.monotonic()
            if not covers(server.marker, expected):
                server.look()
            if covers(server.marker, expected):
                return True
            connection.check()
            if server.read_at - waiting_since > _ARRIVAL_SECONDS * server.slowness:
                server.allow_more_time()
                connection.drop()
                raise Unavailable("rows that were sent never arrived. Check your access to the project")
            return False

        return has_arrived

    def _upload_artifact(self, record: Checkpoint | Artifact, file: Path) -> None:
        """Upload a checkpoint or a user's file, and wait until the server has it."""
        with self._writing(_ARTIFACTS):
            connection = self._connection
        # Hashing a checkpoint takes long, so the other queues go on meanwhile.
        artifact = connection.call(lambda: content.artifact(record, file, self.target))
        aliases = ["latest", f"iteration-{record.iteration}"]
        try:
            with self._writing(_ARTIFACTS):
                connection = self._connection
                connection.call(lambda: connection.run.log_artifact(artifact, aliases=aliases))
                self._uploading = not self._server.offline
            # This needs no marker: the server confirms an artifact, and never commits the same one twice.
            if self._uploading:
                connection.call(artifact.wait)
        finally:
            self._uploading = False

    def _send_status(self, status: Status, reason: str, state: str) -> None:
        """Put the status in the run's summary, and begin to finish the run if it has ended."""
        with self._writing(POINTS):
            connection = self._connection
            if not self.target.adopted:
                summary = {names.STATUS: status, names.REASON: display.reason_line(reason)}
                connection.call(lambda: connection.run.summary.update(summary))
            if status != "running":
                exit_code, preempted = _ENDINGS.get(state, (0, False))
                connection.finish(exit_code, preempted)
                self._ending = status, reason

    def _await_finish(self) -> None:
        """Wait until the SDK has finished the run, and then count the connection's folder as done."""
        connection = self._connection
        assert self._writer
        bytes_read = connection.bytes_read()
        while not connection.wait(connection.finishing):
            if connection.bytes_read() - bytes_read > _MOVING_BYTES:  # An upload is making progress.
                bytes_read = connection.bytes_read()
                self.target.answered()
        connection.call(connection.finishing.result)
        memory = self.target.memory
        if self._server.offline:
            memory["offline_marker"] = dict(self._writer.marker)
            memory["offline_axes"] = memory["offline_axes"] | self._writer.axes
        else:
            shutil.rmtree(Path(connection.run.dir).parent, ignore_errors=True)  # The journal has it all.
        memory["run_folder"] = None
        memory["state"] = None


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
    if in_sweep and signal[1] == "SIGTERM":
        return "killed"
    return "preempted"
