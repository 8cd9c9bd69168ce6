"""`EarlyStoppingHook`."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from detectron2.engine import HookBase

from ..compat import storages
from ..recording.job import job
from ..recording.options import check_options
from .automatic import stopping_early
from .rule import Rule
from .subscriber import EarlyStopping


class EarlyStoppingHook(HookBase):
    """Ends training on every rank once scores stop improving. With a patience, it keeps `model_best.pth`.

    Register it on every rank, anywhere in the list. `train()` then returns as it does after the last step.
    Inside `track`, the block's options hold for the arguments that are not given.
    """

    _is_due = False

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
        if sum(isinstance(hook, EarlyStoppingHook) for hook in storages.hooks(self.trainer)) > 1:
            raise ValueError("Register one EarlyStoppingHook. It takes both a patience and should_stop.")
        rule = Rule(replace(job.clients.options(None), **self._given), self._should_stop)
        if not rule.has_effect:
            return
        with ExitStack() as undo:
            undo.enter_context(stopping_early(rule))
            loop = job.observer.loops.follow(self.trainer)
            self._is_due = loop is None
            if loop:
                loop.during.enter_context(undo.pop_all())
                EarlyStopping(loop, rule)

    def before_step(self) -> None:
        if self._is_due:  # The trainer's own `train()` has entered its storage after calling the hooks.
            self.before_train()
