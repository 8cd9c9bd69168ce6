"""Getting signals to the monitor thread: Python's handlers do not run while a rank is in a collective."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

from ..capture import cluster
from ..upstream.frames import is_interactive

_NUDGE = signal.SIGURG  # Ignored by default, so a late one does no harm.
_DEFAULTS = (signal.SIG_DFL, signal.default_int_handler)


def stop_signals() -> tuple[signal.Signals, ...]:
    usual = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)
    requeue = cluster.requeue_signal()
    return usual if requeue is None or requeue in usual else (*usual, requeue)


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def is_users(handler: Any) -> bool:
    return callable(handler) and handler not in _DEFAULTS and not isinstance(handler, Signals)


@contextmanager
def blocked() -> Iterator[None]:
    """Hold the stop signals back. Processes started inside inherit the mask."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Signals:
    """The handler of the stop signals. It calls `interrupt` on the main thread, and that may raise."""

    def __init__(self, interrupt: Callable[[FrameType | None], None]) -> None:
        self.pending: int | None = None  # Seen by the main thread. The monitor hears of it a moment later.
        self.is_stopping = False  # Whether the job is, for a signal to this rank or to another.
        self.pipe, self._wake = os.pipe()
        os.set_blocking(self.pipe, False)
        os.set_blocking(self._wake, False)
        self._interrupt = interrupt
        self._layers: list[dict[int, Any]] = []
        self._other_wake = -1
        self._passed_on: set[int] = set()
        self._heard: list[int] = []

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if number != _NUDGE:
            self.pending = self.pending or number
            self._heard.append(number)
        self._interrupt(frame)

    @contextmanager
    def held(self, over_users: bool) -> Iterator[None]:
        """Handle the signals inside the block. Off the main thread, Python allows no handlers.

        Ignored signals stay ignored. submitit's is always taken, since its handler exits with no checkpoint.
        """
        if not on_main_thread():
            yield
            return
        if not self._layers:
            self._other_wake = signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)
        layer: dict[int, Any] = {}
        self._layers.append(layer)
        for number in (*stop_signals(), _NUDGE):
            handler = signal.getsignal(number)
            is_wanted = (over_users and number != _NUDGE) or number == cluster.requeue_signal()
            if handler in _DEFAULTS or (is_wanted and is_users(handler)):
                layer[number] = signal.signal(number, self)
        try:
            yield
        finally:
            try:
                if self.is_stopping:
                    keep_exit_code()
                self.pass_on(layers=[layer])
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
        found = [(number, signal.getsignal(number) is self) for number in numbers if number in stop_signals()]
        self._heard += [number for number, ours in found if ours]
        return found

    def wake(self) -> None:
        with suppress(OSError):
            os.write(self._wake, b"\0")

    def nudge(self) -> bool:
        """Have `interrupt` called, also out of a sleep. Returns whether that can be done."""
        if ours := signal.getsignal(_NUDGE) is self:
            signal.pthread_kill(threading.main_thread().ident or 0, _NUDGE)
        return ours

    def pass_on(self, *also: int, layers: list[dict[int, Any]] | None = None) -> None:
        """Call the handlers of the user's that ours has replaced, once for each signal that came."""
        for number in dict.fromkeys([*also, *self._heard]):
            handlers = (layer.get(number) for layer in (self._layers if layers is None else layers))
            if (handler := next(filter(is_users, handlers), None)) and number not in self._passed_on:
                self._passed_on.add(number)
                handler(number, None)

    def forget(self) -> None:
        self.pending, self.is_stopping, self._heard, self._passed_on = None, False, [], set()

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
            received = signal.sigtimedwait(stop_signals(), 0.5)
            if received and received.si_pid == parent and received.si_signo == signal.SIGTERM:
                break  # `Process.terminate`
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals())
    threading.Thread(target=watch, name="d2-outlive", daemon=True).start()


def keep_exit_code() -> None:
    """In a task that is stopping, ignore the SIGTERM with which srun may answer the exit of another task.

    The batch script decides by the exit code whether to requeue. SLURM's SIGKILL still follows.
    """
    if cluster.is_srun_step() and on_main_thread() and not is_interactive():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)


def leave_requeue_to_the_rank() -> None:
    """In a loader worker, ignore submitit's signal. Its inherited handler would requeue before the save."""
    if (number := cluster.requeue_signal()) and number != signal.SIGTERM:
        signal.signal(number, signal.SIG_IGN)


def drop_dead_terminal() -> None:
    """Send output nowhere after a hang-up, when every `print` would raise and the exit code be 120."""
    for descriptor in (1, 2):
        try:
            os.write(descriptor, b"")
        except OSError:
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), descriptor)
