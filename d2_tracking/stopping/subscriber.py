"""Following one loop on every rank, and ending it when the main process says so."""

from contextlib import ExitStack
from dataclasses import replace

from detectron2.engine import BestCheckpointer

from ..compat import configs, evaluation_hooks, storages
from ..observe import events as e
from ..observe.loop import Loop
from ..plumbing.messages import logger, warn_once
from ..recording.evaluation import Evaluation
from ..recording.job import job
from ..recording.notices import ResultsRecorded
from ..recording.outcome import Outcome
from ..recording.subscribers import Order, Subscriber, on
from . import best_model, ending
from .history import Score
from .judge import Judge
from .rule import MissingSeries, Rule
from .step_results import StepResults, is_occasional
from .verdicts import Verdict, Verdicts


class EarlyStopping(Subscriber):
    """A new one takes the place of the last. In a step without an evaluation, it only looks for one."""

    order, purpose = Order.STOPPING, "follow the scores"

    def __init__(self, loop: Loop, rule: Rule) -> None:
        self.cancel()
        self.loop, self._rule, self._verdicts = loop, rule, Verdicts()
        self.judge: Judge | None = None  # On the main process, from the first step on.
        self._start: int | None = None
        self._periods: list[int] = []
        self._results: StepResults | None = None  # Of the evaluations that have not been judged yet.
        self._evaluated: int | None = None  # The iteration of the last that have.
        self._has_results = self._has_saved = False
        self._undo = loop.during.enter_context(ExitStack())
        self._undo.enter_context(job.subscribers.including(self))

    @classmethod
    def cancel(cls) -> None:
        if active := job.subscribers.find(cls):
            active._undo.close()

    @on(e.StepStarted, may_raise=True)
    def _step_started(self, event: e.StepStarted) -> None:
        if event.loop is self.loop and self._start is None:
            self._begin()
        elif event.loop is self.loop and self._results and self.loop.completed is not None:
            self._conclude(self.loop.completed)  # A plain loop has evaluated after its checkpointer's step.

    @on(e.StepEnded, may_raise=True)
    def _step_ended(self, event: e.StepEnded) -> None:
        loop, done = self.loop, (event.loop.completed or 0) + 1
        if event.loop is loop and self._start is None:
            self._begin()
        if event.loop is loop and loop.ends_after is None and self._has_evaluated(done):
            self._conclude(done - 1)

    @on(e.EvaluationEnded)
    def _evaluation_ended(self, event: e.EvaluationEnded) -> None:
        if event.error is None and not job.is_unwinding:
            self._results = self._results or StepResults()
            if job.is_main:
                evaluation = job.evaluations.current or Evaluation(event.start.model, event.start.dataset)
                evaluation.take_results(event.results)
                self._results.add(evaluation, self.judge.saves_best if self.judge else self._rule.saves_best)

    @on(ResultsRecorded)
    def _recorded(self, event: ResultsRecorded) -> None:
        if self._results and event.run.is_training:
            self._results.recorded |= event.values

    @on(e.CheckpointSaving)
    def _saving(self, event: e.CheckpointSaving) -> None:
        if self.judge and event.file.name == best_model.FILE:
            self.judge.leave_best_to("the script, which saves a file of that name")
        if self.judge and not self._has_saved:  # Or a resume from here would find an earlier training's.
            self._has_saved = True
            self.judge.save()

    @on(e.TrainingEnded, may_raise=True)
    def _ended(self, event: e.TrainingEnded) -> None:
        loop = self.loop
        if event.loop is not loop or event.error or loop.ends_after is not None or not job.is_main:
            return
        if self._start is None and loop.trainer and loop.start:  # It has resumed only to evaluate.
            self.judge, self._start = Judge(self._rule, self._directory(), loop.start), loop.start
        if self._start is not None:
            self._judge_last((self._start - 1) if loop.completed is None else loop.completed)
        if self._periods and not self._has_results and loop.steps >= min(self._periods):
            warn_once("No evaluation in this training gave a result, so there was no score to go by.")

    def _begin(self) -> None:
        """Find out where training starts, and do not let it go on from an early stop."""
        loop, first = self.loop, self.loop.first_step or 0
        start = self._start = loop.start if first <= loop.start + 1 else first
        self._results = None  # Those of the initial weights.
        if loop.trainer:
            self._periods = evaluation_hooks.periods(loop.trainer)
        verdict = Verdict()
        if job.is_main:
            self.judge = Judge(self._rule, self._directory(), start)
            if storages.has_hook(loop.trainer, BestCheckpointer):
                self.judge.leave_best_to("the trainer's BestCheckpointer")
            self._warn_if_never_evaluated()
            if stop := self.judge.earlier_stop():
                verdict = Verdict("stop", stop.reason)
            elif self._is_due(start) and self.judge.has_missed(start - 1):
                verdict = Verdict("evaluate")
        verdict = self._share(f"start {start}", verdict) if start else verdict
        if verdict.action == "stop":
            logger.warning("This run %s. It does not train on, unless you raise the patience.", verdict.text)
            ending.leave(loop, start - 1, verdict.text)
        elif verdict.action == "evaluate" and loop.trainer:
            logger.info("The evaluation of iteration %d did not end, and is made up for.", start - 1)
            with evaluation_hooks.set_back(loop.trainer, start - 1):
                evaluation_hooks.evaluate(loop.trainer)
                self._conclude(start - 1)

    def _conclude(self, iteration: int) -> None:
        """Judge the evaluations of the weights of this iteration."""
        if iteration + 1 == self.loop.max_iteration:
            return self._judge_last(iteration)
        verdict, occasion = Verdict(), f"after {iteration}"
        try:
            verdict = Verdict("stop", reason) if (reason := self._judge(iteration)) else verdict
        except Exception as error:
            if (outcome := Outcome.by_error(error)) and outcome.pruned_by:
                outcome = replace(outcome, is_agreed=True)
                verdict = Verdict("raise", outcome.encode())
            if self._share(occasion, verdict).action == "raise" and outcome:
                outcome.attach(error)
            raise
        verdict = self._share(occasion, verdict)
        if verdict.action == "raise":
            raise Outcome.decode(verdict.text).exception()
        if verdict.action == "stop":
            logger.info("Training has %s.", verdict.text)
            ending.save_and_write(self.loop, iteration)
            if self.judge:
                self.judge.note_stop(iteration, verdict.text)
            ending.leave(self.loop, iteration, verdict.text)
        return None

    def _judge_last(self, iteration: int) -> None:
        """Judge the last evaluation. Nothing is left to stop or prune, or to save by an early error."""
        try:
            self._judge(iteration, is_last=True)
        except MissingSeries as error:
            logger.warning("%s", error)
        except Exception as error:
            if not ((outcome := Outcome.by_error(error)) and outcome.pruned_by):
                raise

    def _judge(self, iteration: int, is_last: bool = False) -> str:
        """On the main process, count the step's score, and return the reason to stop if there is one."""
        judge, storage, follows_evaluation = self.judge, self.loop.storage, self._evaluated == iteration - 1
        job.evaluations.settle(storage)
        results, self._results, self._evaluated = self._results or StepResults(), None, iteration
        if judge is None or judge.has_judged(iteration):
            return ""
        if not (values := results.values(storage, follows_evaluation)):
            return ""
        self._has_results, start = True, self._start or 0
        may_wait = not is_last and any(iteration + 1 < (start // p + 1) * p for p in self._periods)
        judge.count(iteration, value := judge.value_in(values, may_wait))
        if value is None:
            judge.save()
            return ""
        score = Score(int(storage.iter), value)
        model, runs = job.trainings.model_and_loader(self.loop)[0], job.trainings.runs_of(self.loop)
        judge.keep_if_best(score, lambda: results.weights_for(str(judge.series), value, model), runs)
        judge.save()
        return judge.reason_to_stop(score)

    def _share(self, occasion: str, verdict: Verdict) -> Verdict:
        if job.is_main:
            return self._verdicts.tell(occasion, verdict)
        return self._verdicts.ask(occasion)

    def _is_due(self, done: int) -> bool:
        return any(done % period == 0 for period in self._periods)

    def _has_evaluated(self, done: int) -> bool:
        """Return whether the step had an evaluation. Where all ranks take part in one, all can tell."""
        if self._results or (self._is_due(done) and done != self.loop.max_iteration):
            return True
        monitor = self._rule.options.monitor  # A hook of the user's may put it.
        return monitor is not None and self.loop.steps > 1 and is_occasional(self.loop.storage, monitor)

    def _directory(self) -> str | None:
        saved_in = [checkpointer.save_dir for checkpointer, _ in ending.final_checkpoints(self.loop)]
        tracked_in = [run.directory for run in job.trainings.runs_of(self.loop)]
        named = [configs.output_dir(configs.of(self.loop.trainer)), job.clients.block and job.directory]
        return next((str(each) for each in (*saved_in, *tracked_in, *named) if each), None)

    def _warn_if_never_evaluated(self) -> None:
        loop, cfg = self.loop, job.cfg
        if not loop.trainer and cfg is None:
            return
        periods = self._periods if loop.trainer else [configs.evaluation_period(cfg)]
        limit = loop.max_iteration or configs.max_iteration(cfg) or float("inf")
        if not any(0 < period < limit for period in periods):
            warn_once(
                "No periodic evaluation is set up, so training cannot stop early or keep an earlier model, "
                "unless the script evaluates by itself. Set TEST.EVAL_PERIOD, or train.eval_period."
            )
