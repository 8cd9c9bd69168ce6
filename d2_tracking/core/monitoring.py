"""The one monitor of a process, shared by `launch`, `track` and the hooks, and what errors mean to it."""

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
    """A block that has the process's monitor, which the outermost such block starts and stops.

    An error that leaves the outermost block, or a `fatal` one, ends the job on every rank. An error that only
    follows from the job's end leaves it as `Stopped`, which has no traceback.
    """

    def __init__(self, fatal: bool = False, launcher: Connection | None = None) -> None:
        self._fatal, self._launcher = fatal, launcher

    def __enter__(self) -> Monitor:
        shared = _SharedMonitor.current
        self._shared = shared if shared and not shared.monitor.closing else _SharedMonitor(self._launcher)
        self._shared.users += 1
        self._shared.monitor.connect()
        return self._shared.monitor

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        shared, monitor = self._shared, self._shared.monitor
        if monitor.closing:  # In a forked child.
            return
        try:
            explained = monitor.explains(error)
            if (self._fatal or shared.users == 1) and not explained:
                shared.fail(error)
        finally:
            shared.users -= 1
            if last := shared.users == 0:
                shared.close()
        if shutdown := monitor.shutdown:
            shutdown.unwinding = True
            shutdown.conclude()
            if not last and is_interactive() and not monitor.channel:
                monitor.carry_on()
            explained |= self._launcher is not None and isinstance(error, KeyboardInterrupt)
            if explained or (last and error is None and shutdown.outcome.status == "stopped"):
                raise shutdown.outcome.exception() from None


class _SharedMonitor(Subscriber):
    """Tells the job when an error is only the effect of another rank's end, before the run takes it."""

    order, purpose = Order.GUARDS, "find the first cause"
    current: ClassVar["_SharedMonitor | None"] = None
    _ordinals = itertools.count()  # Every rank goes through the same blocks, so their numbers agree.

    def __init__(self, launcher: Connection | None) -> None:
        name = "launch" if launcher else str(next(self._ordinals))
        self.monitor = job.ranks.monitor = Monitor(name, launcher, job, dispatcher.observer)
        _SharedMonitor.current = self
        self.users = 0
        self._left_training: int | None = None  # The id of the error that did.
        self._worker_check = ExitStack()
        self._worker_check.enter_context(processes.around_loader_worker_check(self._check_workers))
        self._variables = ExitStack()
        self._variables.enter_context(distributed.cuda_errors_left_to_python())
        logging.getLogger(TrainerBase.__module__).addFilter(self._is_worth_logging)
        dispatcher.add(self)

    def close(self) -> None:
        _SharedMonitor.current = job.ranks.monitor = None
        dispatcher.remove(self)
        self._variables.close()
        logging.getLogger(TrainerBase.__module__).removeFilter(self._is_worth_logging)
        if is_interactive() or not self.monitor.shutdown:  # Else the signal may yet reach a worker.
            self._worker_check.close()
        self.monitor.stop()

    def fail(self, error: BaseException | None) -> None:
        monitor = self.monitor
        outcome = job.outcome_of(error, monitor.rank)
        if outcome and outcome.is_agreed and not (monitor.has_launcher and monitor.rank == 0):
            return  # Only the launcher has yet to hear of it, and not before rank 0 has ended the run.
        if outcome and (monitor.channel or monitor.shutdown or monitor.has_launcher):
            monitor.end(replace(outcome, in_training=id(error) == self._left_training)).unwinding = True
            monitor.release()

    @on(HooksStarted)
    def _hooks_started(self, event: HooksStarted) -> None:
        """Announce an error in the last step at once: `EvalHook` still evaluates, and no rank answers."""
        monitor, loop, error = self.monitor, event.loop, event.error
        is_doomed = error and monitor.channel and loop.iteration + 1 == loop.max_iteration
        outcome = job.outcome_of(error, monitor.rank) if is_doomed else None
        if outcome and not monitor.explains(error):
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
            self._left_training = id(event.error)
        if event.loop.has_started or dispatcher.loops.training is None:
            self._name_the_cause(event.error)

    def _name_the_cause(self, error: BaseException | None) -> None:
        if not self.monitor.closing:
            self.monitor.explains(error)
            if shutdown := self.monitor.shutdown:
                shutdown.unwinding |= error is not None
                shutdown.conclude()

    def _is_worth_logging(self, record: logging.LogRecord) -> bool:
        error = record.exc_info[1] if record.exc_info else None
        if (outcome := Outcome.by_error(error)) and outcome.pruned_by:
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
