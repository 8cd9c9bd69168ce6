"""The hooks that start a feature in a trainer's training, for scripts that do not use `track`.

Inside `track`, a hook's feature takes the place of the block's.
"""

from collections.abc import Callable
from dataclasses import replace

from detectron2.engine import HookBase
from fvcore.common.checkpoint import Checkpointer, PeriodicCheckpointer

from ..core.feature import Training
from ..core.job import job
from ..core.monitoring import monitored
from ..core.options import Options, check_options
from ..features.failures.analysis import FailureAnalysis
from ..features.hangs.watchdog import watching
from ..features.preemption import Preemption
from ..features.slowness import Slowness
from ..features.stopping import EarlyStopping
from ..features.stopping.judge import StoppingRule
from ..upstream import trainers
from ..upstream.loaders import workers_naming_samples


class FeatureHook(HookBase):
    """The base class of hooks that start features. A subclass calls `training.add` in its `_start`.

    `_start` is called once in each training, as soon as the trainer has entered its storage.
    """

    _is_due = False

    def before_train(self) -> None:
        training = job.follow_trainer(self.trainer)
        self._is_due = training is None
        if training:
            self._start(training)

    def before_step(self) -> None:
        if self._is_due:  # The trainer's own `train()` has entered its storage after calling the hooks.
            self.before_train()

    def _start(self, training: Training) -> None:
        raise NotImplementedError


class WatchdogHook(FeatureHook):
    """Says which rank holds a stuck job up, and where: in the log, `hang_report.txt` and the tracker.

    Register it on every rank, anywhere in the list. Slow start-up, evaluation and saving are not hangs.
    """

    def __init__(self, hang_seconds: float = 300, on_hang: str = "report") -> None:
        """
        Args:
            hang_seconds: how long no rank may make progress. 0 switches the watchdog off.
            on_hang: "report", or "abort" to also end every rank and mark the run failed.
        """
        check_options({"hang_seconds": hang_seconds, "on_hang": on_hang}, for_track=True)
        self._options = Options(hang_seconds=hang_seconds, on_hang=on_hang)

    def _start(self, training: Training) -> None:
        monitor = training.loop.during.enter_context(monitored())
        training.loop.during.enter_context(watching(monitor, self._options, job, training.output_dir))


class PreemptionHook(FeatureHook):
    """Turns SIGTERM, SIGUSR1, SIGINT and SIGHUP into a checkpoint, a `stopped` run and exit 128 + signal.

    Register it on every rank, anywhere in the list. It has no state, so checkpoints stay as they are.
    """

    def __init__(
        self, checkpointer: Checkpointer | PeriodicCheckpointer | None = None, grace_seconds: float = 25
    ) -> None:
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

    def _start(self, training: Training) -> None:
        monitor = training.loop.during.enter_context(monitored())
        if not self._grace_seconds:
            training.remove(Preemption)
            return
        preemption = training.add(Preemption, monitor, self._grace_seconds, self._checkpointer)
        if preemption and preemption.checkpointer() is None and monitor.rank == 0:
            raise ValueError(
                "PreemptionHook has nothing to save with: give it a checkpointer, "
                "or register a PeriodicCheckpointer."
            )


class DiagnosisHook(FeatureHook):
    """Says why training has failed or is slow: in the log, `failure_report.txt` and the writers' run.

    Register it on every rank, anywhere in the list. An error on one rank then ends the others too.
    """

    def _start(self, training: Training) -> None:
        training.loop.during.enter_context(monitored())
        training.loop.during.enter_context(workers_naming_samples())
        training.add(Slowness)
        training.add(FailureAnalysis)


class EarlyStoppingHook(FeatureHook):
    """Ends training on every rank once scores stop improving. With a patience, it keeps `model_best.pth`.

    Register it on every rank, anywhere in the list. `train()` then returns as it does after the last step.
    Inside `track`, the block's options hold for the arguments that are not given.
    """

    def __init__(
        self,
        patience: int = 0,
        *,
        monitor: str | None = None,
        monitor_mode: str | None = None,
        min_delta: float = 0,
        should_stop: Callable[[int, float], object] | None = None,
    ) -> None:
        """
        Args:
            patience: stop after this many evaluations without a gain. 0 never stops.
            monitor: the series to go by. By default the first AP, mIoU or PQ.
            monitor_mode: "min" or "max". By default "min" for a loss.
            min_delta: an improvement of this much or less is no gain.
            should_stop: is called with the iteration and the monitored value, on the main process after each
                evaluation. It returns True to stop, or raises Optuna's `TrialPruned`, as all ranks then do.
        """
        given = {
            "patience": patience,
            "monitor": monitor,
            "monitor_mode": monitor_mode,
            "min_delta": min_delta,
        }
        self._given = {name: value for name, value in check_options(given, for_track=True).items() if value}
        if should_stop is not None and not callable(should_stop):
            raise TypeError(
                f"should_stop must be a function of an iteration and a value, not {should_stop!r}."
            )
        self._should_stop = should_stop

    def before_train(self) -> None:
        if sum(isinstance(hook, EarlyStoppingHook) for hook in trainers.hooks(self.trainer)) > 1:
            raise ValueError("Register one EarlyStoppingHook. It takes both a patience and should_stop.")
        super().before_train()

    def _start(self, training: Training) -> None:
        options = replace(job.clients.options(None), **self._given)
        rule = StoppingRule(options, self._should_stop)
        if rule.has_effect:
            training.add(EarlyStopping, rule)
