"""Labels that are probably wrong, since a model is sure of something else."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
from pycocotools import mask as masks

from .matching import CONFIDENT, IOU, Matching

MOST_SUSPECTS = 50
UNLABELLED, OTHER_CLASS = "probably unlabelled", "probably another class"
_NEIGHBOUR_IOU = 0.3  # Up to this, a detection may lie beside a found object without being of it.
_SAME_PLACE = 0.5


class Suspect(NamedTuple):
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
