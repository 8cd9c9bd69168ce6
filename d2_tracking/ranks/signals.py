"""Handling the signals that stop a job, in ranks and in their loader workers.

Python runs no handler while a rank is in a collective. So each signal also reaches the monitor thread,
through the pipe that is given to `signal.set_wakeup_fd`.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

from ..capture import cluster
from ..upstream.frames import is_interactive

# The monitor sends this signal to make the main thread run our handler. It is ignored by default, so it does
# no harm if it arrives after the handler is gone.
_NUDGE = signal.SIGURG
_DEFAULT_HANDLERS = (signal.SIG_DFL, signal.default_int_handler)

_Layer = dict[int, Any]  # The handlers that one `Signals.installed` block has replaced, by signal number.


def stop_signals() -> tuple[signal.Signals, ...]:
    """Return the signals that stop a job. Under submitit, its requeue signal is among them."""
    usual = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)
    requeue = cluster.requeue_signal()
    if requeue is None or requeue in usual:
        return usual
    return (*usual, requeue)


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def is_user_handler(handler: Any) -> bool:
    """Return whether a signal handler is a function that is neither Python's default nor ours."""
    return callable(handler) and handler not in _DEFAULT_HANDLERS and not isinstance(handler, Signals)


@contextmanager
def blocked() -> Iterator[None]:
    """Block the stop signals on this thread. Processes that are started inside inherit the mask."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


class Signals:
    """Our handler of the stop signals, and the pipe through which the monitor thread learns of them.

    The handler calls `interrupt` on the main thread, with the interrupted frame. That call may raise.
    """

    def __init__(self, interrupt: Callable[[FrameType | None], None]) -> None:
        self.pending: int | None = None  # The first stop signal for which the handler has run.
        self.is_stopping = False  # Whether the job is stopping, for a signal to this rank or to another.
        self.pipe, self._wakeup_fd = os.pipe()
        os.set_blocking(self.pipe, False)
        os.set_blocking(self._wakeup_fd, False)
        self._interrupt = interrupt
        self._layers: list[_Layer] = []
        self._previous_wakeup_fd = -1
        self._received: list[int] = []
        self._passed_on: set[int] = set()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if number != _NUDGE:
            self.pending = self.pending or number
            self._received.append(number)
        self._interrupt(frame)

    @contextmanager
    def installed(self, over_users: bool) -> Iterator[None]:
        """Install our handler for the block. Off the main thread, where Python allows none, do nothing.

        Ignored signals stay ignored. A handler of the user's is replaced only with `over_users`. submitit's
        is always replaced, since it exits without a checkpoint. If its signal has come, a replaced handler
        is called by the end of the block.
        """
        if not on_main_thread():
            yield
            return
        if not self._layers:
            self._previous_wakeup_fd = signal.set_wakeup_fd(self._wakeup_fd, warn_on_full_buffer=False)
        layer: _Layer = {}
        self._layers.append(layer)
        for number in (*stop_signals(), _NUDGE):
            handler = signal.getsignal(number)
            may_override = (over_users and number != _NUDGE) or number == cluster.requeue_signal()
            if handler in _DEFAULT_HANDLERS or (may_override and is_user_handler(handler)):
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
        """Read the pipe. Return each stop signal since the last call, and whether our handler has it."""
        numbers = b""
        with suppress(BlockingIOError):
            numbers = os.read(self.pipe, 1024)
        numbers = numbers.replace(b"\0", b"")  # `wake` writes those.
        if self._previous_wakeup_fd >= 0 and numbers:  # An event loop awaits them too, as in a notebook.
            with suppress(OSError):
                os.write(self._previous_wakeup_fd, numbers)
        found = [(number, signal.getsignal(number) is self) for number in numbers if number in stop_signals()]
        self._received += [number for number, is_ours in found if is_ours]
        return found

    def wake(self) -> None:
        """Wake the thread that waits on the pipe, without a signal."""
        with suppress(OSError):
            os.write(self._wakeup_fd, b"\0")

    def nudge(self) -> bool:
        """Make the main thread call `interrupt`, even if it sleeps. Return False if we have no handler."""
        if signal.getsignal(_NUDGE) is not self:
            return False
        signal.pthread_kill(threading.main_thread().ident or 0, _NUDGE)
        return True

    def pass_on(self, *also: int, layers: list[_Layer] | None = None) -> None:
        """Call the user's handlers that ours has replaced, at most once for each signal.

        Args:
            also: signals to pass on besides those that this process has received.
            layers: where to look for the user's handlers. By default, in all open `installed` blocks.
        """
        for number in dict.fromkeys([*also, *self._received]):
            searched = self._layers if layers is None else layers
            replaced = (layer.get(number) for layer in searched)
            handler = next(filter(is_user_handler, replaced), None)
            if handler and number not in self._passed_on:
                self._passed_on.add(number)
                handler(number, None)

    def forget(self) -> None:
        """Forget the signals that have come so far."""
        self.pending = None
        self.is_stopping = False
        self._received = []
        self._passed_on = set()

    def close(self) -> None:
        """Put the earlier handlers back, and close the pipe."""
        while self._layers and on_main_thread():
            self._restore(self._layers[-1])
        wakeup_fd = self._wakeup_fd
        self._wakeup_fd = -1
        os.close(self.pipe)
        os.close(wakeup_fd)

    def _restore(self, layer: _Layer) -> None:
        """Undo an `installed` block, but keep a handler or wake-up descriptor that others have set since."""
        if not any(layer is other for other in self._layers):
            return
        for number, handler in layer.items():
            if signal.getsignal(number) is self:
                signal.signal(number, handler)
        self._layers = [other for other in self._layers if other is not layer]
        if not self._layers:
            replaced_fd = signal.set_wakeup_fd(self._previous_wakeup_fd)
            if replaced_fd != self._wakeup_fd:
                signal.set_wakeup_fd(replaced_fd)


def outlive_signals(parent: int, is_orphan: Callable[[], bool]) -> None:
    """Make this loader worker survive the signals that are meant for the job, and end with its rank.

    The worker exits on a SIGTERM from the process `parent`, or once `is_orphan()` is true.
    """
    if not hasattr(signal, "sigtimedwait"):
        return

    def watch() -> None:
        while not is_orphan():
            received = signal.sigtimedwait(stop_signals(), 0.5)
            if received and received.si_pid == parent and received.si_signo == signal.SIGTERM:
                break  # The rank has called `Process.terminate`.
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals())
    threading.Thread(target=watch, name="d2-outlive", daemon=True).start()


def keep_exit_code() -> None:
    """Ignore SIGTERM in an srun task that is stopping, so that the task exits with its own code.

    srun may answer the exit of one task with a SIGTERM to the others, and the batch script decides by the
    exit code whether to requeue. SLURM's SIGKILL still follows.
    """
    if cluster.is_srun_step() and on_main_thread() and not is_interactive():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)


def leave_requeue_to_the_rank() -> None:
    """Ignore submitit's signal in a loader worker, whose inherited handler would requeue before the save."""
    number = cluster.requeue_signal()
    if number and number != signal.SIGTERM:
        signal.signal(number, signal.SIG_IGN)


def drop_dead_terminal() -> None:
    """Redirect stdout and stderr to /dev/null if their terminal has hung up.

    Otherwise every `print` would raise, and the exit code would be 120.
    """
    for descriptor in (1, 2):
        try:
            os.write(descriptor, b"")
        except OSError:
            with open(os.devnull, "wb") as devnull:
                os.dup2(devnull.fileno(), descriptor)
