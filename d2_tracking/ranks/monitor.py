"""The thread that hears of signals and of other ranks' failures, and sees to it that this rank ends."""

import _thread
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from multiprocessing.connection import Connection, wait
from types import FrameType

from detectron2.utils import comm

from ..delivery.faults import log_errors
from ..journal import process
from ..upstream.events import Event, Loop
from ..upstream.frames import is_interactive
from ..upstream.observer import Observer
from ..util import call_within, logger
from .channel import RankChannel
from .exchange import Seat
from .lifelines import is_symptom
from .outcome import Outcome
from .shutdown import GRACE_SECONDS, MonitoredJob, Shutdown
from .signals import Signals
from .stacks import StackPosition

_TICK, _LONGEST_TICK = 0.2, 1.5
_POLLS_A_SECOND = 160  # By all ranks together, of a store that rank 0 may host.
_ECHO_SECONDS = 1.0  # A launcher forwards the Ctrl-C that the terminal has sent to this rank too.
_NEWS_SECONDS = 3.0  # For the cause of a broken connection to be announced.
_LAUNCHER_SECONDS = 2.0  # For a launcher to say of its dead rank what has killed it.


@dataclass(frozen=True)
class Absence:
    """The ranks that have not called `launch`, for which this process has waited since a monotonic time."""

    ranks: list[int]
    since: float
    is_spokesman: bool  # Whether it is the one to say so.


@dataclass(frozen=True)
class MonitorTicked(Event):
    """The monitor thread has woken, as it does every 0.2 to 1.5 seconds until the job ends."""

    training_loop: Loop | None


@dataclass(frozen=True)
class QuestionHeard(Event):
    """Another rank asks something, for `Questions.answer`. It comes on the monitor thread, so do not wait."""

    question: object


class EvaluationStuck(Event):
    """The job must stop, and its evaluation waits in a collective. It comes on the monitor thread."""


class EvaluationInterrupted(Event):
    """The job must stop, and the signal handler is about to raise in the middle of an evaluation."""


def tick_for(ranks: int) -> float:
    """Return the seconds after which a monitor asks for news again. Signals and deaths wake it at once."""
    return min(max(_TICK, ranks / _POLLS_A_SECOND), _LONGEST_TICK)


class Monitor:
    """Listens on a thread for signals, the launcher and the other ranks, and ends this rank in time.

    `shutdown` is None until the job is known to end. `name` tells this monitor's keys in the process group's
    store from those of earlier ones. Code gets the process's monitor from `monitored`.
    """

    def __init__(self, name: str, launcher: Connection | None, job: MonitoredJob, observer: Observer) -> None:
        self.shutdown: Shutdown | None = None
        self.channel: RankChannel | None = None
        self.absence: Absence | None = None
        self.signals = Signals(self._interrupt)
        self.closing = False
        self._name = name
        self._job = job
        self._observer = observer
        self._grace_seconds = GRACE_SECONDS
        self._is_saved_on_stop = False  # Whether a feature saves a checkpoint when the job must stop.
        self.has_launcher = launcher is not None
        self._launcher = launcher
        self._owner = threading.get_ident()
        self._lock, self._telling = threading.RLock(), threading.Lock()
        self._known = threading.Event()
        self._interrupted_at: float | None = None
        self._unexplained: int | None = None
        self._death_seen_at: float | None = None
        self._question: object = None
        self._thread = threading.Thread(target=self._run, name="d2-monitor", daemon=True)
        self._thread.start()

    @property
    def rank(self) -> int:
        return self.channel.rank if self.channel else self._job.rank

    def position(self) -> StackPosition:
        training = self._observer.loops.training
        return StackPosition.of_thread(training.thread if training else self._owner, self._observer)

    @contextmanager
    def granting(self, seconds: float, saves: bool = False) -> Iterator[None]:
        """Inside the block, give a stop this long. With `saves`, it waits for a checkpoint and `release`."""
        before = self._grace_seconds, self._is_saved_on_stop
        self._grace_seconds = seconds
        self._is_saved_on_stop |= saves
        try:
            yield
        finally:
            self._grace_seconds, self._is_saved_on_stop = before

    def connect(self, seat: Seat | None = None) -> None:
        """Open the channel to the other ranks: at the given seat, or else if there is a process group."""
        with self._lock, log_errors("reach the other ranks"):
            if self.channel is None and (seat or comm.get_world_size() > 1):
                self.channel = RankChannel(self._name, seat)

    def end(self, outcome: Outcome) -> Shutdown:
        """Tell every rank that the job ends. The cause that was announced first stands."""
        with self._lock:
            if self.shutdown is None:
                self.connect()
                standing = self.channel.announce("ending", asdict(outcome)) if self.channel else None
                return self._begin_shutdown(Outcome(**standing) if standing else outcome)
            return self.shutdown

    def release(self) -> None:
        """Tell every rank that there is no checkpoint to wait for."""
        if self.shutdown and not self.shutdown.released:
            self.shutdown.released = True
            if self.channel and self.channel.rank == 0:
                self.channel.announce("released", True)

    def tell_whether_training(self) -> None:
        """The end of a process fails the job only if it comes in the middle of training."""
        with self._telling:
            if self.channel:
                self.channel.lifelines.tell(self._observer.loops.training is not None)

    def await_shutdown(self) -> Shutdown | None:
        self._known.wait(_NEWS_SECONDS)
        return self.shutdown

    def explains(self, error: BaseException | None) -> bool:
        """Return whether the error merely follows from the job's end. That may take a moment to be known."""
        if not is_symptom(error) or id(error) == self._unexplained:
            return False
        if self.await_shutdown() is None and (death := self._dead_rank()):
            self.end(death)
        if self.shutdown is None:
            self._unexplained = id(error)
        return self.shutdown is not None

    def carry_on(self) -> None:
        """Forget the stop, since a notebook may catch the interrupt and go on to other work."""
        if self.shutdown:
            self._job.conclude(self.shutdown.outcome, None)
        self.shutdown = self._interrupted_at = None
        self.signals.forget()
        self._known.clear()

    def stop(self) -> None:
        self.closing = True
        self.signals.wake()
        self._thread.join()
        if self.signals.pending and self.shutdown is None:
            self.end(Outcome.by_signal(self.signals.pending))
        self._hang_up()
        self.signals.close()

    def _run(self) -> None:
        while not self.closing:
            lifelines = self.channel.lifelines.sockets if self.channel else []
            tick = tick_for(self.channel.size) if self.channel and not self.shutdown else _TICK
            wait([self.signals.pipe, *([self._launcher] if self._launcher else []), *lifelines], tick)
            for duty in (
                self._hear_launcher,
                self._hear_deaths,
                self._hear_signals,
                self._hear_ranks,
                self._watch,
                self._enforce,
            ):
                with log_errors("guard the job"):
                    duty()

    def _hear_deaths(self) -> None:
        if self.channel and not self.closing:
            self.channel.tend_lifelines()
            self.tell_whether_training()
            if (peer := self.channel.lifelines.dead) and peer.is_training and not self.shutdown:
                self._death_seen_at = self._death_seen_at or time.monotonic()
                is_due = not self.has_launcher or time.monotonic() - self._death_seen_at > _LAUNCHER_SECONDS
                if is_due and (death := self._dead_rank()):
                    self.end(death)

    def _hear_signals(self) -> None:
        arrived = self.signals.arrived()
        if not arrived and self.signals.pending and not self.shutdown:
            self._stop_for(self.signals.pending)  # Someone else has taken the wake-up descriptor.
        for number, ours in arrived:
            if ours:
                self._stop_for(number)
            else:
                self.tell_launcher("handled")

    def _stop_for(self, number: int) -> None:
        # torchrun, torch's spawn and srun answer the death of one rank with a SIGTERM to the others.
        death = self._dead_rank() if number == signal.SIGTERM and not self.shutdown else None
        shutdown = self.end(death or Outcome.by_signal(number))
        if number == signal.SIGINT:
            if self._interrupted_at is None:
                self._interrupted_at = time.monotonic()
            elif time.monotonic() - self._interrupted_at > _ECHO_SECONDS:
                self._interrupted_at = float("inf")
                shutdown.hurry()
                self.tell_launcher((shutdown.outcome, shutdown.seconds))
                if self.rank == 0:
                    logger.warning("Interrupted again: leaving at once.")

    def _hear_launcher(self) -> None:
        try:
            if self._launcher and self._launcher.poll():
                self.end(self._launcher.recv())
        except (EOFError, OSError):
            self._launcher = None
            if self.channel and self.channel.is_at_own_launcher:
                self.channel.lost = True  # The store has died with it.
            self.end(Outcome("stopped", "the launcher was killed", 128 + signal.SIGTERM))

    def _hear_ranks(self) -> None:
        self.connect()
        if self.channel and (news := self.channel.news()):
            outcome, released, closing, question = news
            if question != self._question:
                self._question = question
                self._observer.emit(QuestionHeard(question))
            with self._lock:
                if outcome and not self.shutdown:
                    self._begin_shutdown(Outcome(**outcome))
            if self.shutdown and (released or closing):
                self.shutdown.released = True
            if closing:
                self.channel.close()

    def _watch(self) -> None:
        if not self.shutdown:
            self._observer.emit(MonitorTicked(self._observer.loops.training))

    def _enforce(self) -> None:
        if not (shutdown := self.shutdown) or self.closing:
            return
        position = self.position()
        if self._awaits_step(shutdown) and position.in_inference and position.waiting:
            self._observer.emit(EvaluationStuck())
        overdue = shutdown.is_overdue(self._awaits_step(shutdown), position.phase == "checkpoint")
        if is_interactive():
            shutdown.released |= overdue
            if not self.signals.nudge() and overdue and not shutdown.unwinding:
                shutdown.unwinding = True
                _thread.interrupt_main()
        elif overdue:
            if self.rank == 0 and self._awaits_step(shutdown):
                logger.warning(
                    "No step ended in time (at %s). Leaving without a new checkpoint.", position.place()
                )
            if shutdown.outcome.status == "stopped":  # submitit requeues from its handler.
                call_within(min(3, shutdown.seconds / 10), self.signals.pass_on)
            shutdown.end_process(self._hang_up)
        elif shutdown.outcome.status == "stopped":
            self.signals.nudge()

    def _interrupt(self, frame: FrameType | None) -> None:
        """Raise in the signal handler if that loses nothing. The training that is unwound then saves."""
        shutdown = self.shutdown
        if not shutdown or self.closing or not (shutdown.outcome.status == "stopped" or is_interactive()):
            return
        position = StackPosition.of_frame(frame, self._observer)
        # Our own code holds locks and files. Only its reports and its wait for delivery may be broken off.
        is_delicate = position.is_in_own_code and not position.in_inference and not self._job.is_waiting
        if is_delicate or position.is_logging or position.phase == "checkpoint" or self._job.is_busy:
            return
        if self._awaits_step(shutdown):
            if not (position.in_inference and self.rank == 0):
                return
            self._observer.emit(EvaluationInterrupted())
        elif shutdown.unwinding and not position.in_inference:  # Stopping in the last step starts one.
            return
        shutdown.unwinding = True
        raise shutdown.outcome.exception()

    def _awaits_step(self, shutdown: Shutdown) -> bool:
        return self._is_saved_on_stop and not shutdown.released

    def _begin_shutdown(self, outcome: Outcome) -> Shutdown:
        shutdown = Shutdown(outcome, self._grace_seconds, self._job)
        shutdown.explain(self.rank, self._awaits_step(shutdown))
        has_lost_main = self.channel and (peer := self.channel.lifelines.dead) and peer.rank == outcome.rank
        if has_lost_main and self.rank == 1 and not self.has_launcher:
            print(f"Ending the job: {outcome.reason}.", file=sys.stderr, flush=True)
        self.tell_launcher((outcome, shutdown.seconds))
        self.shutdown, self.signals.is_stopping = shutdown, outcome.stops_process
        self._known.set()
        return shutdown

    def _dead_rank(self) -> Outcome | None:
        if not (channel := self.channel):
            return None
        if peer := channel.lifelines.dead:
            dead, host = peer.rank, peer.host
        else:
            gone = (rank for rank, each in channel.neighbours().items() if process.is_alive(each) is False)
            dead, host = next(gone, -1), socket.gethostname()
        where = "" if host == socket.gethostname() else f" on {host}"
        reason = f"rank {dead}{where} died without a traceback: killed, or crashed"
        return Outcome("failed", reason, 1, dead) if dead >= 0 else None

    def tell_launcher(self, message: object) -> None:
        with self._lock, suppress(OSError):
            if launcher := self._launcher:
                launcher.send(message)

    def _hang_up(self) -> None:
        if self.channel:
            self.channel.close()
