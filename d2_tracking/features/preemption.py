"""Saves a checkpoint when the job is told to stop, as by SIGTERM or by Abort in ClearML."""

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
from ..upstream.patches import assigned
from ..util import call_within, logger, warn_once

_SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish"}


class Preemption(Feature):
    """Once the job must stop, saves a checkpoint at the end of the step and then raises on every rank.

    Rank 0 saves alone and then *releases* the other ranks, which go on training until then. If the stop
    breaks off an evaluation or a step, the last completed step is saved.
    """

    order = Order.GUARDS
    purpose = "guard the training"

    def __init__(
        self,
        training: Training,
        monitor: Monitor,
        grace_seconds: float,
        checkpointer: Checkpointer | PeriodicCheckpointer | None = None,
        last_resort: Callable[[], Checkpointer | None] = lambda: None,
    ) -> None:
        """
        Args:
            grace_seconds: the time from a signal to the exit.
            checkpointer: what to save with. By default the loop's own checkpointer.
            last_resort: returns the checkpointer to use if the loop has none.
        """
        super().__init__(training)
        self._monitor = monitor
        self._given_checkpointer = checkpointer
        self._last_resort = last_resort
        self._has_stopped = False
        self._has_started_saving_thread = False
        self._saving = threading.Lock()
        self._saved_at: int | None = None  # The iteration of the last periodic checkpoint.
        # An evaluation may swap in EMA weights, and seldom swaps them back when it is broken off.
        self._weight_sample: _WeightSample | None = None
        self.undo.enter_context(monitor.grace_period(grace_seconds, saves=True))
        self.undo.enter_context(monitor.signals.installed(over_users=True))
        if monitor.rank == 0:
            warn_of_batch_shell()
        if on_main_thread():
            pid = os.getpid()
            outlive = partial(outlive_signals, pid, lambda: os.getppid() != pid)
            self.undo.enter_context(processes.on_loader_worker_start(outlive))

    def checkpointer(self) -> Checkpointer | None:
        """Return the checkpointer that a stop would save with, or None if there is none."""
        chosen = self._given_checkpointer or self._periodic()
        if isinstance(chosen, PeriodicCheckpointer):
            return chosen.checkpointer
        return chosen or getattr(self.loop.trainer, "checkpointer", None) or self._last_resort()

    @on(EvaluationInterrupted)
    def _interrupted(self, event: EvaluationInterrupted) -> None:
        """Count a plain loop's step as completed. A trainer's step already is when its hooks evaluate."""
        loop = self.loop
        if loop.trainer or not loop.has_started:
            return
        # After `storage.step()`, the storage is at an iteration that is not trained yet and has no scalars.
        if trainers.put_now(loop.storage) or not loop.storage.latest():
            loop.completed = loop.iteration

    @on(EvaluationStuck)
    def _evaluation_stuck(self, event: EvaluationStuck) -> None:
        """Save on another thread, since the evaluation waits in a collective, which nothing interrupts."""

        def save() -> None:
            with self._saving:
                if self.loop.in_hooks and not self._has_other_weights():
                    self._save_and_release()

        if not self._has_started_saving_thread:
            self._has_started_saving_thread = True
            call_within(0, save)

    @on(HooksStarted, may_raise=True)
    def _hooks_started(self, event: HooksStarted) -> None:
        if event.error:
            self._stop_after_error(event.error)
        elif self._weight_sample or self._monitor.rank == 0:
            # An earlier CUDA kernel's error may surface here. The script's next GPU call raises it too.
            with log_errors("sample the weights", lambda error: None):
                if self._weight_sample is None:
                    self._weight_sample = _WeightSample(self.loop.model)
                self._weight_sample.take()

    @on(StepEnded, may_raise=True)
    def _step_ended(self, event: StepEnded) -> None:
        monitor = self._monitor
        if not (monitor.shutdown or monitor.signals.pending):
            return
        shutdown = monitor.await_shutdown()
        if shutdown is None or shutdown.outcome.status != "stopped":
            return
        # Other ranks go on until rank 0 has saved, since it may need them to finish its step.
        if monitor.rank == 0 or shutdown.released:
            self._stop()
            raise shutdown.outcome.exception()

    @on(TrainingEnded, may_raise=True)
    def _ended(self, event: TrainingEnded) -> None:
        with self.undo:
            self._stop_after_error(event.error)

    @on(CheckpointSaving)
    def _saving_checkpoint(self, event: CheckpointSaving) -> None:
        # The process may be ended in the middle of any save.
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
        candidates = (self._given_checkpointer, *self.loop.periodic_checkpointers())
        return next((each for each in candidates if isinstance(each, PeriodicCheckpointer)), None)

    def _has_other_weights(self) -> bool:
        """Return whether the weights have changed since a trainer's hooks began. This waits for the GPU."""
        return self._weight_sample is not None and self._weight_sample.has_changed()

    def _stop_after_error(self, error: BaseException | None) -> None:
        """Save if the error is the effect of a stop, as when the signal has ended a loader worker."""
        if isinstance(error, SystemExit | KeyboardInterrupt) or self._monitor.explains(error):
            self._stop()

    def _stop(self) -> None:
        """If the job is being stopped: save, release the other ranks and call the script's handler, once."""
        shutdown = self._monitor.shutdown
        if self._has_stopped or shutdown is None or shutdown.outcome.status != "stopped":
            return
        self._has_stopped = True
        shutdown.unwinding = True
        with self._saving:
            self._save_and_release()
        shutdown.conclude()
        signal_number = shutdown.outcome.code - 128
        if signal_number in stop_signals():
            self._monitor.signals.pass_on(signal_number)  # Last, since many handlers end the process.

    def _save_and_release(self) -> None:
        """On rank 0, save unless it is too late. Then let the ranks stop. The caller holds `_saving`."""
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
        """Return the name that the periodic checkpointer would give this iteration's checkpoint."""
        periodic = self._periodic()
        prefix = getattr(periodic, "file_prefix", "model")
        if iteration + 1 == getattr(periodic, "max_iter", None):
            return f"{prefix}_final"
        return f"{prefix}_{iteration:07d}"

    def _save(self) -> None:
        """Save the last completed step, or log why not."""
        loop = self.loop
        checkpointer = self.checkpointer()
        iteration = loop.completed
        if iteration is None:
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
    """A copy of a few values of the first and the last trained parameter, to notice swapped weights.

    `take` is cheap enough for every step and does not wait for the GPU. `has_changed` does wait.
    """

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
    """Remembers the script's latest `Checkpointer`, for a plain loop that has no `PeriodicCheckpointer`."""

    order = Order.GUARDS
    purpose = "guard the training"

    def __init__(self) -> None:
        self._checkpointer: Callable[[], Checkpointer | None] = lambda: None

    def get(self) -> Checkpointer | None:
        """Return the checkpointer, or None if the script has made none or has dropped it."""
        return self._checkpointer()

    @on(CheckpointerMade)
    def _checkpointer_made(self, event: CheckpointerMade) -> None:
        new = event.checkpointer
        earlier = self._checkpointer()
        # A checkpointer without an optimizer or other state is usually made just to load weights.
        is_worse = earlier and earlier.checkpointables and not new.checkpointables
        if new.save_dir and not is_worse:
            self._checkpointer = weakref.ref(new)


def _save_alone(loop: Loop, checkpointer: Checkpointer, name: str, iteration: int) -> None:
    """Save a checkpoint without the other ranks' help, and warn of whatever cannot be saved that way."""
    parts = [checkpointer.model, *checkpointer.checkpointables.values()]
    sharding = checkpoints.sharded_model(models.held_by([loop.model, *parts]))
    if sharding:
        _warn_not_saved(f"the model is sharded over the ranks ({sharding})")
        return
    optimizers = checkpoints.sharded_optimizers(parts)
    with ExitStack() as undo:
        if loop.trainer:  # The trainer's saved state says where to resume, and it may be a step further.
            undo.enter_context(assigned(loop.trainer, "iter", iteration))
        undo.enter_context(atomic_writes(checkpointer))  # A subclass may not call the wrapped `save`.
        undo.enter_context(checkpoints.without_state(optimizers))
        undo.enter_context(checkpoints.no_collectives())
        extra_state = loop.extra_state | {"iteration": iteration}
        try:
            type(checkpointer).save(checkpointer, name, **extra_state)
        except checkpoints.NeedsOtherRanks as collective:
            _warn_not_saved(f"the checkpointer needs the other ranks (it calls {collective})")
            return
    logger.info("Saved %s.pth. Resuming goes on from iteration %d.", name, iteration + 1)
    for optimizer in optimizers:
        logger.warning(
            "%s.pth leaves out the state of %s, which is sharded over the ranks. After a resume, its "
            "momentum starts anew.",
            name,
            type(optimizer).__name__,
        )


def _warn_not_saved(why: str) -> None:
    logger.warning("Nothing is saved, since %s. Resuming goes on from the last periodic checkpoint.", why)


def warn_of_batch_shell() -> None:
    """Warn of a SLURM batch script whose shell would die of the signal that is meant for training."""
    pid = cluster.batch_process()
    if pid and _is_shell_that_dies_of_sigterm(pid):
        warn_once(
            "This job will get no checkpoint on scancel, pre-emption or the time limit: the batch script's "
            "shell dies of SIGTERM, and SLURM then kills the rest at once. Start the command with `exec` or "
            "`srun`."
        )


def _is_shell_that_dies_of_sigterm(pid: int) -> bool:
    with suppress(OSError):
        program = os.path.basename(os.readlink(f"/proc/{pid}/exe"))
        masks = dict(re.findall(r"Sig(Ign|Cgt):\s*(\w+)", Path(f"/proc/{pid}/status").read_text()))
        ignored = _signals_in(masks["Ign"])
        caught = _signals_in(masks["Cgt"])
        # For a trap on EXIT, bash catches every fatal signal, and still dies of it.
        is_trapped = signal.SIGTERM in caught and signal.SIGILL not in caught
        return program in _SHELLS and not is_trapped and signal.SIGTERM not in ignored
    return False


def _signals_in(mask: str) -> set[int]:
    """Return the signals in a hexadecimal mask from /proc/PID/status, whose lowest bit is signal 1."""
    bits = int(mask, 16)
    return {number for number in range(1, 32) if bits & (1 << (number - 1))}
