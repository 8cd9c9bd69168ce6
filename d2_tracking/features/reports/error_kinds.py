"""Explaining a low AP: the model's kinds of error, and the labels that are probably wrong.

The six kinds are those of TIDE (Bolya et al., 2020), by the rules of its authors' tidecv. These differ from
COCO's in small ways:

- The limit on detections holds for an image, not for each class on it.
- A detection in a crowd is counted as an error, though it costs no AP.

Unlike in tidecv, each mean is over the classes of COCO's AP: those that have objects.

A label is suspect if a confident detection contradicts it.

In the comments on array shapes, D is the number of detections, G that of objects, C that of classes and P
that of overlapping pairs.
"""

from collections.abc import Iterator
from itertools import islice
from operator import attrgetter
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as masks

from ...analysis.matches import average_precision
from .matching import BACKGROUND_IOU, CONFIDENT, IOU, Matching
from .shapes import Overlaps, position_among_equals, split_by_class, stable_argsort

KINDS = ("class", "location", "both", "duplicate", "background", "missed")
# The indices of `KINDS`, and two more codes for detections that are no errors.
_CLASS, _LOCATION, _BOTH, _DUPLICATE, _BACKGROUND, _MISSED, _TRUE, _BEYOND_LIMIT = range(8)
_RECALL_POINTS = [step / 100 for step in range(101)]

MOST_SUSPECTS = 50
_NEIGHBOUR_IOU = 0.3  # Up to this IoU with a found object, a detection may be of an unlabelled neighbour.
_SAME_PLACE_IOU = 0.5  # From this IoU on, two detections are taken to be of the same unlabelled object.


class ErrorKind(NamedTuple):
    """One row of the table of errors."""

    name: str
    number: int
    gain: float | None  # In AP50, if this kind alone were fixed. None if the test set has no object.


def error_kinds(matching: Matching) -> list[ErrorKind]:
    """Count the errors of each kind, and compute the AP50 that fixing them would gain."""
    errors = _Errors(matching)
    before = errors.precisions(None)
    kinds = []
    for kind, name in enumerate(KINDS):
        is_of_kind = errors.is_missed if kind == _MISSED else errors.kind == kind
        gain = None
        if before:
            gain = max(fmean(errors.precisions(kind)) - fmean(before), 0.0)
        kinds.append(ErrorKind(name, int(is_of_kind.sum()), gain))
    return kinds


class _Errors:
    """TIDE's classification of a matching's errors.

    Attributes:
        kind: (D,) each detection's code, such as `_LOCATION` or `_TRUE`.
        is_missed: (G,) whether each object is unmatched, with no class or location error pointing at it.
    """

    def __init__(self, matching: Matching) -> None:
        self._matching = matching
        detections = matching.detections
        objects = matching.objects
        is_within_limit = position_among_equals(detections.image) < matching.limit  # (D,)
        pairs = matching.overlaps[is_within_limit[matching.overlaps.detection]]
        is_same_class = detections.label[pairs.detection] == objects.label[pairs.object]  # (P,)
        is_crowd = objects.ignored[pairs.object]  # (P,) TIDE treats every ignored object as a crowd.
        same_class = pairs[~is_crowd & is_same_class]
        other_class = pairs[~is_crowd & ~is_same_class]

        # All of these are (D,). A detection takes the first kind whose rule fits.
        matched = same_class[same_class.iou >= IOU].match_greedily(len(detections))
        has_match = matched >= 0
        own_iou, own_object = _closest_objects(same_class, len(detections))
        other_iou, other_object = _closest_objects(other_class, len(detections))
        rules = {
            _BEYOND_LIMIT: ~is_within_limit,
            _TRUE: has_match,
            _LOCATION: (own_iou >= BACKGROUND_IOU) & (own_iou <= IOU),
            _CLASS: other_iou >= IOU,
            _DUPLICATE: own_iou >= IOU,
            _BACKGROUND: np.maximum(own_iou, other_iou) <= BACKGROUND_IOU,
        }
        self.kind = np.select(list(rules.values()), list(rules), _BOTH)

        # An error costs no AP if its detection is ignored, or lies in a crowd of its class.
        is_excused = detections.ignored.copy()  # (D,)
        is_excused[pairs.detection[is_crowd & is_same_class & (pairs.iou > IOU)]] = True
        self._is_scored = has_match | (is_within_limit & ~is_excused)  # (D,)

        # A class or location error points at an object. Of those that point at the same unmatched object,
        # the one with the highest score would match it once fixed.
        target = np.select([self.kind == _LOCATION, self.kind == _CLASS], [own_object, other_object], -1)
        self.is_missed = ~objects.ignored
        self.is_missed[matched[has_match]] = False
        pointing = np.flatnonzero(target >= 0)
        pointing = pointing[self.is_missed[target[pointing]]]
        self._fixable_objects, firsts = np.unique(target[pointing], return_index=True)
        self._fixable_detections = pointing[firsts]  # One for each of `_fixable_objects`.
        self.is_missed[self._fixable_objects] = False

        # Once it has fixed something, tidecv puts errors ahead of true detections with the same score.
        self._order_after_fixing = np.lexsort((self.kind == _TRUE, -detections.score))  # (D,)

    def precisions(self, fixed: int | None) -> list[float]:
        """Return the AP50 of each class that has objects, with the errors of one kind fixed, or with none."""
        matching = self._matching
        num_classes = len(matching.categories)
        label = matching.detections.label.copy()  # (D,)
        is_true = self.kind == _TRUE  # (D,)
        is_scored = self._is_scored
        order = matching.detections.by_score
        positives = matching.positives  # (C,)
        if fixed is not None:
            # The errors of this kind that can match an object do so, and the others are dropped.
            is_fixed = self.kind[self._fixable_detections] == fixed
            fixed_detections = self._fixable_detections[is_fixed]
            label[fixed_detections] = matching.objects.label[self._fixable_objects[is_fixed]]
            is_true[fixed_detections] = True
            is_scored = (is_scored & (self.kind != fixed)) | is_true
            order = self._order_after_fixing
        if fixed == _MISSED:
            positives = positives - np.bincount(matching.objects.label[self.is_missed], minlength=num_classes)

        order = order[is_scored[order]]
        order = order[stable_argsort(label[order])]  # By class, and then by falling score.
        class_hits = split_by_class(is_true[order], label[order], num_classes)
        scores = []
        for index in np.flatnonzero(matching.positives):
            if positives[index]:
                scores.append(average_precision(class_hits[index], int(positives[index]), _RECALL_POINTS))
            else:  # All its objects were missed, so finding them gains its whole AP.
                scores.append(100.0)
        return scores


def _closest_objects(pairs: Overlaps, num_detections: int) -> tuple[Any, Any]:
    """Return two arrays (D,): each detection's highest IoU and that object, or 0 and -1 if it is in no pair.

    Each detection's pairs must be sorted by falling IoU.
    """
    detections, firsts = np.unique(pairs.detection, return_index=True)
    iou = np.zeros(num_detections)
    iou[detections] = pairs.iou[firsts]
    closest = np.full(num_detections, -1)
    closest[detections] = pairs.object[firsts]
    return iou, closest


class Suspect(NamedTuple):
    """A label that is probably wrong or missing, with the detection that says so."""

    weight: float  # By how much the model prefers its own view, from 0 to 1.
    detection: int
    object: int | None  # None if a label seems to be missing.

    @property
    def reason(self) -> str:
        return "probably unlabelled" if self.object is None else "probably another class"


def find_suspects(matching: Matching) -> list[Suspect]:
    """Return the suspect labels, the likeliest first. Each of the two reasons may claim half of the list."""
    unlabelled = list(islice(_unlabelled(matching), MOST_SUSPECTS))
    mislabelled = list(islice(_mislabelled(matching), MOST_SUSPECTS))
    half = MOST_SUSPECTS // 2
    rest = sorted(unlabelled[half:] + mislabelled[half:], key=attrgetter("weight"), reverse=True)
    chosen = unlabelled[:half] + mislabelled[:half] + rest
    return sorted(chosen[:MOST_SUSPECTS], key=attrgetter("weight"), reverse=True)


def _unlabelled(matching: Matching) -> Iterator[Suspect]:
    """Yield the confident false detections that no object or crowd explains, by falling score.

    Of several at the same spot, only the first is yielded.
    """
    detections = matching.detections
    pairs = matching.overlaps
    has_area = (detections.box[:, 2:] > 0).all(axis=1)  # (D,)
    is_suspect = (matching.outcome == 0) & (detections.score >= CONFIDENT) & has_area
    # A missed object explains even a poor box of its class.
    is_same_class = detections.label[pairs.detection] == matching.objects.label[pairs.object]  # (P,)
    is_explained = (pairs.iou > _NEIGHBOUR_IOU) | (is_same_class & matching.is_missed[pairs.object])  # (P,)
    is_suspect[pairs.detection[is_explained]] = False

    rows = np.flatnonzero(is_suspect)
    rows = rows[np.argsort(-detections.score[rows], kind="stable")]
    yielded_by_image: dict[int, list[int]] = {}
    for row in rows.tolist():
        earlier = yielded_by_image.setdefault(detections.image[row], [])
        ious = masks.iou(detections.box[[row]], detections.box[earlier], [False] * len(earlier))
        if np.max(ious, initial=0) < _SAME_PLACE_IOU:
            earlier.append(row)
            yield Suspect(float(detections.score[row]), row, None)


def _mislabelled(matching: Matching) -> Iterator[Suspect]:
    """Yield the objects on which a detection of another class outscores all of the labelled class.

    The largest margin comes first.
    """
    detections = matching.detections
    objects = matching.objects
    pairs = matching.overlaps
    pairs = pairs[(pairs.iou >= IOU) & ~objects.ignored[pairs.object]]
    agreeing = pairs[detections.label[pairs.detection] == objects.label[pairs.object]]
    own_score = np.zeros(len(objects))  # (G,) The highest score of a detection of the object's class on it.
    np.fmax.at(own_score, agreeing.object, detections.score[agreeing.detection])

    is_rival = (matching.outcome == 0) & (detections.score >= CONFIDENT)  # (D,)
    # A detection that also lies on an object of its own class is no evidence against another object.
    is_rival[agreeing.detection] = False
    rivals = pairs[is_rival[pairs.detection]]
    rivals = rivals[np.unique(rivals.detection, return_index=True)[1]]  # Each detection's closest object.
    rivals = rivals[np.unique(rivals.object, return_index=True)[1]]  # Each object's highest-scoring rival.

    margins = detections.score[rivals.detection] - own_score[rivals.object]
    largest_first = np.argsort(-margins, kind="stable")
    for index in largest_first[: (margins > 0).sum()]:
        yield Suspect(float(margins[index]), int(rivals.detection[index]), int(rivals.object[index]))
