"""The SDK's `Task` in the training process. Any of its calls can block for ever, so ours have a limit."""

import atexit
import multiprocessing.util
import os
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from ..capture import adoption
from ..compat import clearml_sdk
from ..delivery.boundary import contain
from ..plumbing.messages import logger
from .early_run import EarlyRun

_ATTACH_SECONDS = 20


class Link:
    def __init__(self, run: EarlyRun) -> None:
        self._run = run
        self._task: Any = None
        self._sdk_close: Callable[[], None] | None = None
        self._offline = self._closed = self._stuck = False
        self._pid = os.getpid()
        self._calls: SimpleQueue[tuple[str, Callable[[], Any], threading.Event] | None] = SimpleQueue()
        # Now, since Python 3.12 starts no thread while it exits.
        self._thread = threading.Thread(target=self._serve, name="d2_tracking: ClearML", daemon=True)
        self._thread.start()
        run.recorder.before_finish = self._before_finish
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
        self._closed = True
        self._run.end()
        adoption.handed_over.pop("clearml", None)
        if self._sdk_close:
            self._wait_for(self._sdk_close, self._run.recorder.options.drain_seconds)
            clearml_sdk.forget_task()
        self._task = None
        self._calls.put(None)

    def _open(self, init: Callable[[], Any]) -> Any | None:
        opened: list[Any] = []
        given_up = threading.Event()

        def run() -> None:
            try:
                opened.append(init())
            finally:
                if given_up.is_set():
                    clearml_sdk.forget_task()

        with clearml_sdk.side_effects_undone():
            self._call("open the ClearML task", run, _ATTACH_SECONDS)
        if not opened:
            given_up.set()
            clearml_sdk.interrupt(self._thread)
            clearml_sdk.forget_task()
            return None
        self._task = opened[0]
        self._sdk_close, self._task.close = self._task.close, self.close
        return self._task

    def _before_finish(self, seconds: float) -> None:
        """An ended task takes no more artifacts or models."""
        self._run.note_exit_code()
        self._flush(seconds / 2)

    def _at_exit(self) -> None:
        if self._closed or self._pid != os.getpid():
            return
        self._closed = True
        seconds = self._run.recorder.options.drain_seconds
        if self._offline and self._sdk_close:
            self._wait_for(self._sdk_close, max(seconds, _ATTACH_SECONDS))  # It packs the session.
        else:
            self._flush(seconds / 2)

    def _flush(self, seconds: float) -> None:
        if self._task is not None and seconds > 0:
            self._wait_for(lambda: self._task.flush(wait_for_uploads=True), seconds)

    def _wait_for(self, action: Callable[[], Any], seconds: float) -> None:
        if not self._stuck and not self._call("flush the ClearML task", action, seconds):
            self._stuck = True
            logger.warning(
                "ClearML's Logger has not sent everything after %.0f s. The rest of it may be lost.", seconds
            )

    def _call(self, doing: str, action: Callable[[], Any], seconds: float) -> bool:
        self._calls.put((doing, action, done := threading.Event()))
        return done.wait(seconds)

    def _serve(self) -> None:
        while call := self._calls.get():
            doing, action, done = call
            with contain(doing):
                action()
            done.set()
