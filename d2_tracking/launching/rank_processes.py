"""The launcher's side: starting one machine's ranks, passing signals on, and leaving no process behind."""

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
from ..ranks.outcome import Outcome, signal_name
from ..ranks.shutdown import FAILURE_SECONDS, GRACE_SECONDS
from ..ranks.signals import Signals, blocked, is_users, keep_exit_code, on_main_thread, stop_signals
from ..upstream import processes
from . import notebook
from .rank import Plan, run_spawned

_SPARE_SECONDS = 5  # Ranks keep their own deadlines. Ours is for one that cannot.


@dataclass
class _Rank:
    number: int
    process: Any
    pipe: Connection
    ready: bool = False
    gone: bool = False


class RankProcesses:
    """The ranks that this launcher has started. `announce` tells other machines how the job ends."""

    def __init__(self, plan: Plan, announce: Callable[[Outcome], Outcome]) -> None:
        self.outcome: Outcome | None = None
        self._plan, self._announce = plan, announce
        self._ranks: list[_Rank] = []
        self._relays: list[notebook.Relay] = []
        self._signals: list[int] = []
        self._forwarded: list[int] = []
        self._unanswered: Outcome | None = None  # For a signal that no rank is able to answer.
        self._deadline = float("inf")

    def run(self, call: Any, parcel: bytes) -> None:
        with ExitStack() as undo:
            replaced = undo.enter_context(self._catching_signals())
            with blocked():  # The tracker shields itself from SIGINT and SIGTERM only.
                if processes.start_resource_tracker():
                    undo.callback(processes.stop_resource_tracker)
            undo.callback(self._clear_up)
            with _threads_shared_among(self._plan.size), blocked():
                for local_rank in range(self._plan.size):
                    self._start(local_rank, call)
            for rank in self._ranks:
                with suppress(OSError):
                    rank.pipe.send_bytes(parcel)
            while not all(rank.gone for rank in self._ranks) and time.monotonic() < self._deadline:
                self._attend()
        if self.outcome:
            for number in dict.fromkeys([self.outcome.code - 128, *self._forwarded]):
                if isinstance(handler := replaced.get(number), Signals):  # That of an enclosing `track`.
                    handler.pass_on(number)
                elif is_users(handler):
                    handler(number, None)  # type: ignore[misc]

    def pid_of(self, number: int) -> int:
        """Return a rank's process id, or 0 for a rank of another machine."""
        return next((int(rank.process.pid) for rank in self._ranks if rank.number == number), 0)

    def _start(self, local_rank: int, call: Any) -> None:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        output = []
        for stream in (sys.stdout, sys.stderr) if notebook.shows_own_streams() else ():
            reader, writer = context.Pipe(duplex=False)
            self._relays.append(notebook.Relay(reader, stream))
            output.append(writer)
        process = context.Process(target=run_spawned, args=(self._plan, local_rank, theirs, output, call))
        with processes.start_method_kept():
            process.start()
        self._ranks.append(_Rank(self._plan.machine_rank * self._plan.size + local_rank, process, ours))
        for pipe in (theirs, *output):
            pipe.close()

    def _attend(self) -> None:
        living = [rank for rank in self._ranks if not rank.gone]
        pipes = [each.pipe for each in [*living, *self._relays] if not each.pipe.closed]  # type: ignore[attr-defined]
        wait([*pipes, *(rank.process.sentinel for rank in living)], 0.1)
        for relay in self._relays:
            relay.copy()
        exited = [rank for rank in living if rank.process.exitcode is not None]
        for rank in living:
            self._hear(rank)
        while self._signals:
            self._forward(self._signals.pop(0))
        for rank in exited:
            rank.gone = True
            if (code := rank.process.exitcode) and not self.outcome:
                how = f"was killed by {signal_name(-code)}" if code < 0 else f"exited with {code}"
                where = f" on {socket.gethostname()}" if self._plan.machines > 1 else ""
                reason = f"rank {rank.number}{where} {how}"
                self._end(Outcome("failed", reason, code if code > 0 else 1, rank.number, code < 0))
        if self.outcome:
            for rank in living:
                if not rank.ready:
                    rank.process.kill()  # It is still importing, and has nothing to lose.

    def _hear(self, rank: _Rank) -> None:
        try:
            while not rank.pipe.closed and rank.pipe.poll():
                message = rank.pipe.recv()
                if message == "ready":
                    rank.ready = True
                elif message == "handled":  # By the script's own handler, which may well go on training.
                    self._deadline = self._deadline if self.outcome else float("inf")
                else:
                    outcome, seconds = message
                    self._end(outcome, seconds, announced=True)
        except (EOFError, OSError):
            rank.pipe.close()

    def _forward(self, number: int) -> None:
        self._forwarded.append(number)
        for rank in self._ranks:
            if rank.process.exitcode is None:
                os.kill(rank.process.pid, number)
        if not self.outcome:
            self._deadline = min(self._deadline, time.monotonic() + GRACE_SECONDS + _SPARE_SECONDS)
            self._unanswered = Outcome.by_signal(number)
            if not all(rank.ready for rank in self._ranks):
                self._end(self._unanswered, GRACE_SECONDS)

    def _end(self, outcome: Outcome, seconds: float = FAILURE_SECONDS, announced: bool = False) -> None:
        if self.outcome is None:
            self.outcome = outcome if announced else self._announce(outcome)
            for rank in self._ranks:
                with suppress(OSError):
                    rank.pipe.send(self.outcome)
        self._deadline = time.monotonic() + seconds + _SPARE_SECONDS

    def _clear_up(self) -> None:
        if not all(rank.gone for rank in self._ranks):
            self.outcome = self.outcome or self._unanswered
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
        replaced = {
            int(number): signal.signal(number, lambda number, frame: self._signals.append(number))
            for number in (stop_signals() if on_main_thread() else ())
            if signal.getsignal(number) not in (signal.SIG_IGN, None)
        }
        try:
            yield replaced
        finally:
            with blocked():
                for number, handler in replaced.items():
                    signal.signal(number, handler)
                if self.outcome and self.outcome.stops_process:
                    keep_exit_code()


def _kill_with_workers(pid: int) -> None:
    """Kill a rank and its loader workers. Its uploaders stay, to say that it was killed."""
    with suppress(psutil.Error):
        rank = psutil.Process(pid)
        for process in [rank, *rank.children(recursive=True)]:
            with suppress(psutil.Error, OSError):
                if process is rank or os.getsid(process.pid) == os.getsid(0):
                    process.kill()


@contextmanager
def _threads_shared_among(ranks: int) -> Iterator[None]:
    """Keep the CPU ranks that start inside the block from each taking every core."""
    if os.environ.keys() & {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} or torch.cuda.is_available():
        yield
        return
    cores = len(usable_cores())
    os.environ["OMP_NUM_THREADS"] = str(max(1, min(torch.get_num_threads(), cores) // ranks))
    try:
        yield
    finally:
        del os.environ["OMP_NUM_THREADS"]
