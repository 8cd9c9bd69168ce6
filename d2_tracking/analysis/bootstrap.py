"""Average precision by COCO's rule, on an evaluation's images and on resamples of them.

A resample draws as many images as there are, with replacement. Each detection and each object then counts as
often as its image was drawn, so nothing has to be matched again.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from .matches import Matches

RESAMPLES = 1000
_SEED = 0
_AT_ONCE = 50  # More would save little time, and a class's arrays would outgrow the processor's cache.


def resampled(matches: Matches, advance: Callable[[int], None] = lambda count: None) -> Any:
    """Return AP in percent, with a row for each resample and a column for each class.

    Evaluations of the same images get the same resamples, so their rows are pairs. `advance` is told how
    many more are done.
    """
    rows = []
    for counts in _draws(len(matches.images)):
        rows.append(weighted(matches, counts))
        advance(len(counts))
    return np.vstack(rows)


def interval(values: Any) -> tuple[float, float] | tuple[None, None]:
    """Return the range of the middle 95 % of those values that are defined."""
    defined = values[~np.isnan(values)]
    if not len(defined):
        return None, None
    low, high = np.percentile(defined, [2.5, 97.5])
    return float(low), float(high)


def mean_of_classes(rows: Any) -> Any:
    """Return each row's mean. As in COCO's AP, a class that has no object is left out."""
    with np.errstate(invalid="ignore"):
        return np.nansum(rows, axis=1) / (~np.isnan(rows)).sum(axis=1)


def weighted(matches: Matches, counts: Any) -> Any:
    """Return each class's AP for each row of `counts`, which says how often each image counts.

    It is NaN where a class has no object.
    """
    scores = np.full((len(counts), len(matches.classes)), np.nan)
    bounds = np.searchsorted(matches.detection_class, np.arange(len(matches.classes) + 1))
    for label in np.unique(matches.object_class).tolist():
        positives = counts.take(matches.object_image[matches.object_class == label], axis=1).sum(axis=1)
        own = slice(bounds[label], bounds[label + 1])
        weights = counts.take(matches.detection_image[own], axis=1)
        values = _of_class(weights, matches.outcome[:, own], positives, matches.recall_points)
        scores[:, label] = np.where(positives > 0, values, np.nan)
    return scores


def _draws(images: int) -> Iterator[Any]:
    generator = np.random.default_rng(_SEED)
    for _ in range(RESAMPLES // _AT_ONCE):
        drawn = generator.integers(images, size=(_AT_ONCE, images))
        yield np.array([np.bincount(row, minlength=images) for row in drawn], np.int32)


def _of_class(weights: Any, outcomes: Any, positives: Any, recall_points: list[float]) -> Any:
    """Return COCO's AP, as the mean over the thresholds. Precision peaks only at true detections."""
    seen, total = _running_sum(weights), np.zeros(len(weights))
    # How many recall points each number of true detections reaches.
    recall = np.arange(positives.max() + 1) / np.maximum(positives, 1)[:, None]
    reached = np.searchsorted(recall_points, recall, side="right").astype(np.int16)
    for outcome in outcomes:
        hits, ignored = np.flatnonzero(outcome == 1), np.flatnonzero(outcome == -1)
        if not len(hits):
            continue
        true = _running_sum(weights.take(hits, axis=1))[:, 1:]
        uncounted = _running_sum(weights.take(ignored, axis=1)).take(np.searchsorted(ignored, hits), axis=1)
        precision = true / np.maximum(seen.take(hits + 1, axis=1) - uncounted, 1)
        envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
        new_points = np.diff(np.take_along_axis(reached, true, axis=1), axis=1, prepend=np.int16(0))
        total += np.einsum("ij,ij->i", envelope, new_points)
    return 100 * total / (len(outcomes) * len(recall_points))


def _running_sum(weights: Any) -> Any:
    """Return each row's sums of its first 0, 1, 2 and so on values."""
    sums = np.zeros((len(weights), weights.shape[1] + 1), np.int32)
    np.cumsum(weights, axis=1, dtype=np.int32, out=sums[:, 1:])
    return sums


def average_precision(hits: Any, positives: int, recall_points: Sequence[float]) -> float:
    """Return one class's AP in percent. `hits` tells of each detection, by falling score, if it is true."""
    if not positives:
        return 0.0
    places = np.flatnonzero(hits)  # Precision peaks only at true detections.
    true = np.arange(1, len(places) + 1)
    envelope = np.maximum.accumulate((true / (places + 1))[::-1])[::-1]
    reached = np.searchsorted(true / positives, recall_points, side="left")
    return float(100 * np.append(envelope, 0)[reached].mean())
