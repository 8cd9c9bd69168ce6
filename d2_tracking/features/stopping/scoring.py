"""Gathering the results of a loop's evaluations, step by step, and putting them before the judge."""

from collections.abc import Callable

from detectron2.engine import BestCheckpointer
from detectron2.utils.events import EventStorage

from ...core.dispatcher import Order, on
from ...core.events import Evaluation, ResultsRecorded
from ...core.feature import Feature, Training
from ...core.naming import Name
from ...journal.rules import Values, is_loss
from ...ranks.outcome import Outcome
from ...upstream import configs, trainers
from ...upstream import events as e
from ...upstream.models import Model, Weights
from ...util import logger, warn_once
from . import ending
from .best_model import BEST_MODEL_FILE, Score, WeightsCopy
from .judge import SCRIPT, Judge, MissingSeries, Rule

_OF_WRITERS = ("eta_seconds",)

_NO_SCORES = "no scores"  # The key of several warnings, of which one is enough.


class StepResults:
    """Holds one step's evaluations until they are judged, with their weights if the best model is kept."""

    def __init__(self, copy_of: Callable[[Model | None], WeightsCopy | None]) -> None:
        self._copy_of = copy_of
        self.recorded: Values = {}  # By the names that they have in the run, if there is one.
        self._evaluations: dict[Evaluation, WeightsCopy | None] = {}

    def add(self, evaluation: Evaluation, with_weights: bool) -> None:
        """Take an evaluation that is just ending. A moving average is swapped out again right after it."""
        self._evaluations[evaluation] = None
        if with_weights:
            digest = Weights(evaluation.model).digest
            known = (each for each in self._evaluations.values() if each and digest and each.digest == digest)
            self._evaluations[evaluation] = next(known, None) or self._copy_of(evaluation.model)

    def values(self, storage: EventStorage, follows_evaluation: bool) -> Values:
        """Return the series of this step's evaluations, without those that every step puts."""
        stored = {
            name: value
            for name, value in trainers.put_now(storage).items()
            if name not in _OF_WRITERS and (follows_evaluation or is_occasional(storage, name))
        }
        return (self.recorded or self._unrecorded()) | stored

    def weights_for(self, series: str, value: float, trained: Model | None) -> WeightsCopy | None:
        """Return the weights that have earned a score, which the script may have renamed or derived."""
        last_part = series.rpartition("/")[2]
        for evaluation, copy in self._evaluations.items():
            given = (*evaluation.results.items(), *evaluation.losses.items())
            if any(each == value and last_part.endswith(name.rpartition("/")[2]) for name, each in given):
                return copy or self._copy_of(trained)
        first = None if is_loss(series) else next(iter(self._evaluations.values()), None)
        return first or self._copy_of(trained)

    def _unrecorded(self) -> Values:
        """Name results as `DefaultTrainer.test` would, for want of a run. The first of each name stands."""
        has_several = len({evaluation.dataset for evaluation in self._evaluations}) > 1
        values: Values = {}
        for evaluation in self._evaluations:
            name = Name(f"{evaluation.dataset}/" if has_several else "")
            values |= {key: v for key, v in evaluation.result_series(name).items() if key not in values}
        return values


def is_occasional(storage: EventStorage, series: str) -> bool:
    """Return whether a series has been put at the storage's iteration, and not at the one before."""
    if storage.latest().get(series, (0, None))[1] != storage.iter:
        return False
    earlier = (at for _, at in reversed(storage.history(series).values()) if at != storage.iter)
    return bool(next(earlier, None) != storage.iter - 1)


class Scoring(Feature):
    """Turns each step's evaluations into one score for the judge.

    It exists on the main process only, from the moment when it is known where training starts.
    """

    order, purpose = Order.STOPPING, "follow the scores"

    def __init__(self, training: Training, rule: Rule, start: int) -> None:
        super().__init__(training)
        loop = self.loop
        checkpointers = [checkpointer for checkpointer, _ in ending.final_checkpoints(training)]
        directories = [*(each.save_dir for each in checkpointers), training.output_dir]
        directory = next((str(each) for each in directories if each), "")
        checkpointed = next((each.model for each in checkpointers), None)
        self.judge = Judge(rule, directory, start, checkpointed)
        self._start = start
        self._periods = trainers.evaluation_periods(loop.trainer) if loop.trainer else []
        self._results: StepResults | None = None  # Of the evaluations that have not been judged yet.
        self._evaluated: int | None = None  # The iteration of the last that have.
        self._has_results = self._has_saved = False
        if trainers.has_hook(loop.trainer, BestCheckpointer):
            self.judge.leave_best_to("the trainer's BestCheckpointer")
        if not self._is_evaluation_planned():
            warn_once(
                "No periodic evaluation is set up, so training cannot stop early or keep an earlier model, "
                "unless the script evaluates by itself. Set TEST.EVAL_PERIOD, or train.eval_period.",
                _NO_SCORES,
            )

    @on(e.EvaluationEnded)
    def _evaluation_ended(self, event: e.EvaluationEnded) -> None:
        if event.error is None and not event.follows_error:
            evaluation = self.training.evaluation or Evaluation(event.start.model, event.start.dataset)
            evaluation.take_results(event.results)
            self._results = self._results or StepResults(self.judge.copy_of)
            self._results.add(evaluation, self.judge.saves_best)

    @on(ResultsRecorded)
    def _recorded(self, event: ResultsRecorded) -> None:
        if self._results and event.run.is_training:
            self._results.recorded |= event.values

    @on(e.CheckpointSaving)
    def _saving(self, event: e.CheckpointSaving) -> None:
        if event.file.name == BEST_MODEL_FILE:
            self.judge.leave_best_to(SCRIPT)
        if not self._has_saved:  # Or a resume from here would find an earlier training's scores.
            self._has_saved = True
            self.judge.save()

    def score(self, iteration: int, is_last: bool = False) -> str:
        """Count the evaluations of this iteration's weights. Returns the reason to stop if there is one."""
        judge, loop, follows_evaluation = self.judge, self.loop, self._evaluated == iteration - 1
        self.training.record_evaluations()
        results, self._results, self._evaluated = self._results or StepResults(judge.copy_of), None, iteration
        if judge.has_judged(iteration):
            return ""
        may_wait = not is_last and any(iteration + 1 < (self._start // p + 1) * p for p in self._periods)
        if not (values := results.values(loop.storage, follows_evaluation)):
            if not (self._has_results or may_wait or is_last):
                warn_once(
                    f"The evaluation of iteration {iteration} gave no result, so there is no score to go by "
                    "until one does. Check DATASETS.TEST and the evaluator.",
                    _NO_SCORES,
                )
            return ""
        self._has_results = True
        judge.count(iteration, value := judge.value_in(values, may_wait))
        if value is None:
            judge.save()
            return ""
        score = Score(int(loop.storage.iter), value)
        model = self.training.model
        judge.keep_if_best(
            score, iteration, lambda: results.weights_for(str(judge.series), value, model), self.training.runs
        )
        try:
            if (reason := judge.reason_to_stop(score)) and not is_last:
                judge.note_stop(iteration, reason)
        finally:
            judge.save()  # The score and its decision together, so that no kill can part them.
        return reason

    def score_last(self, iteration: int) -> None:
        """Count the last evaluation. Nothing is left to stop or prune, or to save by an early error."""
        try:
            self.score(iteration, is_last=True)
        except MissingSeries as error:
            logger.warning("%s", error)
        except Exception as error:
            if not ((outcome := Outcome.by_error(error)) and outcome.pruned_by):
                raise

    def finish(self) -> None:
        """Count what was evaluated at the planned end of training, and say so if nothing ever was."""
        loop = self.loop
        self.score_last(self._start - 1 if loop.completed is None else loop.completed)
        is_whole = loop.periodic is not None and not self._start  # A plain loop, from its first step on.
        if not self._has_results and (is_whole or any(loop.steps >= p for p in self._periods)):
            warn_once(
                "No evaluation in this training gave a result, so it had no score to go by.", _NO_SCORES
            )

    def _is_evaluation_planned(self) -> bool:
        """Return False only if that is known. A plain loop without a config may evaluate at any step."""
        loop, cfg = self.loop, self.training.config
        if not loop.trainer and cfg is None:
            return True
        periods = self._periods if loop.trainer else [configs.evaluation_period(cfg)]
        limit = loop.max_iteration or configs.max_iteration(cfg) or float("inf")
        return any(0 < period < limit for period in periods)
