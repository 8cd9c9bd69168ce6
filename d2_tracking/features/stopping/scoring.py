"""Collecting each step's evaluation results on the main process, and handing them to the judge as a score."""

from collections.abc import Callable
from functools import partial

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
from .judge import SCRIPT, Judge, MissingSeries, StoppingRule

_WRITERS_SERIES = ("eta_seconds",)  # Writers put these only now and then, but they are no results.

_NO_SCORES = "no scores"  # The `warn_once` key of several warnings, of which one is enough.


class StepResults:
    """Holds one step's evaluations until they are judged, with their weights if the best model is kept."""

    def __init__(self, copy_weights: Callable[[Model | None], WeightsCopy | None]) -> None:
        self._copy_weights = copy_weights
        self._recorded: Values = {}  # The results by their usual series. Empty if there is no run.
        self._series_in_run: dict[str, str] = {}  # For each of those series, the one that the run has.
        self._evaluations: dict[Evaluation, WeightsCopy | None] = {}

    def add(self, evaluation: Evaluation, with_weights: bool) -> None:
        """Add an evaluation that is just ending. Evaluations of the same weights share one copy of them.

        The weights cannot be copied later, since a script may swap an EMA model out right afterwards.
        """
        self._evaluations[evaluation] = None
        if not with_weights:
            return
        digest = Weights(evaluation.model).digest
        copies = [each for each in self._evaluations.values() if each and each.digest == digest]
        if digest and copies:
            self._evaluations[evaluation] = copies[0]
        else:
            self._evaluations[evaluation] = self._copy_weights(evaluation.model)

    def add_recorded(self, event: ResultsRecorded) -> None:
        """Add an evaluation's results. Each keeps its usual series, unless another result has that."""
        for series, value in event.values.items():
            usual = event.usual_series.get(series, series)
            if usual in self._recorded:
                usual = series
            self._recorded[usual] = value
            self._series_in_run[usual] = series

    def series_in_run(self, series: str) -> str:
        """Return what the run calls one of the `values`. After a change of its meaning, that has a number."""
        return self._series_in_run.get(series, series)

    def values(self, storage: EventStorage, follows_evaluation: bool) -> Values:
        """Return this step's results, with whatever else was put in the storage that may be one.

        A series that was also put in the previous step is taken for a training metric and left out, unless
        that step had an evaluation too, which `follows_evaluation` says.
        """
        stored = {
            name: value
            for name, value in trainers.put_now(storage).items()
            if name not in _WRITERS_SERIES and (follows_evaluation or is_occasional(storage, name))
        }
        return (self._recorded or self._unrecorded()) | stored

    def weights_for(self, series: str, value: float, trained: Model | None) -> WeightsCopy | None:
        """Return the weights that have earned a score.

        The script may have renamed the score, so its evaluation is sought by the value and by the end of the
        name. A score that the script has derived is credited to the step's first evaluation. If it is a
        loss, or nothing was evaluated, it is credited to the trained model.
        """
        metric = series.rpartition("/")[2]
        for evaluation, weights in self._evaluations.items():
            for name, result in (*evaluation.results.items(), *evaluation.losses.items()):
                if result == value and metric.endswith(name.rpartition("/")[2]):
                    return weights or self._copy_weights(trained)
        if is_loss(series):
            return self._copy_weights(trained)
        return next(iter(self._evaluations.values()), None) or self._copy_weights(trained)

    def _unrecorded(self) -> Values:
        """Name the results as `DefaultTrainer.test` would, when no run does. The first of each name wins."""
        has_several_datasets = len({evaluation.dataset for evaluation in self._evaluations}) > 1
        values: Values = {}
        for evaluation in self._evaluations:
            prefix = f"{evaluation.dataset}/" if has_several_datasets else ""
            for name, value in evaluation.result_series(Name(prefix)).items():
                values.setdefault(name, value)
        return values


def is_occasional(storage: EventStorage, series: str) -> bool:
    """Return whether a series was put at the storage's iteration, and not at the iteration before."""
    _, latest = storage.latest().get(series, (0, None))
    if latest != storage.iter:
        return False
    for _, iteration in reversed(storage.history(series).values()):
        if iteration != storage.iter:
            return bool(iteration != storage.iter - 1)
    return True


class Scoring(Feature):
    """Turns each step's evaluations into one score for the judge.

    `EarlyStopping` starts it on the main process only, once it knows at which iteration training starts.
    """

    order = Order.STOPPING
    purpose = "follow the scores"

    def __init__(self, training: Training, rule: StoppingRule, start: int) -> None:
        super().__init__(training)
        trainer = self.loop.trainer
        checkpointers = [checkpointer for checkpointer, _ in ending.final_checkpoints(training)]
        directories = [*(each.save_dir for each in checkpointers), training.output_dir]
        directory = next((str(each) for each in directories if each), "")
        checkpointed = checkpointers[0].model if checkpointers else None
        self.judge = Judge(rule, directory, start, checkpointed)
        self._start = start
        self._periods = trainers.evaluation_periods(trainer)
        self._pending: StepResults | None = None  # The evaluations that have not been judged yet.
        self._last_scored: int | None = None  # The iteration of the last call of `score`.
        self._has_results = False  # Whether any evaluation has given a result.
        self._has_seen_checkpoint = False
        if trainers.has_hook(trainer, BestCheckpointer):
            self.judge.leave_best_to("the trainer's BestCheckpointer")
        if not self._may_evaluate_periodically():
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
            self._pending = self._pending or StepResults(self.judge.copy_weights)
            self._pending.add(evaluation, self.judge.saves_best)

    @on(ResultsRecorded)
    def _recorded(self, event: ResultsRecorded) -> None:
        if self._pending and event.run.is_training:
            self._pending.add_recorded(event)

    @on(e.CheckpointSaving)
    def _saving(self, event: e.CheckpointSaving) -> None:
        if event.file.name == BEST_MODEL_FILE:
            self.judge.leave_best_to(SCRIPT)
        if not self._has_seen_checkpoint:
            self._has_seen_checkpoint = True
            self.judge.save()  # Or a resume from this checkpoint would find an earlier training's scores.

    def score(self, iteration: int, is_last: bool = False) -> str:
        """Judge the evaluations of this iteration's weights. Return the reason to stop, or "" to go on."""
        self.training.record_evaluations()  # This emits `ResultsRecorded`, with the results' names.
        results = self._pending or StepResults(self.judge.copy_weights)
        self._pending = None
        follows_evaluation = self._last_scored == iteration - 1
        self._last_scored = iteration
        if self.judge.has_judged(iteration):
            return ""

        may_wait = not is_last and self._is_first_evaluation_ahead(iteration)
        values = results.values(self.loop.storage, follows_evaluation)
        if not values:
            if not (self._has_results or may_wait or is_last):
                warn_once(
                    f"The evaluation of iteration {iteration} gave no result, so there is no score to go by "
                    "until one does. Check DATASETS.TEST and the evaluator.",
                    _NO_SCORES,
                )
            return ""
        self._has_results = True
        value = self.judge.monitored_value(values, may_wait)
        if value is not None:
            self.judge.note_series_in_run(results.series_in_run(str(self.judge.series)))
        self.judge.note_evaluated(iteration, value)
        if value is None:
            self.judge.save()
            return ""
        return self._judge_value(value, iteration, results, is_last)

    def _judge_value(self, value: float, iteration: int, results: StepResults, is_last: bool) -> str:
        """Keep the best model, and save the history. Return the reason to stop, or "" to go on."""
        judge = self.judge
        score = Score(int(self.loop.storage.iter), value)
        get_weights = partial(results.weights_for, str(judge.series), value, self.training.model)
        judge.keep_if_best(score, iteration, get_weights, self.training.runs)
        try:
            reason = judge.reason_to_stop(score)
            if reason and not is_last:
                judge.note_stop(iteration, reason)
        finally:
            judge.save()  # The score and its decision are saved together, so that a kill cannot part them.
        return reason

    def score_last(self, iteration: int) -> None:
        """Judge the last evaluation of a training that has run to its end.

        Nothing is left to stop, so pruning is ignored. An error would save no time either, so a missing
        series is only a warning.
        """
        try:
            self.score(iteration, is_last=True)
        except MissingSeries as error:
            logger.warning("%s", error)
        except Exception as error:
            outcome = Outcome.by_error(error)
            if not outcome or not outcome.pruned_by:
                raise

    def finish(self) -> None:
        """Judge what was evaluated at the planned end of training. Warn if no evaluation gave a result."""
        loop = self.loop
        last_iteration = self._start - 1 if loop.completed is None else loop.completed
        self.score_last(last_iteration)
        # A short resume need not have had an evaluation.
        is_whole_plain_loop = loop.periodic is not None and not self._start
        has_lasted_a_period = any(loop.steps >= period for period in self._periods)
        if not self._has_results and (is_whole_plain_loop or has_lasted_a_period):
            warn_once(
                "No evaluation in this training gave a result, so it had no score to go by.", _NO_SCORES
            )

    def _is_first_evaluation_ahead(self, iteration: int) -> bool:
        """Return whether some hook's first evaluation since the start comes after this iteration."""
        return any(iteration + 1 < (self._start // period + 1) * period for period in self._periods)

    def _may_evaluate_periodically(self) -> bool:
        """Return False if it is known that no evaluation is scheduled before the end of training."""
        config = self.training.config
        if self.loop.trainer:
            periods = self._periods
        elif config is None:
            return True  # A plain loop without a config may evaluate at any step.
        else:
            periods = [configs.evaluation_period(config)]
        end = self.loop.max_iteration or configs.max_iteration(config) or float("inf")
        return any(0 < period < end for period in periods)
