"""Matching one task's detections to its ground-truth objects, to tell true from false and found from missed.

In the comments on array shapes, D is the number of detections, G that of objects, C that of classes and T
that of IoU thresholds.
"""

from dataclasses import dataclass
from decimal import ROUND_FLOOR, Context
from functools import cached_property
from typing import Any

import numpy as np
from pycocotools import mask as masks

from ...upstream.evaluators import FinishedEvaluation
from .shapes import (
    Overlaps,
    Shapes,
    detections_of,
    objects_of,
    overlaps_within_classes,
    split_by_class,
    stable_argsort,
)

IOU = 0.5  # From this IoU on, a detection matches an object, in every part of the report but AP.
BACKGROUND_IOU = 0.1  # Up to this IoU, a detection has nothing to do with an object.
CONFIDENT = 0.5  # From this score on, the model counts as sure of a detection.


@dataclass(frozen=True)
class Ranking:
    """The counted detections of one class, or of all, by falling score. It gives a precision-recall curve."""

    scores: Any  # (D,)
    is_true: Any  # (D,) Whether each has matched an object.
    positives: int  # The number of objects that count.

    def counts(self, thresholds: Any) -> tuple[Any, Any]:
        """Return how many true and how many false detections detectron2 keeps at each score threshold.

        It keeps the scores above the threshold, which torch first rounds to the scores' precision.
        """
        thresholds = np.asarray(thresholds, _precision_of(self.scores)).astype(float)
        kept = np.searchsorted(-self.scores, -thresholds, side="left")
        true = np.searchsorted(np.flatnonzero(self.is_true), kept)
        return true, kept - true

    def best_f1(self) -> tuple[float, float | None]:
        """Return the best F1 and a score threshold that gives it, or 0 and None with no match."""
        lowest_kept = self.scores[self.is_true & np.isfinite(self.scores)]  # One for each cut worth trying.
        if not len(lowest_kept):
            return 0.0, None
        kept = np.searchsorted(-self.scores, -lowest_kept, side="right")  # Equal scores go together.
        true = np.searchsorted(np.flatnonzero(self.is_true), kept)
        f1 = 2 * true / (kept + self.positives)
        best = f1.argmax()
        lower = self.scores[self.scores < lowest_kept[best]]
        highest_dropped = float(lower[0]) if len(lower) else None
        return float(f1[best]), threshold_between(highest_dropped, float(lowest_kept[best]))


def threshold_between(dropped: float | None, kept: float) -> float:
    """Return a short decimal at which detectron2's `score > threshold` keeps one score and drops a lower one.

    With no lower score it is just under `kept`, since the evaluation has not seen what its own threshold
    dropped.
    """
    # torch rounds the threshold to the scores' type, and must not round it up to `kept`. In any type down to
    # bfloat16, the next lower number is no farther away than the last bit of `kept`, or than 1/128 of it.
    _, denominator = kept.as_integer_ratio()
    step = min(1 / denominator, max(abs(kept) / 128, 2**-24))
    if dropped is None:
        return _rounded_down(kept - 0.6 * step, 4)
    highest = kept - 0.6 * min(step, kept - dropped)
    candidates = (_rounded_down(highest, digits) for digits in range(1, 17))
    return next((each for each in candidates if each >= dropped), dropped)


def _rounded_down(value: float, digits: int) -> float:
    """Round down to a number of significant digits."""
    return float(Context(digits, ROUND_FLOOR).create_decimal_from_float(value))


def _precision_of(scores: Any) -> Any:
    """Return the narrowest of NumPy's float types that holds all these scores exactly."""
    with np.errstate(over="ignore", under="ignore"):
        for dtype in (np.float16, np.float32):
            if np.array_equal(scores.astype(dtype), scores, equal_nan=True):
                return dtype
    return float


class Matching:
    """One task's detections and objects, matched by COCO's rule. It keeps nothing large of the evaluator's.

    The matching is done again here, since detectron2's fast `COCOeval` keeps its own matches where Python
    cannot read them.
    """

    def __init__(self, evaluation: FinishedEvaluation) -> None:
        self.task = evaluation.task
        self.limit = evaluation.limit
        self.images = evaluation.images
        self.categories = evaluation.categories
        self.thresholds = [float(each) for each in evaluation.thresholds]
        self.recall_points = [float(each) for each in evaluation.recall_points]
        self.precision = 100 * evaluation.precision.mean(axis=1)  # (T, C) The evaluator's AP.
        self.objects = objects = objects_of(evaluation)
        self.detections = detections_of(evaluation)
        # (C,) The number of objects that count.
        self.positives = np.bincount(objects.label[~objects.ignored], minlength=len(self.categories))
        pairs = overlaps_within_classes(evaluation, self.detections, objects, min(IOU, *self.thresholds))
        # Each detection prefers an object that counts, then the higher IoU, and then the later object.
        preference = np.lexsort((-pairs.object, -pairs.iou, objects.ignored[pairs.object], pairs.detection))
        self._candidates = pairs[preference]
        self.matched_object, self.outcome = self.match(IOU)  # Both are (D,).

    @property
    def is_rotated(self) -> bool:
        return self.objects.box is None or self.detections.box is None

    def match(self, min_iou: float) -> tuple[Any, Any]:
        """Return two arrays (D,): each detection's object or -1, and its outcome.

        An outcome is 1 for a true detection, 0 for a false one, and -1 for one that does not count.
        """
        pairs = self._candidates[self._candidates.iou >= min(min_iou, 1 - 1e-10)]  # As in pycocotools.
        crowds = set(np.flatnonzero(self.objects.crowd).tolist())
        matched = pairs.match_greedily(len(self.detections), crowds)
        has_match = matched >= 0
        outcome = -self.detections.ignored.astype(np.int8)
        outcome[has_match] = np.where(self.objects.ignored[matched[has_match]], -1, 1)
        return matched, outcome

    @cached_property
    def by_class(self) -> Any:
        """(D,) The detections' rows by class, and then by falling score, with ties in COCO's order."""
        order = self.detections.by_score
        return order[stable_argsort(self.detections.label[order])]

    @cached_property
    def rankings(self) -> list[Ranking]:
        """The ranking of each class."""
        counted = self.by_class[self.outcome[self.by_class] >= 0]
        class_rows = split_by_class(counted, self.detections.label[counted], len(self.categories))
        return [self._ranking(rows, count) for rows, count in zip(class_rows, self.positives, strict=True)]

    @cached_property
    def overall(self) -> Ranking:
        """The ranking of all classes together."""
        order = self.detections.by_score
        return self._ranking(order[self.outcome[order] >= 0], self.positives.sum())

    @cached_property
    def score_threshold(self) -> float:
        """The score that a detection must exceed to appear in the confusion matrix and the pictures.

        It is `CONFIDENT`, unless the best F1 lies at a lower score, as it does early in training.
        """
        _, best = self.overall.best_f1()
        return CONFIDENT if best is None else min(CONFIDENT, best)

    @cached_property
    def is_shown(self) -> Any:
        """(D,) Whether each detection counts and is above `score_threshold`."""
        return (self.outcome >= 0) & (self.detections.score > self.score_threshold)

    @cached_property
    def is_false(self) -> Any:
        """(D,) Whether each detection is shown and matches no object."""
        return self.is_shown & (self.outcome == 0)

    @cached_property
    def is_missed(self) -> Any:
        """(G,) Whether each object counts, and no shown detection matches it."""
        is_missed = ~self.objects.ignored
        is_missed[self.matched_object[self.is_shown & ~self.is_false]] = False
        return is_missed

    @cached_property
    def overlaps(self) -> Overlaps:
        """All pairs that reach `BACKGROUND_IOU`, whatever their classes, by detection and then falling IoU.

        For an ignored object, `iou` is the share of the detection that lies in it. Computing this is the
        slow part of a report.
        """
        matrices = []
        first_detections = []
        first_objects = []
        for image in range(len(self.images)):
            detection_rows = self.detections.on(image)
            object_rows = self.objects.on(image)
            if detection_rows and object_rows:
                matrix = masks.iou(
                    self._regions(self.detections, detection_rows),
                    self._regions(self.objects, object_rows),
                    self.objects.ignored[object_rows].tolist(),
                )
                matrices.append(matrix)
                first_detections.append(detection_rows.start)
                first_objects.append(object_rows.start)
        pairs = Overlaps.from_matrices(matrices, first_detections, first_objects, BACKGROUND_IOU)
        return pairs[np.lexsort((pairs.object, -pairs.iou, pairs.detection))]

    def _regions(self, shapes: Shapes, rows: range) -> Any:
        """Return the masks or the boxes of these rows, as `masks.iou` takes them."""
        if self.task == "segm":
            return list(map(shapes.mask, rows))
        return shapes.box[rows.start : rows.stop]

    def _ranking(self, rows: Any, positives: Any) -> Ranking:
        return Ranking(self.detections.score[rows], self.outcome[rows] == 1, int(positives))
