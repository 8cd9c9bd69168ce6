"""The training process's side of delivery: starting an uploader, replacing it, and logging its state."""

import json
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from ..backends import TRACKERS
from ..journal import process
from ..journal.folder import RunFolder
from ..journal.progress import Progress, progress_path
from ..util import is_first_time, logger, warn_once
from .faults import log_errors
from .lease import STALE_SECONDS, Lease
from .upload_queue import Movement, goal_now, has_reached
from .uploader import UPLOAD_ENDED, Assignment, ExitCode, Uploader

# Keeps other threads from forking during `Popen`. A forked child, such as a data loader's worker, would
# inherit the pipes that `Popen` waits to see closed, and could keep them open for hours.
_starting = threading.RLock()

OUTLIVED_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
# These variables tie an SDK to the parent's own task or service, or keep it from connecting.
_NOT_INHERITED = ("CLEARML_PROC_MASTER_ID", "TRAINS_PROC_MASTER_ID", "CLEARML_OFFLINE_MODE", "WANDB_SERVICE")
# Runs a module like `python -m`, but without the working directory on the path, where the user's files could
# hide modules. The flag `-P`, which does that, needs Python 3.11.
_RUN_MODULE = (
    "import sys; sys.path[:] = filter(None, sys.path); import runpy; "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)


def _reset_lock() -> None:
    global _starting
    _starting = threading.RLock()


os.register_at_fork(
    before=lambda: _starting.acquire(),
    after_in_parent=lambda: _starting.release(),
    after_in_child=_reset_lock,
)


def spawn(
    command: Sequence[str], stdout: int = subprocess.DEVNULL, **options: Any
) -> subprocess.Popen[bytes]:
    """Start a program that inherits none of this process's standard streams. No fork happens meanwhile."""
    with _starting:
        return subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=subprocess.DEVNULL, **options
        )


def notebook_credentials() -> dict[str, str]:
    """Return a Databricks notebook's MLflow credentials as environment variables, and elsewhere nothing.

    A child process needs these, since it has no `dbutils` to get the credentials from.
    """
    if "DATABRICKS_RUNTIME_VERSION" in os.environ:
        # An error needs no message here, since the uploader will say that it cannot log in.
        with log_errors("read the notebook's credentials", lambda error: None):
            import mlflow
            from mlflow.utils.databricks_utils import get_databricks_env_vars

            return dict(get_databricks_env_vars(mlflow.get_tracking_uri()))
    return {}


class UploaderProcess:
    """An uploader in a new process, which outlives the signals that end a job."""

    def __init__(self, assignment: Assignment) -> None:
        self.assignment = assignment
        environment = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
        environment["PYTHONPATH"] = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        if assignment.tracker == "mlflow":
            environment |= notebook_credentials()
        # The child inherits the mask, which protects it until it has handlers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, OUTLIVED_SIGNALS)
        try:
            self._process = spawn(
                [sys.executable, "-c", _RUN_MODULE, "d2_tracking.delivery", json.dumps(vars(assignment))],
                env=environment,
                start_new_session=True,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._lease = Lease(RunFolder(Path(assignment.folder)), assignment.tracker)
        self._pulse = 0.0
        self._alive_at = time.monotonic()
        self._seen_stopped = False

    def outcome(self) -> int | None:
        """Return the process's exit code, or None while it runs."""
        return self._process.poll()

    def is_frozen(self) -> bool:
        """Return whether the process is stopped by a signal, or its lease has long not been renewed.

        It must be stopped at two calls in a row, since the processes of a suspended job wake one by one.
        """
        was_stopped = self._seen_stopped
        self._seen_stopped = False
        with suppress(psutil.Error):
            self._seen_stopped = psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED
        if was_stopped and self._seen_stopped:
            return True
        # Only a change counts, since the pulse's value would mislead after a step of the clock.
        pulse = self._lease.pulse()
        if pulse != self._pulse:
            self._pulse = pulse
            self._alive_at = time.monotonic()
        return time.monotonic() - self._alive_at > 2 * STALE_SECONDS

    def end(self) -> None:
        """Kill the process and its children, if it still runs."""
        if self._process.poll() is None:
            kill_children(self._process.pid)
            self._process.kill()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(1)


class UploaderThread:
    """An uploader on a thread of the training process, with the methods of `UploaderProcess`.

    It is for a run that only the process which opened it can reach, as the user's own `wandb.run`.
    """

    def __init__(self, assignment: Assignment) -> None:
        self._uploader = Uploader(assignment)
        self._outcome = ExitCode.STUCK
        self._thread = threading.Thread(target=self._run, name="d2_tracking uploader", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        with log_errors("deliver to the open run"):
            self._outcome = self._uploader.run()

    def outcome(self) -> int | None:
        return None if self._thread.is_alive() else self._outcome

    def is_frozen(self) -> bool:
        return False

    def end(self) -> None:
        self._uploader.stop()


def kill_children(pid: int) -> None:
    """Kill all descendants of a process.

    Killing its process group would miss an SDK's helpers, such as wandb-core, which have their own sessions.
    """
    with suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                child.kill()


def sync_command(folder: RunFolder) -> str:
    """Return the shell command that delivers what is pending of a run."""
    return f"d2-tracking sync {shlex.quote(str(folder.path.parent))} --run {folder.id}"


class Supervisor:
    """Keeps one tracker's uploader running for the life of one segment, and logs its URL and its problems.

    The owner calls `check` periodically, and `end` when it stops waiting. No method waits for the tracker.
    `on_abort` is called with a reason if a user aborts the run in the tracker.
    """

    def __init__(
        self,
        folder: RunFolder,
        tracker: str,
        segment: int,
        drain_seconds: float | None,
        in_process: bool,
        on_abort: Callable[[str], None],
    ) -> None:
        self._folder = folder
        self._tracker = tracker
        self._label = TRACKERS[tracker].label
        self._assignment = Assignment(
            str(folder.path), tracker, process.identify(os.getpid()), segment, drain_seconds
        )
        self._uploader_class = UploaderThread if in_process else UploaderProcess
        self._on_abort = on_abort
        self._uploader: UploaderProcess | UploaderThread | None = None
        self._outcome: int | None = None
        self._starts = 0
        self._next_start_at = 0.0
        self._troubled = False  # Whether a problem has been logged, and its recovery has not.
        self._aborted = False
        self._movement = Movement(Progress.load(folder, tracker))
        self._uploading = ""
        self._stamp = self._progress_stamp()  # So that an earlier attempt's problems are not logged.

    @property
    def finished(self) -> bool:
        """Whether the uploader has exited and will not be replaced, with or without success."""
        return self._outcome is not None

    @property
    def has_delivered(self) -> bool:
        return self._outcome == ExitCode.DELIVERED

    @property
    def is_moving(self) -> bool:
        """Whether the delivery that follows the segment's end is still making progress."""
        return not self.finished and self._movement.is_recent

    def log_progress(self) -> None:
        if self.is_moving:
            logger.info("%s: still sending %s.", self._label, self._uploading or "the run's records")

    def check(self) -> None:
        """Start an uploader if none runs. Otherwise log its news, and drop it if it has died or frozen."""
        if self.finished:
            return
        if self._uploader is None:
            if time.monotonic() >= self._next_start_at:
                self._starts += 1
                # An uploader that keeps dying is tried less and less often.
                self._next_start_at = time.monotonic() + min(60, max(0, self._starts - 3) ** 2)
                self._uploader = self._uploader_class(self._assignment)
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
            if outcome in UPLOAD_ENDED:  # It has exited on purpose, so its replacement gets no extra delay.
                self._starts -= 1
            elif self._starts == 1 and not self._troubled:  # Otherwise the log has the cause already.
                logger.warning(
                    "The %s uploader died or froze. Starting a new one; no point is lost.", self._label
                )

    def end(self, report: bool) -> None:
        """Stop the uploader if it still runs. With `report`, log the `sync` command if anything is left."""
        if self._uploader:
            self._uploader.end()
        self._relay()
        if not report or self._outcome == ExitCode.GONE:
            return
        progress = Progress.load(self._folder, self._tracker)
        if progress.server_cursors:
            logger.info("%s is offline. Deliver this run with: %s", self._label, sync_command(self._folder))
            return
        if not self.has_delivered and not has_reached(
            self._folder, self._tracker, progress, goal_now(self._folder)
        ):
            logger.warning(
                "%s has not received everything. Deliver what is on disk with: %s",
                self._label,
                sync_command(self._folder),
            )

    def _progress_stamp(self) -> tuple[int, int] | None:
        """Return a value that changes whenever the progress is saved, or None if there is no such file."""
        try:
            status = progress_path(self._folder, self._tracker).stat()
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns

    def _relay(self) -> None:
        """Log what is new in the progress that the uploader has saved, and pass on a user's abort."""
        stamp = self._progress_stamp()
        if stamp == self._stamp and not self.finished:
            return
        self._stamp = stamp
        progress = Progress.load(self._folder, self._tracker)
        self._movement.note(progress)
        self._uploading = progress.uploading
        self._log_url(progress.url)
        self._log_problem(progress)
        for notice in progress.memory.get("notices") or ():  # What a backend wants the user to know.
            warn_once(f"{self._label}: {notice}.")
        if progress.aborted == self._assignment.segment and not self._aborted:
            self._aborted = True
            self._on_abort(f"Abort in {self._label}")

    def _log_url(self, url: str | None) -> None:
        if url and is_first_time((self._folder.path, url)):
            if self._tracker == "tensorboard":
                url = f"tensorboard --logdir {shlex.quote(url)}"
            logger.info("%s: %s", self._label, url)

    def _log_problem(self, progress: Progress) -> None:
        """Log once when a problem begins, and once when it is over."""
        problem = progress.main_problem()
        if progress.gone and problem:
            cure = f"{sync_command(self._folder)} --to {self._tracker} --new-run"
            if is_first_time(cure):
                logger.warning(
                    "%s: %s. Training goes on and is recorded. To deliver it: %s", self._label, problem, cure
                )
        elif problem and not self._troubled:
            self._troubled = True
            logger.warning("%s: %s. Training goes on; its points wait on disk.", self._label, problem)
        elif self._troubled and not problem:
            self._troubled = False
            logger.info("%s has recovered, and is catching up.", self._label)
