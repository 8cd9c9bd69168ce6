"""`PreemptionHook`: a signal ends in a checkpoint."""

import os
import signal
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from detectron2.engine import HookBase
from fvcore.common.checkpoint import Checkpointer, PeriodicCheckpointer

from ..capture import registry
from ..capture.options import check_options
from ..capture.weights import WeightSample
from ..compat import events, processes
from ..compat.patches import Original, Patches
from ..delivery.boundary import contain
from ..plumbing.messages import logger
from .atomic import save_atomically
from .ending import Ending
from .loops import Loop, PlainLoop, TrainerLoop
from .signals import STOP_SIGNALS, on_main_thread, outlive_signals


class PreemptionHook(HookBase):
    """Turns SIGTERM, SIGUSR1, SIGINT and SIGHUP into a checkpoint, a `stopped` run and exit 128 + signal.

    Register it on every rank, anywhere in the list. It has no state, so checkpoints stay as they are.
    """

    def __init__(self, checkpointer: Any = None, grace_seconds: float = 25) -> None:
        """
        Args:
            checkpointer: saves the checkpoint. By default the one of the trainer's periodic checkpoints.
            grace_seconds: the process is gone this long after the signal. 0 leaves signals alone.
        """
        check_options({"grace_seconds": grace_seconds}, for_track=True)
        if checkpointer is not None and not isinstance(checkpointer, Checkpointer | PeriodicCheckpointer):
            raise TypeError(f"checkpointer must be a Checkpointer, not {type(checkpointer).__name__}.")
        self._checkpointer = checkpointer
        self._grace_seconds = grace_seconds

    def before_train(self) -> None:
        if not self._grace_seconds:
            return
        loop = TrainerLoop.of(self.trainer)
        preemption = Preemption(loop, self._grace_seconds, self._checkpointer)
        if loop.monitor.rank == 0 and preemption.checkpointer() is None:
            raise ValueError(
                "PreemptionHook has nothing to save with: give it a checkpointer, "
                "or register a PeriodicCheckpointer."
            )


class Preemption:
    """Active until the loop is closed."""

    def __init__(
        self,
        loop: Loop,
        grace_seconds: float,
        given: Any = None,
        last_resort: Callable[[], Any] = lambda: None,
    ) -> None:
        self._loop, self._given, self._last_resort = loop, given, last_resort
        self._monitor = monitor = loop.monitor
        self._done = False
        self._saving = threading.Lock()
        self._saved: tuple[Any, Any] | None = None  # The name and iteration of the last periodic checkpoint.
        undo, rank = loop.undo, os.getpid()
        undo.callback(setattr, monitor, "grace_seconds", monitor.grace_seconds)
        monitor.grace_seconds = grace_seconds
        undo.callback((patches := Patches()).undo)
        patches.wrap(Checkpointer, "save", self._any_save)
        undo.enter_context(monitor.signals.held(over_users=True))
        if on_main_thread():
            outlive = partial(outlive_signals, rank, lambda: os.getppid() != rank)
            undo.callback(processes.on_loader_worker_start(outlive))
        if follower := registry.current():
            undo.callback(setattr, follower.recorder, "on_abort", follower.recorder.on_abort)
            follower.recorder.on_abort = self._abort
        undo.callback(setattr, loop, "stop", None)
        loop.stop = self._stop
        undo.callback(setattr, loop, "save_aside", loop.save_aside)
        loop.save_aside = self._save_aside
        if monitor.rank == 0:
            loop.sample = WeightSample(loop.model)

    def checkpointer(self) -> Any:
        owner = self._given or self._periodic()
        if isinstance(owner, PeriodicCheckpointer):
            return owner.checkpointer
        return owner or getattr(self._loop.counter, "checkpointer", None) or self._last_resort()

    def _periodic(self) -> Any:
        if isinstance(self._given, PeriodicCheckpointer):
            return self._given
        if isinstance(self._loop, PlainLoop):
            return self._loop.periodic
        hooks = events.hooks(self._loop.counter)
        return next((hook for hook in hooks if isinstance(hook, PeriodicCheckpointer)), None)

    def _any_save(self, original: Original, checkpointer: Any, name: str, **state: Any) -> Any:
        result = save_atomically(original, checkpointer, name, **state)  # The deadline may fall into it.
        if checkpointer is self.checkpointer() and name == self._name_at(state.get("iteration")):
            self._saved = name, state["iteration"]
        return result

    def _save_aside(self) -> None:
        """From the monitor thread, while evaluation waits in a collective, which nothing interrupts."""

        def save() -> None:
            with self._saving:
                if self._loop.in_hooks and not self._loop.sample.has_changed():
                    self._save_and_release()

        self._loop.save_aside = lambda: None
        threading.Thread(target=save, name="d2-checkpoint", daemon=True).start()

    def _stop(self) -> None:
        departure = self._monitor.departure
        if self._done or departure is None or departure.ending.status != "stopped":
            return
        self._done = True
        departure.unwinding = True
        with self._saving:
            self._save_and_release()
        departure.conclude()
        if (number := departure.ending.code - 128) in STOP_SIGNALS:
            self._monitor.signals.chain(number)  # Only now: many handlers end the process.

    def _save_and_release(self) -> None:
        departure = self._monitor.departure
        if departure and not departure.released and self._monitor.rank == 0:
            departure.saving = True
            with contain("save", lambda error: logger.error("The checkpoint could not be saved: %r", error)):
                self._save()
            departure.saving = False
        self._monitor.release()

    def _name_at(self, iteration: Any) -> str | None:
        if not isinstance(iteration, int):
            return None
        prefix = getattr(periodic := self._periodic(), "file_prefix", "model")
        is_last = iteration + 1 == getattr(periodic, "max_iter", None)
        return f"{prefix}_final" if is_last else f"{prefix}_{iteration:07d}"

    def _save(self) -> None:
        loop, checkpointer = self._loop, self.checkpointer()
        iteration = loop.completed
        if iteration is None:
            logger.info("No step has been completed, so there is nothing to save.")
            return
        if checkpointer is None or not checkpointer.save_dir:
            logger.warning("Nothing is saved, since this training has no checkpointer with a directory.")
            return
        name = self._name_at(iteration := int(iteration))
        if self._saved == (name, iteration):
            logger.info("%s.pth is saved already. Resuming goes on from iteration %d.", name, iteration + 1)
            return
        if loop.in_hooks and loop.sample.has_changed():
            logger.warning(
                "Nothing is saved: the model has other weights than at the end of its step. If an evaluation "
                "swaps them, swap them back in a `finally` block."
            )
            return
        state = getattr(loop, "extra_state", {}) | {"iteration": iteration}
        trainer = loop.counter if isinstance(loop, TrainerLoop) else None
        reached = loop.iteration
        try:
            if trainer is not None:
                trainer.iter = iteration  # Its state says where to resume, and it may be a step further.
            save_atomically(type(checkpointer).save, checkpointer, name, **state)
        finally:
            if trainer is not None:
                trainer.iter = reached
        logger.info("Saved %s.pth. Resuming goes on from iteration %d.", name, iteration + 1)

    def _abort(self) -> None:
        follower = registry.current()
        reason = follower.recorder.verdict[1] if follower and follower.recorder.verdict else "Abort"
        self._monitor.end(Ending("stopped", reason, 128 + signal.SIGTERM))
