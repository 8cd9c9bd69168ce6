"""Turning the calls of trainers and plain loops into one sequence of events."""

import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn

from detectron2.engine import TrainerBase
from detectron2.utils.events import EventStorage
from fvcore.common.checkpoint import PeriodicCheckpointer

from . import events as e
from . import trainers
from .events import Loop
from .frames import EndOfLoop, error_in_flight
from .patches import Original, assigned, calling_frame, wrapped_for


class Loops:
    """Keeps a `Loop` for each open `EventStorage`, and emits the events of its steps.

    The methods that take `original` are wrappers, which the `Observer` installs.
    """

    def __init__(self, emit: Callable[[e.Event], None]) -> None:
        self.is_watching = False
        self._emit = emit
        self._open: dict[EventStorage, Loop] = {}
        self.last_trainer: Callable[[], TrainerBase | None] = lambda: None
        self._early_trainer: weakref.ref[TrainerBase] | None = None  # It has yet to enter its storage.

    @property
    def training(self) -> Loop | None:
        """The innermost open loop that has started, or else the outermost open one. Any thread may ask."""
        loops = [each for each in map(self._open.get, trainers.entered()[:]) if each and not each.has_ended]
        for loop in reversed(loops):
            if loop.has_started:
                return loop
        return loops[0] if loops else None

    @property
    def is_unwinding(self) -> bool:
        """Whether this thread is handling an exception that was raised after the open loops began."""
        earlier = [None, *(self.of(storage).earlier_error for storage in trainers.entered())]
        return not any(error_in_flight() is each for each in earlier)

    def watch(self, is_watching: bool) -> None:
        """Say whether loops are followed. When that ends, forget the open ones and close their `during`."""
        self.is_watching = is_watching
        while self._open and not is_watching:
            loop = self._open.popitem()[1]
            if not loop.has_ended:
                loop.during.close()

    def of(self, storage: EventStorage) -> Loop:
        """Return an open storage's loop, also if the storage was entered before we watched."""
        loop = self._open.get(storage) or Loop(storage, trainers.first_iteration(storage))
        return self._open.setdefault(storage, loop) if self.is_watching else loop

    def follow(self, trainer: TrainerBase) -> Loop | None:
        """Return the loop of a trainer that is starting or under way, or None if it has no storage yet."""
        storage = getattr(trainer, "storage", None)
        if storage not in trainers.entered():
            return None
        loop = self.of(storage)
        if loop.trainer is None:
            self._start_trainer(loop, trainer.register_hooks.__self__)  # Hooks are given a proxy.
        return loop

    def before_train(self, original: Original, trainer: TrainerBase) -> Any:
        if self.follow(trainer) is None:  # Its own `train()` enters the storage after calling the hooks.
            self._early_trainer = weakref.ref(trainer)
        return original(trainer)

    def enter(self, original: Original, storage: EventStorage) -> Any:
        entered = original(storage)
        loop = self._open[storage] = Loop(storage, int(storage.iter), frame=calling_frame())
        self._emit(e.StorageEntered(loop))
        trainer = self._early_trainer() if self._early_trainer else None
        self._early_trainer = None
        if trainer:
            self._start_trainer(loop, trainer)
        return entered

    def set_iteration(self, original: Original, storage: EventStorage, iteration: int) -> None:
        self._move(storage, int(iteration))
        original(storage, iteration)

    def step(self, original: Original, storage: EventStorage) -> None:
        self._move(storage, storage.iter + 1)
        original(storage)

    def step_checkpointer(
        self, original: Original, periodic: PeriodicCheckpointer, iteration: int, **state: Any
    ) -> None:
        loop = self._started_loop(trainers.entered()[-1]) if trainers.entered() else None
        if loop is None or loop.trainer:
            return original(periodic, iteration, **state)  # type: ignore[no-any-return]
        loop.model = periodic.checkpointer.model
        loop.periodic = periodic
        loop.extra_state = state
        original(periodic, iteration, **state)
        return self._end_step(loop, int(iteration))

    def exit(self, original: Original, storage: EventStorage, kind: Any, error: Any, trace: Any) -> bool:
        loop = self.of(storage)
        has_ended_early = isinstance(error, EndOfLoop) and loop.ends_after is not None
        if has_ended_early:
            kind = error = trace = None
        loop.frame = calling_frame()
        loop.has_ended = True
        with ExitStack() as at_last:  # These run from the last to the first, also if a handler raises.
            at_last.callback(original, storage, kind, error, trace)
            at_last.callback(loop.release)
            at_last.callback(self._open.pop, storage, None)
            at_last.push(lambda _, later, __: _close(loop.during, later or error))
            self._emit(e.TrainingEnded(loop, error))
        return has_ended_early

    def _started_loop(self, storage: EventStorage) -> Loop | None:
        """Return the storage's loop, and start it if need be.

        Returns None if the storage is not open, was opened by another thread, or lies in another training.
        """
        loop = self._open.get(storage)
        if loop is None and storage in trainers.entered():
            loop = self.of(storage)
        if loop is None or loop.has_ended or loop.thread != threading.get_ident():
            return None
        if not loop.has_started:
            if any(other.has_started for other in self._open.values()):
                return None
            loop.has_started = True
            self._emit(e.TrainingStarted(loop))
        return loop

    def _move(self, storage: EventStorage, iteration: int) -> None:
        """Start the step of this iteration. In a plain loop, that ends the step before."""
        loop = self._started_loop(storage)
        if loop is None or loop.step == iteration:
            return
        if loop.step is not None and not loop.trainer:
            self._end_step(loop, loop.step)
        if loop.first_step is None:
            loop.first_step = iteration
        loop.step = iteration
        self._emit(e.StepStarted(loop))
        if loop.ends_after is not None:
            _leave(loop, loop.ends_after)

    def _end_step(self, loop: Loop, iteration: int) -> None:
        loop.step = None
        loop.completed = iteration
        loop.steps += 1
        self._emit(e.StepEnded(loop))
        if loop.ends_after is not None:
            _leave(loop, loop.ends_after)

    def _start_trainer(self, loop: Loop, trainer: TrainerBase) -> None:
        # A hook of ours would not do. Its place in the list would decide whether the scheduler has stepped,
        # and when the final evaluation raises, later hooks get no `after_train`.
        loop.during.enter_context(wrapped_for(trainer, "after_step", partial(self._after_step, loop)))
        loop.during.enter_context(wrapped_for(trainer, "after_train", partial(self._after_train, loop)))
        self.last_trainer = weakref.ref(trainer)
        loop.model = getattr(trainer, "model", None)
        loop.trainer = trainer
        loop.has_started = True
        self._emit(e.TrainingStarted(loop))

    def _after_step(self, loop: Loop, original: Original, *args: Any, **kwargs: Any) -> Any:
        loop.completed = iteration = loop.iteration
        result = self._run_hooks(e.HooksStarted(loop), original, *args, **kwargs)
        self._end_step(loop, iteration)
        return result

    def _after_train(self, loop: Loop, original: Original, *args: Any, **kwargs: Any) -> Any:
        loop.step = loop.iteration  # The storage is about to move there, and that starts no step.
        error = None if error_in_flight() is loop.earlier_error else error_in_flight()
        return self._run_hooks(e.HooksStarted(loop, True, error), original, *args, **kwargs)

    def _run_hooks(self, event: e.HooksStarted, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        self._emit(event)
        event.loop.in_hooks = True
        result = original(*args, **kwargs)
        event.loop.in_hooks = False  # It stays set after an error, to show that a hook has raised.
        return result


def _leave(loop: Loop, last: int) -> NoReturn:
    """Raise `EndOfLoop`. A trainer's `after_train` is called first, so that its hooks see no exception."""
    trainer = loop.trainer
    if trainer:
        try:
            _after_last_step(trainer, last)
        finally:  # `train()` calls it again on its way out.
            loop.during.enter_context(trainers.without_after_train(trainer))
    raise EndOfLoop(0)


def _after_last_step(trainer: TrainerBase, last: int) -> None:
    """Call `after_train` as if `last` had been the final iteration all along.

    Hooks tell success from failure by comparing `iter` with `max_iter`, so both are set. Hooks that have just
    evaluated this step are kept from evaluating it again.
    """
    with assigned(trainer, "max_iter", last + 1), ExitStack() as undo:
        trainer.iter = last + 1
        for hook in trainers.due_evaluations(trainer, last):
            undo.enter_context(wrapped_for(hook, "_do_eval", lambda original, *args, **kwargs: None))
        trainer.after_train()


def _close(contexts: ExitStack, error: BaseException | None) -> None:
    """Leave the contexts as a `with` statement does, showing them the error if there is one."""
    if error:
        contexts.__exit__(type(error), error, error.__traceback__)
    else:
        contexts.close()
