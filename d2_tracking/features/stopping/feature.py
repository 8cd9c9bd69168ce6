"""`EarlyStopping`, which ends a loop on every rank when the main process says so."""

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
from .judge import Judge, Rule
from .scoring import Scoring, is_occasional


class EarlyStopping(Feature):
    """Has each evaluation of a training judged, and ends the loop on every rank if the judge says so.

    In a step without an evaluation, it only looks for one.
    """

    order = Order.STOPPING
    purpose = "follow the scores"

    def __init__(self, training: Training, rule: Rule) -> None:
        super().__init__(training)
        self._rule = rule
        self._channel = DecisionChannel(training.ranks)
        self._scoring: Scoring | None = None  # On the main process, from the first step on.
        self._has_begun = False
        self._periods: list[int] = []
        self._is_decision_due = False  # Whether this rank has evaluated since the last one.
        self.undo.callback(training.remove, Scoring)

    @on(e.StepStarted, may_raise=True)
    def _step_started(self, event: e.StepStarted) -> None:
        if not self._has_begun:
            self._begin()
        elif self._is_decision_due and self.loop.completed is not None:
            self._conclude(self.loop.completed)  # A plain loop has evaluated after its checkpointer's step.

    @on(e.StepEnded, may_raise=True)
    def _step_ended(self, event: e.StepEnded) -> None:
        if not self._has_begun:
            self._begin()
        done = (self.loop.completed or 0) + 1
        if self.loop.ends_after is None and self._has_evaluated(done):
            self._conclude(done - 1)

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
            completed = [] if event.error else self.training.runs
            self.training.emit(TrainingJudged(self._scoring.judge, completed))
        if not event.error and self.loop.ends_after is None:
            self._scoring.finish()

    def _start_scoring(self, start: int) -> None:
        self._has_begun = True
        if self.training.ranks.is_main:
            self._scoring = self.training.add(Scoring, self._rule, start)

    def _begin(self) -> None:
        """Find out where training starts, and do not let it go on from an early stop."""
        loop, first = self.loop, self.loop.first_step or 0
        start = loop.start if first <= loop.start + 1 else first
        self._is_decision_due = False  # An evaluation so far was of the initial weights.
        self._periods = trainers.evaluation_periods(loop.trainer) if loop.trainer else []
        self._start_scoring(start)
        if not start:
            return
        decision = self._channel.share(f"start {start}", self._decision_on_resuming(start))
        if decision.action == "stay stopped":
            logger.warning("This run %s. It does not train on, unless you raise the patience.", decision.text)
            self.training.stop(decision.text, after=start - 1)
        elif decision.action == "stop":
            self._stop(start - 1, decision.text)
        elif decision.action == "evaluate" and loop.trainer:
            logger.info("The evaluation of iteration %d did not end, and is made up for.", start - 1)
            with trainers.set_back(loop.trainer, start - 1):
                trainers.evaluate_now(loop.trainer)
                self._conclude(start - 1)

    def _decision_on_resuming(self, start: int) -> Decision:
        judge = self._scoring.judge if self._scoring else None
        if judge and (stop := judge.earlier_stop()) and stop.iteration < start:
            return Decision("stay stopped" if judge.is_stop_saved else "stop", stop.reason)
        return (
            Decision("evaluate")
            if judge and self._is_due(start) and judge.has_missed(start - 1)
            else Decision()
        )

    def _conclude(self, iteration: int) -> None:
        """Judge the evaluations of this iteration's weights. Whatever happens, the other ranks are told."""
        # Ranks agree on the storage's iteration, also where only one of them steps a checkpointer.
        occasion, self._is_decision_due = f"after {self.loop.storage.iter}", False
        try:
            decision = self._decision_after(iteration)
        except BaseException as error:
            if (decision := self._channel.share(occasion, Decision.to_raise(error))).outcome:
                Outcome.decode(decision.outcome).attach(error)
            raise
        decision = self._channel.share(occasion, decision)
        if decision.outcome:
            raise decision.exception()
        if decision.action == "stop":
            self._stop(iteration, decision.text)

    def _stop(self, iteration: int, reason: str) -> None:
        logger.info("Training has %s.", reason)
        ending.save_and_write(self.training, iteration)
        if self._scoring:
            self._scoring.judge.note_stop_saved()
        self.training.stop(reason, after=iteration)

    def _decision_after(self, iteration: int) -> Decision:
        if self._scoring and iteration + 1 == self.loop.max_iteration:
            self._scoring.score_last(iteration)
        elif self._scoring and (reason := self._scoring.score(iteration)):
            return Decision("stop", reason)
        return Decision()

    def _is_due(self, done: int) -> bool:
        return any(done % period == 0 for period in self._periods)

    def _has_evaluated(self, done: int) -> bool:
        """Return whether the step had an evaluation. Where all ranks take part in one, all can tell."""
        if self._is_decision_due or (self._is_due(done) and done != self.loop.max_iteration):
            return True
        monitor = self._rule.options.monitor  # A hook of the user's may put it.
        return monitor is not None and self.loop.steps > 1 and is_occasional(self.loop.storage, monitor)


@dataclass(frozen=True)
class TrainingJudged(e.Event):
    """A recorded training has ended. `runs` is empty if it has failed."""

    judge: Judge
    runs: list[TrackedRun]


class LateScores(Subscriber):
    """Judges what is evaluated after the last training, as plain loops do with their final model."""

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
        model = event.evaluation.model
        if not judge or event.run.is_training or Weights(model).digest != event.weights:
            return
        value = judge.value_in(event.values, may_wait=True)
        if value is not None:
            score = Score(event.iteration, value)
            judge.keep_if_best(score, event.iteration, lambda: judge.copy_of(model), [event.run])
            judge.save()
