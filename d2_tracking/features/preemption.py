"""Pre-emption: a signal ends in a checkpoint."""

import os
import re
import signal
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from fvcore.common.checkpoint import Checkpointer, PeriodicCheckpointer

from ..capture import cluster
from ..core.dispatcher import Order, Subscriber, on
from ..core.events import AbortRequested
from ..core.feature import Feature, Training
from ..delivery.faults import log_errors
from ..ranks.monitor import EvaluationInterrupted, EvaluationStuck, Monitor
from ..ranks.signals import on_main_thread, outlive_signals, stop_signals
from ..upstream import checkpoints, models, processes, trainers
from ..upstream.checkpoints import atomic_if_possible, atomic_writes
from ..upstream.events import (
    CheckpointerMade,
    CheckpointSaved,
    CheckpointSaving,
    HooksStarted,
    Loop,
    StepEnded,
    TrainingEnded,
)
from ..util import call_within, logger, warn_once

_SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish"}


class Preemption(Feature):
    """Saves a checkpoint at the end of a step, once the job must stop, and then raises on every rank."""

    order = Order.GUARDS
    purpose = "guard the training"

    def __init__(
        self,
        training: Training,
        monitor: Monitor,
        grace_seconds: float,
        given: Checkpointer | PeriodicCheckpointer | None = None,
        last_resort: Callable[[], Checkpointer | None] = lambda: None,
    ) -> None:
        """
        Args:
            given: what to save with. By default the loop's own checkpointer.
            last_resort: returns what to save with if the loop shows none.
        """
        super().__init__(training)
        self._monitor = monitor
        self._given = given
        self._last_resort = last_resort
        self._has_stopped = self._has_saved_aside = False
        self._saving = threading.Lock()
        self._saved_at: int | None = None  # The iteration of the last periodic checkpoint.
        # Evaluations swap in a moving average of the weights, and seldom swap back when broken off.
        self._sample: _WeightSample | None = None
        self.undo.enter_context(monitor.granting(grace_seconds, saves=True))
        self.undo.enter_context(monitor.signals.held(over_users=True))
        if monitor.rank == 0:
            warn_of_batch_shell()
        if on_main_thread():
            rank = os.getpid()
            outlive = partial(outlive_signals, rank, lambda: os.getppid() != rank)
            self.undo.enter_context(processes.on_loader_worker_start(outlive))

    def checkpointer(self) -> Checkpointer | None:
        owner = self._given or self._periodic()
        if isinstance(owner, PeriodicCheckpointer):
            return owner.checkpointer
        return owner or getattr(self.loop.trainer, "checkpointer", None) or self._last_resort()

    @on(EvaluationInterrupted)
    def _interrupted(self, event: EvaluationInterrupted) -> None:
        """Count a plain loop's step as complete. A trainer has said so itself by then."""
        loop = self.loop
        # After a `storage.step()`, the storage is at an iteration that has yet to be trained.
        if (
            loop.has_started
            and not loop.trainer
            and (trainers.put_now(loop.storage) or not loop.storage.latest())
        ):
            loop.completed = loop.iteration

    @on(EvaluationStuck)
    def _save_aside(self, event: EvaluationStuck) -> None:
        """Save on another thread, while evaluation waits in a collective, which nothing interrupts."""

        def save() -> None:
            with self._saving:
                if self.loop.in_hooks and not self._has_other_weights():
                    self._save_and_release()

        if not self._has_saved_aside:
            self._has_saved_aside = True
            call_within(0, save)

    @on(HooksStarted, may_raise=True)
    def _hooks_started(self, event: HooksStarted) -> None:
        if event.error:
            self._rescue(event.error)
        elif self._sample or self._monitor.rank == 0:
            # A kernel's error surfaces at some later call. It does so again in the script's own next one.
            with log_errors("sample the weights", lambda error: None):
                self._sample = self._sample or _WeightSample(self.loop.model)
                self._sample.take()

    @on(StepEnded, may_raise=True)
    def _step_ended(self, event: StepEnded) -> None:
        monitor = self._monitor
        if monitor.shutdown or monitor.signals.pending:
            shutdown = monitor.await_shutdown()
            # Other ranks go on until rank 0 has saved, since it may need them to finish its step.
            if shutdown and shutdown.outcome.status == "stopped" and (monitor.rank == 0 or shutdown.released):
                self._stop()
                raise shutdown.outcome.exception()

    @on(TrainingEnded, may_raise=True)
    def _ended(self, event: TrainingEnded) -> None:
        with self.undo:
            self._rescue(event.error)

    @on(CheckpointSaving)
    def _saving_checkpoint(self, event: CheckpointSaving) -> None:
        # The deadline may fall into any save.
        event.during.enter_context(atomic_if_possible(event.checkpointer, event.again))

    @on(CheckpointSaved)
    def _saved_checkpoint(self, event: CheckpointSaved) -> None:
        is_periodic = event.iteration is not None and event.file.stem == self._name_at(event.iteration)
        if is_periodic and event.checkpointer is self.checkpointer():
            self._saved_at = event.iteration

    @on(AbortRequested)
    def _abort_requested(self, event: AbortRequested) -> None:
        self._monitor.end(replace(event.outcome, code=128 + signal.SIGTERM))

    def _periodic(self) -> PeriodicCheckpointer | None:
        found = (self._given, *self.loop.periodic_checkpointers())
        return next((each for each in found if isinstance(each, PeriodicCheckpointer)), None)

    def _has_other_weights(self) -> bool:
        return self._sample is not None and self._sample.has_changed()

    def _rescue(self, error: BaseException | None) -> None:
        """Save if a stop has broken training off within a step, as by ending a loader worker."""
        if isinstance(error, SystemExit | KeyboardInterrupt) or self._monitor.explains(error):
            self._stop()

    def _stop(self) -> None:
        shutdown = self._monitor.shutdown
        if self._has_stopped or shutdown is None or shutdown.outcome.status != "stopped":
            return
        self._has_stopped = shutdown.unwinding = True
        with self._saving:
            self._save_and_release()
        shutdown.conclude()
        if (number := shutdown.outcome.code - 128) in stop_signals():
            self._monitor.signals.pass_on(number)  # Only now: many handlers end the process.

    def _save_and_release(self) -> None:
        shutdown = self._monitor.shutdown
        if shutdown and not shutdown.released and self._monitor.rank == 0:
            shutdown.saving = True
            with log_errors(
                "save", lambda error: logger.error("The checkpoint could not be saved: %r", error)
            ):
                self._save()
            shutdown.saving = False
        self._monitor.release()

    def _name_at(self, iteration: int) -> str:
        prefix = getattr(periodic := self._periodic(), "file_prefix", "model")
        is_last = iteration + 1 == getattr(periodic, "max_iter", None)
        return f"{prefix}_final" if is_last else f"{prefix}_{iteration:07d}"

    def _save(self) -> None:
        loop, checkpointer = self.loop, self.checkpointer()
        if (iteration := loop.completed) is None:
            logger.info("No step has been completed, so there is nothing to save.")
            return
        if checkpointer is None or not checkpointer.save_dir:
            logger.warning("Nothing is saved, since this training has no checkpointer with a directory.")
            return
        name = self._name_at(iteration)
        if self._saved_at == iteration:
            logger.info("%s.pth is saved already. Resuming goes on from iteration %d.", name, iteration + 1)
            return
        if loop.in_hooks and self._has_other_weights():
            logger.warning(
                "Nothing is saved: the model has other weights than at the end of its step. If an evaluation "
                "swaps them, swap them back in a `finally` block."
            )
            return
        _save_alone(loop, checkpointer, name, iteration)


class _WeightSample:
    """A few weights. It is cheap enough for every step, and waits for no device until it is compared."""

    def __init__(self, model: torch.nn.Module | None) -> None:
        self._parameters = [each for each in models.parameters_of(model) if each.requires_grad]
        del self._parameters[1:-1]
        self._values: list[torch.Tensor] = []

    def take(self) -> None:
        self._values = [models.head(each).clone() for each in self._parameters]

    def has_changed(self) -> bool:
        pairs = zip(self._parameters, self._values, strict=False)
        return not all(torch.equal(models.head(now).to(then), then) for now, then in pairs)


class LatestCheckpointer(Subscriber):
    """Remembers the checkpointer that the script has made last, for a plain loop that steps none."""

    order = Order.GUARDS
    purpose = "guard the training"

    def __init__(self) -> None:
        self._checkpointer: Callable[[], Checkpointer | None] = lambda: None

    def get(self) -> Checkpointer | None:
        return self._checkpointer()

    @on(CheckpointerMade)
    def _checkpointer_made(self, event: CheckpointerMade) -> None:
        made, earlier = event.checkpointer, self._checkpointer()
        # One without an optimizer or the like is mostly made just to load weights.
        if made.save_dir and (made.checkpointables or not (earlier and earlier.checkpointables)):
            self._checkpointer = weakref.ref(made)


def _save_alone(loop: Loop, checkpointer: Checkpointer, name: str, iteration: int) -> None:
    """Save what is whole and current on this rank, and say what is not."""
    parts = [checkpointer.model, *checkpointer.checkpointables.values()]
    if kind := checkpoints.sharded_model(models.held_by([loop.model, *parts])):
        return _refuse(f"the model is sharded over the ranks ({kind})")
    optimizers = checkpoints.sharded_optimizers(parts)
    with ExitStack() as undo:
        if loop.trainer:  # Its state says where to resume, and it may be a step further.
            undo.callback(setattr, loop.trainer, "iter", loop.trainer.iter)
            loop.trainer.iter = iteration
        undo.enter_context(atomic_writes(checkpointer))  # A subclass may not call the wrapped `save`.
        undo.enter_context(checkpoints.without_state(optimizers))
        undo.enter_context(checkpoints.no_collectives())
        try:
            type(checkpointer).save(checkpointer, name, **loop.extra_state | {"iteration": iteration})
        except checkpoints.NeedsOtherRanks as collective:
            return _refuse(f"the checkpointer needs the other ranks (it calls {collective})")
    logger.info("Saved %s.pth. Resuming goes on from iteration %d.", name, iteration + 1)
    for optimizer in optimizers:
        logger.warning(
            "%s.pth leaves out the state of %s, which is sharded over the ranks. After a resume, its "
            "momentum starts anew.",
            name,
            type(optimizer).__name__,
        )


def _refuse(why: str) -> None:
    logger.warning("Nothing is saved, since %s. Resuming goes on from the last periodic checkpoint.", why)


def warn_of_batch_shell() -> None:
    """Warn of a SLURM batch script whose shell would die of the signal that is meant for training."""
    if (pid := cluster.batch_process()) and _dies_of_sigterm(pid):
        warn_once(
            "This job will get no checkpoint on scancel, pre-emption or the time limit: the batch script's "
            "shell dies of SIGTERM, and SLURM then kills the rest at once. Start the command with `exec` or "
            "`srun`."
        )


def _dies_of_sigterm(pid: int) -> bool:
    with suppress(OSError):
        program = os.path.basename(os.readlink(f"/proc/{pid}/exe"))
        masks = dict(re.findall(r"Sig(Ign|Cgt):\s*(\w+)", Path(f"/proc/{pid}/status").read_text()))
        ignored, caught = (
            {n for n in range(1, 32) if int(masks[k], 16) >> n - 1 & 1} for k in ("Ign", "Cgt")
        )
        # For a trap on EXIT, bash catches every fatal signal, and still dies of it.
        is_trapped = signal.SIGTERM in caught and signal.SIGILL not in caught
        return program in _SHELLS and not is_trapped and signal.SIGTERM not in ignored
    return False
