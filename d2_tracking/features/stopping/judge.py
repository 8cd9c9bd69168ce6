"""The main process's side: following the monitored series, keeping the best model, and deciding to stop."""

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
from ...util import logger, warn_once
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

_MOST_LISTED = 40

SCRIPT = "the script, which saves a file of that name"


class MissingSeries(ValueError):
    """Evaluations do not give what is to be monitored."""


@dataclass(frozen=True)
class Rule:
    """Says by which series, and in which direction, a training is stopped and its best model kept."""

    options: Options
    should_stop: Callable[[int, float], object] | None = None

    @property
    def can_stop(self) -> bool:
        return bool(self.options.patience or self.should_stop)

    @property
    def saves_best(self) -> bool:
        return bool(self.options.patience if self.options.save_best is None else self.options.save_best)

    @property
    def has_effect(self) -> bool:
        return self.can_stop or self.saves_best

    def mode_of(self, series: str) -> str:
        return self.options.monitor_mode or ("min" if is_loss(series) else "max")


def _fallback_series(given: Collection[str]) -> str | None:
    """Return what to go by where evaluations give no headline: their one series, or the validation loss."""
    others = [name for name in given if not name.startswith(VALIDATION)]
    return others[0] if len(others) == 1 else next(filter(is_validation_total, given), None)


def _missing_series(monitor: str | None, given: Collection[str]) -> MissingSeries:
    """Return the error, which lists what evaluations do give."""
    problem = f"monitor is {monitor!r}, which the evaluation does not give"
    if monitor is None:
        problem = "The evaluation gives no AP, mIoU or PQ, so monitor must name the series to go by"
    elif monitor.startswith(VALIDATION) and not any(name.startswith(VALIDATION) for name in given):
        problem += " without validation_loss=True (--validation-loss) or a ValidationLossHook"
    return MissingSeries(f"{problem}. It gave: {_listing(given)}.")


def _listing(series: Collection[str]) -> str:
    """Return the names for a message, those that are likeliest to be monitored first."""
    listed = sorted(series, key=lambda name: (not is_headline(name), is_per_class(name)))
    more = f", and {len(listed) - _MOST_LISTED} more" if len(listed) > _MOST_LISTED else ""
    return ", ".join(listed[:_MOST_LISTED]) + more


class Judge:
    """Judges one training. It holds no model, so that it can outlive the training."""

    def __init__(self, rule: Rule, directory: str, start: int, checkpointed: Module | None) -> None:
        """Without a directory, nothing is read or saved. `checkpointed` is the checkpoints' model."""
        self._checkpointed = weakref.ref(checkpointed) if checkpointed is not None else lambda: None
        self.saves_best = rule.saves_best and bool(directory)
        self._rule, self._options, self._directory = rule, rule.options, directory
        self._given: dict[str, None] = {}  # The series that have come while the monitored one has not.
        self._history = history = (
            ScoreHistory.resumed(directory, start)
            if directory and start
            else ScoreHistory(evaluated=start - 1)
        )
        monitor = self._options.monitor or history.monitor
        asked = monitor, rule.mode_of(str(monitor))
        self._replaces_history = bool(history.monitor) and (history.monitor, history.mode) != asked
        self._has_series = False  # Whether an evaluation of this attempt has given it.
        self._best_size = best_model_size(directory) if directory else None
        if self._replaces_history:
            logger.warning("This training went by %s so far, so its count begins anew.", history.monitor)
            self._history = ScoreHistory(evaluated=start - 1)
        elif history.kept and not best_model_exists(directory):
            history.kept = None
        # A resume from further back takes the best model out of the run, and an equal score brings it back.
        self._is_best_abandoned = history.kept is not None and history.kept.iteration >= start

    @property
    def series(self) -> str | None:
        """The one that is monitored, once an evaluation has given it."""
        return self._history.monitor

    def copy_of(self, model: Model | None) -> WeightsCopy | None:
        return WeightsCopy.of(model, self._checkpointed())

    def has_judged(self, iteration: int) -> bool:
        return any(score.iteration == iteration for score in self._history.scores[-1:])

    def has_missed(self, iteration: int) -> bool:
        """Return whether the attempt that this one resumes had not finished evaluating this iteration."""
        return self._history.evaluated < iteration

    def earlier_stop(self) -> Stop | None:
        """Return the stop that this training would resume from, unless the patience has been raised since."""
        stop, patience = self._history.stop, self._options.patience
        is_raised = stop and (patience > stop.patience or (stop.patience and not patience))
        return stop if self._rule.can_stop and not is_raised else None

    def value_in(self, values: Values, may_wait: bool) -> float | None:
        """Return the monitored value, or None if these evaluations do not give it.

        Raises MissingSeries if none ever has, unless it `may_wait` for a hook that has not had its turn yet.
        """
        history, wanted = self._history, self._options.monitor
        if not wanted and is_headline(history.monitor or "") and self._is_stuck_while_another_scores(values):
            history.monitor = None
        if history.monitor is None:
            self._given |= dict.fromkeys(values)
            found = wanted or headline_in(values)
            found = found or (None if may_wait else _fallback_series(self._given))
            if found in self._given:
                history.monitor, history.mode = found, self._rule.mode_of(str(found))
                better = "higher" if history.mode == "max" else "lower"
                logger.info("Evaluations are judged by %s, where %s is better.", found, better)
            elif not may_wait and not _is_blank(values):
                raise _missing_series(wanted, self._given)
        self._has_series |= history.monitor in values
        if not (self._has_series or may_wait or _is_blank(values)):  # As after a change of the test sets.
            warn_once(
                f"This training has gone by {history.monitor} so far. Evaluations without it do not count, "
                f"unless you set monitor to another series. The last one gave: {_listing(values)}.",
                (self._directory, history.monitor),
            )
        return values.get(history.monitor or "", math.nan if _is_blank(values) else None)

    def _is_stuck_while_another_scores(self, values: Values) -> bool:
        """Return whether the monitored score is stuck at 0 or NaN, while another headline has a value."""
        own = [*(score.value for score in self._history.scores), values.get(str(self.series), 0)]
        return is_stuck(own) and not is_stuck(values[name] for name in filter(is_headline, values))

    def count(self, iteration: int, value: float | None) -> None:
        """Take note that the weights of this iteration have been evaluated."""
        history = self._history
        history.evaluated = iteration
        if history.is_stop_saved or (history.stop and history.stop.iteration < iteration):
            history.stop, history.is_stop_saved = None, True
        if value is not None:
            history.scores.append(Score(iteration, value))

    def keep_if_best(
        self, score: Score, step: int, weights: Callable[[], WeightsCopy | None], runs: list[TrackedRun]
    ) -> None:
        history = self._history
        if not self.saves_best:
            return
        if best_model_size(self._directory) not in (None, self._best_size):
            self.leave_best_to(SCRIPT)
            return
        gain = history.gain(score.value, history.kept)
        if gain > 0 or (gain == 0 and self._is_best_abandoned):
            with log_errors("save the best model", _complain):
                if copy := weights():
                    if history.kept is None:
                        set_best_model_aside(self._directory, runs)
                    copy.save(self._directory, str(history.monitor), score, step, runs)
                    history.kept, self._is_best_abandoned = score, False
            self._best_size = best_model_size(self._directory)

    def leave_best_to(self, owner: str) -> None:
        if self.saves_best:
            self.saves_best, self._history.kept = False, None
            logger.info("The best model is left to %s.", owner)

    def reason_to_stop(self, score: Score) -> str:
        """Return why training should end after this score, or nothing. `should_stop` may raise instead."""
        patience, min_delta, series = self._options.patience, self._options.min_delta, self.series
        stopped = f"stopped early at iteration {score.iteration}"
        # A job that was killed while it saved a stop may have trained up to that again.
        if (earlier := self.earlier_stop()) and earlier.iteration <= score.iteration:
            return earlier.reason
        if self._rule.should_stop and self._rule.should_stop(score.iteration, score.value):
            return f"{stopped}: should_stop said so, with {series or 'a score of'} {score.value:.4g}"
        last_gain, since = self._history.standing(min_delta)
        if not 0 < patience <= since:
            return ""
        evaluations = f"{since} evaluation{'s' * (since > 1)}"
        if last_gain is None:
            return f"{stopped}: {series or 'the score'} has not been a finite number in {evaluations}"
        by = f" by more than {min_delta:g}" if min_delta else ""
        best = f"{last_gain.value:.4g} (iteration {last_gain.iteration})"
        return f"{stopped}: {series} has not improved{by} on {best} in {evaluations}"

    @property
    def is_stop_saved(self) -> bool:
        return self._history.is_stop_saved

    def note_stop(self, iteration: int, reason: str) -> None:
        """Take note of a decision to stop, whose final checkpoint is yet to be saved."""
        self._history.stop = Stop(iteration, int(self._options.patience), reason)
        self._history.is_stop_saved = False

    def note_stop_saved(self) -> None:
        self._history.is_stop_saved = True
        self.save()

    def save(self) -> None:
        """Keep the history. One of another series stays until it is sure that the new name is no typo."""
        if self._directory and (self.series or not self._replaces_history):
            self._history.save(self._directory)


def _is_blank(values: Values) -> bool:
    """Return whether nothing was detected. `COCOEvaluator` then gives NaNs, for no masks or classes."""
    scores = [value for name, value in values.items() if is_headline(name)]
    return bool(scores) and all(map(math.isnan, scores))


def _complain(error: Exception) -> None:
    warn_once(f"{BEST_MODEL_FILE} could not be saved, and is left as it was ({error}). Training goes on.")
