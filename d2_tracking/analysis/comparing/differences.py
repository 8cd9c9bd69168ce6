"""How each run's results differ from the baseline's."""

import math
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .. import matches
from ..evaluations import Evaluation, evaluations_of
from ..matches import Matches
from . import bootstrap
from .contenders import Contender

# It is given a title, and yields the function that is told how many more resamples are done.
ProgressBar = Callable[[str], AbstractContextManager[Callable[[int], None]]]
_FEWEST_IMAGES = 10
_SAME_AP = 0.01  # On a GPU, two evaluations of the same weights differ in the last digits.


@dataclass(frozen=True)
class Change:
    """A run's value minus the baseline's, with its 95 % interval if there is one."""

    value: float
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class Difference:
    run: Contender
    evaluation: Evaluation  # The baseline's.
    change: Change
    per_class: dict[str, Change] = field(default_factory=dict)  # Those that moved most come first.
    images: int | None = None
    obstacle: str = ""  # Why there is no interval.


class _NoInterval(Exception):
    """Its message says why."""


class Baseline:
    """Works out how other runs differ from the first one, whose resamples it computes only once."""

    def __init__(self, run: Contender, bar: ProgressBar) -> None:
        self._run, self._bar = run, bar
        self._evaluations = evaluations_of(run.overview)
        self._resampled: dict[str, Any] = {}

    def differences(self, run: Contender) -> Iterator[Difference]:
        """Yield one for each of the baseline's evaluations that the run has too."""
        others = evaluations_of(run.overview)
        for own in self._evaluations:
            if other := self._counterpart(own, run, others):
                yield self._difference(own, run, other)

    def _counterpart(self, own: Evaluation, run: Contender, others: list[Evaluation]) -> Evaluation | None:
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

    def _difference(self, own: Evaluation, run: Contender, other: Evaluation) -> Difference:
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

    def _resample(self, run: Contender, kept: Matches) -> Any:
        with self._bar(f"Resampling {run.label}, {kept.dataset}/{kept.task}") as advance:
            return bootstrap.resampled(kept, advance)


def _kept(run: Contender, evaluation: Evaluation) -> Matches:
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


def _labels(run: Contender, evaluation: Evaluation) -> str | None:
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
