"""Computing how a run, or a group of seeds, differs from the baseline: overall, by class and by image."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean, mean
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from ..util import printable
from . import intervals, matches
from .evaluations import RecordedEvaluation
from .intervals import FEWEST_IMAGES, Change, ImageError, Resampled
from .matches import SCORE_THRESHOLDS, Matches
from .measurements import Measurement, Score

_SAME_AP = 0.01  # On a GPU, two evaluations of the same weights differ in the last digits.
_MOST_IMAGES = 5  # Of those with more mistakes, and as many of those with fewer.


@dataclass(frozen=True)
class ImageChange:
    """One image's mistakes. Each list has the baseline's count and then the other side's."""

    file: str
    missed: list[float]  # For a group of seeds, these are means.
    false: list[float]

    @property
    def change(self) -> float:
        """How many more mistakes the other side makes."""
        return self.missed[1] + self.false[1] - self.missed[0] - self.false[0]


@dataclass(frozen=True)
class Side:
    """One side of a difference: a single run's score, or those of a group's seeds."""

    name: str
    scores: Sequence[Score]
    absent: Sequence[str] = ()  # The labels of the group's other seeds.

    def values(self, class_name: str | None = None) -> list[float]:
        """Return each score's headline, or its result for one class."""
        if class_name is None:
            return [score.value for score in self.scores]
        return [score.per_class[class_name] for score in self.scores]


@dataclass(frozen=True)
class Difference:
    """One side's score minus the baseline's. Both sides are single runs, or both are groups."""

    measurement: Measurement
    baseline: Side
    other: Side
    change: Change  # Of the headline.
    per_class: dict[str, Change]  # The classes that moved most come first.
    num_images: int  # The number of test images, if they were resampled. Else 0.
    why_not_resampled: str
    images: list[ImageChange]  # Those that changed most, if every run has kept its matches.

    @property
    def scores(self) -> list[Score]:
        return [*self.baseline.scores, *self.other.scores]

    @property
    def evaluation(self) -> RecordedEvaluation:
        """The baseline's evaluation, which names the difference."""
        return self.baseline.scores[0].evaluation

    @property
    def is_of_groups(self) -> bool:
        return len(self.other.scores) > 1


class _NotResampled(Exception):
    """The test images cannot be resampled. The message gives the reason, as a clause for the user."""


class Differences:
    """Computes differences. Resampling takes time, so it keeps the resamples that may be needed again."""

    def __init__(self) -> None:
        self._resampled: dict[Score, Resampled] = {}
        self._mistakes: dict[Score, _MistakesByImage | None] = {}

    def between(self, measurement: Measurement, baseline: Side, other: Side) -> Difference:
        scores = [*baseline.scores, *other.scores]
        split = len(baseline.scores)
        error = None
        class_errors: dict[str, ImageError] = {}
        num_images = 0
        reason = ""
        images = []
        try:
            _check_matches(scores)
            images = self._changed_images(scores, split)
            resampled = self._resample(scores)
        except _NotResampled as refusal:
            reason = str(refusal)
        else:
            error, class_errors = intervals.image_errors(resampled[:split], resampled[split:])
            num_images = resampled[0].num_images
        if len(other.scores) == 1:
            self._resampled.pop(other.scores[0], None)

        per_class = {}
        for name in scores[0].per_class:
            if all(name in score.per_class for score in scores):
                per_class[name] = _change(baseline, other, class_errors.get(name), name)
        moved_most = dict(sorted(per_class.items(), key=lambda pair: -abs(pair[1].value)))
        change = _change(baseline, other, error)
        return Difference(measurement, baseline, other, change, moved_most, num_images, reason, images)

    def _changed_images(self, scores: list[Score], split: int) -> list[ImageChange]:
        """Return the images that changed most from the first `split` scores to the rest, if that is known."""
        for score in scores:
            if score not in self._mistakes:
                self._mistakes[score] = _MistakesByImage.of(_read(score))
        mistakes = list(filter(None, map(self._mistakes.get, scores)))
        if len(mistakes) < len(scores):
            return []
        return _changed_most(mistakes[:split], mistakes[split:])

    def _resample(self, scores: list[Score]) -> list[Resampled]:
        """Return each score's resamples, or raise `_NotResampled`. All that is quick is checked first."""
        for score in scores:
            # Selection favours what suits these very images, and more seeds do not average that out.
            if score.selection and len(scores) > 2:
                raise _NotResampled(f"{score.run.label} {score.selection.how} on them")
        for score in scores:
            if score not in self._resampled:
                self._resampled[score] = _resample_with_progress(score)
        resampled = [self._resampled[score] for score in scores]
        if any(each.grid != resampled[0].grid for each in resampled):
            raise _NotResampled("the runs were evaluated at different IoU thresholds or recall points")
        return resampled


def _change(baseline: Side, other: Side, error: ImageError | None, class_name: str | None = None) -> Change:
    """Return the change in the headline, or in one class."""
    before = baseline.values(class_name)
    after = other.values(class_name)
    value = fmean(after) - fmean(before)
    if class_name is not None and error is None:  # It may be in too few images even for a seeds' interval.
        return Change(value)
    if len(after) > 1:
        return intervals.between_groups(before, after, error)
    return intervals.between_checkpoints(value, error, (_choices(baseline), _choices(other)))


def _choices(side: Side) -> int:
    selection = side.scores[0].selection
    return selection.choices if selection else 1


def _check_matches(scores: list[Score]) -> None:
    """Raise `_NotResampled` unless each score has a value and its matches, all of the same images."""
    for score in scores:
        if not math.isfinite(score.value):
            metric = score.evaluation.metric
            raise _NotResampled(f"{score.run.label} has no {metric} at iteration {score.iteration}")
    if len({_file_of(score).labels for score in scores}) > 1:
        raise _NotResampled("the kept matches differ in their images' ids or in their labels")


def _file_of(score: Score) -> matches.Kept:
    """Return the file with the matches of the very evaluation that gave a score, or raise `_NotResampled`."""
    label = score.run.label
    metric = score.evaluation.metric
    if metric != "AP":
        raise _NotResampled(f"runs keep each image's results for AP only, and not for {metric}")
    kept = score.kept
    if kept is None:
        raise _NotResampled(
            f"{label} kept no matches. The evaluation report keeps them, and an imported run has none. "
            "Evaluate its checkpoint under `d2-tracking run` to add them"
        )
    is_same_ap = abs(kept.AP - score.value) < _SAME_AP
    # detectron2 stamps the final evaluation one iteration after the checkpoint that gives the same result.
    is_repeated = abs(kept.iteration - score.iteration) == 1 and is_same_ap
    if kept.iteration != score.iteration and not is_repeated:
        raise _NotResampled(
            f"{label} has matches of iteration {kept.iteration}, but not of {score.iteration}"
        )
    if not is_same_ap:
        raise _NotResampled(f"the matches of {label} give an AP of {kept.AP:.2f}, not {score.value:.2f}")
    return kept


def _read(score: Score) -> Matches:
    try:
        return matches.read(_file_of(score).path)
    except matches.READ_ERRORS as error:
        raise _NotResampled(f"the matches of {score.run.label} cannot be read ({error})") from error


def _resample_with_progress(score: Score) -> Resampled:
    """Resample a score's test images. If stderr is a terminal, show a bar, and erase it afterwards."""
    kept = _read(score)
    count = len(set(kept.object_image.tolist()))
    if count < FEWEST_IMAGES:
        raise _NotResampled(f"it takes at least {FEWEST_IMAGES} test images with objects, not {count}")
    console = Console(stderr=True, force_jupyter=False)
    title_column = TextColumn("{task.description}", markup=False)
    columns = [title_column, BarColumn(), TaskProgressColumn(), TimeRemainingColumn()]
    # rich takes a notebook's kernel for a terminal, since that sets FORCE_COLOR, but nothing is erased there.
    is_terminal = console.is_terminal and sys.stderr.isatty()
    with Progress(*columns, console=console, transient=True, disable=not is_terminal) as progress:
        title = printable(f"Resampling {score.run.label}, {score.evaluation.title}")
        task = progress.add_task(title, total=intervals.RESAMPLES)
        return intervals.resampled(kept, partial(progress.advance, task))


@dataclass(frozen=True)
class _MistakesByImage:
    """One evaluation's missed objects and false detections on each image, at its best score threshold.

    Each run has a threshold of its own, since two equally good models may give different scores.
    """

    images: list[Any]  # Their ids.
    files: list[str]  # Empty in older runs.
    missed: Any  # (I,) for I images.
    false: Any  # (I,)

    @classmethod
    def of(cls, matches: Matches) -> "_MistakesByImage | None":
        """Count the mistakes at IoU 0.5, or return None if the evaluator had no such threshold."""
        at_50 = np.flatnonzero(np.isclose(matches.thresholds, 0.5))
        if not len(at_50):
            return None
        outcome = matches.outcome[at_50[0]]  # (D,)

        def f1(threshold: float) -> float:
            kept = outcome[matches.detection_score > threshold]
            return float(2 * (kept == 1).sum() / ((kept >= 0).sum() + len(matches.object_image)))

        def per_image(images: Any) -> Any:
            return np.bincount(images, minlength=len(matches.images))

        is_kept = matches.detection_score > max(reversed(SCORE_THRESHOLDS), key=f1)
        found = per_image(matches.detection_image[is_kept & (outcome == 1)])
        false = per_image(matches.detection_image[is_kept & (outcome == 0)])
        return cls(matches.images, matches.files, per_image(matches.object_image) - found, false)


def _changed_most(
    baseline: Sequence[_MistakesByImage], other: Sequence[_MistakesByImage]
) -> list[ImageChange]:
    """Return the images with the most added mistakes and those with the most removed, by falling `change`."""
    change = _mean_mistakes(other) - _mean_mistakes(baseline)  # (I,)
    rising = np.argsort(change, kind="stable").tolist()
    more = [image for image in rising[::-1][:_MOST_IMAGES] if change[image] > 0]
    fewer = [image for image in rising[:_MOST_IMAGES] if change[image] < 0]
    files = next((each.files for each in (*other, *baseline) if each.files), None)
    changes = []
    for image in [*more, *reversed(fewer)]:
        missed = [mean(int(each.missed[image]) for each in side) for side in (baseline, other)]
        false = [mean(int(each.false[image]) for each in side) for side in (baseline, other)]
        file = files[image] if files else f"image {other[0].images[image]}"
        changes.append(ImageChange(file, missed, false))
    return changes


def _mean_mistakes(side: Sequence[_MistakesByImage]) -> Any:
    return np.mean([each.missed + each.false for each in side], axis=0)
