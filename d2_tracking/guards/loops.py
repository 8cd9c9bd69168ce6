"""Following a training loop from one step boundary to the next, with a trainer or without."""

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from ..capture.weights import WeightSample
from .session import monitored


class Loop:
    """Lives from the start of training until `close`."""

    def __init__(self, counter: Any) -> None:
        self.counter = counter  # The trainer, or else the storage. Both have an `iter`.
        self.thread = threading.get_ident()
        self.steps = 0
        self.completed: int | None = None  # The iteration that the weights belong to.
        self.model: Any = None
        self.stop: Callable[[], None] | None = None  # Set by pre-emption: saves, where that is due.
        self.save_aside: Callable[[], None] = lambda: None  # Likewise, if that is safe from another thread.
        # Evaluations swap in a moving average of the weights, and seldom swap back when broken off.
        self.sample = WeightSample(None)
        self.in_hooks = False  # Whether `sample` is of the weights that training has now.
        self.undo = ExitStack()
        self.monitor = self.undo.enter_context(monitored())
        self.undo.callback(setattr, self.monitor, "training", self.monitor.training)
        self.monitor.training = self

    @property
    def preemptible(self) -> bool:
        return self.stop is not None

    @property
    def iteration(self) -> int:
        return int(self.counter.iter)

    @property
    def evaluating(self) -> bool:
        return getattr(self.model, "training", True) is False

    def interrupted_in_evaluation(self) -> None:
        """A trainer has said by then that its step is complete."""

    def boundary(self) -> None:
        """All that the guards do in an ordinary step."""
        self.steps += 1
        monitor = self.monitor
        if (monitor.departure or monitor.signals.pending) and self.stop:
            departure = monitor.await_departure()
            # Other ranks go on until rank 0 has saved, since it may need them to finish its step.
            if (
                departure
                and departure.ending.status == "stopped"
                and (monitor.rank == 0 or departure.released)
            ):
                self.stop()
                raise departure.ending.exception()

    def rescue(self, error: BaseException | None) -> None:
        """Save if a stop has broken training off between boundaries, as by ending a loader worker."""
        stopping = isinstance(error, SystemExit | KeyboardInterrupt) or self.monitor.explains(error)
        if stopping and self.stop and self.monitor.departure:
            self.stop()

    def close(self, error: BaseException | None = None) -> None:
        self.undo.__exit__(type(error) if error else None, error, error.__traceback__ if error else None)


class TrainerLoop(Loop):
    """Wraps two methods of one trainer. A hook's place in the list would decide whether the scheduler has
    stepped, and when the final evaluation raises, later hooks get no `after_train`."""

    @classmethod
    def of(cls, trainer: Any) -> "TrainerLoop":
        found = getattr(trainer.after_step, "__self__", None)
        return found if isinstance(found, cls) else cls(trainer)

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self.model = getattr(trainer, "model", None)
        self._after_step, self._after_train = trainer.after_step, trainer.after_train
        self._handling = sys.exc_info()[1]  # Training may have been started from an `except` block.
        for name in ("after_step", "after_train"):
            self.undo.callback(_put_back, vars(trainer), name, vars(trainer).get(name))
            setattr(trainer, name, getattr(self, name))

    def after_step(self) -> None:
        self.completed = self.counter.iter
        self._run_hooks(self._after_step)
        self.boundary()

    def after_train(self) -> None:
        error = sys.exc_info()[1]
        error = None if error is self._handling else error
        with ExitStack() as finally_:
            finally_.push(lambda kind, later, trace: self.close(later or error))
            self.rescue(error)
            self._run_hooks(self._after_train)

    def _run_hooks(self, hooks: Callable[[], None]) -> None:
        self.sample.take()
        self.in_hooks = True
        hooks()
        self.in_hooks = False  # Not after an error, which is when it matters.


class PlainLoop(Loop):
    def __init__(self, storage: Any) -> None:
        super().__init__(storage)
        self.periodic: Any = None  # The `PeriodicCheckpointer` that the loop steps, and what it adds.
        self.extra_state: dict[str, Any] = {}
        self._begun = False

    def moves_to(self, iteration: int) -> None:
        if iteration != self.iteration:
            self._completes(self.iteration)
        self._begun = True

    def offers_checkpoint(self, periodic: Any, iteration: int, extra_state: dict[str, Any]) -> None:
        """The loop's own word on where a step ends, and what it is called."""
        self.periodic, self.extra_state, self.model = periodic, extra_state, periodic.checkpointer.model
        self.completed = iteration
        self.boundary()

    def interrupted_in_evaluation(self) -> None:
        # After a `storage.step()`, the storage is at an iteration that has yet to be trained.
        latest = max((at for _, at in list(self.counter.latest().values())), default=self.iteration)
        if self._begun and latest >= self.iteration:
            self.completed = self.iteration

    def _completes(self, iteration: int) -> None:
        if self._begun or self.steps:
            self.completed = iteration if self.completed is None else max(iteration, self.completed)
            self.boundary()


def _put_back(attributes: dict[str, Any], name: str, value: Any) -> None:
    del attributes[name]
    if value is not None:
        attributes[name] = value
