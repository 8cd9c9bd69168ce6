"""How each run's results differ from the baseline's, in numbers and in plain words."""

import math
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from . import bootstrap, matches
from .compared_runs import At, ComparedRun, differing_keys
from .evaluations import RecordedEvaluation, evaluations_of
from .matches import Matches

# It is given a title, and yields the function that is told how many more resamples are done.
ProgressBar = Callable[[str], AbstractContextManager[Callable[[int], None]]]
_FEWEST_IMAGES = 10
_SAME_AP = 0.01  # On a GPU, two evaluations of the same weights differ in the last digits.

_MOST_CLASSES = 5
_ENOUGH_IMAGES = 50  # With fewer, the simulation in `make bench` shows the interval to miss too often.


@dataclass(frozen=True)
class Change:
    """A run's value minus the baseline's, with its 95 % interval if there is one."""

    value: float
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class Difference:
    run: ComparedRun
    evaluation: RecordedEvaluation  # The baseline's.
    change: Change
    per_class: dict[str, Change] = field(default_factory=dict)  # Those that moved most come first.
    images: int | None = None
    obstacle: str = ""  # Why there is no interval.


class _NoInterval(Exception):
    """Its message says why."""


class Baseline:
    """Works out how other runs differ from the first one, whose resamples it computes only once."""

    def __init__(self, run: ComparedRun, bar: ProgressBar) -> None:
        self._run, self._bar = run, bar
        self._evaluations = evaluations_of(run.overview)
        self._resampled: dict[str, Any] = {}

    def differences(self, run: ComparedRun) -> Iterator[Difference]:
        """Yield one for each of the baseline's evaluations that the run has too."""
        others = evaluations_of(run.overview)
        for own in self._evaluations:
            if other := self._counterpart(own, run, others):
                yield self._difference(own, run, other)

    def _counterpart(
        self, own: RecordedEvaluation, run: ComparedRun, others: list[RecordedEvaluation]
    ) -> RecordedEvaluation | None:
        """Find the same task on the data set of the same name, or else on the same labels under another."""
        alike = [each for each in others if (each.task, each.metric) == (own.task, own.metric)]
        named = [each for each in alike if each.dataset == own.dataset]
        unnamed = [
            each for each in alike if None in (each.dataset, own.dataset) and each.series == own.series
        ]
        if found := named or unnamed:
            return found[0]
        labels = _labels(self._run, own)
        return next((each for each in alike if labels and _labels(run, each) == labels), None)

    def _difference(self, own: RecordedEvaluation, run: ComparedRun, other: RecordedEvaluation) -> Difference:
        (first_at, first), (second_at, second) = self._run.point(own.series), run.point(other.series)
        before, after = own.per_class(first_at), other.per_class(second_at)
        moves = {name: after[name] - before[name] for name in before if name in after}
        order = sorted(moves, key=lambda name: -abs(moves[name]))
        try:
            ours, theirs = _paired(_kept(self._run, own), _kept(run, other))
        except _NoInterval as why:
            per_class = {name: Change(moves[name]) for name in order}
            return Difference(run, own, Change(second - first), per_class, obstacle=str(why))
        if own.series not in self._resampled:
            self._resampled[own.series] = self._resample(self._run, ours)
        rows = self._resample(run, theirs) - self._resampled[own.series]
        columns = dict(zip(ours.classes, rows.T, strict=True))
        none = np.array([])
        per_class = {
            name: Change(moves[name], *bootstrap.interval(columns.get(name, none))) for name in order
        }
        change = Change(second - first, *bootstrap.interval(bootstrap.mean_of_classes(rows)))
        return Difference(run, own, change, per_class, len(ours.images))

    def _resample(self, run: ComparedRun, kept: Matches) -> Any:
        with self._bar(f"Resampling {run.label}, {kept.dataset}/{kept.task}") as advance:
            return bootstrap.resampled(kept, advance)


def _kept(run: ComparedRun, evaluation: RecordedEvaluation) -> Matches:
    """Return the matches of the very evaluation by which the run is judged."""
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


def _labels(run: ComparedRun, evaluation: RecordedEvaluation) -> str | None:
    try:
        return _kept(run, evaluation).labels
    except _NoInterval:
        return None


def _paired(one: Matches, other: Matches) -> tuple[Matches, Matches]:
    if one.labels != other.labels:
        what = "images" if one.images != other.images else "labels"
        raise _NoInterval(f"the runs were evaluated on different {what}, so their AP cannot be compared")
    if (one.thresholds, one.recall_points) != (other.thresholds, other.recall_points):
        raise _NoInterval("the runs were evaluated at different IoU thresholds or recall points")
    if len(one.images) < _FEWEST_IMAGES:
        raise _NoInterval(
            f"that takes at least {_FEWEST_IMAGES} test images, and there are {len(one.images)}"
        )
    return one, other


def amount(change: Change) -> str:
    """Return a change as in "+1.20 (-0.31 to +2.75)"."""
    if not math.isfinite(change.value):
        return "not defined"
    interval = "" if change.low is None else f" ({change.low:+.2f} to {change.high:+.2f})"
    return f"{change.value:+.2f}{interval}"


def heading(difference: Difference, baseline: str) -> str:
    evaluation = difference.evaluation
    what = f"{evaluation.title} {evaluation.metric}"
    return f"{difference.run.label} minus {baseline}, {what}: {amount(difference.change)}"


def verdict(difference: Difference, baseline: str) -> str:
    """Say whether the run is better than the baseline, and what that does not cover."""
    low, high, label = difference.change.low, difference.change.high, difference.run.label
    if low is None or high is None:
        return f"There is no interval: {difference.obstacle}."
    images = f"these {difference.images:,} test images"
    if low == high == 0:
        found = f"{label} scores the same as {baseline} on {images}."
    elif low <= 0 <= high:
        found = f"{images.capitalize()} cannot tell {label} from {baseline}."
    else:
        side = "better" if low > 0 else "worse"
        found = f"{label} is {side} than {baseline}, by more than the choice of {images} explains."
    few = " With so few images it is also too narrow." if (difference.images or 0) < _ENOUGH_IMAGES else ""
    return f"{found} The interval does not cover training again with another seed.{few}"


def details(difference: Difference, baseline: str) -> Iterator[str]:
    """Yield the lines below a heading: the verdict, and the classes that moved most, if any did."""
    yield verdict(difference, baseline)
    moved = [f"{name} {amount(change)}" for name, change in difference.per_class.items() if change.value]
    if moved:
        yield f"Moved most: {', '.join(moved[:_MOST_CLASSES])}"


def caveats(differences: Sequence[Difference], at: At) -> list[str]:
    """Return what holds for all the intervals together."""
    count = sum(each.change.low is not None for each in differences)
    said = ["In brackets are paired 95 % intervals, from resampling the test images."] if count else []
    if count > 1:
        said.append("Of many intervals, about one in twenty excludes 0 by chance alone.")
    if differences and at == "best":
        said.append("Each run's best evaluation was picked on the test images themselves, which flatters it.")
    return said


class ComparisonData:
    """What a comparison shows. The intervals take time, and are computed when they are first needed."""

    def __init__(
        self, runs: Sequence[ComparedRun], at: At, untracked: Sequence[str], bar: ProgressBar
    ) -> None:
        self.compared_runs, self.at, self._untracked = runs, at, untracked
        self.runs = [run.facts() for run in runs]
        self.config = differing_keys(runs)
        self.baseline = runs[0].label
        self._first = Baseline(runs[0], bar)
        self._differences: dict[int, list[Difference]] = {}

    def differences_of(self, place: int) -> list[Difference]:
        """Return how the run at this place in the list differs from the baseline."""
        if place not in self._differences:
            self._differences[place] = (
                list(self._first.differences(self.compared_runs[place])) if place else []
            )
        return self._differences[place]

    @property
    def differences(self) -> list[Difference]:
        return [each for place in range(len(self.runs)) for each in self.differences_of(place)]

    @property
    def notes(self) -> list[str]:
        """Why runs have no difference or config to show, and what the intervals mean."""
        others = range(1, len(self.runs))
        said = [] if others else ["There is only this run. Give a second one to compare it with."]
        if others and not self.compared_runs[0].overview.headlines:
            said.append(f"The baseline, {self.baseline}, has no evaluation to compare the others with.")
        elif apart := [self.compared_runs[place].label for place in others if not self.differences_of(place)]:
            said.append(
                f"Not evaluated on any data set and task that {self.baseline} was: {', '.join(apart)}."
            )
        if unknown := [run.label for run in self.compared_runs if not run.overview.config]:
            said.append(f"Recorded without a config: {', '.join(unknown)}.")
        if self._untracked:
            said.append(
                f"Left out until `d2-tracking import` makes their runs: {', '.join(self._untracked)}."
            )
        return said + caveats(self.differences, self.at)
