"""Starting an uploader, seeing how it does, and ending it."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from ..journal.folder import RunFolder
from .boundary import contain
from .lease import STALE_SECONDS, Lease
from .spawning import spawn
from .uploader import Assignment, ExitCode, Uploader

OUTLIVED_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
# These tie an SDK to the parent's own task or service, or keep it from connecting.
_NOT_INHERITED = ("CLEARML_PROC_MASTER_ID", "TRAINS_PROC_MASTER_ID", "CLEARML_OFFLINE_MODE", "WANDB_SERVICE")
# `-m` would let the user's files in the working directory hide modules, and `-P` needs Python 3.11.
_RUN_MODULE = (
    "import sys; sys.path[:] = filter(None, sys.path); import runpy; "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)


def notebook_credentials() -> dict[str, str]:
    """In a Databricks notebook, return MLflow's credentials as variables. A child has no `dbutils`."""
    if "DATABRICKS_RUNTIME_VERSION" in os.environ:
        # Without them, the uploader says that it cannot log in.
        with contain("read the notebook's credentials", lambda error: None):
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
        environment |= notebook_credentials() if assignment.tracker == "mlflow" else {}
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
        self._pulse, self._alive_at = 0.0, time.monotonic()
        self._seen_stopped = False

    def outcome(self) -> int | None:
        """None while it runs."""
        return self._process.poll()

    def is_frozen(self) -> bool:
        """Stopped at two looks in a row (a suspended job's processes wake one by one), or without a pulse."""
        was_stopped, self._seen_stopped = self._seen_stopped, False
        with suppress(psutil.Error):
            self._seen_stopped = psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED
        if was_stopped and self._seen_stopped:
            return True
        # Only a change counts, since the pulse's value would mislead after a step of the clock.
        if (pulse := self._lease.pulse()) != self._pulse:
            self._pulse, self._alive_at = pulse, time.monotonic()
        return time.monotonic() - self._alive_at > 2 * STALE_SECONDS

    def end(self) -> None:
        if self._process.poll() is None:
            kill_children(self._process.pid)
            self._process.kill()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(1)


class UploaderThread:
    """For a tracker whose run can be reached only from inside the process that opened it."""

    def __init__(self, assignment: Assignment) -> None:
        self._uploader = Uploader(assignment)
        self._outcome = ExitCode.STUCK
        self._thread = threading.Thread(target=self._run, name="d2_tracking uploader", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        with contain("deliver to the open run"):
            self._outcome = self._uploader.run()

    def outcome(self) -> int | None:
        return None if self._thread.is_alive() else self._outcome

    def is_frozen(self) -> bool:
        return False

    def end(self) -> None:
        self._uploader.stop()


def kill_children(pid: int) -> None:
    """An SDK's helpers, such as wandb-core, are in sessions of their own."""
    with suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
