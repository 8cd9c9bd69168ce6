"""The monitor thread, which learns of signals and of other ranks' failures, and ends this rank in time."""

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
from typing import Any

from detectron2.utils import comm

from ..delivery.faults import log_errors
from ..journal import process
from ..upstream.events import Event, Loop
from ..upstream.frames import is_interactive
from ..upstream.observer import Observer
from ..util import call_within, logger
from .channel import RankChannel
from .exchange import Seat
from .lifelines import Peer, is_symptom
from .outcome import GRACE_SECONDS, MonitoredJob, Outcome, Shutdown
from .signals import Signals
from .stacks import StackPosition

_TICK = 0.2
_LONGEST_TICK = 1.5
_POLLS_A_SECOND = 160  # How often all ranks together poll the store, which rank 0 may be hosting.
_ECHO_SECONDS = 1.0  # A second SIGINT within this time is the launcher forwarding the same Ctrl-C.
_NEWS_SECONDS = 3.0  # How long to wait for another rank to announce why a connection broke.
_LAUNCHER_SECONDS = 2.0  # How long to wait for a launcher to say what killed its rank.


@dataclass(frozen=True)
class Absence:
    """The ranks that this process waits for, because they have not called `launch` yet."""

    ranks: list[int]
    since: float  # By `time.monotonic`.
    is_spokesman: bool  # Whether this process is the one that reports them.


@dataclass(frozen=True)
class MonitorTicked(Event):
    """The monitor thread has woken, as it does every 0.2 to 1.5 seconds until the job ends."""

    training_loop: Loop | None


@dataclass(frozen=True)
class QuestionHeard(Event):
    """A rank has asked something of `RankChannel.answer`. Handlers run on the monitor thread: do not wait."""

    question: object


class EvaluationStuck(Event):
    """The job must stop, but its evaluation waits in a collective. Handlers run on the monitor thread."""


class EvaluationInterrupted(Event):
    """The job must stop, and the signal handler is about to raise in the middle of an evaluation."""


def tick_for(ranks: int) -> float:
    """Return the seconds between a monitor's polls of the store. Signals and deaths wake it at once."""
    return min(max(_TICK, ranks / _POLLS_A_SECOND), _LONGEST_TICK)


class Monitor:
    """Listens on a thread to signals, the launcher and the other ranks, and ends this rank in time.

    `shutdown` is None until the job is known to end. From then on the monitor tries to make the main thread
    unwind, and exits the process itself if the main thread misses its deadline. A notebook is never exited.

    A process has at most one monitor at a time. Get it from `core.monitoring.monitored`.

    Args:
        name: keeps this monitor's keys in the process group's store apart from those of earlier monitors.
        launcher: the pipe to the launcher, if our `launch` has spawned this rank.
    """

    def __init__(self, name: str, launcher: Connection | None, job: MonitoredJob, observer: Observer) -> None:
        self.shutdown: Shutdown | None = None
        self.channel: RankChannel | None = None
        self.absence: Absence | None = None
        self.signals = Signals(self._interrupt)
        self.closing = False
        self.has_launcher = launcher is not None
        self._launcher = launcher  # Becomes None if the launcher dies.
        self._name = name
        self._job = job
        self._observer = observer
        self._grace_seconds = GRACE_SECONDS
        self._saves_on_stop = False  # Whether a feature saves a checkpoint when the job must stop.
        self._owner_thread = threading.get_ident()
        self._lock = threading.RLock()
        self._lifelines_lock = threading.Lock()
        self._shutdown_began = threading.Event()
        self._interrupted_at: float | None = None
        self._unexplained_error_id: int | None = None
        self._death_seen_at: float | None = None
        self._last_question: object = None
        self._thread = threading.Thread(target=self._run, name="d2-monitor", daemon=True)
        self._thread.start()

    @property
    def rank(self) -> int:
        return self.channel.rank if self.channel else self._job.rank

    def position(self) -> StackPosition:
        """Return what the training thread is doing, or outside training, the thread that made the monitor."""
        training = self._observer.loops.training
        thread = training.thread if training else self._owner_thread
        return StackPosition.of_thread(thread, self._observer)

    @contextmanager
    def grace_period(self, seconds: float, saves: bool = False) -> Iterator[None]:
        """Set the grace period for a stop that begins inside the block.

        With `saves`, such a stop waits for a step to end and a checkpoint to be saved, until `release`.
        """
        previous = self._grace_seconds, self._saves_on_stop
        self._grace_seconds = seconds
        self._saves_on_stop |= saves
        try:
            yield
        finally:
            self._grace_seconds, self._saves_on_stop = previous

    def connect(self, seat: Seat | None = None) -> None:
        """Open the channel to the other ranks, once there is a seat or a process group to open it with."""
        with self._lock, log_errors("reach the other ranks"):
            if self.channel is None and (seat or comm.get_world_size() > 1):
                self.channel = RankChannel(self._name, seat)

    def end(self, outcome: Outcome) -> Shutdown:
        """Tell every rank that the job ends, and return this rank's shutdown.

        If any rank has announced an outcome earlier, the shutdown has that outcome instead.
        """
        with self._lock:
            if self.shutdown is not None:
                return self.shutdown
            self.connect()
            if self.channel:
                first = self.channel.announce("ending", asdict(outcome))
                if first:
                    outcome = Outcome(**first)
            return self._begin_shutdown(outcome)

    def release(self) -> None:
        """Stop waiting for a checkpoint. On rank 0, tell the other ranks to stop waiting too."""
        if self.shutdown and not self.shutdown.released:
            self.shutdown.released = True
            if self.channel and self.channel.rank == 0:
                self.channel.announce("released", True)

    def tell_whether_training(self) -> None:
        """Tell the lifelines' peers whether this rank is training. Only then does its death fail the job."""
        with self._lifelines_lock:
            if self.channel:
                self.channel.lifelines.tell(self._observer.loops.training is not None)

    def tell_launcher(self, message: object) -> None:
        """Send a message to the launcher, if there is one. `RankProcesses._receive` lists the messages."""
        with self._lock, suppress(OSError):
            launcher = self._launcher  # The monitor thread may set it to None at any moment.
            if launcher:
                launcher.send(message)

    def await_shutdown(self) -> Shutdown | None:
        """Wait a few seconds for a shutdown to begin. Return it, or None if the job is not known to end."""
        self._shutdown_began.wait(_NEWS_SECONDS)
        return self.shutdown

    def explains(self, error: BaseException | None) -> bool:
        """Return whether an error is only a consequence of the job's end, such as a broken connection.

        For such an error this may wait a few seconds, once, for the cause to be announced.
        """
        if not is_symptom(error) or id(error) == self._unexplained_error_id:
            return False
        if self.await_shutdown() is None:
            self._end_if_a_rank_died()
        if self.shutdown is None:
            self._unexplained_error_id = id(error)
        return self.shutdown is not None

    def carry_on(self) -> None:
        """Cancel the shutdown, since a notebook may catch the interrupt and go on to other work."""
        if self.shutdown:
            self._job.conclude(self.shutdown.outcome, None)
        self.shutdown = self._interrupted_at = None
        self.signals.forget()
        self._shutdown_began.clear()

    def stop(self) -> None:
        """End the thread, close the channel and restore the signal handlers. A last signal still counts."""
        self.closing = True
        self.signals.wake()
        self._thread.join()
        if self.signals.pending and self.shutdown is None:
            self.end(Outcome.by_signal(self.signals.pending))
        self._close_channel()
        self.signals.close()

    def _run(self) -> None:
        while not self.closing:
            self._sleep()
            for duty in (
                self._check_launcher,
                self._check_lifelines,
                self._check_signals,
                self._check_news,
                self._emit_tick,
                self._enforce_shutdown,
            ):
                with log_errors("guard the job"):
                    duty()

    def _sleep(self) -> None:
        """Sleep for one tick, or until a signal, the launcher or a lifeline needs attention."""
        sources: list[Any] = [self.signals.pipe]
        seconds = _TICK
        if self._launcher:
            sources.append(self._launcher)
        if self.channel:
            sources += self.channel.lifelines.sockets
            if not self.shutdown:
                seconds = tick_for(self.channel.size)
        wait(sources, seconds)

    def _check_launcher(self) -> None:
        """End the job if the launcher has sent an outcome, or has died."""
        try:
            if self._launcher and self._launcher.poll():
                self.end(self._launcher.recv())
        except (EOFError, OSError):
            self._launcher = None
            if self.channel and self.channel.is_at_own_launcher:
                self.channel.lost = True  # The store has died with the launcher.
            self.end(Outcome("stopped", "the launcher was killed", 128 + signal.SIGTERM))

    def _check_lifelines(self) -> None:
        """End the job if a rank has died in training. A launcher knows the cause, so it may speak first."""
        if not self.channel or self.closing:
            return
        self.channel.tend_lifelines()
        self.tell_whether_training()
        peer = self.channel.lifelines.dead
        if peer and peer.is_training and not self.shutdown:
            self._death_seen_at = self._death_seen_at or time.monotonic()
            if not self.has_launcher or time.monotonic() - self._death_seen_at > _LAUNCHER_SECONDS:
                self._end_if_a_rank_died()

    def _check_signals(self) -> None:
        """Stop the job for each signal that our handler has, and tell the launcher of any other."""
        arrived = self.signals.arrived()
        if not arrived and self.signals.pending and not self.shutdown:
            self._stop_for(self.signals.pending)  # Other code has replaced our wake-up descriptor.
        for number, is_ours in arrived:
            if is_ours:
                self._stop_for(number)
            else:
                self.tell_launcher("handled")

    def _stop_for(self, number: int) -> None:
        """End the job for a signal. A second Ctrl-C ends it without waiting for a checkpoint."""
        death = None
        if number == signal.SIGTERM and not self.shutdown:
            # torchrun, torch's spawn and srun answer the death of one rank with a SIGTERM to the others.
            death = self._outcome_of_death()
        shutdown = self.end(death or Outcome.by_signal(number))
        if number != signal.SIGINT:
            return
        if self._interrupted_at is None:
            self._interrupted_at = time.monotonic()
        elif time.monotonic() - self._interrupted_at > _ECHO_SECONDS:
            self._interrupted_at = float("inf")  # A third Ctrl-C changes nothing.
            shutdown.hurry()
            self.tell_launcher((shutdown.outcome, shutdown.seconds))
            if self.rank == 0:
                logger.warning("Interrupted again: leaving at once.")

    def _check_news(self) -> None:
        """Act on what the ranks have announced in the store."""
        self.connect()
        if not self.channel:
            return
        news = self.channel.news()
        if not news:
            return
        outcome, released, closing, question = news
        if question != self._last_question:
            self._last_question = question
            self._observer.emit(QuestionHeard(question))
        with self._lock:
            if outcome and not self.shutdown:
                self._begin_shutdown(Outcome(**outcome))
        if self.shutdown and (released or closing):
            self.shutdown.released = True
        if closing:
            self.channel.close()

    def _emit_tick(self) -> None:
        if not self.shutdown:
            self._observer.emit(MonitorTicked(self._observer.loops.training))

    def _enforce_shutdown(self) -> None:
        """Interrupt the main thread during a shutdown, and exit the process if that thread is overdue."""
        shutdown = self.shutdown
        if not shutdown or self.closing:
            return
        position = self.position()
        if self._awaits_step(shutdown) and position.in_inference and position.waiting:
            self._observer.emit(EvaluationStuck())
        overdue = shutdown.is_overdue(self._awaits_step(shutdown), position.phase == "checkpoint")
        if is_interactive():
            self._interrupt_notebook(shutdown, overdue)
        elif overdue:
            self._exit_process(shutdown, position)
        elif shutdown.outcome.status == "stopped":
            self.signals.nudge()

    def _interrupt_notebook(self, shutdown: Shutdown, overdue: bool) -> None:
        """Interrupt the running cell. A notebook's kernel is never ended."""
        shutdown.released |= overdue
        is_nudged = self.signals.nudge()
        if not is_nudged and overdue and not shutdown.unwinding:
            shutdown.unwinding = True
            _thread.interrupt_main()

    def _exit_process(self, shutdown: Shutdown, position: StackPosition) -> None:
        if self.rank == 0 and self._awaits_step(shutdown):
            logger.warning(
                "No step ended in time (at %s). Leaving without a new checkpoint.", position.place()
            )
        if shutdown.outcome.status == "stopped":  # submitit requeues the job from its signal handler.
            call_within(min(3, shutdown.seconds / 10), self.signals.pass_on)
        shutdown.end_process(self._close_channel)

    def _interrupt(self, frame: FrameType | None) -> None:
        """Raise the shutdown's exception from the signal handler, if that loses nothing at this point.

        This runs on the main thread. A training that the exception unwinds then saves its checkpoint.
        """
        shutdown = self.shutdown
        if not shutdown or self.closing:
            return
        if shutdown.outcome.status != "stopped" and not is_interactive():
            return
        position = StackPosition.of_frame(frame, self._observer)
        if self._is_unsafe_to_raise(position):
            return
        if self._awaits_step(shutdown):
            # The step may finish. Only rank 0 breaks off an evaluation, to save the step before it.
            if not (position.in_inference and self.rank == 0):
                return
            self._observer.emit(EvaluationInterrupted())
        elif shutdown.unwinding and not position.in_inference:
            # One exception is enough, unless it came in the last step, after which `EvalHook` evaluates.
            return
        shutdown.unwinding = True
        raise shutdown.outcome.exception()

    def _is_unsafe_to_raise(self, position: StackPosition) -> bool:
        """Return whether an exception at this position could leave a lock, a file or a record half done."""
        # Our own code holds locks and files. Only its reports and its wait for delivery may be broken off.
        if position.is_in_own_code and not position.in_inference and not self._job.is_waiting:
            return True
        return position.is_logging or position.phase == "checkpoint" or self._job.is_busy

    def _awaits_step(self, shutdown: Shutdown) -> bool:
        """Return whether the shutdown still waits for a step to end and its checkpoint to be saved."""
        return self._saves_on_stop and not shutdown.released

    def _begin_shutdown(self, outcome: Outcome) -> Shutdown:
        shutdown = Shutdown(outcome, self._grace_seconds, self._job)
        shutdown.explain(self.rank, self._awaits_step(shutdown))
        # If rank 0 has died and no launcher will say so, rank 1 does. Its only peer is rank 0.
        dead = self.channel.lifelines.dead if self.channel else None
        has_peer_died = dead and dead.rank == outcome.rank
        if has_peer_died and self.rank == 1 and not self.has_launcher:
            print(f"Ending the job: {outcome.reason}.", file=sys.stderr, flush=True)
        self.tell_launcher((outcome, shutdown.seconds))
        # No call may come between the next two assignments: the main thread could run there and see only one.
        stops_process = outcome.stops_process
        self.shutdown = shutdown
        self.signals.is_stopping = stops_process
        self._shutdown_began.set()
        return shutdown

    def _end_if_a_rank_died(self) -> None:
        death = self._outcome_of_death()
        if death:
            self.end(death)

    def _outcome_of_death(self) -> Outcome | None:
        """Return a failure that names a rank whose process has died, or None if no death is known."""
        if not self.channel:
            return None
        dead = self.channel.lifelines.dead or _dead_neighbour(self.channel)
        if not dead:
            return None
        where = "" if dead.host == socket.gethostname() else f" on {dead.host}"
        reason = f"rank {dead.rank}{where} died without a traceback: killed, or crashed"
        return Outcome("failed", reason, 1, dead.rank)

    def _close_channel(self) -> None:
        if self.channel:
            self.channel.close()


def _dead_neighbour(channel: RankChannel) -> Peer | None:
    """Return the first rank on this machine whose process has ended without closing its channel."""
    for rank, process_id in channel.neighbours().items():
        if process.is_alive(process_id) is False:  # None means that it cannot be known from here.
            return Peer(rank, socket.gethostname())
    return None
