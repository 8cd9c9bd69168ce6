"""Getting signals to the monitor thread: Python's handlers do not run while a rank is in a collective."""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)
_NUDGE = signal.SIGURG  # Ignored by default, so a late one does no harm.
_DEFAULTS = (signal.SIG_DFL, signal.default_int_handler)


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def is_users(handler: Any) -> bool:
    return callable(handler) and handler not in _DEFAULTS and not isinstance(handler, Signals)


@contextmanager
def blocked(numbers: Iterable[int] = STOP_SIGNALS) -> Iterator[None]:
    """Processes started inside inherit the mask."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Signals:
    """The handler of the stop signals. It calls `interrupt` on the main thread, and that may raise."""

    def __init__(self, interrupt: Callable[[FrameType | None], None]) -> None:
        self.pending: int | None = None  # Seen by the main thread. The monitor hears of it a moment later.
        self.pipe, self._wake = os.pipe()
        os.set_blocking(self.pipe, False)
        os.set_blocking(self._wake, False)
        self._interrupt = interrupt
        self._layers: list[dict[int, Any]] = []
        self._other_wake = -1

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if number != _NUDGE:
            self.pending = self.pending or number
        self._interrupt(frame)

    @contextmanager
    def held(self, over_users: bool) -> Iterator[None]:
        """Ignored signals stay ignored, and off the main thread Python allows no handlers."""
        if not on_main_thread():
            yield
            return
        if not self._layers:
            self._other_wake = signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)
        layer: dict[int, Any] = {}
        self._layers.append(layer)
        for number in (*STOP_SIGNALS, _NUDGE):
            handler = signal.getsignal(number)
            if handler in _DEFAULTS or (over_users and number != _NUDGE and is_users(handler)):
                layer[number] = signal.signal(number, self)
        try:
            yield
        finally:
            self._restore(layer)

    def arrived(self) -> list[tuple[int, bool]]:
        """Return each stop signal since the last call, and whether it is ours to act on."""
        numbers = b""
        with suppress(BlockingIOError):
            numbers = os.read(self.pipe, 1024)
        if self._other_wake >= 0 and numbers.strip(b"\0"):  # An event loop's, as in a kernel.
            with suppress(OSError):
                os.write(self._other_wake, numbers.replace(b"\0", b""))
        return [(number, signal.getsignal(number) is self) for number in numbers if number in STOP_SIGNALS]

    def wake(self) -> None:
        with suppress(OSError):
            os.write(self._wake, b"\0")

    def nudge(self) -> bool:
        """Have `interrupt` called, also out of a sleep. Returns whether that can be done."""
        if ours := signal.getsignal(_NUDGE) is self:
            signal.pthread_kill(threading.main_thread().ident or 0, _NUDGE)
        return ours

    def chain(self, number: int) -> None:
        """Call the handler of the user's that ours replaced."""
        for layer in self._layers:
            if is_users(handler := layer.get(number)):
                handler(number, None)  # type: ignore[misc]

    def close(self) -> None:
        """Put the earlier handlers back, and close the pipe."""
        while self._layers and on_main_thread():
            self._restore(self._layers[-1])
        pipe, wake, self._wake = self.pipe, self._wake, -1
        os.close(pipe)
        os.close(wake)

    def _restore(self, layer: dict[int, Any]) -> None:
        if not any(layer is other for other in self._layers):
            return
        for number, handler in layer.items():
            if signal.getsignal(number) is self:
                signal.signal(number, handler)
        self._layers = [other for other in self._layers if other is not layer]
        if not self._layers and (newer := signal.set_wakeup_fd(self._other_wake)) != self._wake:
            signal.set_wakeup_fd(newer)


def outlive_signals(parent: int, is_orphan: Callable[[], bool]) -> None:
    """Have a loader worker go on serving through signals meant for the job, and end with its rank."""
    if not hasattr(signal, "sigtimedwait"):
        return

    def watch() -> None:
        while not is_orphan():
            received = signal.sigtimedwait(STOP_SIGNALS, 0.5)
            if received and received.si_pid == parent and received.si_signo == signal.SIGTERM:
                break  # `Process.terminate`
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    threading.Thread(target=watch, name="d2-outlive", daemon=True).start()


def drop_dead_terminal() -> None:
    """Send output nowhere after a hang-up, when every `print` would raise and the exit code be 120."""
    for descriptor in (1, 2):
        try:
            os.write(descriptor, b"")
        except OSError:
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), descriptor)
