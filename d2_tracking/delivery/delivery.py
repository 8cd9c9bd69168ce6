"""The steps that bring one tracker up to date with one run. `Uploader` decides when to take them.

The best and last value of each headline metric are computed here while sending, from the points kept in
`Progress.headline`. So they stay right after a resume, without rereading the journal.
"""

import math
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from .. import backends
from ..backends import display
from ..backends.base import Receipt, Refused, Target
from ..journal.checkpoints import fingerprint, set_aside_path
from ..journal.folder import RunFolder
from ..journal.progress import Progress, progress_path
from ..journal.records import Checkpoint, Entry, File, Image, Record, Scalars, Start, Summary, TrackerSettings
from ..journal.redaction import redact
from ..journal.rules import best_and_last, is_headline
from .transfer import FileTransfer, Transfer, current_save
from .upload_queue import UploadQueue, bytes_short, goal_now, status_is_due, status_mark

_POLL_SECONDS = 2  # How often the tracker is asked whether a user has aborted the run.
_FILES_HEAD_START = 3  # Seconds that the final status waits for uploads that may not get to finish.
_MAX_REASONS = 50  # Refusals for further reasons are counted together.
_DOCUMENTS_A_BATCH = 20  # Most are lines of the log, which one upload delivers together.


class Delivery:
    """Sends one run's records and status to one tracker's backend, and saves the progress.

    Only the holder of the `Lease` may make one. Each call of `step_points` or `step_files` sends at most one
    batch of a queue, and raises what the backend raises. Each queue may be stepped on a thread of its own.
    """

    def __init__(self, folder: RunFolder, tracker: str, in_process: bool = False) -> None:
        self.folder = folder
        self.tracker = tracker
        settings = folder.trackers().get(tracker, {})
        self.progress = _progress_for(folder, tracker, settings)
        self.opened = False  # Whether the backend is connected.
        self.answered_at = 0.0  # See `Target.answered`.
        self.is_awaited = False  # Whether a process waits for this delivery to end.
        self.has_no_limit = False  # Whether that wait lasts for as long as delivery moves.
        self.transfers: dict[str, Transfer] = {}  # By queue, while they are under way.
        self.failed_uploads: dict[str, str] = {}  # By queue, the file whose upload has just failed.
        self._lock = threading.RLock()
        self._retired = False
        self._has_set_status = False  # Since `open`. W&B takes a run for running again at each connection.
        self._polled = 0.0
        self._has_moved = False  # Since the last `publish_movement`.
        self._files_waited_since: float | None = None
        self._target = self._make_target(settings, in_process)
        self._backend = backends.load(tracker)(self._target)
        cursor = self.progress.cursor("points")
        self.points = UploadQueue(
            "points", folder, cursor, self._send, self._refuse, self._backend.batch_points
        )
        uploads = backends.TRACKERS[tracker].uploads
        self.files = [self._queue_of_files(name, kinds) for name, kinds in uploads.items()]
        self.request_seconds = self._backend.request_seconds
        # A killed uploader leaves its temporary files there. Older releases put copies of checkpoints there.
        shutil.rmtree(progress_path(folder, tracker).parent / "outgoing", ignore_errors=True)

    def step_points(self) -> bool:
        """Connect if need be, and send a batch of points or the status. Return False if nothing was due."""
        if not self.opened:
            self._open()
        run_status = self.folder.run_status()
        running = run_status.status == "running"
        self._target.hurried = self.is_awaited or not running
        if running and self.progress.status != status_mark(run_status):
            self._set_status()
        sent = self._step(self.points)
        if running:  # Poll after a batch too, since with a slow server there is always another batch.
            self._poll(run_status.segment)
        if sent or running:
            return sent
        if status_is_due(self.folder, run_status, self.progress) and self._may_send_final_status():
            self._set_status()
            return True
        return False

    def step_files(self, queue: UploadQueue) -> bool:
        """Send a batch of a queue of files. Return False if nothing was sent."""
        return self.opened and self._step(queue)

    def fail(self, queue: UploadQueue) -> None:
        """Rewind a queue whose step has raised. After a failure of the points, connect again too."""
        queue.rewind()
        if queue is self.points:
            self.opened = False

    def set_problem(self, queue: str, problem: str | None) -> None:
        """Save a queue's problem for the user to see. None says that the problem is over."""
        if problem:
            problem = display.shortened(redact(problem), 1000)
        with self._lock:
            if self.progress.problems.get(queue) != problem:
                self.progress.problems.pop(queue, None)
                if problem:
                    self.progress.problems[queue] = problem
                self.save()

    def publish_movement(self) -> None:
        """Raise `Progress.moves` if delivery has advanced since the last call, so that the job waits on."""
        transfers = self._moving_transfers()
        if transfers or self._has_moved:
            self._has_moved = False
            self.progress.moves += 1
            self.progress.uploading = " and ".join(each.describe() for each in transfers)
            self.save()

    def save(self) -> None:
        """Write the progress to disk, unless this delivery is retired."""
        with self._lock, suppress(OSError):  # On a full disk, delivery goes on from memory.
            self.progress.id = self._target.id
            self.progress.url = self._target.url
            if not self._retired:
                self.progress.save(self.folder, self.tracker)

    def retire(self) -> None:
        """Save the progress for the last time, before the lease is released.

        A backend's call that returns later must not overwrite the progress of the lease's next holder.
        """
        with self._lock:
            self.save()
            self._retired = True

    def close(self) -> None:
        self._backend.close()

    def _open(self) -> None:
        """Connect, and move the cursors back if the tracker lacks records that it has confirmed."""
        self._backend.open()
        emptied = self._target.emptied
        self._target.emptied = False
        if emptied:
            # If only the SDK's offline folder was lost, the server still has what it has confirmed.
            self.progress.go_back_to(self.progress.server_cursors or {})
        went_online = self.progress.turn_to(self._target.offline)
        if went_online or emptied:
            for queue in (self.points, *self.files):
                queue.rewind()
        self.opened = True
        self._has_set_status = False
        self.save()

    def _queue_of_files(self, name: str, kinds: backends.Kinds) -> UploadQueue:
        batch_size = _DOCUMENTS_A_BATCH if name == "documents" else 1
        upload = partial(self._upload, name)
        cursor = self.progress.cursor(name)
        return UploadQueue(name, self.folder, cursor, upload, self._refuse, batch_size, kinds, self.points)

    def _step(self, queue: UploadQueue) -> bool:
        sent = queue.send()
        if queue.confirm():
            self._has_moved = True
            self.save()
        return sent

    def _may_send_final_status(self) -> bool:
        """Return whether all points are sent, and the files are sent too or have had their head start.

        A status that goes ahead of the files is sent once, and is repeated when they have been sent.
        """
        if bytes_short(self.points.sent, goal_now(self.folder)):
            return False
        if self._files_are_sent():
            return True
        if self._files_waited_since is None or self._is_completing():
            self._files_waited_since = time.monotonic()
        if self._has_set_status and self.progress.status == status_mark(self.folder.run_status()):
            return False
        return time.monotonic() - self._files_waited_since > _FILES_HEAD_START

    def _is_completing(self) -> bool:
        """Return whether the run has completed, and the job will wait for an upload that is still moving."""
        is_moving = bool(self._moving_transfers())
        return self.has_no_limit and is_moving and self.folder.run_status().status == "completed"

    def _moving_transfers(self) -> list[Transfer]:
        return [transfer for transfer in list(self.transfers.values()) if transfer.is_moving()]

    def _files_are_sent(self) -> bool:
        return not any(bytes_short(queue.sent, self.points.sent) for queue in self.files)

    def _set_status(self) -> None:
        run_status = self.folder.run_status()
        is_settled = run_status.status != "running" and self._files_are_sent()
        self._backend.set_status(run_status.status, run_status.reason)
        self.progress.status = status_mark(run_status)
        self.progress.settled = is_settled
        self._has_set_status = True
        self.save()

    def _poll(self, segment: int) -> None:
        """Ask the tracker now and then whether a user has aborted the run, and save that for `Supervisor`."""
        if time.monotonic() - self._polled > _POLL_SECONDS and self.progress.aborted != segment:
            self._polled = time.monotonic()
            if self._backend.poll():
                self.progress.aborted = segment
                self.save()

    def _send(self, entries: list[Entry]) -> Receipt | None:
        self.progress.settled = False
        with self._lock:
            entries = _with_summary(entries, self.progress.headline)
        return self._backend.send(entries)

    def _upload(self, queue: str, entries: list[Entry]) -> Receipt | None:
        """Upload a batch of any queue but the points: either one file, or several documents."""
        for entry in entries:
            if isinstance(entry.record, File):
                return self._upload_file(queue, entry, entry.record)
            if self._retired:  # The next holder of the lease may be uploading the same document.
                break
            self.progress.settled = False
            with self._watching(queue, Transfer(_title(entry.record))):
                self._backend.upload_document(entry)
            self._has_moved = True
        return None

    def _upload_file(self, queue: str, entry: Entry, record: File) -> Receipt | None:
        """Upload a record's file. Raise `Refused` if the file is gone, or is no longer the recorded save."""
        file = self.folder.path / record.path
        moved = set_aside_path(file, self.folder.id)
        if isinstance(record, Checkpoint) and moved.is_file() and fingerprint(moved) == record.fingerprint:
            file = moved
        if not file.is_file():
            raise Refused(f"{record.kind} file removed before its upload")
        self.progress.settled = False
        name = _title(record) if isinstance(record, Image) else file.name
        transfer = FileTransfer(file, name)
        with ExitStack() as upload:
            if isinstance(record, Checkpoint):
                file = upload.enter_context(current_save(file))
                if fingerprint(file) != record.fingerprint:
                    raise Refused("checkpoint replaced by a later save before its upload")
            upload.enter_context(self._watching(queue, transfer))
            receipt = self._backend.upload(entry, file)
        if transfer.was_rewritten():  # The later save has its own record, whose upload replaces this one.
            raise Refused("checkpoint replaced by a later save during its upload")
        return receipt

    @contextmanager
    def _watching(self, queue: str, transfer: Transfer) -> Iterator[None]:
        """List an upload in `transfers` during the block, and in `failed_uploads` if the block fails."""
        self.transfers[queue] = transfer
        self.failed_uploads.pop(queue, None)
        try:
            yield
        except Refused:
            raise
        except Exception:
            self.failed_uploads[queue] = transfer.name
            raise
        finally:
            del self.transfers[queue]

    def _refuse(self, why: str, count: int) -> None:
        why = display.shortened(redact(why), 200)
        with self._lock:
            refused = self.progress.refused
            if why not in refused and len(refused) >= _MAX_REASONS:
                why = "other reasons"
            refused[why] = refused.get(why, 0) + count

    def _answered(self) -> None:
        self.answered_at = time.monotonic()
        self._has_moved = True

    def _make_target(self, settings: TrackerSettings, in_process: bool) -> Target:
        return Target(
            run_id=self.folder.id,
            directory=self.folder.path,
            project=settings.get("project"),
            name=settings.get("name") or Path(self.folder.output_dir()).name or self.folder.id,
            tags=settings.get("tags", []),
            key=self.progress.key,
            id=self.progress.id,
            url=self.progress.url,
            adopted=self.progress.adopted,
            in_process=in_process,
            extra=settings.get("extra", {}),
            memory=self.progress.memory,
            save=self.save,
            refuse=self._refuse,
            answered=self._answered,
        )


def _title(record: Record) -> str:
    """Return what a message calls a record, such as "the log record" or "the table 'evaluations'"."""
    name = getattr(record, "name", None)
    return f"the {record.kind} {name!r}" if name else f"the {record.kind} record"


def _progress_for(folder: RunFolder, tracker: str, settings: TrackerSettings) -> Progress:
    """Load a tracker's progress, or start over if the settings name another of the tracker's runs."""
    progress = Progress.load(folder, tracker)
    given = settings.get("id")
    if given and given not in (progress.given_id, progress.id):
        # The user resumed inside another run of the tracker, which gets the whole history.
        progress = Progress(key=progress.key, id=given)
    if given in (progress.id, None):
        progress.adopted = settings.get("adopted", False)
    progress.given_id = given or progress.given_id
    return progress


def _with_summary(entries: list[Entry], known: dict[str, dict[str, float]]) -> list[Entry]:
    """Return the entries, followed by a `Summary` of the headline metrics that they have changed.

    `known` is `Progress.headline`. It gains the entries' points, and loses those that a resume abandons.
    """
    touched: set[str] = set()
    for entry in entries:
        record = entry.record
        if isinstance(record, Start) and record.rewind is not None:
            for name, points in known.items():
                known[name] = {at: value for at, value in points.items() if int(at) < record.rewind}
                touched.add(name)
        elif isinstance(record, Scalars):
            for name in filter(is_headline, record.values):
                if math.isfinite(record.values[name]):
                    known.setdefault(name, {})[str(record.iteration)] = record.values[name]
                    touched.add(name)
    values: dict[str, float] = {}
    for name in sorted(touched):
        series = sorted((int(at), value) for at, value in known[name].items())
        values |= best_and_last(name, series)
    if not values:
        return entries
    last = entries[-1]
    summary = Summary(time=last.record.time, values=values)
    return [*entries, replace(last, record=summary)]
