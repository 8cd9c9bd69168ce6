"""What the hooks that need the monitor have in common."""

from contextlib import ExitStack

from detectron2.engine import HookBase

from ..observe.loop import Loop
from ..recording.job import job
from .monitor import Monitor
from .monitored import monitored


class GuardHook(HookBase):
    """Calls `_guard` once in each training, as soon as the trainer has entered its storage."""

    _is_due = False

    def before_train(self) -> None:
        with ExitStack() as undo:
            monitor = undo.enter_context(monitored())
            loop = job.observer.loops.follow(self.trainer)
            self._is_due = loop is None
            if loop:
                loop.during.enter_context(undo.pop_all())
                self._guard(loop, monitor)

    def before_step(self) -> None:
        if self._is_due:
            self.before_train()

    def _guard(self, loop: Loop, monitor: Monitor) -> None:
        raise NotImplementedError
