"""Why AP is low: the model's kinds of error, and labels that are probably wrong.

The six kinds are those of TIDE (Bolya et al., 2020), by the rules of its authors' tidecv. These differ from
COCO's in small ways. The limit on detections holds for an image, not for each class on it. A detection in a
crowd is counted as an error, though it costs no AP. A class with detections and no objects enters the mean
with an AP of 0.

A label is suspect if the model is sure of something else.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as masks

from ...analysis.bootstrap import average_precision
from .matching import BACKGROUND_IOU, CONFIDENT, IOU, Matching
from .shapes import Overlaps, order_of

KINDS = ("class", "location", "both", "duplicate", "background", "missed")
_CLASS, _LOCATION, _BOTH, _DUPLICATE, _BACKGROUND, _MISSED, _TRUE, _BEYOND_LIMIT = range(8)
_RECALL_POINTS = [step / 100 for step in range(101)]

MOST_SUSPECTS = 50
UNLABELLED, OTHER_CLASS = "probably unlabelled", "probably another class"
_NEIGHBOUR_IOU = 0.3  # Up to this, a detection may lie beside a found object without being of it.
_SAME_PLACE = 0.5


class ErrorKind(NamedTuple):
    name: str
    number: int
    gain: float | None  # In AP50, if this kind alone were fixed. None if no class would be left to score.


def error_kinds(matching: Matching) -> list[ErrorKind]:
    errors = _Errors(matching)
    before, kinds = errors.mean_precision(None), []
    for kind, name in enumerate(KINDS):
        number = errors.missed.sum() if kind == _MISSED else (errors.kind == kind).sum()
        after = errors.mean_precision(kind)
        gain = None if before is None or after is None else max(after - before, 0.0)
        kinds.append(ErrorKind(name, int(number), gain))
    return kinds


class _Errors:
    """Gives each detection its kind, and finds the objects that are missed outright."""

    def __init__(self, matching: Matching) -> None:
        self._matching = matching
        detections, objects, count = matching.detections, matching.objects, len(matching.detections)
        is_within = np.arange(count) - np.searchsorted(detections.image, detections.image) < matching.limit
        pairs = matching.overlaps[is_within[matching.overlaps.detection]]
        is_same = detections.label[pairs.detection] == objects.label[pairs.object]
        is_real = ~objects.ignored[pairs.object]
        own, other = pairs[is_real & is_same], pairs[is_real & ~is_same]
        found = own[own.iou >= IOU].assign(count)
        (own_iou, own_object), (other_iou, other_object) = _best(own, count), _best(other, count)
        rules = {
            _BEYOND_LIMIT: ~is_within,
            _TRUE: found >= 0,
            _LOCATION: (own_iou >= BACKGROUND_IOU) & (own_iou <= IOU),
            _CLASS: other_iou >= IOU,
            _DUPLICATE: own_iou >= IOU,
            _BACKGROUND: np.maximum(own_iou, other_iou) <= BACKGROUND_IOU,
        }
        self.kind = np.select(list(rules.values()), list(rules), _BOTH)

        is_excused = detections.ignored.copy()
        is_excused[pairs.detection[~is_real & is_same & (pairs.iou > IOU)]] = True
        self._counts = (found >= 0) | (is_within & ~is_excused)

        # Of the class and location errors that point at one free object, the surest would find it if fixed.
        target = np.select([self.kind == _LOCATION, self.kind == _CLASS], [own_object, other_object], -1)
        self.missed = ~objects.ignored
        self.missed[found[found >= 0]] = False
        pointing = np.flatnonzero(target >= 0)
        pointing = pointing[self.missed[target[pointing]]]
        self._claimed, firsts = np.unique(target[pointing], return_index=True)
        self._claimants = pointing[firsts]
        self.missed[self._claimed] = False
        # Once it has fixed something, tidecv puts errors ahead of true detections with the same score.
        self._errors_first = np.lexsort((self.kind == _TRUE, -detections.score))

    def mean_precision(self, fixed: int | None) -> float | None:
        """Return the mean AP50 with one kind of error fixed, or with none."""
        objects, classes = self._matching.objects, len(self._matching.categories)
        label, is_true = self._matching.detections.label.copy(), self.kind == _TRUE
        counts, positives, order = self._counts, self._matching.positives, self._matching.detections.by_score
        if fixed is not None:
            is_mended = self.kind[self._claimants] == fixed
            mended = self._claimants[is_mended]
            label[mended], is_true[mended] = objects.label[self._claimed[is_mended]], True
            counts, order = (counts & (self.kind != fixed)) | is_true, self._errors_first
        if fixed == _MISSED:
            positives = positives - np.bincount(objects.label[self.missed], minlength=classes)
        order = order[counts[order]]
        order = order[order_of(label[order])]
        hits = np.split(is_true[order], np.searchsorted(label[order], np.arange(1, classes)))
        scores = [
            average_precision(each, count, _RECALL_POINTS)
            for each, count in zip(hits, positives.tolist(), strict=True)
            if len(each) or count
        ]
        return sum(scores) / len(scores) if scores else None


def _best(pairs: Overlaps, count: int) -> tuple[Any, Any]:
    """Return each detection's highest IoU among sorted pairs or else 0, and that object or else -1."""
    iou, target = np.zeros(count), np.full(count, -1)
    detections, firsts = np.unique(pairs.detection, return_index=True)
    iou[detections], target[detections] = pairs.iou[firsts], pairs.object[firsts]
    return iou, target


class Suspect(NamedTuple):
    """A label that is probably wrong."""

    weight: float  # By how much the model prefers its own view, from 0 to 1.
    detection: int
    object: int | None  # None if a label seems to be missing.

    @property
    def reason(self) -> str:
        return UNLABELLED if self.object is None else OTHER_CLASS


def suspects(matching: Matching) -> list[Suspect]:
    """Return the likeliest first. Neither reason can push the other below half of the list."""
    reasons = [list(islice(find(matching), MOST_SUSPECTS)) for find in (_unlabelled, _of_another_class)]
    half = MOST_SUSPECTS // 2
    rest = sorted((each for found in reasons for each in found[half:]), key=lambda each: -each.weight)
    chosen = [*reasons[0][:half], *reasons[1][:half], *rest][:MOST_SUSPECTS]
    return sorted(chosen, key=lambda each: -each.weight)


def _unlabelled(matching: Matching) -> Iterator[Suspect]:
    """Yield sure, false detections that no object or crowd explains, one for each place."""
    detections, pairs = matching.detections, matching.overlaps
    is_suspect = (
        (matching.outcome == 0) & (detections.score >= CONFIDENT) & (detections.box[:, 2:] > 0).all(1)
    )
    # An object that nothing has found explains even a poor box of its class.
    is_same = detections.label[pairs.detection] == matching.objects.label[pairs.object]
    explains = (pairs.iou > _NEIGHBOUR_IOU) | (is_same & matching.missed[pairs.object])
    is_suspect[pairs.detection[explains]] = False
    places = np.flatnonzero(is_suspect)
    chosen: dict[int, list[int]] = {}
    for place in places[np.argsort(-detections.score[places], kind="stable")].tolist():
        earlier = chosen.setdefault(detections.image[place], [])
        overlaps = masks.iou(detections.box[[place]], detections.box[earlier], [False] * len(earlier))
        if np.max(overlaps, initial=0) < _SAME_PLACE:
            earlier.append(place)
            yield Suspect(float(detections.score[place]), place, None)


def _of_another_class(matching: Matching) -> Iterator[Suspect]:
    """Yield objects on which a detection of another class scores higher than any of their own."""
    detections, objects = matching.detections, matching.objects
    pairs = matching.overlaps[(matching.overlaps.iou >= IOU) & ~objects.ignored[matching.overlaps.object]]
    is_same = detections.label[pairs.detection] == objects.label[pairs.object]
    support = np.zeros(len(objects))
    np.fmax.at(support, pairs.object[is_same], detections.score[pairs.detection[is_same]])
    # A detection that also lies on an object of its own class is no evidence against this one.
    is_free = matching.outcome == 0
    is_free[pairs.detection[is_same]] = False
    rivals = pairs[is_free[pairs.detection] & (detections.score[pairs.detection] >= CONFIDENT)]
    for side in ("detection", "object"):  # Each detection's closest object, then each object's surest rival.
        rivals = rivals[np.unique(getattr(rivals, side), return_index=True)[1]]
    weights = detections.score[rivals.detection] - support[rivals.object]
    for place in np.argsort(-weights, kind="stable")[: (weights > 0).sum()]:
        yield Suspect(float(weights[place]), int(rivals.detection[place]), int(rivals.object[place]))
