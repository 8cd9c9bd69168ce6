"""What an evaluation found, missed and made up, for one task."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from pycocotools import mask as masks

from ..compat import evaluators
from ..compat.evaluators import Annotation, Pairing

_IOU = 0.5
_CONFIDENT = 0.5


@dataclass(frozen=True)
class Ranking:
    """Detections by falling score, and whether each found an object."""

    scores: Any
    hits: Any
    positives: int

    @classmethod
    def of(cls, pairings: list[Pairing]) -> "Ranking":
        pairs = [(found["score"], match != 0) for each in pairings for found, match in each.detections]
        table = np.array(sorted(pairs, reverse=True), dtype=float).reshape(-1, 2)
        return cls(table[:, 0], table[:, 1], sum(len(each.truths) for each in pairings))

    def counts(self, thresholds: Any) -> tuple[Any, Any]:
        """True and false detections that score at least each threshold."""
        kept = np.searchsorted(-self.scores, -np.asarray(thresholds), side="right")
        true = np.concatenate([[0], np.cumsum(self.hits)]).astype(int)[kept]
        return true, kept - true

    def best_f1(self) -> tuple[float, float | None]:
        """Return the best F1, and the highest score threshold that gives it if anything was found."""
        if not self.hits.any():
            return 0.0, None
        true, false = self.counts(self.scores)
        f1 = 2 * true / (true + false + self.positives)
        return float(f1.max()), float(self.scores[f1.argmax()])


@dataclass(frozen=True)
class ImageOutcome:
    """One image, with the detections above a threshold."""

    truths: list[Annotation]
    found: list[Annotation]
    false: list[Annotation]
    missed: list[Annotation]

    def confusions(self) -> Iterator[tuple[int | None, int | None]]:
        """(true, predicted) category ids; None is the background. A false box on a missed one is a mix-up."""
        yield from ((each["category_id"], each["category_id"]) for each in self.found)
        left = set(range(len(self.missed)))
        overlaps = np.zeros((len(self.false), len(self.missed)))
        if overlaps.size:
            boxes = (np.array([each["bbox"] for each in side], float) for side in (self.false, self.missed))
            overlaps = masks.iou(*boxes, [0] * len(self.missed))
        for detection, row in zip(self.false, overlaps, strict=True):
            predicted = detection["category_id"]
            near = np.flatnonzero(row >= _IOU).tolist()
            near = [
                place for place in near if place in left and self.missed[place]["category_id"] != predicted
            ]
            place = max(near, key=row.__getitem__, default=-1)
            left.discard(place)
            yield self.missed[place]["category_id"] if near else None, predicted
        yield from ((self.missed[place]["category_id"], None) for place in left)


@dataclass
class Matching:
    categories: list[int]
    # In percent, by category: AP, AP50, AP75 and the recall at IoU 0.5. Only for those with objects.
    scores: dict[int, list[float]] = field(default_factory=dict)
    by_class: dict[int, list[Pairing]] = field(default_factory=lambda: defaultdict(list))
    by_image: dict[Any, list[Pairing]] = field(default_factory=lambda: defaultdict(list))

    @classmethod
    def of(cls, evaluation: Any) -> "Matching":
        categories, precision, recall = evaluators.accumulated(evaluation)
        matching = cls([int(category) for category in categories])
        for image, category, pairing in evaluators.pairings(evaluation):
            matching._add(image, category, pairing)
        for place, category in enumerate(matching.categories):
            if recall[0, place] > -1:
                curves = precision[:, :, place]
                values = curves.mean(), curves[0].mean(), curves[5].mean(), recall[0, place]
                matching.scores[category] = [float(value * 100) for value in values]
        return matching

    @classmethod
    def of_nothing(cls, truth: Any, task: str) -> "Matching":
        """Neither pycocotools nor the LVIS API takes an empty list of detections."""
        matching = cls(sorted(truth.cats))
        for each in truth.anns.values():
            counts = not each.get("iscrowd") and (task != "keypoints" or each.get("num_keypoints"))
            if counts and each["image_id"] in truth.imgs:
                matching._add(each["image_id"], each["category_id"], Pairing([each], []))
                matching.scores[each["category_id"]] = [0.0] * 4
        return matching

    def _add(self, image: Any, category: int, pairing: Pairing) -> None:
        self.by_class[category].append(pairing)
        self.by_image[image].append(pairing)

    @cached_property
    def rankings(self) -> dict[int, Ranking]:
        return {category: Ranking.of(self.by_class[category]) for category in self.categories}

    @cached_property
    def overall(self) -> Ranking:
        return Ranking.of([each for category in self.categories for each in self.by_class[category]])

    @cached_property
    def threshold(self) -> float:
        """Which detections count in the confusion matrix and the pictures. Lowered for a timid model."""
        best = self.overall.best_f1()[1]
        return _CONFIDENT if best is None else min(_CONFIDENT, best)

    @cached_property
    def outcomes(self) -> dict[Any, ImageOutcome]:
        return {image: self._outcome(self.by_image[image]) for image in sorted(self.by_image)}

    def commonest(self, count: int) -> list[int]:
        """Return the classes with the most objects, in the data set's order and alike at every evaluation."""
        sizes = Counter({category: ranking.positives for category, ranking in self.rankings.items()})
        return sorted(category for category, _ in sizes.most_common(count))

    def _outcome(self, pairings: list[Pairing]) -> ImageOutcome:
        kept = [pair for each in pairings for pair in each.detections if pair[0]["score"] >= self.threshold]
        kept.sort(key=lambda pair: -pair[0]["score"])
        truths = [truth for each in pairings for truth in each.truths]
        matched = {match for _, match in kept if match}
        return ImageOutcome(
            truths,
            found=[detection for detection, match in kept if match],
            false=[detection for detection, match in kept if not match],
            missed=[truth for truth in truths if truth["id"] not in matched],
        )
