"""The SDK's `Task` in the training process, with its abort callback and `execute_remotely`.

Any of the SDK's calls can block for ever, so ours have a time limit.

When the main rank calls `execute_remotely`, every rank must end with code 0. Under `track` and our `launch`
the monitors see to that. Under any other launcher, the ranks listen for their dismissal here.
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

    order, purpose = Order.TRACKING, "flush the ClearML task"
    current: ClassVar["NativeTask | None"] = None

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
        NativeTask.current = self
        dispatcher.add(self)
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
        _dismiss_other_ranks()
        raise outcome.exception()

    def _open(self, init: Callable[[], Any]) -> Any | None:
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
            with log_errors(self.purpose):
                call.result()
        else:
            self._stuck = True
            logger.warning(
                "ClearML's Logger has not sent everything after %.0f s. The rest of it may be lost.", seconds
            )


class AbortCallback:
    """Calls the user's function on a thread of its own, as the SDK does, while training stops."""

    def __init__(self, function: Callable[[], Any], seconds: float) -> None:
        if not callable(function):
            raise TypeError(f"callback_function must be a function, not {function!r}.")
        if not seconds > 0:
            raise ValueError(f"callback_execution_timeout must be a positive number, not {seconds}.")
        self._function, self._seconds = function, seconds
        self._call: Future[None] | None = None
        self._deadline = 0.0

    def start(self) -> None:
        if self._call is None:
            self._deadline = time.monotonic() + self._seconds
            self._call = call_within(0, self._run)

    def wait(self, seconds: float = float("inf")) -> None:
        """If it has started, wait until it returns, its own time is up, or `seconds` have passed."""
        if self._call:
            wait([self._call], max(0, min(seconds, self._deadline - time.monotonic())))

    def _run(self) -> None:
        with log_errors("call back", lambda error: logger.warning("The abort callback raised %r.", error)):
            self._function()


def listen_for_dismissal() -> None:
    """On a rank other than the main one: until training starts, exit if the main one dismisses it."""
    if _needs_telling() and not _Listener.is_listening:
        with log_errors(_Listener.purpose):
            dispatcher.add(_Listener())


def _dismiss_other_ranks() -> None:
    """On the main rank: have the others exit, and give them a moment for it."""
    if _needs_telling():
        channel = RankChannel(_CHANNEL_NAME)
        channel.post("dismissal", True)
        channel.close()


def _needs_telling() -> bool:
    return comm.get_world_size() > 1 and job.ranks.monitor is None


class _Listener(Subscriber):
    """Waits on a thread for the main rank's word to exit, until training starts."""

    order, purpose = Order.TRACKING, "listen to the main rank"
    is_listening: ClassVar[bool] = False

    def __init__(self) -> None:
        self._channel, self._done, self._pid = RankChannel(_CHANNEL_NAME), threading.Event(), os.getpid()
        self._thread = threading.Thread(target=self._listen, name="d2_tracking: ClearML", daemon=True)
        self._thread.start()
        _Listener.is_listening = True
        atexit.register(self._stop)
        multiprocessing.util.Finalize(None, self._stop, exitpriority=99)

    @on(TrainingStarted)
    def _training_started(self, event: TrainingStarted) -> None:
        self._stop()
        _Listener.is_listening = False
        dispatcher.remove(self)

    def _stop(self) -> None:
        if self._pid == os.getpid():
            self._done.set()
            self._thread.join()

    def _listen(self) -> None:
        is_dismissed = self._channel.gather("dismissal", [0], math.inf, self._done.is_set)
        self._channel.close()
        if is_dismissed:
            sys.stdout.flush()
            os._exit(0)  # The main thread may be in a collective, which the main rank will never join.
