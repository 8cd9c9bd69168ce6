"""Following one loop on every rank, and ending it when the main process says so."""

from contextlib import ExitStack

from ..compat import evaluation_hooks
from ..observe import events as e
from ..observe.loop import Loop
from ..plumbing.messages import logger
from ..recording.job import job
from ..recording.outcome import Outcome
from ..recording.subscribers import Order, Subscriber, on
from . import ending
from .decisions import Decision, DecisionChannel
from .rule import Rule
from .scoring import Scoring
from .step_results import is_occasional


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
        self._periods = evaluation_hooks.periods(loop.trainer) if loop.trainer else []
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
            with evaluation_hooks.set_back(loop.trainer, start - 1):
                evaluation_hooks.evaluate(loop.trainer)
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
