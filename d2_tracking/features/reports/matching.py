"""What an evaluation found, missed and made up, for one task."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from pycocotools import mask as masks

from ...upstream.evaluators import FinishedEvaluation
from .shapes import Overlaps, Shapes, detections_of, objects_of, order_of, overlaps_within_classes

IOU = 0.5
BACKGROUND_IOU = 0.1
CONFIDENT = 0.5


@dataclass(frozen=True)
class Ranking:
    """Detections by falling score, and whether each found an object."""

    scores: Any
    hits: Any
    positives: int

    def counts(self, thresholds: Any) -> tuple[Any, Any]:
        """Return how many true and false detections score at least each threshold."""
        kept = np.searchsorted(-self.scores, -np.asarray(thresholds), side="right")
        true = np.searchsorted(np.flatnonzero(self.hits), kept)
        return true, kept - true

    def best_f1(self) -> tuple[float, float | None]:
        """Return the best F1, and the highest score threshold that gives it if anything was found."""
        if not len(thresholds := self.scores[self.hits & ~np.isnan(self.scores)]):
            return 0.0, None
        true, false = self.counts(thresholds)
        f1 = 2 * true / (true + false + self.positives)
        return float(f1.max()), float(thresholds[f1.argmax()])


class Matching:
    """Pairs detections with objects by COCO's rule, and refers to nothing large of the evaluator's.

    detectron2's fast `COCOeval` keeps its own matches where Python cannot read them.
    """

    def __init__(self, evaluation: FinishedEvaluation) -> None:
        self.task, self.limit = evaluation.task, evaluation.limit
        self.images, self.categories = evaluation.images, evaluation.categories
        self.thresholds = [float(each) for each in evaluation.thresholds]
        self.recall_points = [float(each) for each in evaluation.recall_points]
        # The evaluator's AP, by threshold and class.
        self.precision = 100 * evaluation.precision.mean(axis=1)
        self.objects = objects = objects_of(evaluation)
        self.detections = detections_of(evaluation)
        self.positives = np.bincount(objects.label[~objects.ignored], minlength=len(self.categories))
        pairs = overlaps_within_classes(evaluation, self.detections, objects, min(IOU, *self.thresholds))
        # Each detection prefers an object that counts, then the higher IoU, and then the later object.
        self._pairs = pairs[
            np.lexsort((-pairs.object, -pairs.iou, objects.ignored[pairs.object], pairs.detection))
        ]

    @property
    def is_rotated(self) -> bool:
        return self.objects.box is None or self.detections.box is None

    def match(self, threshold: float) -> tuple[Any, Any]:
        """Return each detection's object or -1, and its outcome: 1 true, 0 false, or -1 uncounted."""
        pairs = self._pairs[self._pairs.iou >= min(threshold, 1 - 1e-10)]
        found = pairs.assign(len(self.detections), np.flatnonzero(self.objects.crowd).tolist())
        outcome = -self.detections.ignored.astype(np.int8)
        outcome[found >= 0] = np.where(self.objects.ignored[found[found >= 0]], -1, 1)
        return found, outcome

    @cached_property
    def _at_half(self) -> tuple[Any, Any]:
        return self.match(IOU)

    @property
    def found(self) -> Any:
        """Each detection's object at IoU 0.5, or -1."""
        return self._at_half[0]

    @property
    def outcome(self) -> Any:
        """Each detection's outcome at IoU 0.5."""
        return self._at_half[1]

    @cached_property
    def by_class(self) -> Any:
        """The detections' places by class, and then by falling score, with ties in COCO's order."""
        order = self.detections.by_score
        return order[order_of(self.detections.label[order])]

    @cached_property
    def rankings(self) -> list[Ranking]:
        order = self.by_class[self.outcome[self.by_class] >= 0]
        ends = np.searchsorted(self.detections.label[order], np.arange(1, len(self.categories)))
        return [self._ranking(*each) for each in zip(np.split(order, ends), self.positives, strict=True)]

    @cached_property
    def overall(self) -> Ranking:
        order = self.detections.by_score
        return self._ranking(order[self.outcome[order] >= 0], self.positives.sum())

    @cached_property
    def threshold(self) -> float:
        """From which score detections count in the matrix and the pictures. It is lower for a timid model."""
        best = self.overall.best_f1()[1]
        return CONFIDENT if best is None else min(CONFIDENT, best)

    @cached_property
    def shown(self) -> Any:
        """Whether each detection counts and reaches `threshold`."""
        return (self.outcome >= 0) & (self.detections.score >= self.threshold)

    @cached_property
    def false(self) -> Any:
        return self.shown & (self.outcome == 0)

    @cached_property
    def missed(self) -> Any:
        """Whether each object counts, and no detection that reaches `threshold` has found it."""
        missed = ~self.objects.ignored
        missed[self.found[self.shown & ~self.false]] = False
        return missed

    @cached_property
    def overlaps(self) -> Overlaps:
        """All pairs that are more than background to each other, whatever their classes, the best first.

        For an ignored object, `iou` is the share of the detection that lies in it. This is the slow part.
        """
        matrices, rows, columns = [], [], []
        for image in range(len(self.images)):
            if (found := self.detections.on(image)) and (labelled := self.objects.on(image)):
                outlines = self._outlines(self.detections, found), self._outlines(self.objects, labelled)
                matrices.append(masks.iou(*outlines, self.objects.ignored[labelled].tolist()))
                rows.append(found.start)
                columns.append(labelled.start)
        pairs = Overlaps.of(matrices, rows, columns, BACKGROUND_IOU)
        return pairs[np.lexsort((pairs.object, -pairs.iou, pairs.detection))]

    def _outlines(self, shapes: Shapes, places: range) -> Any:
        return (
            list(map(shapes.mask, places)) if self.task == "segm" else shapes.box[places.start : places.stop]
        )

    def _ranking(self, order: Any, positives: Any) -> Ranking:
        return Ranking(self.detections.score[order], self.outcome[order] == 1, int(positives))
