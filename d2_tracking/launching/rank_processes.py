"""The launcher's side: starting one machine's ranks, passing signals on, and leaving no process behind."""

import math
import multiprocessing
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

import psutil
import torch

from ..capture.cluster import usable_cores
from ..ranks.outcome import FAILURE_SECONDS, GRACE_SECONDS, Outcome, signal_name
from ..ranks.signals import Signals, blocked, is_user_handler, keep_exit_code, on_main_thread, stop_signals
from ..upstream import processes
from . import notebook
from .rank import Plan, run_spawned

# Ranks keep their own deadlines. The launcher kills a rank that is still there this much later.
_SPARE_SECONDS = 5


@dataclass
class _Rank:
    number: int  # The global rank.
    process: Any
    pipe: Connection
    is_ready: bool = False  # Whether it has finished its imports, and handles signals.
    has_exited: bool = False


class RankProcesses:
    """Starts this machine's ranks and waits for them. Afterwards `outcome` is None if they ended well.

    `announce` tells the other machines how the job ends, and returns the job's first outcome.
    """

    def __init__(self, plan: Plan, announce: Callable[[Outcome], Outcome]) -> None:
        self.outcome: Outcome | None = None
        self._plan = plan
        self._announce = announce
        self._ranks: list[_Rank] = []
        self._relays: list[notebook.Relay] = []
        self._caught_signals: list[int] = []
        self._forwarded_signals: list[int] = []
        self._signal_outcome: Outcome | None = None  # Used if no rank reacts to a forwarded signal.
        self._deadline = math.inf

    def run(self, call: Any, pickled_call: bytes) -> None:
        """Start the ranks, and return once all have exited or have been killed.

        Args:
            call: the main function and its arguments, or None if the ranks cannot import the function.
            pickled_call: in that case, the result of `notebook.pack`.
        """
        with ExitStack() as undo:
            replaced_handlers = undo.enter_context(self._catching_signals())
            with blocked():  # The resource tracker shields itself from SIGINT and SIGTERM only.
                if processes.start_resource_tracker():
                    undo.callback(processes.stop_resource_tracker)
            undo.callback(self._clean_up)
            with _threads_shared_among(self._plan.size), blocked():
                for local_rank in range(self._plan.size):
                    self._start(local_rank, call)
            for rank in self._ranks:
                with suppress(OSError):
                    rank.pipe.send_bytes(pickled_call)
            while self._living() and time.monotonic() < self._deadline:
                self._poll()
        if self.outcome:
            _call_handlers(replaced_handlers, [self.outcome.code - 128, *self._forwarded_signals])

    def pid_of(self, number: int) -> int:
        """Return a rank's process id, or 0 for a rank of another machine."""
        return next((int(rank.process.pid) for rank in self._ranks if rank.number == number), 0)

    def _living(self) -> list[_Rank]:
        return [rank for rank in self._ranks if not rank.has_exited]

    def _start(self, local_rank: int, call: Any) -> None:
        context = multiprocessing.get_context("spawn")
        launcher_end, rank_end = context.Pipe()
        output = []
        if notebook.must_relay_output():
            for stream in (sys.stdout, sys.stderr):
                reader, writer = context.Pipe(duplex=False)
                self._relays.append(notebook.Relay(reader, stream))
                output.append(writer)
        process = context.Process(target=run_spawned, args=(self._plan, local_rank, rank_end, output, call))
        with processes.start_method_kept():
            process.start()
        self._ranks.append(_Rank(self._plan.rank_of(local_rank), process, launcher_end))
        for pipe in (rank_end, *output):
            pipe.close()

    def _poll(self) -> None:
        """Wait briefly, and then handle the ranks' output, messages and exits, and the launcher's signals."""
        living = self._living()
        pipes = [rank.pipe for rank in living] + [relay.pipe for relay in self._relays]
        open_pipes = [pipe for pipe in pipes if not pipe.closed]
        wait(open_pipes + [rank.process.sentinel for rank in living], 0.1)
        for relay in self._relays:
            relay.copy()
        # Look for exits before reading messages, so that a rank's last message is read before its exit code.
        exited = [rank for rank in living if rank.process.exitcode is not None]
        for rank in living:
            self._receive(rank)
        while self._caught_signals:
            self._forward(self._caught_signals.pop(0))
        for rank in exited:
            rank.has_exited = True
            if rank.process.exitcode and not self.outcome:
                self._end(self._outcome_of_exit(rank))
        if self.outcome:
            for rank in living:
                if not rank.is_ready:
                    rank.process.kill()  # It is still importing, and has nothing to lose.

    def _receive(self, rank: _Rank) -> None:
        """Read what a rank has sent with `Monitor.tell_launcher`."""
        try:
            while not rank.pipe.closed and rank.pipe.poll():
                message = rank.pipe.recv()
                if message == "ready":
                    rank.is_ready = True
                elif message == "handled":
                    # The script's own handler has taken a signal, and may well go on training.
                    if not self.outcome:
                        self._deadline = math.inf
                else:
                    outcome, seconds = message
                    self._end(outcome, seconds, is_announced=True)
        except (EOFError, OSError):
            rank.pipe.close()

    def _outcome_of_exit(self, rank: _Rank) -> Outcome:
        """Return the failure of a rank that was killed, or has exited with a code other than 0."""
        who = f"rank {rank.number}"
        if self._plan.machines > 1:
            who += f" on {socket.gethostname()}"
        code = rank.process.exitcode
        if code < 0:
            return Outcome("failed", f"{who} was killed by {signal_name(-code)}", 1, rank.number, raised=True)
        return Outcome("failed", f"{who} exited with {code}", code, rank.number)

    def _forward(self, number: int) -> None:
        """Send a signal on to the ranks. They then stop the job, unless some are not ready for that."""
        self._forwarded_signals.append(number)
        for rank in self._ranks:
            if rank.process.exitcode is None:
                os.kill(rank.process.pid, number)
        if not self.outcome:
            self._deadline = min(self._deadline, time.monotonic() + GRACE_SECONDS + _SPARE_SECONDS)
            self._signal_outcome = Outcome.by_signal(number)
            if not all(rank.is_ready for rank in self._ranks):
                self._end(self._signal_outcome, GRACE_SECONDS)

    def _end(self, outcome: Outcome, seconds: float = FAILURE_SECONDS, is_announced: bool = False) -> None:
        """Pass the job's first outcome to every rank, and give the ranks `seconds` to exit."""
        if self.outcome is None:
            self.outcome = outcome if is_announced else self._announce(outcome)
            for rank in self._ranks:
                with suppress(OSError):
                    rank.pipe.send(self.outcome)
        self._deadline = time.monotonic() + seconds + _SPARE_SECONDS

    def _clean_up(self) -> None:
        """Kill the ranks that are left, copy their last output, and close all pipes."""
        if self._living():
            self.outcome = self.outcome or self._signal_outcome
        for rank in self._ranks:
            if rank.process.exitcode is None:
                _kill_with_workers(rank.process.pid)
            rank.process.join()
            rank.pipe.close()
        for relay in self._relays:
            relay.copy()
            relay.pipe.close()

    @contextmanager
    def _catching_signals(self) -> Iterator[dict[int, Any]]:
        """Queue the stop signals for `_poll` inside the block. Yields the handlers that this replaces."""
        replaced: dict[int, Any] = {}
        if on_main_thread():
            for number in stop_signals():
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    replaced[number] = signal.signal(number, self._catch)
        try:
            yield replaced
        finally:
            with blocked():
                for replaced_number, handler in replaced.items():
                    signal.signal(replaced_number, handler)
                if self.outcome and self.outcome.stops_process:
                    keep_exit_code()

    def _catch(self, number: int, frame: object) -> None:
        self._caught_signals.append(number)


def _call_handlers(handlers: dict[int, Any], numbers: list[int]) -> None:
    """Call the script's own handler once for each of these signals."""
    for number in dict.fromkeys(numbers):
        handler: Any = handlers.get(number)
        if isinstance(handler, Signals):  # An enclosing `track` has replaced the script's handler.
            handler.pass_on(number)
        elif is_user_handler(handler):
            handler(number, None)


def _kill_with_workers(pid: int) -> None:
    """Kill a rank and its loader workers.

    Its uploaders, which have sessions of their own, stay to report that it was killed.
    """
    with suppress(psutil.Error):
        rank = psutil.Process(pid)
        for process in [rank, *rank.children(recursive=True)]:
            with suppress(psutil.Error, OSError):
                if process is rank or os.getsid(process.pid) == os.getsid(0):
                    process.kill()


@contextmanager
def _threads_shared_among(ranks: int) -> Iterator[None]:
    """Share the cores equally among CPU ranks that start in the block, unless the user has set a number."""
    if os.environ.keys() & {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} or torch.cuda.is_available():
        yield
        return
    threads = min(torch.get_num_threads(), len(usable_cores()))
    os.environ["OMP_NUM_THREADS"] = str(max(1, threads // ranks))
    try:
        yield
    finally:
        del os.environ["OMP_NUM_THREADS"]
