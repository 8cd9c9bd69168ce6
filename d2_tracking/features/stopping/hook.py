"""`EarlyStoppingHook`, and the subscribers that end a loop on every rank when the main process says so."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from detectron2.engine import HookBase

from ...core.dispatcher import Order, Subscriber, on
from ...core.events import ResultsRecorded
from ...core.job import job
from ...core.options import check_options
from ...core.outcome import Outcome
from ...core.tracked_run import TrackedRun
from ...upstream import events as e
from ...upstream import trainers
from ...upstream.events import Loop, TrainingEnded, TrainingStarted
from ...upstream.models import Weights
from ...util import logger
from . import ending
from .best_model import Score
from .ending import Decision, DecisionChannel
from .judge import Judge, Rule
from .scoring import Scoring, is_occasional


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
        if sum(isinstance(hook, EarlyStoppingHook) for hook in trainers.hooks(self.trainer)) > 1:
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


@contextmanager
def stopping_early(rule: Rule) -> Iterator[None]:
    """Follow the rule in every training that starts inside the block."""
    if not rule.has_effect:
        yield
        return
    with job.subscribers.including(_FollowEveryLoop(rule)):
        try:
            yield
        finally:
            EarlyStopping.cancel()


class _FollowEveryLoop(Subscriber):
    """Also judges what is evaluated after a training, as plain loops do with their final model."""

    order, purpose = Order.STOPPING, "follow the scores"

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._judges: dict[TrackedRun, Judge] = {}  # Of the last training, if it has completed.

    @on(TrainingStarted)
    def _started(self, event: TrainingStarted) -> None:
        if job.observer.loops.training is event.loop:
            EarlyStopping(event.loop, self._rule)

    @on(TrainingEnded)
    def _ended(self, event: TrainingEnded) -> None:
        active, runs = job.subscribers.find(EarlyStopping), job.trainings.runs_of(event.loop)
        if runs and active and active.loop is event.loop and active.scoring:
            self._judges = {} if event.error else dict.fromkeys(runs, active.scoring.judge)

    @on(ResultsRecorded)
    def _recorded(self, event: ResultsRecorded) -> None:
        judge, model = self._judges.get(event.run), event.evaluation.model
        if not judge or event.run.is_training or Weights(model).digest != event.weights:
            return
        if (value := judge.value_in(event.values, may_wait=True)) is not None:
            score = Score(event.iteration, value)
            judge.keep_if_best(score, event.iteration, lambda: judge.copy_of(model), [event.run])
            judge.save()


class EarlyStopping(Subscriber):
    """Has each evaluation of one loop judged, and ends the loop on every rank if the judge says so.

    A new one takes the place of the last. In a step without an evaluation, it only looks for one.
    """

    order, purpose = Order.STOPPING, "follow the scores"

    def __init__(self, loop: Loop, rule: Rule) -> None:
        self.cancel()
        self.loop, self._rule, self._channel = loop, rule, DecisionChannel()
        self.scoring: Scoring | None = None  # On the main process, from the first step on.
        self._has_begun = False
        self._periods: list[int] = []
        self._is_decision_due = False  # Whether this rank has evaluated since the last one.
        self._undo = loop.during.enter_context(ExitStack())
        self._undo.enter_context(job.subscribers.including(self))

    @classmethod
    def cancel(cls) -> None:
        if active := job.subscribers.find(cls):
            active._undo.close()

    @on(e.StepStarted, may_raise=True)
    def _step_started(self, event: e.StepStarted) -> None:
        if event.loop is self.loop and not self._has_begun:
            self._begin()
        elif event.loop is self.loop and self._is_decision_due and self.loop.completed is not None:
            self._conclude(self.loop.completed)  # A plain loop has evaluated after its checkpointer's step.

    @on(e.StepEnded, may_raise=True)
    def _step_ended(self, event: e.StepEnded) -> None:
        loop, done = self.loop, (event.loop.completed or 0) + 1
        if event.loop is loop and not self._has_begun:
            self._begin()
        if event.loop is loop and loop.ends_after is None and self._has_evaluated(done):
            self._conclude(done - 1)

    @on(e.EvaluationEnded)
    def _evaluation_ended(self, event: e.EvaluationEnded) -> None:
        self._is_decision_due |= event.error is None and not job.is_unwinding

    @on(e.HooksStarted)
    def _hooks_started(self, event: e.HooksStarted) -> None:
        if event.final and event.loop is self.loop and self.loop.start and not self._has_begun:
            self._start_scoring(self.loop.start)  # The trainer has resumed only to evaluate.

    @on(e.TrainingEnded, may_raise=True)
    def _ended(self, event: e.TrainingEnded) -> None:
        if self.scoring and event.loop is self.loop and not event.error and self.loop.ends_after is None:
            self.scoring.finish()

    def _start_scoring(self, start: int) -> None:
        self._has_begun = True
        if job.is_main:
            scoring = Scoring(self.loop, self._rule, start)
            self.scoring = self._undo.enter_context(job.subscribers.including(scoring))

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
            ending.leave(loop, start - 1, decision.text)
        elif decision.action == "stop":
            self._stop(start - 1, decision.text)
        elif decision.action == "evaluate" and loop.trainer:
            logger.info("The evaluation of iteration %d did not end, and is made up for.", start - 1)
            with trainers.set_back(loop.trainer, start - 1):
                trainers.evaluate_now(loop.trainer)
                self._conclude(start - 1)

    def _decision_on_resuming(self, start: int) -> Decision:
        judge = self.scoring.judge if self.scoring else None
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
        ending.save_and_write(self.loop, iteration)
        if self.scoring:
            self.scoring.judge.note_stop_saved()
        ending.leave(self.loop, iteration, reason)

    def _decision_after(self, iteration: int) -> Decision:
        if self.scoring and iteration + 1 == self.loop.max_iteration:
            self.scoring.score_last(iteration)
        elif self.scoring and (reason := self.scoring.score(iteration)):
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
