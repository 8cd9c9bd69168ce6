"""Sorting the evaluations of several runs into measurements: those of equal meaning, on the same labels.

A measurement is one column of `compare`'s table, and only scores of one measurement are subtracted.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePath

from ..journal.checkpoints import is_named_best
from ..journal.rules import FreeNames, best, finite
from . import matches
from .compared_runs import ComparedRun
from .evaluations import RecordedEvaluation


@dataclass(frozen=True)
class Selection:
    """Says that a score was selected on the images that it was measured on, which flatters it."""

    choices: int  # The number of evaluations among which it was.
    how: str  # A clause that follows the run's name.


class Score:
    """The point of one evaluation by which a run is judged."""

    def __init__(self, run: ComparedRun, evaluation: RecordedEvaluation) -> None:
        self.run = run
        self.evaluation = evaluation
        self.iteration, self.value = run.point(evaluation.series)
        self.curve = run.overview.series[evaluation.series]
        self.labels = evaluation.labels

    @cached_property
    def kept(self) -> matches.Kept | None:
        """The file with the matches of the run's last or best evaluation, if there is one."""
        evaluation = self.evaluation
        return matches.find(self.run.overview.folder, str(evaluation.dataset), evaluation.task, self.run.at)

    @cached_property
    def per_class(self) -> dict[str, float]:
        return self.evaluation.per_class(self.iteration)

    @property
    def is_of_final_weights(self) -> bool:
        return self.iteration >= (self.run.iteration or 0)

    @cached_property
    def selection(self) -> Selection | None:
        """How the score was selected on its own test set. None if the journal shows no such thing."""
        run = self.run.overview
        own_count = len(finite(self.curve))
        if self.run.at == "best" and own_count > 1:
            return Selection(own_count, f"was chosen as the best of {own_count} evaluations")
        dataset = self.evaluation.dataset
        curves = [finite(run.series[each.series]) for each in self.run.evaluations if each.dataset == dataset]
        if self.run.is_stopped_early and self._may_be_monitored():
            return Selection(max(1, *map(len, curves)), "was stopped early by its results")
        if self.is_of_final_weights:
            return None
        # The best checkpoint of another series on these images may have been evaluated again, in this one.
        saved_as_best = [save.iteration for save in run.folder.saves() if is_named_best(PurePath(save.name))]
        for curve in curves:
            top = best(curve)
            if top and self.iteration < curve[-1][0] and self.iteration in (top[0], *saved_as_best):
                return Selection(len(curve), f"was chosen as the best of {len(curve)} evaluations")
        return None

    def _may_be_monitored(self) -> bool:
        """Return False if the reason for an early stop names a series of another test set than this one."""
        reason = self.run.status.reason
        test_sets = self.run.overview.folder.test_sets()
        named = [name for name in test_sets if f" {name}/" in reason or f"/{name}/" in reason]
        return not named or self.evaluation.dataset in named

    def has_labels_of(self, other: "Score") -> bool | None:
        """Return whether two scores were measured on the same labels, or None if the runs do not tell."""
        if self.labels and other.labels:
            return self.labels == other.labels
        if self.kept and other.kept:  # Older runs have a digest only there.
            return self.kept.labels == other.kept.labels
        return None

    def has_dataset_of(self, other: "Score") -> bool:
        """Return whether the data sets' names agree or, where one is unknown, the series' names do."""
        if None in (self.evaluation.dataset, other.evaluation.dataset):
            return self.evaluation.series == other.evaluation.series
        return self.evaluation.dataset == other.evaluation.dataset

    def is_comparable_to(self, other: "Score") -> bool:
        if not self.evaluation.means_the_same_as(other.evaluation):
            return False
        has_same_labels = self.has_labels_of(other)
        if has_same_labels is None:
            return self.has_dataset_of(other)
        return has_same_labels


@dataclass(eq=False)
class Measurement:
    """Scores that may be subtracted from each other, at most one for each run."""

    heading: str  # The first score's series, with a number as in "bbox/AP (2)" if that is taken.
    scores: dict[ComparedRun, Score] = field(default_factory=dict)
    # One score for each thing that is known about the data. A score that tells little is comparable to two
    # that are not comparable to each other, so a new one is held against all of these.
    _witnesses: dict[tuple[str | None, ...], Score] = field(default_factory=dict)

    @property
    def first(self) -> Score:
        return next(iter(self.scores.values()))

    def accepts(self, score: Score) -> bool:
        return score.run not in self.scores and all(map(score.is_comparable_to, self._witnesses.values()))

    def add(self, score: Score) -> None:
        self.scores[score.run] = score
        labels = score.labels
        if not labels and score.kept:
            labels = score.kept.labels
        self._witnesses.setdefault((score.evaluation.dataset, labels), score)


def measurements_of(runs: Sequence[ComparedRun]) -> list[Measurement]:
    """Return the measurements of all runs, in the order in which they first occur."""
    measurements: list[Measurement] = []
    headings = FreeNames()
    for run in runs:
        # Two test sets may have the same labels, as with clean and corrupted images. So names go first.
        unplaced = []
        for evaluation in run.evaluations:
            score = Score(run, evaluation)
            namesakes = [each for each in measurements if score.has_dataset_of(each.first)]
            if not _place(score, namesakes):
                unplaced.append(score)
        for score in unplaced:
            if not _place(score, measurements):
                measurements.append(Measurement(headings.claim(score.evaluation.series)))
                measurements[-1].add(score)
    return measurements


def _place(score: Score, measurements: list[Measurement]) -> bool:
    """Add a score to the first measurement that accepts it, and return whether one did."""
    for measurement in measurements:
        if measurement.accepts(score):
            measurement.add(score)
            return True
    return False
