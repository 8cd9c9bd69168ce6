"""Both guards for whatever trains or evaluates inside `track`."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from detectron2.engine import TrainerBase
from detectron2.utils.events import EventStorage
from fvcore.common.checkpoint import Checkpointer, PeriodicCheckpointer

from ..capture.options import Options
from ..compat import events
from ..compat.patches import Original, Patches
from .ending import is_interactive
from .loops import Loop, PlainLoop, TrainerLoop
from .monitor import Monitor
from .preemption import Preemption, PreemptionHook
from .session import monitored
from .watchdog import watching


@contextmanager
def guarded(options: Options) -> Iterator[None]:
    """Also with both guards off, a rank's failure reaches the other ranks and the run."""
    with ExitStack() as undo:
        monitor = undo.enter_context(monitored())
        if options.hang_seconds:
            undo.enter_context(watching(monitor, options.hang_seconds, options.on_hang))
        if options.grace_seconds:
            undo.callback(setattr, monitor, "grace_seconds", monitor.grace_seconds)
            monitor.grace_seconds = options.grace_seconds
            if not is_interactive():  # Between trainings, a kernel's signals are the kernel's.
                undo.enter_context(monitor.signals.held(over_users=False))
        if options.hang_seconds or options.grace_seconds:
            _Loops(monitor, options.grace_seconds).follow(undo)
        yield


class _Loops:
    """Finds training loops. A storage is a plain loop's, unless a trainer turns out to have opened it."""

    def __init__(self, monitor: Monitor, grace_seconds: float) -> None:
        self._monitor, self._grace_seconds = monitor, grace_seconds
        self._plain: PlainLoop | None = None
        self._trainers: Loop | None = None
        self._checkpointer: Callable[[], Any] = lambda: None

    def follow(self, undo: ExitStack) -> None:
        undo.callback(self._close, None)
        undo.callback((patches := Patches()).undo)
        patches.wrap(TrainerBase, "before_train", self._before_train)
        patches.wrap(EventStorage, "__enter__", self._enter)
        patches.wrap(EventStorage, "__exit__", self._exit)
        patches.wrap(EventStorage, "iter", self._set_iteration)
        patches.wrap(EventStorage, "step", self._step)
        patches.wrap(Checkpointer, "__init__", self._make_checkpointer)
        patches.wrap(PeriodicCheckpointer, "step", self._offer_checkpoint)

    def _before_train(self, original: Original, trainer: Any) -> Any:
        self._close(None)
        self._trainers = loop = TrainerLoop.of(trainer)
        loop.undo.callback(setattr, self, "_trainers", None)
        if not any(isinstance(hook, PreemptionHook) for hook in events.hooks(trainer)):
            self._preempt(loop)
        return original(trainer)

    def _enter(self, original: Original, storage: Any) -> Any:
        entered = original(storage)
        if events.is_outermost(storage) and self._monitor.training is None:
            self._plain = PlainLoop(storage)
            self._preempt(self._plain)
        return entered

    def _exit(
        self, original: Original, storage: Any, kind: Any, error: BaseException | None, trace: Any
    ) -> Any:
        with ExitStack() as finally_:
            if events.is_outermost(storage):
                finally_.callback(self._close, error)
            finally_.callback(original, storage, kind, error, trace)
            if loop := self._loop_of(storage):
                loop.rescue(error)

    def _set_iteration(self, original: Original, storage: Any, iteration: int) -> None:
        if loop := self._loop_of(storage):
            loop.moves_to(int(iteration))
        original(storage, iteration)

    def _step(self, original: Original, storage: Any) -> None:
        if loop := self._loop_of(storage):
            loop.moves_to(storage.iter + 1)
        original(storage)

    def _make_checkpointer(self, original: Original, checkpointer: Any, *args: Any, **kwargs: Any) -> None:
        original(checkpointer, *args, **kwargs)
        earlier = self._checkpointer()
        # One without an optimizer or the like is mostly made just to load weights.
        if checkpointer.save_dir and (
            checkpointer.checkpointables or not (earlier and earlier.checkpointables)
        ):
            self._checkpointer = weakref.ref(checkpointer)

    def _offer_checkpoint(self, original: Original, periodic: Any, iteration: int, **state: Any) -> None:
        original(periodic, iteration, **state)
        if self._plain and (loop := self._loop_of(self._plain.counter)):
            loop.offers_checkpoint(periodic, int(iteration), state)

    def _loop_of(self, storage: Any) -> PlainLoop | None:
        loop = self._plain
        return loop if loop and loop.counter is storage and loop.thread == threading.get_ident() else None

    def _preempt(self, loop: Loop) -> None:
        if self._grace_seconds:
            Preemption(loop, self._grace_seconds, last_resort=lambda: self._checkpointer())

    def _close(self, error: BaseException | None) -> None:
        loop, self._plain = self._plain or self._trainers, None
        if loop:
            loop.close(error)
