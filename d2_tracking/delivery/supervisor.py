"""The training process's side of delivery: keeps an uploader alive and relays what it learns."""

import os
import shlex
import time
from collections.abc import Callable

from ..backends import TRACKERS
from ..journal import process
from ..journal.folder import RunFolder
from ..journal.progress import Progress, progress_path
from ..plumbing.messages import logger, warn_once
from .handles import UploaderProcess, UploaderThread
from .pending import Movement, goal_now, has_reached
from .uploader import UPLOAD_ENDED, Assignment, ExitCode


def sync_command(folder: RunFolder) -> str:
    return f"d2-tracking sync {shlex.quote(str(folder.path.parent))} --run {folder.id}"


class Supervisor:
    """Of one tracker's uploader, for the life of one segment. Nothing here blocks."""

    def __init__(
        self,
        folder: RunFolder,
        tracker: str,
        segment: int,
        drain_seconds: float | None,
        in_process: bool,
        on_abort: Callable[[str], None],
        announced: set[str],
    ) -> None:
        self._folder = folder
        self._tracker = tracker
        self._label = TRACKERS[tracker].label
        self._assignment = Assignment(
            str(folder.path), tracker, process.identify(os.getpid()), segment, drain_seconds
        )
        self._kind = UploaderThread if in_process else UploaderProcess
        self._on_abort = on_abort
        self._announced = announced
        self._uploader: UploaderProcess | UploaderThread | None = None
        self._outcome: int | None = None
        self._starts = 0
        self._start_at = 0.0
        self._troubled = False
        self._aborted = False
        self._movement = Movement(Progress.load(folder, tracker))
        self._uploading = ""
        self._stamp = self._progress_stamp()  # What an earlier attempt left there is no news.

    @property
    def finished(self) -> bool:
        return self._outcome is not None

    @property
    def has_delivered(self) -> bool:
        return self._outcome == ExitCode.DELIVERED

    @property
    def is_moving(self) -> bool:
        return not self.finished and self._movement.is_recent

    def log_progress(self) -> None:
        if self.is_moving:
            logger.info("%s: still sending %s.", self._label, self._uploading or "the run's records")

    def check(self) -> None:
        if self.finished:
            return
        if self._uploader is None:
            if time.monotonic() >= self._start_at:
                self._starts += 1
                # An uploader that keeps dying is tried less and less often.
                self._start_at = time.monotonic() + min(60, max(0, self._starts - 3) ** 2)
                self._uploader = self._kind(self._assignment)
            return
        outcome = self._uploader.outcome()
        if outcome in (ExitCode.DELIVERED, ExitCode.GAVE_UP, ExitCode.GONE, ExitCode.UNSUITABLE):
            self._outcome = outcome
        if outcome == ExitCode.GONE and not self._folder.segments():
            logger.warning("%s gets no more of this run: %s was deleted.", self._label, self._folder.path)
        self._relay()
        if not self.finished and (outcome is not None or self._uploader.is_frozen()):
            self._uploader.end()
            self._uploader = None
            self._assignment = self._assignment.after(outcome)
            if outcome in UPLOAD_ENDED:
                self._starts -= 1
            elif self._starts == 1 and not self._troubled:  # Otherwise the log has the cause already.
                logger.warning(
                    "The %s uploader died or froze. Starting a new one; no point is lost.", self._label
                )

    def end(self, report: bool) -> None:
        """Stop the uploader if it still runs, and say what is left to do."""
        if self._uploader:
            self._uploader.end()
        self._relay()
        if not report or self._outcome == ExitCode.GONE:
            return
        progress = Progress.load(self._folder, self._tracker)
        if progress.server_cursors:
            logger.info("%s is offline. Deliver this run with: %s", self._label, sync_command(self._folder))
        elif self._outcome != ExitCode.DELIVERED and not has_reached(
            self._folder, progress, goal_now(self._folder)
        ):
            logger.warning(
                "%s has not received everything. Deliver what is on disk with: %s",
                self._label,
                sync_command(self._folder),
            )

    def _progress_stamp(self) -> tuple[int, int] | None:
        try:
            status = progress_path(self._folder, self._tracker).stat()
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns

    def _relay(self) -> None:
        stamp = self._progress_stamp()
        if stamp == self._stamp and not self.finished:
            return
        self._stamp = stamp
        progress = Progress.load(self._folder, self._tracker)
        self._movement.note(progress)
        self._uploading = progress.uploading
        problem = progress.main_problem()
        if progress.url and progress.url not in self._announced:
            self._announced.add(progress.url)
            where = (
                f"tensorboard --logdir {shlex.quote(progress.url)}"
                if self._tracker == "tensorboard"
                else progress.url
            )
            logger.info("%s: %s", self._label, where)
        if progress.gone and problem:
            if (
                cure := f"{sync_command(self._folder)} --to {self._tracker} --new-run"
            ) not in self._announced:
                self._announced.add(cure)
                logger.warning(
                    "%s: %s. Training goes on and is recorded. To deliver it: %s", self._label, problem, cure
                )
        elif problem and not self._troubled:
            self._troubled = True
            logger.warning("%s: %s. Training goes on; its points wait on disk.", self._label, problem)
        elif self._troubled and not problem:
            self._troubled = False
            logger.info("%s has recovered, and is catching up.", self._label)
        for notice in progress.memory.get("notices") or ():  # What a backend wants the user to know.
            warn_once(f"{self._label}: {notice}.")
        if progress.aborted == self._assignment.segment and not self._aborted:
            self._aborted = True
            self._on_abort(f"Abort in {self._label}")
