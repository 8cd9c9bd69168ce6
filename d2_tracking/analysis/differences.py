"""Computing how each run's results differ from the baseline's, and putting that into words."""

import math
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import bootstrap, matches
from .compared_runs import At, ComparedRun, differing_keys
from .evaluations import RecordedEvaluation, evaluations_of
from .matches import Matches

# Takes a title, and gives a context whose value advances the bar by a number of resamples.
ProgressBar = Callable[[str], AbstractContextManager[Callable[[int], None]]]

_FEWEST_IMAGES = 10  # With fewer, there is no interval.
_ENOUGH_IMAGES = 50  # With fewer, the simulation in `make bench` shows the interval to miss too often.
_SAME_AP = 0.01  # On a GPU, two evaluations of the same weights differ in the last digits.
_MOST_CLASSES = 5  # That are named as having moved most.


@dataclass(frozen=True)
class Change:
    """A run's value minus the baseline's, with its 95 % interval if there is one."""

    value: float
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class Difference:
    """How one run differs from the baseline in one task on one data set."""

    run: ComparedRun
    evaluation: RecordedEvaluation  # The baseline's.
    change: Change  # Of the headline.
    per_class: dict[str, Change]  # The classes that moved most come first.
    num_images: int = 0  # The number of test images, if there is an interval.
    why_no_interval: str = ""


class _NoInterval(Exception):
    """No interval can be computed. The message gives the reason, as a clause for the user."""


class Baseline:
    """The first run of a comparison, which the others are compared with. It is resampled only once."""

    def __init__(self, run: ComparedRun, progress_bar: ProgressBar) -> None:
        self._run = run
        self._progress_bar = progress_bar
        self._evaluations = evaluations_of(run.overview)
        self._resampled: dict[str, Any] = {}  # By headline series, the result of `bootstrap.resampled`.

    def differences(self, run: ComparedRun) -> Iterator[Difference]:
        """Yield a difference for each of the baseline's evaluations that the run has too."""
        candidates = evaluations_of(run.overview)
        for own in self._evaluations:
            other = self._counterpart(own, run, candidates)
            if other:
                yield self._difference(own, run, other)

    def _counterpart(
        self, own: RecordedEvaluation, run: ComparedRun, candidates: list[RecordedEvaluation]
    ) -> RecordedEvaluation | None:
        """Return the run's evaluation that corresponds to one of the baseline's, or None.

        It must have the same task and metric. The best sign is then the same data set's name, next the same
        series where a data set is unknown, and last the same labels under another name.
        """
        same_task = [other for other in candidates if other.task == own.task and other.metric == own.metric]
        for other in same_task:
            if other.dataset == own.dataset:
                return other
        for other in same_task:
            if None in (other.dataset, own.dataset) and other.series == own.series:
                return other
        labels = _labels_digest(self._run, own)
        return next((other for other in same_task if labels and _labels_digest(run, other) == labels), None)

    def _difference(self, own: RecordedEvaluation, run: ComparedRun, other: RecordedEvaluation) -> Difference:
        own_iteration, own_value = self._run.point(own.series)
        other_iteration, other_value = run.point(other.series)
        delta = other_value - own_value
        class_deltas = _class_deltas(own.per_class(own_iteration), other.per_class(other_iteration))
        try:
            own_matches = _load_matches(self._run, own)
            other_matches = _load_matches(run, other)
            _check_comparable(own_matches, other_matches)
        except _NoInterval as error:
            per_class = {name: Change(value) for name, value in class_deltas}
            return Difference(run, own, Change(delta), per_class, why_no_interval=str(error))

        if own.series not in self._resampled:
            self._resampled[own.series] = self._resample(self._run, own_matches)
        samples = self._resample(run, other_matches) - self._resampled[own.series]  # (resamples, classes)
        class_samples = dict(zip(own_matches.classes, samples.T, strict=True))
        per_class = {
            name: Change(value, *bootstrap.interval(class_samples.get(name, np.array([]))))
            for name, value in class_deltas
        }
        change = Change(delta, *bootstrap.interval(bootstrap.mean_of_classes(samples)))
        return Difference(run, own, change, per_class, len(own_matches.images))

    def _resample(self, run: ComparedRun, kept: Matches) -> Any:
        with self._progress_bar(f"Resampling {run.label}, {kept.dataset}/{kept.task}") as advance:
            return bootstrap.resampled(kept, advance)


def _class_deltas(baseline: dict[str, float], other: dict[str, float]) -> list[tuple[str, float]]:
    """Return each class that both runs have, with the change in its result, the largest change first."""
    deltas = [(name, other[name] - value) for name, value in baseline.items() if name in other]
    return sorted(deltas, key=lambda pair: -abs(pair[1]))


def _load_matches(run: ComparedRun, evaluation: RecordedEvaluation) -> Matches:
    """Return the matches of the very evaluation by which the run is judged, or raise `_NoInterval`."""
    iteration, value = run.point(evaluation.series)
    if not math.isfinite(value):
        raise _NoInterval(f"{run.label} has no {evaluation.metric} at iteration {iteration}")
    if evaluation.metric != "AP":
        raise _NoInterval(f"runs keep each image's results for AP only, and not for {evaluation.metric}")
    try:
        kept = matches.load(run.overview.folder, str(evaluation.dataset), evaluation.task, run.at)
    except (OSError, ValueError, KeyError, zipfile.BadZipFile, zlib.error) as error:
        raise _NoInterval(f"the matches of {run.label} cannot be read ({error})") from error
    if kept is None:
        raise _NoInterval(
            f"{run.label} kept no matches. The evaluation report keeps them, and an imported run has none. "
            "Evaluate its checkpoint under `d2-tracking run` to add them"
        )
    # detectron2 stamps the final evaluation one iteration after the checkpoint that gives the same result.
    is_repeated = abs(kept.iteration - iteration) == 1 and abs(kept.AP - value) < _SAME_AP
    if kept.iteration != iteration and not is_repeated:
        raise _NoInterval(f"{run.label} has matches of iteration {kept.iteration}, but not of {iteration}")
    return kept


def _labels_digest(run: ComparedRun, evaluation: RecordedEvaluation) -> str | None:
    """Return the digest of the test set's labels, or None if the evaluation has no usable matches."""
    try:
        return _load_matches(run, evaluation).labels
    except _NoInterval:
        return None


def _check_comparable(one: Matches, other: Matches) -> None:
    """Raise `_NoInterval` unless two evaluations can be resampled in pairs."""
    if one.labels != other.labels:
        what = "images" if one.images != other.images else "labels"
        raise _NoInterval(f"the runs were evaluated on different {what}, so their AP cannot be compared")
    if one.thresholds != other.thresholds or one.recall_points != other.recall_points:
        raise _NoInterval("the runs were evaluated at different IoU thresholds or recall points")
    if len(one.images) < _FEWEST_IMAGES:
        raise _NoInterval(
            f"that takes at least {_FEWEST_IMAGES} test images, and there are {len(one.images)}"
        )


def _format_change(change: Change) -> str:
    """Return a text such as "+1.20 (-0.31 to +2.75)"."""
    if not math.isfinite(change.value):
        return "not defined"
    if change.low is None:
        return f"{change.value:+.2f}"
    return f"{change.value:+.2f} ({change.low:+.2f} to {change.high:+.2f})"


def heading(difference: Difference, baseline: str) -> str:
    """Return a line such as "lr0.005 minus lr0.02, val/bbox AP: -2.64 (-4.40 to -1.15)"."""
    evaluation = difference.evaluation
    what = f"{evaluation.title} {evaluation.metric}"
    return f"{difference.run.label} minus {baseline}, {what}: {_format_change(difference.change)}"


def verdict(difference: Difference, baseline: str) -> str:
    """Say whether the run is better than the baseline, and what the interval does not cover."""
    low = difference.change.low
    high = difference.change.high
    if low is None or high is None:
        return f"There is no interval: {difference.why_no_interval}."
    label = difference.run.label
    images = f"these {difference.num_images:,} test images"
    if low == high == 0:
        text = f"{label} scores the same as {baseline} on {images}."
    elif low <= 0 <= high:
        text = f"{images.capitalize()} cannot tell {label} from {baseline}."
    else:
        side = "better" if low > 0 else "worse"
        text = f"{label} is {side} than {baseline}, by more than the choice of {images} explains."
    text += " The interval does not cover training again with another seed."
    if difference.num_images < _ENOUGH_IMAGES:
        text += " With so few images it is also too narrow."
    return text


def details(difference: Difference, baseline: str) -> Iterator[str]:
    """Yield the lines below a heading: the verdict, and the classes that moved most, if any did."""
    yield verdict(difference, baseline)
    moved = [
        f"{name} {_format_change(change)}" for name, change in difference.per_class.items() if change.value
    ]
    if moved:
        yield f"Moved most: {', '.join(moved[:_MOST_CLASSES])}"


class ComparisonData:
    """All that a comparison shows. The intervals take time, so each run's are computed at first use.

    Attributes:
        runs: the facts of each of `compared_runs`.
        config: the keys that differ, each with its value in every run.
        baseline: the label of the first run.
    """

    def __init__(
        self, runs: Sequence[ComparedRun], at: At, untracked: Sequence[str], progress_bar: ProgressBar
    ) -> None:
        self.compared_runs = runs
        self.at = at
        self.runs = [run.facts() for run in runs]
        self.config = differing_keys(runs)
        self.baseline = runs[0].label
        self._untracked = untracked
        self._baseline = Baseline(runs[0], progress_bar)
        self._differences: dict[int, list[Difference]] = {0: []}  # By the run's index.

    def differences_of(self, index: int) -> list[Difference]:
        """Return how the run at this index differs from the baseline."""
        if index not in self._differences:
            self._differences[index] = list(self._baseline.differences(self.compared_runs[index]))
        return self._differences[index]

    @property
    def differences(self) -> list[Difference]:
        """The differences of all runs."""
        return [each for index in range(len(self.runs)) for each in self.differences_of(index)]

    @property
    def notes(self) -> list[str]:
        """Sentences on what the comparison leaves out, and on what the intervals mean."""
        return [*self._omissions(), *self._caveats()]

    def _omissions(self) -> Iterator[str]:
        runs = self.compared_runs
        if len(runs) == 1:
            yield "There is only this run. Give a second one to compare it with."
        elif not runs[0].overview.headlines:
            yield f"The baseline, {self.baseline}, has no evaluation to compare the others with."
        else:
            unrelated = [runs[index].label for index in range(1, len(runs)) if not self.differences_of(index)]
            if unrelated:
                names = ", ".join(unrelated)
                yield f"Not evaluated on any data set and task that {self.baseline} was: {names}."
        without_config = [run.label for run in runs if not run.overview.config]
        if without_config:
            yield f"Recorded without a config: {', '.join(without_config)}."
        if self._untracked:
            yield f"Left out until `d2-tracking import` makes their runs: {', '.join(self._untracked)}."

    def _caveats(self) -> Iterator[str]:
        num_intervals = sum(each.change.low is not None for each in self.differences)
        if num_intervals:
            yield "In brackets are paired 95 % intervals, from resampling the test images."
        if num_intervals > 1:
            yield "Of many intervals, about one in twenty excludes 0 by chance alone."
        if self.differences and self.at == "best":
            yield "Each run's best evaluation was picked on the test images themselves, which flatters it."
