"""Sharing a process's one `Monitor` between `launch`, `track` and the hooks, and telling it of errors."""

import itertools
import logging
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import ClassVar

from detectron2.engine import TrainerBase

from ..ranks.monitor import Monitor
from ..ranks.outcome import Outcome
from ..upstream import distributed, processes
from ..upstream.events import EvaluationEnded, HooksStarted, TrainingEnded
from ..upstream.frames import is_interactive
from .dispatcher import Order, Subscriber, dispatcher, on
from .job import job


class monitored:
    """A context manager that gives the process's `Monitor`. The outermost block starts and stops it.

    An error that leaves the outermost block, or a `fatal` block, ends the job on every rank. An error that
    only follows from the job's end is replaced by `Stopped`, which has no traceback.

    `launcher` is the connection to our `launch`, in a rank that it has started.
    """

    def __init__(self, fatal: bool = False, launcher: Connection | None = None) -> None:
        self._fatal = fatal
        self._launcher = launcher

    def __enter__(self) -> Monitor:
        shared = _SharedMonitor.current
        if shared is None or shared.monitor.closing:
            shared = _SharedMonitor(self._launcher)
        self._shared = shared
        shared.users += 1
        shared.monitor.connect()
        return shared.monitor

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        shared = self._shared
        monitor = shared.monitor
        if monitor.closing:  # In a forked child.
            return
        try:
            is_effect = monitor.explains(error)  # Whether the error only follows from the job's end.
            if (self._fatal or shared.users == 1) and not is_effect:
                shared.fail(error)
        finally:
            shared.users -= 1
            is_outermost = shared.users == 0
            if is_outermost:
                shared.close()
        shutdown = monitor.shutdown
        if not shutdown:
            return
        shutdown.unwinding = True
        shutdown.conclude()
        if not is_outermost and is_interactive() and not monitor.channel:
            monitor.carry_on()
        is_interrupted_rank = self._launcher is not None and isinstance(error, KeyboardInterrupt)
        has_yet_to_stop = is_outermost and error is None and shutdown.outcome.status == "stopped"
        if is_effect or is_interrupted_rank or has_yet_to_stop:
            raise shutdown.outcome.exception() from None


class _SharedMonitor(Subscriber):
    """Owns the `Monitor` while any `monitored` block is open.

    An error may be only the effect of a signal, or of another rank's end. This subscriber hears of it before
    the run is closed, and gives `Job` the first cause instead.
    """

    order = Order.GUARDS
    purpose = "find the first cause"
    current: ClassVar["_SharedMonitor | None"] = None
    _ordinals = itertools.count()  # Every rank goes through the same blocks, so their numbers agree.

    def __init__(self, launcher: Connection | None) -> None:
        name = "launch" if launcher else str(next(self._ordinals))
        self.monitor = Monitor(name, launcher, job, dispatcher.observer)
        job.ranks.monitor = self.monitor
        _SharedMonitor.current = self
        self.users = 0  # How many blocks are open.
        self._training_error_id: int | None = None  # The `id` of the last error that left a training.
        self._worker_check = ExitStack()
        self._worker_check.enter_context(processes.around_loader_worker_check(self._check_workers))
        self._variables = ExitStack()
        self._variables.enter_context(distributed.cuda_errors_left_to_python())
        logging.getLogger(TrainerBase.__module__).addFilter(self._is_worth_logging)
        dispatcher.add(self)

    def close(self) -> None:
        """Undo what the constructor has set up, and stop the monitor."""
        _SharedMonitor.current = None
        job.ranks.monitor = None
        dispatcher.remove(self)
        self._variables.close()
        logging.getLogger(TrainerBase.__module__).removeFilter(self._is_worth_logging)
        # While a job is being ended, its signal may yet reach a loader worker. So the wrapper stays then.
        if is_interactive() or not self.monitor.shutdown:
            self._worker_check.close()
        self.monitor.stop()

    def fail(self, error: BaseException | None) -> None:
        """End the job on every rank, if this error is a sign of trouble and anyone else needs to know."""
        monitor = self.monitor
        outcome = job.outcome_of(error, monitor.rank)
        if outcome is None:
            return
        if outcome.is_agreed and not (monitor.has_launcher and monitor.rank == 0):
            return  # Only the launcher has yet to hear of it, and not before rank 0 has ended the run.
        if monitor.channel or monitor.shutdown or monitor.has_launcher:
            shutdown = monitor.end(replace(outcome, in_training=id(error) == self._training_error_id))
            shutdown.unwinding = True
            monitor.release()

    @on(HooksStarted)
    def _hooks_started(self, event: HooksStarted) -> None:
        """Tell the other ranks at once of an error in the last step.

        `EvalHook` still evaluates after such an error, and no other rank would answer its collectives.
        """
        monitor = self.monitor
        loop = event.loop
        if event.error and monitor.channel and loop.iteration + 1 == loop.max_iteration:
            outcome = job.outcome_of(event.error, monitor.rank)
            if outcome and not monitor.explains(event.error):
                monitor.end(outcome)

    @on(EvaluationEnded)
    def _evaluation_ended(self, event: EvaluationEnded) -> None:
        if dispatcher.loops.training is None:
            self._name_the_cause(event.error)

    @on(TrainingEnded)
    def _training_ended(self, event: TrainingEnded) -> None:
        if not self.monitor.closing:
            self.monitor.tell_whether_training()
        if event.loop.has_started and event.error:
            self._training_error_id = id(event.error)
        if event.loop.has_started or dispatcher.loops.training is None:
            self._name_the_cause(event.error)

    def _name_the_cause(self, error: BaseException | None) -> None:
        """If the job is being ended, tell `Job` why, so that the run takes that outcome and not the error."""
        if self.monitor.closing:
            return
        self.monitor.explains(error)  # It waits a moment for other ranks' news, which may begin a shutdown.
        shutdown = self.monitor.shutdown
        if shutdown:
            if error is not None:
                shutdown.unwinding = True
            shutdown.conclude()

    def _is_worth_logging(self, record: logging.LogRecord) -> bool:
        """Hide the trainer's traceback for a pruned trial, or for an error that the job's end has caused."""
        error = record.exc_info[1] if record.exc_info else None
        outcome = Outcome.by_error(error)
        if outcome and outcome.pruned_by:
            return False
        return self.monitor.closing or not self.monitor.explains(error)

    def _check_workers(self, check: Callable[[], None]) -> None:
        """Keep torch from raising, even within a save, for a loader worker that the signal has ended."""
        try:
            check()
        except RuntimeError as error:
            if not self.monitor.explains(error):
                raise


def _forget_after_fork() -> None:
    """Retire the monitor in a forked child, whose signals must not be taken for the parent's."""
    monitor = job.ranks.monitor
    if monitor and not monitor.closing:
        monitor.closing = True
        monitor.signals.close()
        if monitor.channel:
            monitor.channel.lifelines.close(goodbye=False)


os.register_at_fork(after_in_child=_forget_after_fork)
