"""A matching in the form in which a run keeps it."""

import hashlib
import json
from collections.abc import Sequence

import numpy as np

from ...analysis.matches import Matches
from .matching import Matching


def to_keep(
    matching: Matching, dataset: str, task: str, iteration: int, segment: int, names: Sequence[str]
) -> Matches:
    objects, detections, order = matching.objects, matching.detections, matching.by_class
    return Matches(
        dataset=dataset,
        task=task,
        iteration=iteration,
        segment=segment,
        AP=float(matching.precision[:, matching.positives > 0].mean()),
        labels=_digest(matching, names),
        classes=list(names),
        images=matching.images,
        thresholds=matching.thresholds,
        recall_points=matching.recall_points,
        object_image=objects.image[~objects.ignored],
        object_class=objects.label[~objects.ignored],
        detection_image=detections.image[order].astype(np.min_scalar_type(len(matching.images))),
        detection_class=detections.label[order].astype(np.min_scalar_type(len(names))),
        detection_score=detections.score[order].astype(np.float32),
        outcome=np.array([matching.match(threshold)[1][order] for threshold in matching.thresholds]),
    )


def _digest(matching: Matching, names: Sequence[str]) -> str:
    """Digest the images' ids, the classes and the objects, whatever their order in the file."""
    objects = matching.objects
    boxes = [] if objects.box is None else objects.box.round(2).T
    table = np.array([objects.image, objects.label, objects.ignored, objects.area.round(), *boxes], "<f8")
    digest = hashlib.sha256(json.dumps([matching.images, list(names)]).encode())
    digest.update(table[:, np.lexsort(table)].tobytes())
    return digest.hexdigest()
