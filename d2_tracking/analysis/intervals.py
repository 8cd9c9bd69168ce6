"""The 95 % intervals of a difference: over test images, over seeds, or over both.

The test images are resampled by the bootstrap, which draws as many as there are, with replacement. Each
detection and each object then counts as often as its image was drawn, so nothing has to be matched again.
`matches.py` explains the letters in the comments on array shapes.

Each source of chance gives a margin, its standard error times Student's t. `benchmarks/coverage.py` simulates
how often the intervals hold the truth, and the constants here rest on that.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from .matches import Matches, mean_of_classes, weighted

RESAMPLES = 400  # They give a standard error to within about 4 %.
_SEED = 0
_BATCH_SIZE = 50  # More would save little time, and a class's arrays would outgrow the processor's cache.
_FEW_DETECTIONS = 1000  # With fewer, one batch has all resamples.


FEWEST_IMAGES = 10  # A test set, or a class, with objects in fewer images gets no interval.
_TAIL = 0.025
# With `_TAIL`, an interval over many images covers about 94.5 %, and one over seeds alone 93.5 % at worst.
_SAFER_TAIL = 0.02
_LEAST_MARGIN = 0.005  # A narrower interval would be printed with no width.
# See `_unseen_variance`.
_UNSEEN_IMAGES = 3
_TELLING_IMAGES = 15
_LARGEST_UNSEEN_ERROR = 30


@dataclass(frozen=True)
class Resampled:
    """What intervals need of one evaluation. A *cell* is a class in an image that has objects of it."""

    classes: list[str]
    num_images: int
    grid: tuple[list[float], list[float]]  # The IoU thresholds and the recall points.
    ap: Any  # (1 + R, C) Each class's AP in percent on the test set itself, and then on each resample.
    # For each cell:
    cell_class: Any
    cell_image: Any
    cell_hits: Any  # Summed over the IoU thresholds.


def resampled(matches: Matches, advance: Callable[[int], None] = lambda count: None) -> Resampled:
    """Score an evaluation on resamples of its images.

    Evaluations of the same images get the same resamples, so their rows can be subtracted in pairs. After
    each batch of resamples, `advance` is called with its size.
    """
    num_images = len(matches.images)
    batches = [weighted(matches, np.ones((1, num_images), np.int32))]
    batch_size = RESAMPLES if len(matches.detection_image) < _FEW_DETECTIONS else _BATCH_SIZE
    for image_counts in _draw_batches(num_images, batch_size):
        batches.append(weighted(matches, image_counts))
        advance(len(image_counts))

    cells = np.unique(matches.object_class.astype(np.int64) * num_images + matches.object_image)
    hits = (matches.outcome == 1).sum(axis=0)  # (D,)
    detection_cell = matches.detection_class.astype(np.int64) * num_images + matches.detection_image
    places = np.searchsorted(cells, detection_cell[hits > 0])
    cell_hits = np.bincount(places, hits[hits > 0], len(cells))
    return Resampled(
        classes=matches.classes,
        num_images=num_images,
        grid=(matches.thresholds, matches.recall_points),
        ap=np.vstack(batches),
        cell_class=cells // num_images,
        cell_image=cells % num_images,
        cell_hits=cell_hits,
    )


def _draw_batches(num_images: int, batch_size: int) -> Iterator[Any]:
    """Yield (`batch_size`, I), with how often each image was drawn. The size has no effect on the draws."""
    generator = np.random.default_rng(_SEED)
    for _ in range(RESAMPLES // batch_size):
        drawn = generator.integers(num_images, size=(batch_size, num_images))
        yield np.array([np.bincount(row, minlength=num_images) for row in drawn], np.int32)


@dataclass(frozen=True)
class Change:
    """A score minus the baseline's, with its 95 % interval if there is one."""

    value: float
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class ImageError:
    """The standard error that the choice of test images gives a difference in AP."""

    standard_error: float
    num_images: int  # That hold an object which counts towards this AP.

    def margin(self, choices: int = 1) -> float:
        """Return one side of the interval. It is wider for the best of several `choices` (Bonferroni)."""
        return t_quantile(_SAFER_TAIL / choices, self.num_images - 1) * self.standard_error


def image_errors(
    baseline: Sequence[Resampled], other: Sequence[Resampled]
) -> tuple[ImageError, dict[str, ImageError]]:
    """Return the error of the difference between two sides' mean AP, and that of each class's by its name.

    All evaluations must have the same labels.
    """
    first = baseline[0]
    samples = np.mean([each.ap for each in other], axis=0) - np.mean([each.ap for each in baseline], axis=0)
    holding = np.bincount(first.cell_class, minlength=len(first.classes))  # Each class's number of images.
    is_disputed = np.ptp([each.cell_hits for each in (*baseline, *other)], axis=0) > 0
    disputed = np.bincount(first.cell_class[is_disputed], minlength=len(first.classes))

    labels = np.flatnonzero(holding)
    unseen = _unseen_variance(holding[labels], disputed[labels])
    per_class = {
        first.classes[label]: _error(samples[:, label], variance, int(holding[label]))
        for label, variance in zip(labels, unseen, strict=True)
    }

    whole = mean_of_classes(samples)
    num_images = len(np.unique(first.cell_image))
    num_disputed = len(np.unique(first.cell_image[is_disputed]))
    # A model may fail on a whole image, or on one class in it.
    variance = max(_unseen_variance(num_images, num_disputed), unseen.sum() / len(labels) ** 2)
    # The AP of a class in one or two images is biased, and that does not average out over many such classes.
    bias = whole[0] * np.mean(0.5 / holding[labels])
    return _error(whole, variance + bias**2, num_images), per_class


def _unseen_variance(num_images: Any, num_disputed: Any) -> Any:
    """Return the variance that stands for the kinds of image which the test set happens to lack.

    Resampling knows only the images that it is given: if two models agree on all of them, it finds no error.
    So a few images are assumed on which one model fails outright. They count for less, the more images are
    disputed, which is to say that the models find different numbers of objects in them.
    """
    variance = _UNSEEN_IMAGES * np.exp(-num_disputed / _TELLING_IMAGES) * (100 / num_images) ** 2
    return np.minimum(variance, _LARGEST_UNSEEN_ERROR**2)


def _error(samples: Any, further_variance: float, num_images: int) -> ImageError:
    """Return the error of `samples[0]`, which is of the test set itself, from the resamples after it.

    Deviations are taken from that value and not from the resamples' mean, since AP is biased on few objects.
    """
    variance = np.nanmean((samples[1:] - samples[0]) ** 2) * num_images / max(num_images - 1, 1)
    return ImageError(math.sqrt(variance + further_variance), num_images)


def between_checkpoints(value: float, error: ImageError | None, choices: tuple[int, int] = (1, 1)) -> Change:
    """Return a difference between two checkpoints, with its interval over test images if they are enough.

    `choices` says of how many evaluations on these images the baseline's and the other's were the best.
    """
    if error is None or error.num_images < FEWEST_IMAGES:
        return Change(value)
    return Change(value, value - error.margin(choices[1]), value + error.margin(choices[0]))


def between_groups(baseline: Sequence[float], other: Sequence[float], error: ImageError | None) -> Change:
    """Return the difference between two groups' mean scores, with its interval over seeds and test images.

    Without `error`, the interval is over the seeds alone. Each group's margin has its own degrees of freedom
    (Banerjee's interval), since Welch's pooled ones cover too little with two or three seeds.
    """
    value = float(np.mean(other) - np.mean(baseline))
    tail = _TAIL if error else _SAFER_TAIL
    margins = [_seed_margin(baseline, tail), _seed_margin(other, tail)]
    if error:
        if error.num_images < FEWEST_IMAGES:
            return Change(value)
        margins.append(error.margin())
    margin = math.hypot(*margins)
    if not margin >= _LEAST_MARGIN:  # Also if it is NaN.
        return Change(value)
    return Change(value, value - margin, value + margin)


def _seed_margin(scores: Sequence[float], tail: float) -> float:
    return t_quantile(tail, len(scores) - 1) * float(np.std(scores, ddof=1)) / math.sqrt(len(scores))


@cache
def t_quantile(tail: float, degrees: int) -> float:
    """Return the value that Student's t exceeds with the probability `tail`.

    With t = sqrt(degrees) * tan(angle), the angle's density is proportional to cos(angle) ** (degrees - 1).
    """
    widest = min(math.pi / 2, 10 / math.sqrt(degrees))  # The density is nil beyond.
    edges = np.linspace(0, widest, 2001)
    density = np.cos((edges[:-1] + edges[1:]) / 2) ** (degrees - 1)
    below = np.append(0, np.cumsum(density)) / density.sum()
    return math.sqrt(degrees) * math.tan(np.interp(1 - 2 * tail, below, edges))
