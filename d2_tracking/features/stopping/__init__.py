"""Stopping a training early, and keeping its best model.

`EarlyStopping` runs on every rank. On the main process it starts `Scoring`, which turns each step's
evaluations into one score for the `Judge`. The judge keeps the `ScoreHistory` and the best model, and says
when to stop. A `DecisionChannel` takes that decision to the other ranks.
"""

from dataclasses import dataclass

from ...core.dispatcher import Order, Subscriber, on
from ...core.events import ResultsRecorded
from ...core.feature import Feature, Training
from ...core.tracked_run import TrackedRun
from ...ranks.outcome import Outcome
from ...upstream import events as e
from ...upstream import trainers
from ...upstream.models import Weights
from ...util import logger
from . import ending
from .best_model import Score
from .ending import Decision, DecisionChannel
from .judge import Judge, StoppingRule
from .scoring import Scoring, is_occasional


class EarlyStopping(Feature):
    """Ends the training loop on every rank when the main process decides so.

    After each step with an evaluation, the main process judges the results, and the other ranks wait for its
    decision. In any other step, this feature only checks whether there was an evaluation.
    """

    order = Order.STOPPING
    purpose = "follow the scores"

    def __init__(self, training: Training, rule: StoppingRule) -> None:
        super().__init__(training)
        self._rule = rule
        self._channel = DecisionChannel(training.ranks)
        self._scoring: Scoring | None = None  # Only on the main process, from the first step on.
        self._has_begun = False
        self._periods: list[int] = []  # Those of the trainer's evaluation hooks.
        self._is_decision_due = False  # Whether this rank has evaluated since the last decision.
        self.undo.callback(training.remove, Scoring)

    @on(e.StepStarted, may_raise=True)
    def _step_started(self, event: e.StepStarted) -> None:
        if not self._has_begun:
            self._begin()
        elif self._is_decision_due and self.loop.completed is not None:
            self._decide(self.loop.completed)  # A plain loop has evaluated after its checkpointer's step.

    @on(e.StepEnded, may_raise=True)
    def _step_ended(self, event: e.StepEnded) -> None:
        if not self._has_begun:
            self._begin()
        iteration = self.loop.completed or 0
        if self.loop.ends_after is None and self._has_evaluated(iteration):
            self._decide(iteration)

    @on(e.EvaluationEnded)
    def _evaluation_ended(self, event: e.EvaluationEnded) -> None:
        if event.error is None and not event.follows_error:
            self._is_decision_due = True

    @on(e.HooksStarted)
    def _hooks_started(self, event: e.HooksStarted) -> None:
        if event.final and self.loop.start and not self._has_begun:
            self._start_scoring(self.loop.start)  # The trainer has resumed only to evaluate.

    @on(e.TrainingEnded, may_raise=True)
    def _ended(self, event: e.TrainingEnded) -> None:
        if not self._scoring:
            return
        if self.training.runs:
            completed_runs = [] if event.error else self.training.runs
            self.training.emit(TrainingJudged(self._scoring.judge, completed_runs))
        if not event.error and self.loop.ends_after is None:
            self._scoring.finish()

    def _start_scoring(self, start: int) -> None:
        self._has_begun = True
        if self.training.ranks.is_main:
            self._scoring = self.training.add(Scoring, self._rule, start)

    def _begin(self) -> None:
        """Set up at the first step, when it is known at which iteration training starts."""
        start = self.loop.true_start
        self._is_decision_due = False  # Any evaluation so far was of the initial weights.
        self._periods = trainers.evaluation_periods(self.loop.trainer)
        self._start_scoring(start)
        if start:
            self._resume(start)

    def _resume(self, start: int) -> None:
        """Honour the previous attempt's early stop, or make up for an evaluation that it did not finish."""
        last_trained = start - 1
        trainer = self.loop.trainer
        decision = self._channel.share(f"start {start}", self._decision_on_resuming(last_trained))
        if decision.action == "stay stopped":
            logger.warning("This run %s. It does not train on, unless you raise the patience.", decision.text)
            self.training.stop(decision.text, after=last_trained)
        elif decision.action == "stop":
            self._stop(last_trained, decision.text)
        elif decision.action == "evaluate" and trainer:
            logger.info("The evaluation of iteration %d did not end, and is made up for.", last_trained)
            with trainers.set_back(trainer, last_trained):
                trainers.evaluate_now(trainer)
                self._decide(last_trained)

    def _decision_on_resuming(self, last_trained: int) -> Decision:
        if not self._scoring:
            return Decision()
        judge = self._scoring.judge
        stop = judge.earlier_stop()
        if stop and stop.iteration <= last_trained:
            if judge.history.is_stop_saved:
                return Decision("stay stopped", stop.reason)
            return Decision("stop", stop.reason)
        if self._is_evaluation_due(last_trained) and judge.history.evaluated < last_trained:
            return Decision("evaluate")
        return Decision()

    def _decide(self, iteration: int) -> None:
        """Judge the evaluations of this iteration's weights, and act on the decision on every rank.

        The other ranks are also told if judging raises an error, since they are waiting.
        """
        # Ranks agree on the storage's iteration, also where only one of them steps a checkpointer.
        occasion = f"after {self.loop.storage.iter}"
        self._is_decision_due = False
        try:
            decision = self._decision_after(iteration)
        except BaseException as error:
            decision = self._channel.share(occasion, Decision.to_raise(error))
            if decision.outcome:
                Outcome.decode(decision.outcome).attach(error)
            raise
        decision = self._channel.share(occasion, decision)
        if decision.outcome:
            raise decision.exception()
        if decision.action == "stop":
            self._stop(iteration, decision.text)

    def _decision_after(self, iteration: int) -> Decision:
        if not self._scoring:
            return Decision()
        if iteration + 1 == self.loop.max_iteration:
            self._scoring.score_last(iteration)
            return Decision()
        reason = self._scoring.score(iteration)
        return Decision("stop", reason) if reason else Decision()

    def _stop(self, iteration: int, reason: str) -> None:
        logger.info("Training has %s.", reason)
        ending.save_and_write(self.training, iteration)
        if self._scoring:
            self._scoring.judge.note_stop_saved()
        self.training.stop(reason, after=iteration)

    def _is_evaluation_due(self, iteration: int) -> bool:
        """Return whether one of the trainer's evaluation periods ends with this iteration."""
        return any((iteration + 1) % period == 0 for period in self._periods)

    def _has_evaluated(self, iteration: int) -> bool:
        """Return whether this step had an evaluation. If all ranks took part in it, all give that answer."""
        if self._is_decision_due:
            return True
        # `EvalHook` leaves the last step's evaluation to `after_train`.
        if self._is_evaluation_due(iteration) and iteration + 1 != self.loop.max_iteration:
            return True
        monitor = self._rule.options.monitor  # A user's hook may put this series without any evaluator.
        return monitor is not None and self.loop.steps > 1 and is_occasional(self.loop.storage, monitor)


@dataclass(frozen=True)
class TrainingJudged(e.Event):
    """A training with a judge and at least one run has ended. `runs` is empty if the training failed."""

    judge: Judge
    runs: list[TrackedRun]


class LateScores(Subscriber):
    """Lets a model that is evaluated after the latest training become that training's best model.

    Plain loops evaluate their final model only after the loop has ended, and `EarlyStopping` with it.
    """

    order = Order.STOPPING
    purpose = "follow the scores"

    def __init__(self) -> None:
        self._judges: dict[TrackedRun, Judge] = {}

    @on(TrainingJudged)
    def _judged(self, event: TrainingJudged) -> None:
        self._judges = dict.fromkeys(event.runs, event.judge)

    @on(ResultsRecorded)
    def _recorded(self, event: ResultsRecorded) -> None:
        judge = self._judges.get(event.run)
        if not judge or event.run.is_training:
            return
        model = event.evaluation.model
        if Weights(model).digest != event.weights:  # The model no longer has the weights that were evaluated.
            return
        if judge.series == judge.series_in_run:
            value = judge.monitored_value(event.values, may_wait=True)
        else:  # The usual series has an earlier meaning.
            value = event.values.get(str(judge.series_in_run))
        if value is not None:
            score = Score(event.iteration, value)
            judge.keep_if_best(score, event.iteration, lambda: judge.copy_weights(model), [event.run])
            judge.save()
