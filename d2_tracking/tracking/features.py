"""Starting the features that a `track` block's options ask for, in each training and each evaluation."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ..capture.datasets import describe_test_set
from ..core.dispatcher import Order, Subscriber, dispatcher, on
from ..core.events import Evaluation
from ..core.feature import Training
from ..core.job import job
from ..core.monitoring import monitored
from ..core.options import Options
from ..delivery.faults import log_errors
from ..features.checks import Checks, check_evaluation
from ..features.failures.analysis import FailureAnalysis
from ..features.hangs.watchdog import watching
from ..features.preemption import LatestCheckpointer, Preemption
from ..features.reports import Reports
from ..features.slowness import Slowness
from ..features.stopping import EarlyStopping, LateScores
from ..features.stopping.judge import StoppingRule
from ..features.validation_loss import LossWithoutEvaluator, ValidationLoss
from ..ranks.signals import leave_requeue_to_the_rank
from ..upstream import evaluators, processes
from ..upstream import events as e
from ..upstream.frames import is_interactive
from ..upstream.loaders import workers_naming_samples
from .evaluator import TrackingEvaluator


@contextmanager
def guarded(options: Options) -> Iterator[None]:
    """Watch the block for hangs and signals, and start the features of each training in it.

    The monitor thread runs even with every option off, so that a rank's failure reaches the other ranks.
    """
    with ExitStack() as undo:
        monitor = undo.enter_context(monitored())
        checkpointers = LatestCheckpointer()
        if options.hang_seconds:
            undo.enter_context(watching(monitor, options, job))
        if options.grace_seconds:
            undo.enter_context(monitor.grace_period(options.grace_seconds))
            if not is_interactive():  # Between trainings, a kernel's signals are the kernel's.
                undo.enter_context(monitor.signals.installed(over_users=False))
            undo.enter_context(processes.on_loader_worker_start(leave_requeue_to_the_rank))
            undo.enter_context(dispatcher.including(checkpointers))
        if options.diagnosis and not options.disabled:
            undo.enter_context(workers_naming_samples())
        if StoppingRule(options).has_effect:
            undo.enter_context(dispatcher.including(LateScores()))
        every_training = undo.enter_context(dispatcher.including(EveryTraining(options, checkpointers)))
        undo.callback(every_training.close)
        yield


class EveryTraining(Subscriber):
    """Adds the features to the `Training` of each loop that may train."""

    order = Order.TRACKING
    purpose = "follow the training"

    def __init__(self, options: Options, checkpointers: LatestCheckpointer) -> None:
        self._options = options
        self._checkpointers = checkpointers
        self._training: Training | None = None

    def close(self) -> None:
        """End the features of a loop that outlasts the block."""
        if self._training:
            job.unfollow(self._training)

    @on(e.StorageEntered)
    def _entered(self, event: e.StorageEntered) -> None:
        """Start the features early, since a plain loop may fork loader workers before `TrainingStarted`.

        It may also take its first step before it sets the storage's iteration.
        """
        self._follow(event.loop)

    @on(e.TrainingStarted)
    def _started(self, event: e.TrainingStarted) -> None:
        self._follow(event.loop)

    def _follow(self, loop: e.Loop) -> None:
        if dispatcher.loops.training is not loop:
            return
        training = job.follow(loop)
        if training is not self._training:
            self._training = training
            self._add_features(training)

    def _add_features(self, training: Training) -> None:
        options = self._options
        if options.diagnosis and not options.disabled:
            training.add(Slowness)
            training.add(FailureAnalysis)
        if options.checks != "off" and not options.disabled:
            training.add(Checks)
        if options.validation_loss and not options.disabled:
            training.add(LossWithoutEvaluator)
        # These decide what is trained and saved, and so hold also if nothing is recorded.
        rule = StoppingRule(options)
        if rule.has_effect:
            training.add(EarlyStopping, rule)
        if options.grace_seconds:
            monitor = training.loop.during.enter_context(monitored())
            training.add(Preemption, monitor, options.grace_seconds, last_resort=self._checkpointers.get)


class EveryEvaluation(Subscriber):
    """Has each call of `inference_on_dataset` recorded, and runs the features that add to it."""

    order = Order.RECORDING
    purpose = "record an evaluation"

    def __init__(self, options: Options) -> None:
        self._options = options
        self._features: list[ExitStack] = []  # The subscriptions for each evaluation that is under way.

    @on(e.EvaluationStarted)
    def _started(self, event: e.EvaluationStarted) -> None:
        evaluation = Evaluation(event.model, event.dataset, event.cfg, call=event)
        features = ExitStack()
        self._features.append(features)
        if self._options.validation_loss:  # It comes first: every rank must join its collective.
            loops = dispatcher.loops
            loss = ValidationLoss(evaluation, loops.training, loops.last_trainer(), job.config)
            features.enter_context(dispatcher.including(loss))
        if job.records():
            with log_errors("describe the test set"):
                evaluation.test_set = describe_test_set(event.dataset, event.evaluator, event.loader)
        job.start_evaluation(evaluation)
        is_reported = any(isinstance(each, TrackingEvaluator) for each in evaluators.members(event.evaluator))
        if self._options.evaluation_report and job.evaluation is evaluation and not is_reported:
            with log_errors(Reports.purpose):
                features.enter_context(dispatcher.including(Reports(evaluation, event)))

    @on(e.EvaluationStarted, may_raise=True)
    def _check(self, event: e.EvaluationStarted) -> None:
        """Check an evaluation outside training. Inside one, that training's `Checks` do."""
        loop = dispatcher.loops.training
        if self._options.checks != "off" and not (loop and loop.has_started):
            check_evaluation(job.evaluation, event, job.ranks, self._options.checks)

    @on(e.EvaluationEnded)
    def _ended(self, event: e.EvaluationEnded) -> None:
        self._features.pop().close()
