"""The SDK's `Task` in the training process. Any of its calls can block for ever, so ours have a limit."""

import atexit
import multiprocessing.util
import os
import threading
from collections.abc import Callable
from typing import Any

from ..compat import clearml_sdk
from ..delivery.boundary import contain
from ..observe.errors import error_in_flight
from ..plumbing.messages import logger
from ..plumbing.time_limit import CallThread
from ..recording.clients import Client
from ..recording.job import job
from ..recording.notices import RunClosing
from ..recording.outcome import Outcome
from ..recording.subscribers import Order, Subscriber, on
from .exit_code import ExitWatch

_ATTACH_SECONDS = 20


class NativeTask(Subscriber):
    """Lives from `init_clearml` to `task.close()` or the exit, and keeps the job's run open meanwhile."""

    order, purpose = Order.TRACKING, "flush the ClearML task"

    def __init__(self, client: Client) -> None:
        self._client = client
        self._task: Any = None
        self._sdk_close: Callable[[], None] | None = None
        self._offline = self._closed = self._stuck = False
        self._calls = CallThread("ClearML")  # Now, since Python 3.12 starts no thread while it exits.
        self._exits = ExitWatch()
        self._earlier_error = error_in_flight()
        job.subscribers.add(self)
        # For what is reported after the run has ended. A forked process runs only the second.
        atexit.register(self._at_exit)
        multiprocessing.util.Finalize(None, self._at_exit, exitpriority=99)

    def attach(self, id: str) -> Any | None:
        return self._open(lambda: clearml_sdk.attach(id))

    def open_offline(self, **naming: Any) -> Any | None:
        self._offline = True
        return self._open(lambda: clearml_sdk.init(reuse_last_task_id=False, **naming))

    def close(self) -> None:
        """Stands in for `Task.close`, which would leave the task running."""
        if self._closed:
            return
        self._closed, seconds = True, self._drain_seconds
        self._exits.close()
        job.release(self._client, None if error_in_flight() is self._earlier_error else error_in_flight())
        job.subscribers.remove(self)
        job.adoption.handed_over.pop("clearml", None)
        if self._sdk_close:
            self._wait_for(self._sdk_close, seconds)
            clearml_sdk.forget_task()
        self._task = None
        self._calls.close()

    @property
    def _drain_seconds(self) -> float:
        return job.clients.options(self._client.directory).drain_seconds

    @on(RunClosing)
    def _run_closing(self, event: RunClosing) -> None:
        """Flush now, since an ended task takes no more artifacts or models."""
        if outcome := Outcome.by_error(self._exits.fatal_exit()):
            event.run.outcome = event.run.outcome or outcome
        self._flush(event.seconds / 2)

    def _open(self, init: Callable[[], Any]) -> Any | None:
        given_up = threading.Event()

        def run() -> Any:
            try:
                with contain("open the ClearML task", lambda error: logger.warning("ClearML: %s", error)):
                    return init()
            finally:
                if given_up.is_set():
                    clearml_sdk.forget_task()

        with clearml_sdk.side_effects_undone():
            opening = self._calls.call_within(_ATTACH_SECONDS, run)
        self._task = opening.result() if opening.done() and not opening.exception() else None
        if self._task is None:
            given_up.set()
            clearml_sdk.interrupt(self._calls.thread)
            clearml_sdk.forget_task()
            return None
        self._sdk_close, self._task.close = self._task.close, self.close
        return self._task

    def _at_exit(self) -> None:
        if self._closed or self._client.pid != os.getpid():
            return
        self._closed = True
        if self._offline and self._sdk_close:
            self._wait_for(
                self._sdk_close, max(self._drain_seconds, _ATTACH_SECONDS)
            )  # It packs the session.
        else:
            self._flush(self._drain_seconds / 2)

    def _flush(self, seconds: float) -> None:
        if self._task is not None and seconds > 0 and self._client.pid == os.getpid():
            self._wait_for(lambda: self._task.flush(wait_for_uploads=True), seconds)

    def _wait_for(self, action: Callable[[], Any], seconds: float) -> None:
        if self._stuck:
            return
        if (call := self._calls.call_within(seconds, action)).done():
            with contain(self.purpose):
                call.result()
        else:
            self._stuck = True
            logger.warning(
                "ClearML's Logger has not sent everything after %.0f s. The rest of it may be lost.", seconds
            )
