"""Both guards for whatever trains or evaluates inside `track`."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from fvcore.common.checkpoint import Checkpointer

from ..compat import processes
from ..observe.errors import is_interactive
from ..observe.events import CheckpointerMade, StorageEntered, TrainingStarted
from ..observe.loop import Loop
from ..recording.job import job
from ..recording.options import Options
from ..recording.subscribers import Order, Subscriber, on
from .monitor import Monitor
from .monitored import monitored
from .preemption import Preemption
from .signals import leave_requeue_to_the_rank
from .watchdog import watching


@contextmanager
def guarded(options: Options) -> Iterator[Monitor]:
    """Guard the block. Even with both guards off, a rank's failure reaches the other ranks and the run."""
    with ExitStack() as undo:
        monitor = undo.enter_context(monitored())
        if options.hang_seconds:
            undo.enter_context(watching(monitor, options.hang_seconds, options.on_hang))
        if options.grace_seconds:
            undo.callback(setattr, monitor, "grace_seconds", monitor.grace_seconds)
            monitor.grace_seconds = options.grace_seconds
            if not is_interactive():  # Between trainings, a kernel's signals are the kernel's.
                undo.enter_context(monitor.signals.held(over_users=False))
            undo.enter_context(processes.on_loader_worker_start(leave_requeue_to_the_rank))
            undo.callback(Preemption.cancel)
            undo.enter_context(job.subscribers.including(_PreemptEveryLoop(options.grace_seconds)))
        yield monitor


class _PreemptEveryLoop(Subscriber):
    order, purpose = Order.GUARDS, "guard the training"

    def __init__(self, grace_seconds: float) -> None:
        self._grace_seconds = grace_seconds
        self._checkpointer: Callable[[], Checkpointer | None] = lambda: None

    @on(CheckpointerMade)
    def _checkpointer_made(self, event: CheckpointerMade) -> None:
        made, earlier = event.checkpointer, self._checkpointer()
        # One without an optimizer or the like is mostly made just to load weights.
        if made.save_dir and (made.checkpointables or not (earlier and earlier.checkpointables)):
            self._checkpointer = weakref.ref(made)

    @on(StorageEntered)
    def _entered(self, event: StorageEntered) -> None:
        """Start early, since a plain loop forks its loader workers before its first step."""
        if job.subscribers.find(Preemption) is None:
            self._preempt(event.loop)

    @on(TrainingStarted)
    def _started(self, event: TrainingStarted) -> None:
        if (active := job.subscribers.find(Preemption)) is None or active.loop is not event.loop:
            self._preempt(event.loop)

    def _preempt(self, loop: Loop) -> None:
        if job.observer.loops.training is loop:
            Preemption(loop, self._grace_seconds, last_resort=lambda: self._checkpointer())
