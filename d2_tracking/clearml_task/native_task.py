"""The SDK's `Task` in the training process. Any of its calls can block for ever, so ours have a limit."""

import atexit
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from ..compat import clearml_sdk
from ..compat.patches import Original, wrapped
from ..delivery.boundary import contain
from ..observe.errors import error_in_flight, identity_of
from ..observe.events import TrainingStarted
from ..plumbing.messages import logger
from ..plumbing.time_limit import CallThread
from ..recording.clients import Client
from ..recording.job import job
from ..recording.notices import AbortHeard, RunClosing
from ..recording.outcome import Outcome
from ..recording.subscribers import Order, Subscriber, on
from . import other_ranks
from .abort_callback import AbortCallback

_ATTACH_SECONDS = 20


class NativeTask(Subscriber):
    """Opens the SDK's `Task`, and replaces those of its methods that would end the task or the process.

    It lives from `init_clearml` to `task.close()` or the exit, and keeps the job's run open meanwhile.
    """

    order, purpose = Order.TRACKING, "flush the ClearML task"

    def __init__(self, client: Client) -> None:
        self._client = client
        self._task: Any = None
        self._sdk_close: Callable[[], None] | None = None
        self._on_abort: AbortCallback | None = None
        self._declared: Outcome | None = None  # How the script has said that the task ends.
        self._offline = self._closed = self._stuck = False
        self._calls = CallThread("ClearML")  # Now, since Python 3.12 starts no thread while it exits.
        self._exit: Outcome | None = None  # What the script's last `sys.exit` means.
        self._patches = ExitStack()
        self._patches.enter_context(wrapped(sys, "exit", self._note_exit))
        self._earlier_error = identity_of(error_in_flight())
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
        self._patches.close()
        is_earlier = identity_of(error_in_flight()) == self._earlier_error
        job.release(self._client, None if is_earlier else error_in_flight())
        job.subscribers.remove(self)
        if self._on_abort:
            self._on_abort.wait()
        job.adoption.handed_over.pop("clearml", None)
        if self._sdk_close:
            self._wait_for(self._sdk_close, seconds)
            clearml_sdk.forget_task()
        self._task = None
        self._calls.close()

    @property
    def _drain_seconds(self) -> float:
        return job.clients.options(self._client.directory).first_wait

    @on(RunClosing)
    def _run_closing(self, event: RunClosing) -> None:
        """Flush now, since an ended task takes no more artifacts or models."""
        event.run.outcome = event.run.outcome or self._declared
        if not threading.main_thread().is_alive():  # The process is exiting.
            event.run.outcome = event.run.outcome or self._exit
        if self._on_abort:
            self._on_abort.wait(event.seconds / 2)
        self._flush(event.seconds / (4 if self._on_abort else 2))

    @on(TrainingStarted)
    def _training_started(self, event: TrainingStarted) -> None:
        self._exit = None  # The script has caught it.

    @on(AbortHeard)
    def _abort_heard(self, event: AbortHeard) -> None:
        if self._on_abort:
            self._on_abort.start()

    def _note_exit(self, original: Original, code: Any = None) -> None:
        """Remember the code of `sys.exit`, as the SDK does, since Python hides it from exit handlers."""
        try:
            original(code)
        except SystemExit as error:
            if threading.current_thread() is threading.main_thread():
                self._exit = Outcome.by_error(error)
            raise

    def _register_abort_callback(
        self, callback_function: Callable[[], Any] | None, callback_execution_timeout: float = 30.0
    ) -> None:
        """Stands in for the SDK's, which kills every process after the call, before a checkpoint is saved."""
        seconds = float(callback_execution_timeout)
        self._on_abort = None if callback_function is None else AbortCallback(callback_function, seconds)
        if self._on_abort:
            clearml_sdk.ask_agent_to_wait(self._task, seconds)

    def _mark_failed(
        self,
        mark: Callable[..., Any],
        ignore_errors: bool = True,
        status_reason: str | None = None,
        status_message: str | None = None,
        force: bool = False,
    ) -> Any:
        """Fail the run too, in the journal and in every other tracker."""
        self._declared = Outcome("failed", status_reason or status_message or "task.mark_failed()", 1)
        return mark(ignore_errors, status_reason, status_message, force)

    def _execute_remotely(
        self,
        execute: Callable[..., Any],
        queue_name: str | None = None,
        clone: bool = False,
        exit_process: bool = True,
    ) -> Any:
        """End the job in good order. The SDK would end this process alone, and leave other ranks waiting."""
        if not exit_process or "CLEARML_TASK_ID" in os.environ:
            return execute(queue_name, clone, exit_process)
        outcome = Outcome("stopped", "task.execute_remotely()", 0)
        before, self._declared = self._declared, outcome
        try:
            with clearml_sdk.exit_prevented():
                execute(queue_name, clone, exit_process)
        except BaseException:
            self._declared = before
            raise
        self.close()
        other_ranks.dismiss()
        raise outcome.exception()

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
        task = self._task
        self._sdk_close, task.close = task.close, self.close
        task.register_abort_callback = self._register_abort_callback
        task.mark_failed = partial(self._mark_failed, task.mark_failed)
        task.execute_remotely = partial(self._execute_remotely, task.execute_remotely)
        return task

    def _at_exit(self) -> None:
        if self._closed or self._client.pid != os.getpid():
            return
        self._closed = True
        if self._on_abort:
            self._on_abort.wait()
        if self._offline and self._sdk_close:
            # Closing an offline task packs its session.
            self._wait_for(self._sdk_close, max(self._drain_seconds, _ATTACH_SECONDS))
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
