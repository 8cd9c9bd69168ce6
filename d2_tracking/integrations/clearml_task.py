"""The ClearML SDK's `Task` in the training process, with its abort callback and `execute_remotely`.

Any call into the SDK can block for ever, so ours have a time limit.

When the main rank calls `execute_remotely`, every rank must end with code 0. Under `track` and our `launch`
the monitors see to that. Under any other launcher, the other ranks listen here for a request to exit.
"""

import atexit
import math
import multiprocessing.util
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack
from functools import partial
from typing import Any, ClassVar

from detectron2.utils import comm

from ..core.clients import Client
from ..core.dispatcher import Order, Subscriber, dispatcher, on
from ..core.events import AbortHeard, RunClosing
from ..core.job import job
from ..delivery.faults import log_errors
from ..ranks.channel import RankChannel
from ..ranks.outcome import Outcome
from ..upstream import clearml_sdk
from ..upstream.events import TrainingStarted
from ..upstream.frames import error_in_flight, identity_of
from ..upstream.patches import Original, wrapped
from ..util import CallThread, call_within, logger

_ATTACH_SECONDS = 20
_CHANNEL_NAME = "clearml"


class NativeTask(Subscriber):
    """Opens the SDK's `Task`, and replaces those of its methods that would end the task or the process.

    It lives from `init_clearml` to `task.close()` or the exit, and keeps the job's run open meanwhile.
    """

    order = Order.TRACKING
    purpose = "flush the ClearML task"
    current: ClassVar["NativeTask | None"] = None

    def __init__(self, client: Client) -> None:
        self._client = client
        self._task: Any = None
        self._sdk_close: Callable[[], None] | None = None
        self._on_abort: AbortCallback | None = None
        self._declared_outcome: Outcome | None = None  # From `mark_failed` or `execute_remotely`.
        self._exit_outcome: Outcome | None = None  # From the script's last `sys.exit`.
        self._is_offline = False
        self._is_closed = False
        self._is_stuck = False  # Whether a call into the SDK has run out of time.
        # The thread is started ahead of need, since Python 3.12 starts none while it exits.
        self._calls = CallThread("ClearML")
        self._patches = ExitStack()
        self._patches.enter_context(wrapped(sys, "exit", self._note_exit))
        self._earlier_error = identity_of(error_in_flight())
        NativeTask.current = self
        dispatcher.add(self)
        _call_at_exit(self._at_exit)

    def attach(self, id: str) -> Any | None:
        """Return the SDK's `Task` for a task that exists on the server, or None if it cannot be opened."""
        return self._open(lambda: clearml_sdk.attach(id))

    def open_offline(self, **naming: Any) -> Any | None:
        """Return a new `Task` in the SDK's offline mode, or None if it cannot be opened."""
        self._is_offline = True
        return self._open(lambda: clearml_sdk.init(reuse_last_task_id=False, **naming))

    def close(self) -> None:
        """Release the run and close the SDK's task. Replaces `Task.close`, which would leave it running."""
        if self._is_closed:
            return
        seconds = self._drain_seconds
        self._is_closed = True
        self._patches.close()
        job.release(self._client, self._new_error())
        NativeTask.current = None
        dispatcher.remove(self)
        if self._on_abort:
            self._on_abort.wait()
        job.adoption.handed_over.pop("clearml", None)
        if self._sdk_close:
            self._wait_for(self._sdk_close, seconds)
            clearml_sdk.forget_task()
        self._task = None
        self._calls.close()

    def _new_error(self) -> BaseException | None:
        """Return the exception that is being handled, unless it already was when the task was opened."""
        error = error_in_flight()
        return None if identity_of(error) == self._earlier_error else error

    @property
    def _drain_seconds(self) -> float:
        return job.clients.options(self._client.directory).first_wait

    @on(RunClosing)
    def _run_closing(self, event: RunClosing) -> None:
        """Set the run's outcome, and flush the SDK, since an ended task takes no artifacts or models."""
        event.run.outcome = event.run.outcome or self._declared_outcome
        if not threading.main_thread().is_alive():  # The process is exiting.
            event.run.outcome = event.run.outcome or self._exit_outcome
        if self._on_abort:
            self._on_abort.wait(event.seconds / 2)
        share = 0.25 if self._on_abort else 0.5
        self._flush(event.seconds * share)

    @on(TrainingStarted)
    def _training_started(self, event: TrainingStarted) -> None:
        self._exit_outcome = None  # The script has caught the `SystemExit`.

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
                self._exit_outcome = Outcome.by_error(error)
            raise

    def _register_abort_callback(
        self, callback_function: Callable[[], Any] | None, callback_execution_timeout: float = 30.0
    ) -> None:
        """Set the function to call on Abort. Replaces `Task.register_abort_callback`.

        The SDK would kill every process after the callback, before a checkpoint is saved.
        """
        seconds = float(callback_execution_timeout)
        if callback_function is None:
            self._on_abort = None
        else:
            self._on_abort = AbortCallback(callback_function, seconds)
            clearml_sdk.ask_agent_to_wait(self._task, seconds)

    def _mark_failed(
        self,
        mark: Callable[..., Any],
        ignore_errors: bool = True,
        status_reason: str | None = None,
        status_message: str | None = None,
        force: bool = False,
    ) -> Any:
        """Call `Task.mark_failed`, and have the run end as failed in the journal and every other tracker."""
        reason = status_reason or status_message or "task.mark_failed()"
        self._declared_outcome = Outcome("failed", reason, 1)
        return mark(ignore_errors, status_reason, status_message, force)

    def _execute_remotely(
        self,
        execute: Callable[..., Any],
        queue_name: str | None = None,
        clone: bool = False,
        exit_process: bool = True,
    ) -> Any:
        """Call `Task.execute_remotely`, and end every rank with code 0.

        The SDK would end this process alone, and leave the other ranks waiting.
        """
        if not exit_process or "CLEARML_TASK_ID" in os.environ:
            return execute(queue_name, clone, exit_process)
        outcome = Outcome("stopped", "task.execute_remotely()", 0)
        previous = self._declared_outcome
        self._declared_outcome = outcome
        try:
            with clearml_sdk.exit_prevented():
                execute(queue_name, clone, exit_process)
        except BaseException:
            self._declared_outcome = previous
            raise
        self.close()
        _request_exit_of_other_ranks()
        raise outcome.exception()

    def _open(self, init: Callable[[], Any]) -> Any | None:
        """Return the task that `init` opens on the SDK's thread, or None if that fails or takes too long."""
        given_up = threading.Event()

        def run() -> Any:
            try:
                with log_errors("open the ClearML task", lambda error: logger.warning("ClearML: %s", error)):
                    return init()
            finally:
                if given_up.is_set():
                    clearml_sdk.forget_task()

        with clearml_sdk.side_effects_undone():
            opening = self._calls.call_within(_ATTACH_SECONDS, run)
        if opening.done() and not opening.exception():
            self._task = opening.result()
        if self._task is None:
            given_up.set()
            clearml_sdk.interrupt(self._calls.thread)
            clearml_sdk.forget_task()
            return None
        self._replace_methods(self._task)
        return self._task

    def _replace_methods(self, task: Any) -> None:
        self._sdk_close = task.close
        task.close = self.close
        task.register_abort_callback = self._register_abort_callback
        task.mark_failed = partial(self._mark_failed, task.mark_failed)
        task.execute_remotely = partial(self._execute_remotely, task.execute_remotely)

    def _at_exit(self) -> None:
        """Send what the script has reported to the SDK since the run ended."""
        if self._is_closed or self._client.pid != os.getpid():
            return
        self._is_closed = True
        if self._on_abort:
            self._on_abort.wait()
        if self._is_offline and self._sdk_close:
            # Closing an offline task packs its session.
            self._wait_for(self._sdk_close, max(self._drain_seconds, _ATTACH_SECONDS))
        else:
            self._flush(self._drain_seconds / 2)

    def _flush(self, seconds: float) -> None:
        if self._task is not None and seconds > 0 and self._client.pid == os.getpid():
            self._wait_for(lambda: self._task.flush(wait_for_uploads=True), seconds)

    def _wait_for(self, action: Callable[[], Any], seconds: float) -> None:
        """Make a call into the SDK with a time limit. After one call has run out of time, make no more."""
        if self._is_stuck:
            return
        call = self._calls.call_within(seconds, action)
        if call.done():
            with log_errors(self.purpose):
                call.result()
        else:
            self._is_stuck = True
            logger.warning(
                "ClearML's Logger has not sent everything after %.0f s. The rest of it may be lost.", seconds
            )


class AbortCallback:
    """The user's function for an Abort. As in the SDK, it runs on its own thread while training stops."""

    def __init__(self, function: Callable[[], Any], seconds: float) -> None:
        if not callable(function):
            raise TypeError(f"callback_function must be a function, not {function!r}.")
        if not seconds > 0:
            raise ValueError(f"callback_execution_timeout must be a positive number, not {seconds}.")
        self._function = function
        self._seconds = seconds
        self._call: Future[None] | None = None
        self._deadline = 0.0

    def start(self) -> None:
        """Start the function, unless it has been started before."""
        if self._call is None:
            self._deadline = time.monotonic() + self._seconds
            self._call = call_within(0, self._run)

    def wait(self, seconds: float = float("inf")) -> None:
        """If the function has started, wait until it returns, its timeout is up, or `seconds` have passed."""
        if self._call:
            wait([self._call], max(0, min(seconds, self._deadline - time.monotonic())))

    def _run(self) -> None:
        with log_errors("call back", lambda error: logger.warning("The abort callback raised %r.", error)):
            self._function()


def listen_for_exit_request() -> None:
    """Have this rank exit if the main rank calls `execute_remotely` before training starts."""
    if _has_unmonitored_ranks() and not _ExitListener.is_listening:
        with log_errors(_ExitListener.purpose):
            dispatcher.add(_ExitListener())


def _request_exit_of_other_ranks() -> None:
    """On the main rank, tell the listening ranks to exit. Closing the channel waits a moment for them."""
    if _has_unmonitored_ranks():
        channel = RankChannel(_CHANNEL_NAME)
        channel.post("dismissal", True)
        channel.close()


def _has_unmonitored_ranks() -> bool:
    return comm.get_world_size() > 1 and job.ranks.monitor is None


def _call_at_exit(function: Callable[[], None]) -> None:
    """Have a function called when the process exits. It may be called twice."""
    atexit.register(function)
    # A process that `multiprocessing` has forked runs only these finalizers.
    multiprocessing.util.Finalize(None, function, exitpriority=99)


class _ExitListener(Subscriber):
    """Waits on a thread for the main rank's request to exit, until training starts."""

    order = Order.TRACKING
    purpose = "listen to the main rank"
    is_listening: ClassVar[bool] = False

    def __init__(self) -> None:
        self._channel = RankChannel(_CHANNEL_NAME)
        self._done = threading.Event()
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._listen, name="d2_tracking: ClearML", daemon=True)
        self._thread.start()
        _ExitListener.is_listening = True
        _call_at_exit(self._stop)

    @on(TrainingStarted)
    def _training_started(self, event: TrainingStarted) -> None:
        self._stop()
        _ExitListener.is_listening = False
        dispatcher.remove(self)

    def _stop(self) -> None:
        if self._pid == os.getpid():
            self._done.set()
            self._thread.join()

    def _listen(self) -> None:
        request = self._channel.gather("dismissal", [0], math.inf, self._done.is_set)
        self._channel.close()
        if request:
            sys.stdout.flush()
            os._exit(0)  # The main thread may be in a collective, which the main rank will never join.
