"""The validation loss of `track`, on test sets for which a trainer has no evaluator."""

from collections.abc import Mapping
from typing import Any

from detectron2.utils import comm

from ...core.dispatcher import Order, dispatcher, on
from ...core.feature import Feature, Training
from ...delivery.faults import log_errors
from ...upstream import configs, trainers
from ...upstream.events import EvaluationStarted, TrainingEnded, TrainingStarted
from ...util import warn_once
from . import ValidationLossHook, put_validation_losses
from .loading import loaders_for_test_sets


class LossWithoutEvaluator(Feature):
    """Computes the loss after each turn of a trainer's `EvalHook`, on the test sets that it has skipped.

    Without an evaluator, `DefaultTrainer.test` and `lazyconfig_train_net.py` run no inference, so there is no
    evaluation for `ValidationLoss` to follow.
    """

    order = Order.REPORTS
    purpose = "record the validation loss"

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._evaluated: set[str | None] = set()  # The data sets on which inference has run. None is unknown.
        self._loaders: dict[str, Any] | None = None
        self._has_schedule = False  # Whether a hook says when to validate.
        self._is_needed = True  # False once every test set is known to be evaluated.

    @on(TrainingStarted)
    def _started(self, event: TrainingStarted) -> None:
        trainer = self.loop.trainer
        self._has_schedule = trainers.has_hook(trainer, ValidationLossHook)
        hook = trainers.stock_eval_hook(trainer)
        if hook and not self._has_schedule:
            self._has_schedule = True
            self.undo.enter_context(trainers.after_each_evaluation(hook, self._validate))

    @on(EvaluationStarted)
    def _evaluation_started(self, event: EvaluationStarted) -> None:
        if event.evaluator is not None:
            self._evaluated.add(event.dataset)

    @on(TrainingEnded)
    def _ended(self, event: TrainingEnded) -> None:
        has_trained = self.loop.trainer and self.loop.steps and not event.error
        if has_trained and not (self._has_schedule or self._evaluated) and self.training.ranks.is_main:
            warn_once(
                "This training has no validation loss, since it has no EvalHook and never evaluated. "
                "Register a ValidationLossHook."
            )

    def _validate(self) -> None:
        trainer = self.loop.trainer
        # `EvalHook` evaluates even after an error in the last step, when other ranks might not answer.
        if trainer is None or not self._is_needed or dispatcher.loops.is_unwinding:
            return
        with log_errors(self.purpose):
            self._is_needed = self._has_skipped_a_test_set()
            if self._is_needed:
                put_validation_losses(trainer, getattr(trainer, "model", self.loop.model), self._get_loaders)

    def _has_skipped_a_test_set(self) -> bool:
        """Return the same answer on every rank, although a script may evaluate on one rank alone."""
        cfg = self.training.config
        own_test_sets = [] if cfg is None else configs.test_sets(cfg)
        shards = comm.all_gather((self._evaluated, own_test_sets))
        self._evaluated = set().union(*(names for names, _ in shards))
        _, test_sets = shards[0]
        # An evaluation under a name that the config lacks may be of any of its test sets.
        return not self._evaluated or self._evaluated < set(test_sets)

    def _get_loaders(self) -> Mapping[str, Any]:
        if self._loaders is None:
            self._loaders = loaders_for_test_sets(self.loop.trainer, self.training.config, self._evaluated)
        return {name: loader for name, loader in self._loaders.items() if name not in self._evaluated}
