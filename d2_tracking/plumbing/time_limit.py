"""Calls that may block for ever, made on another thread so that the caller can give up on them."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class CallThread:
    """Makes calls in order on one daemon thread. An executor's thread would keep the process from exiting."""

    def __init__(self, name: str) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self.thread = threading.Thread(target=self._serve, name=f"d2_tracking: {name}", daemon=True)
        self.thread.start()

    def call_within(self, seconds: float, call: Callable[[], T]) -> Future[T]:
        """Wait at most `seconds` for the call. If the future is not done by then, the call still goes on."""
        future: Future[T] = Future()
        self._calls.put((call, future))
        wait([future], seconds)
        return future

    def close(self) -> None:
        """Let the thread end once it has made the calls that wait."""
        self._calls.put(None)

    def _serve(self) -> None:
        for call, future in iter(self._calls.get, None):
            try:
                future.set_result(call())
            except BaseException as error:  # noqa: BLE001 (raised again on the thread that asks the future)
                future.set_exception(error)


def call_within(seconds: float, call: Callable[[], T]) -> Future[T]:
    """Do as `CallThread.call_within` does, on a thread that makes this call alone."""
    thread = CallThread("a call with a time limit")
    try:
        return thread.call_within(seconds, call)
    finally:
        thread.close()
