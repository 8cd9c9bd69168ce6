"""The one monitor of a process, shared by `launch`, `track` and the hooks, and what errors mean to it."""

import itertools
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from detectron2.engine import TrainerBase

from ..capture import outcome, registry
from ..compat import processes
from ..compat.patches import Patches
from .ending import Ending, is_interactive
from .monitor import Monitor

_lock = threading.RLock()
_monitor: Monitor | None = None
_users = 0
_undo = ExitStack()
_ordinals = itertools.count()  # Every rank goes through the same blocks, so their numbers agree.


class monitored:
    """An error that leaves the outermost block, or a `fatal` one, ends the job on every rank.

    An error that only follows from the job's end leaves it as `Stopped`, which has no traceback.
    """

    def __init__(self, fatal: bool = False, launcher: Connection | None = None) -> None:
        self._fatal, self._launcher = fatal, launcher

    def __enter__(self) -> Monitor:
        global _monitor, _users
        with _lock:
            if _monitor is None:
                _monitor = Monitor("launch" if self._launcher else str(next(_ordinals)), self._launcher)
                _undo.enter_context(_listening(_monitor))
            _users += 1
            self._monitor = _monitor
        self._monitor.connect()
        return self._monitor

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        global _monitor, _users
        monitor = self._monitor
        if monitor is not _monitor:  # In a forked child.
            return
        try:
            explained = monitor.explains(error)
            if (self._fatal or _users == 1) and not explained:
                fail(monitor, error)
        finally:
            with _lock:
                _users -= 1
                if last := _users == 0:
                    _monitor = None
                    _undo.close()
                    monitor.stop()
        if departure := monitor.departure:
            departure.unwinding = True
            departure.conclude()
            if not last and is_interactive() and not monitor.link:
                monitor.carry_on()
            explained |= self._launcher is not None and isinstance(error, KeyboardInterrupt)
            if explained or (last and error is None and departure.ending.status == "stopped"):
                raise departure.ending.exception() from None


def fail(monitor: Monitor, error: BaseException | None) -> None:
    if ending := Ending.by_error(error, monitor.rank):
        follower = registry.current()
        if ending.status == "stopped" and follower and (verdict := follower.recorder.verdict):
            ending = Ending("stopped", verdict[1], ending.code, ending.rank)  # As after an Abort.
        if monitor.link or monitor.departure or monitor.has_launcher:
            monitor.end(ending).unwinding = True
            monitor.release()


@contextmanager
def _listening(monitor: Monitor) -> Iterator[None]:
    def is_worth_logging(record: logging.LogRecord) -> bool:
        return not (record.exc_info and monitor.explains(record.exc_info[1]))

    patches, witness = Patches(), partial(_testify, monitor)
    patches.wrap(TrainerBase, "after_train", partial(_after_train, monitor))
    outcome.witnesses.append(witness)
    (trainers_log := logging.getLogger(TrainerBase.__module__)).addFilter(is_worth_logging)
    restore_check = processes.around_loader_worker_check(partial(_check_workers, monitor))
    try:
        yield
    finally:
        if is_interactive() or not monitor.departure:  # Else the signal may yet reach a worker.
            restore_check()
        trainers_log.removeFilter(is_worth_logging)
        outcome.witnesses.remove(witness)
        patches.undo()


def _check_workers(monitor: Monitor, check: Callable[[], None]) -> None:
    """When a signal has ended a loader worker, torch raises wherever the main thread is, even in a save."""
    try:
        check()
    except RuntimeError as error:
        if not monitor.explains(error):
            raise


def _testify(monitor: Monitor) -> outcome.Verdict | None:
    monitor.explains(sys.exc_info()[1])
    if (departure := monitor.departure) is None:
        return None
    departure.unwinding = True
    departure.conclude()
    return departure.ending.status, departure.ending.reason


def _after_train(monitor: Monitor, original: Callable[[Any], None], trainer: Any) -> None:
    """After an error in the last step `EvalHook` still evaluates, with collectives that no rank answers."""
    error = sys.exc_info()[1]
    doomed = monitor.link and trainer.iter + 1 == trainer.max_iter and not monitor.explains(error)
    if doomed and (ending := Ending.by_error(error, monitor.rank)):
        monitor.end(ending)
    original(trainer)


def _forget() -> None:
    global _lock, _monitor, _users
    if _monitor:
        _monitor.closing = True
        _monitor.signals.close()
    _lock, _monitor, _users = threading.RLock(), None, 0
    _undo.close()


os.register_at_fork(after_in_child=_forget)
