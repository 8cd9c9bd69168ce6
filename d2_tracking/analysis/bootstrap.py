"""Average precision by COCO's rule, on an evaluation's images and on bootstrap resamples of them.

A resample draws as many images as there are, with replacement. Each detection and each object then counts as
often as its image was drawn, so nothing has to be matched again.

In the comments on array shapes, R is the number of resamples, I that of images, C that of classes and T that
of IoU thresholds. D is the number of one class's detections, and H that of its true ones, the hits.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .matches import Matches

RESAMPLES = 400  # They give a standard error to within about 4 %.
_SEED = 0
_BATCH_SIZE = 50  # More would save little time, and a class's arrays would outgrow the processor's cache.
_FEW_DETECTIONS = 1000  # With fewer, one batch has all resamples.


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


def mean_of_classes(scores: Any) -> Any:
    """Average (R, C) to (R,). As in COCO's AP, a class that has no object, and so is NaN, is left out."""
    with np.errstate(invalid="ignore"):
        return np.nansum(scores, axis=1) / (~np.isnan(scores)).sum(axis=1)


def weighted(matches: Matches, image_counts: Any) -> Any:
    """Return (R, C): each class's AP in percent, or NaN where the class has no object.

    `image_counts` is (R, I), and says how often each resample has each image.
    """
    scores = np.full((len(image_counts), len(matches.classes)), np.nan)
    class_starts = np.searchsorted(matches.detection_class, np.arange(len(matches.classes) + 1))  # (C + 1,)
    for label in np.unique(matches.object_class).tolist():
        object_images = matches.object_image[matches.object_class == label]
        positives = image_counts.take(object_images, axis=1).sum(axis=1)  # (R,)
        detections = slice(class_starts[label], class_starts[label + 1])
        weights = image_counts.take(matches.detection_image[detections], axis=1)  # (R, D)
        ap = _class_ap(weights, matches.outcome[:, detections], positives, matches.recall_points)  # (R,)
        scores[:, label] = np.where(positives > 0, ap, np.nan)
    return scores


def _draw_batches(num_images: int, batch_size: int) -> Iterator[Any]:
    """Yield (`batch_size`, I), with how often each image was drawn. The size has no effect on the draws."""
    generator = np.random.default_rng(_SEED)
    for _ in range(RESAMPLES // batch_size):
        drawn = generator.integers(num_images, size=(batch_size, num_images))
        yield np.array([np.bincount(row, minlength=num_images) for row in drawn], np.int32)


def _class_ap(weights: Any, outcomes: Any, positives: Any, recall_points: list[float]) -> Any:
    """Return (R,): one class's AP in percent on each resample, as the mean over the IoU thresholds.

    Precision peaks only at hits, so it is computed only there.

    Args:
        weights: (R, D), how often each detection counts. The detections are sorted by falling score.
        outcomes: (T, D), as in `Matches.outcome`.
        positives: (R,), the number of objects.
    """
    detections_before = _running_sum(weights)  # (R, D + 1)
    # Column n of these two is for n true detections: the recall, and how many recall points that reaches.
    recall = np.arange(positives.max() + 1) / np.maximum(positives, 1)[:, None]
    points_reached = np.searchsorted(recall_points, recall, side="right").astype(np.int16)
    total = np.zeros(len(weights))  # (R,) The sum of the precisions at all thresholds and recall points.
    for outcome in outcomes:
        hits = np.flatnonzero(outcome == 1)  # (H,)
        if not len(hits):
            continue
        ignored = np.flatnonzero(outcome == -1)
        # The rest are (R, H). The counts are of the detections up to and including each hit.
        num_true = _running_sum(weights.take(hits, axis=1))[:, 1:]
        num_ignored = _running_sum(weights.take(ignored, axis=1)).take(np.searchsorted(ignored, hits), axis=1)
        precision = num_true / np.maximum(detections_before.take(hits + 1, axis=1) - num_ignored, 1)
        envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]  # The best from each hit on.
        points = np.take_along_axis(points_reached, num_true, axis=1)
        new_points = np.diff(points, axis=1, prepend=np.int16(0))  # The recall points that each hit adds.
        total += np.einsum("ij,ij->i", envelope, new_points)
    return 100 * total / (len(outcomes) * len(recall_points))


def _running_sum(weights: Any) -> Any:
    """Turn (R, N) into (R, N + 1), where column n is the sum of a row's first n values."""
    sums = np.zeros((len(weights), weights.shape[1] + 1), np.int32)
    np.cumsum(weights, axis=1, dtype=np.int32, out=sums[:, 1:])
    return sums


def average_precision(is_true: Any, positives: int, recall_points: Sequence[float]) -> float:
    """Return one class's AP in percent at one IoU threshold, or 0 if the class has no object.

    `is_true` is (D,), for the detections that count, by falling score. `positives` is the number of objects.
    """
    if not positives:
        return 0.0
    hits = np.flatnonzero(is_true)  # (H,) Precision peaks only at these.
    num_true = np.arange(1, len(hits) + 1)  # (H,)
    precision = num_true / (hits + 1)  # (H,)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]  # (H,) The best precision from each hit on.
    # For each recall point, the first hit that reaches it. If none does, this is H, and the precision is 0.
    first_hit = np.searchsorted(num_true / positives, recall_points, side="left")
    return float(100 * np.append(envelope, 0)[first_hit].mean())
