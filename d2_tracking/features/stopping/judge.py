"""Judging scores on the main process: choosing the series, keeping the best model, and deciding to stop."""

import math
import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass

from torch.nn import Module

from ...core.options import Options
from ...core.tracked_run import TrackedRun
from ...delivery.faults import log_errors
from ...journal.rules import (
    VALIDATION,
    Values,
    headline_in,
    is_headline,
    is_loss,
    is_per_class,
    is_stuck,
    is_validation_total,
)
from ...upstream.models import Model
from ...util import counted, logger, warn_once
from .best_model import (
    BEST_MODEL_FILE,
    Score,
    ScoreHistory,
    Stop,
    WeightsCopy,
    best_model_exists,
    best_model_size,
    set_best_model_aside,
)

_MOST_LISTED = 40  # The most series that a message lists.

SCRIPT = "the script, which saves a file of that name"  # An `owner` for `Judge.leave_best_to`.


class MissingSeries(ValueError):
    """The evaluations do not give the series that is to be monitored."""


@dataclass(frozen=True)
class StoppingRule:
    """The user's settings for stopping early and for keeping the best model."""

    options: Options
    should_stop: Callable[[int, float], object] | None = None  # Called with each score's iteration and value.

    @property
    def can_stop(self) -> bool:
        return bool(self.options.patience or self.should_stop)

    @property
    def saves_best(self) -> bool:
        if self.options.save_best is None:
            return bool(self.options.patience)
        return bool(self.options.save_best)

    @property
    def has_effect(self) -> bool:
        return self.can_stop or self.saves_best

    def mode_of(self, series: str) -> str:
        """Return "min" if lower values of the series are better, and "max" if higher ones are."""
        if self.options.monitor_mode:
            return self.options.monitor_mode
        return "min" if is_loss(series) else "max"


class Judge:
    """Keeps one training's scores and its best model, and says when the training should stop.

    For each step with an evaluation, `Scoring` calls:

        value = judge.monitored_value(values, may_wait)
        judge.note_evaluated(iteration, value)
        judge.keep_if_best(score, ...)
        if judge.reason_to_stop(score):
            judge.note_stop(...)
        judge.save()

    A judge holds no strong reference to a model, so it can outlive its training.
    """

    def __init__(self, rule: StoppingRule, directory: str, start: int, checkpointed: Module | None) -> None:
        """
        Args:
            directory: where the checkpoints are. If it is empty, nothing is read or saved.
            start: the first iteration to be trained. Unless it is 0, the saved scores are loaded.
            checkpointed: the model that the training's checkpoints hold.
        """
        self._checkpointed = weakref.ref(checkpointed) if checkpointed is not None else lambda: None
        self.saves_best = rule.saves_best and bool(directory)
        self._rule = rule
        self._options = rule.options
        self._directory = directory
        self._seen_series: dict[str, None] = {}  # An ordered set of all that came before one was chosen.
        self._has_seen_monitored = False  # Whether an evaluation of this attempt has given `series`.
        self._has_scored = False  # Whether this attempt has added a score.

        history = ScoreHistory.resumed(directory, start)
        self.history = history
        monitor = self._options.monitor or history.monitor
        is_unchanged = monitor == history.monitor and rule.mode_of(str(monitor)) == history.mode
        self._replaces_history = bool(history.monitor) and not is_unchanged
        # The best model's size as we last saw it. Any other size means that the script writes that file too.
        self._best_size = best_model_size(directory) if directory else None
        if self._replaces_history:
            logger.warning("This training went by %s so far, so its count begins anew.", history.monitor)
            self.history = ScoreHistory(evaluated=start - 1)
        elif history.kept and not best_model_exists(directory):
            history.kept = None
        # A resume from before the best model takes that out of the run. An equal score then brings it back.
        self._is_best_abandoned = history.kept is not None and history.kept.iteration >= start

    @property
    def series(self) -> str | None:
        """The name of the monitored series. None until an evaluation has given it."""
        return self.history.monitor

    @property
    def series_in_run(self) -> str | None:
        """What the run calls the monitored series, such as "bbox_2/AP" once the labels have changed."""
        return self.history.series_in_run or self.series

    def copy_weights(self, model: Model | None) -> WeightsCopy | None:
        """Copy a model's weights to the host, as a candidate for the best model. See `WeightsCopy.of`."""
        return WeightsCopy.of(model, self._checkpointed())

    def has_judged(self, iteration: int) -> bool:
        """Return whether the latest score is of this iteration."""
        scores = self.history.scores
        return bool(scores) and scores[-1].iteration == iteration

    def earlier_stop(self) -> Stop | None:
        """Return the previous attempt's early stop. None if it had none, or the settings have lifted it."""
        stop = self.history.stop
        if not stop or not self._rule.can_stop:
            return None
        patience = self._options.patience
        is_patience_off = stop.patience and not patience
        if patience > stop.patience or is_patience_off:
            return None
        return stop

    def monitored_value(self, values: Values, may_wait: bool) -> float | None:
        """Return the monitored series' value in a step's results, and choose that series if need be.

        If the results lack the series, return None, or NaN if that is because nothing was detected.

        Args:
            may_wait: whether a later evaluation may yet bring the series, as when a hook with a longer
                period has not had its first turn.

        Raises:
            MissingSeries: if no evaluation has ever given the series, unless `may_wait`.
        """
        if not self._options.monitor and self._is_headline_stuck(values):
            self.history.monitor = None
            self.history.series_in_run = None
        detected_nothing = _detected_nothing(values)
        is_expected = not may_wait and not detected_nothing
        if self.series is None:
            self._choose_series(values, may_wait)
            if self.series is None and is_expected:
                raise _missing_series(self._options.monitor, self._seen_series)
        self._has_seen_monitored |= self.series in values
        if is_expected and not self._has_seen_monitored:  # As after a resume with other test sets.
            warn_once(
                f"This training has gone by {self.series} so far. Evaluations without it do not count, "
                f"unless you set monitor to another series. The last one gave: {_listing(values)}.",
                (self._directory, self.series),
            )
        default = math.nan if detected_nothing else None
        return values.get(self.series or "", default)

    def _is_headline_stuck(self, values: Values) -> bool:
        """Return whether the monitored series is a headline stuck at 0 or NaN, while another has a value."""
        if not self.series or not is_headline(self.series):
            return False
        own = [score.value for score in self.history.scores]
        own.append(values.get(self.series, 0))
        return is_stuck(own) and not is_stuck(_headline_values(values))

    def _choose_series(self, values: Values, may_wait: bool) -> None:
        """Start to monitor the user's series, or else the headline or a fallback, if it has been seen."""
        self._seen_series |= dict.fromkeys(values)
        series = self._options.monitor or headline_in(values)
        if not series and not may_wait:
            series = _fallback_series(self._seen_series)
        if series is not None and series in self._seen_series:
            self.history.monitor = series
            self.history.mode = self._rule.mode_of(series)
            better = "higher" if self.history.mode == "max" else "lower"
            logger.info("Evaluations are judged by %s, where %s is better.", series, better)

    def note_series_in_run(self, series: str) -> None:
        """Note what the run calls the monitored series. If a resume has changed that, begin to count anew.

        The run has then found other labels or test settings, so the earlier scores are no measure for the
        later ones. The earlier best model is kept under another name.
        """
        history = self.history
        is_first_of_attempt = not self._has_scored
        self._has_scored = True
        if is_first_of_attempt and history.scores and series != self.series_in_run:
            logger.warning(
                "%s has another meaning now, as %s, so its count begins anew.", self.series, series
            )
            if history.kept and self.saves_best:
                with log_errors("keep the earlier best model"):
                    set_best_model_aside(self._directory, [])
            history.scores = []
            history.kept = None
        history.series_in_run = series

    def note_evaluated(self, iteration: int, value: float | None) -> None:
        """Add an evaluation to the history. `value` is None if it did not give the monitored series."""
        history = self.history
        history.evaluated = iteration
        # Training has gone on, so forget an earlier stop, unless it is unsaved and still to be reached.
        if history.is_stop_saved or (history.stop and history.stop.iteration < iteration):
            history.stop = None
            history.is_stop_saved = True
        if value is not None:
            history.scores.append(Score(iteration, value))

    def keep_if_best(
        self, score: Score, step: int, get_weights: Callable[[], WeightsCopy | None], runs: list[TrackedRun]
    ) -> None:
        """Replace the best model if this score beats it. An error in saving is only a warning.

        Args:
            step: the iteration that the weights were trained to.
            get_weights: returns the weights that earned the score. It is called only if they are needed.
        """
        if not self.saves_best:
            return
        if best_model_size(self._directory) not in (None, self._best_size):
            self.leave_best_to(SCRIPT)
            return
        history = self.history
        gain = history.gain(score.value, history.kept)
        if gain > 0 or (gain == 0 and self._is_best_abandoned):
            with log_errors("save the best model", _warn_of_unsaved_model):
                weights = get_weights()
                if weights:
                    if history.kept is None:
                        set_best_model_aside(self._directory, runs)
                    weights.save(self._directory, str(self.series_in_run), score, step, runs)
                    history.kept = score
                    self._is_best_abandoned = False
            self._best_size = best_model_size(self._directory)

    def leave_best_to(self, owner: str) -> None:
        """Stop saving the best model, since something else does. `owner` names that for the log."""
        if self.saves_best:
            self.saves_best = False
            self.history.kept = None
            logger.info("The best model is left to %s.", owner)

    def reason_to_stop(self, score: Score) -> str:
        """Return why training should end after this score, or "" if it should go on.

        The user's `should_stop` is called here, and may raise.
        """
        # A job that was killed while it saved a stop may have trained up to that stop again.
        earlier = self.earlier_stop()
        if earlier and earlier.iteration <= score.iteration:
            return earlier.reason
        stopped = f"stopped early at iteration {score.iteration}"
        if self._rule.should_stop and self._rule.should_stop(score.iteration, score.value):
            return f"{stopped}: should_stop said so, with {self.series or 'a score of'} {score.value:.4g}"

        min_delta = self._options.min_delta
        last_gain, count = self.history.last_gain(min_delta)
        if not 0 < self._options.patience <= count:
            return ""
        evaluations = counted(count, "evaluation")
        if last_gain is None:
            return f"{stopped}: {self.series or 'the score'} has not been a finite number in {evaluations}"
        margin = f" by more than {min_delta:g}" if min_delta else ""
        best = f"{last_gain.value:.4g} (iteration {last_gain.iteration})"
        return f"{stopped}: {self.series} has not improved{margin} on {best} in {evaluations}"

    def note_stop(self, iteration: int, reason: str) -> None:
        """Add a decision to stop to the history. Its final checkpoint is yet to be saved."""
        self.history.stop = Stop(iteration, int(self._options.patience), reason)
        self.history.is_stop_saved = False

    def note_stop_saved(self) -> None:
        """Write to the history's file that the stop's final checkpoint is on disk."""
        self.history.is_stop_saved = True
        self.save()

    def save(self) -> None:
        """Write the history to its file.

        After a change of `monitor`, the old file stays until an evaluation has given the new series. A
        misspelt name thus costs no scores.
        """
        if self._directory and (self.series or not self._replaces_history):
            self.history.save(self._directory)


def _headline_values(values: Values) -> list[float]:
    return [value for name, value in values.items() if is_headline(name)]


def _detected_nothing(values: Values) -> bool:
    """Return whether all headlines are NaN, as `COCOEvaluator`'s are if the model has detected nothing.

    That evaluator then gives no series for masks or classes, so the monitored one may be absent.
    """
    headlines = _headline_values(values)
    return bool(headlines) and all(map(math.isnan, headlines))


def _fallback_series(seen: Collection[str]) -> str | None:
    """Choose a series where there is no headline: the evaluators' only one, or else the validation loss."""
    of_evaluators = [name for name in seen if not name.startswith(VALIDATION)]
    if len(of_evaluators) == 1:
        return of_evaluators[0]
    return next(filter(is_validation_total, seen), None)


def _missing_series(monitor: str | None, seen: Collection[str]) -> MissingSeries:
    """Make the error for a missing series. It lists the series that the evaluations did give."""
    problem = f"monitor is {monitor!r}, which the evaluation does not give"
    if monitor is None:
        problem = "The evaluation gives no AP, mIoU or PQ, so monitor must name the series to go by"
    elif monitor.startswith(VALIDATION) and not any(name.startswith(VALIDATION) for name in seen):
        problem += " without validation_loss=True (--validation-loss) or a ValidationLossHook"
    return MissingSeries(f"{problem}. It gave: {_listing(seen)}.")


def _listing(series: Collection[str]) -> str:
    """Join series' names for a message, with the headlines first and the per-class series last."""
    names = sorted(series, key=lambda name: (not is_headline(name), is_per_class(name)))
    text = ", ".join(names[:_MOST_LISTED])
    if len(names) > _MOST_LISTED:
        text += f", and {len(names) - _MOST_LISTED} more"
    return text


def _warn_of_unsaved_model(error: Exception) -> None:
    warn_once(f"{BEST_MODEL_FILE} could not be saved, and is left as it was ({error}). Training goes on.")
