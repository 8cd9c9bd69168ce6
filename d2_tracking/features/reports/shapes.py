"""One task's objects and detections as arrays, which take a twentieth of the evaluator's memory.

Images and classes are given by their places in the evaluator's lists.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, compress, repeat
from operator import itemgetter
from typing import Any

import numpy as np

from ...upstream.evaluators import Annotation, FinishedEvaluation

_CACHED = 500  # Annotations that are read together, so that the processor's cache holds them.


@dataclass(frozen=True)
class Shapes:
    """Objects or detections, by image. An image's detections go by falling score."""

    image: Any
    label: Any
    score: Any  # Of no meaning for objects.
    box: Any  # x, y, width and height. None if any box is rotated.
    area: Any
    ignored: Any  # An object that does not count, or a detection that does not count unless it finds one.
    # Only a task's own: polygons or RLE for objects, RLE counts for detections, or keypoints.
    outline: Any = None
    # Of detections:
    mask_size: Any = None
    rank: Any = None  # Among all, by falling score. Of equals, that on the earlier image comes first.
    # Of objects:
    crowd: Any = None

    def __len__(self) -> int:
        return len(self.image)

    def on(self, image: int) -> range:
        """Return the places of those on one image."""
        return range(*self._starts[image : image + 2]) if image + 1 < len(self._starts) else range(0)

    def mask(self, place: int) -> Any:
        if self.mask_size is None:
            return self.outline[place]
        return {"counts": self.outline[place], "size": self.mask_size[place].tolist()}

    @cached_property
    def by_score(self) -> Any:
        """The detections' places by rank."""
        places = np.empty_like(self.rank)
        places[self.rank] = np.arange(len(self))
        return places

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *np.bincount(self.image).cumsum().tolist()]


@dataclass(frozen=True)
class Overlaps:
    """Pairs of a detection and an object, each by its place, with their IoU."""

    detection: Any
    object: Any
    iou: Any

    @classmethod
    def of(cls, matrices: Sequence[Any], rows: Any, columns: Any, least: float) -> "Overlaps":
        """Take them from matrices of detections by objects, given the places of each one's first two."""
        flat = np.concatenate([np.zeros(0), *matrices], axis=None)
        shapes = np.array([matrix.shape for matrix in matrices], int).reshape(-1, 2)
        ends, cells = shapes.prod(axis=1).cumsum(), np.flatnonzero(flat >= least)
        block = np.searchsorted(ends, cells, side="right")
        row, column = np.divmod(cells - np.append(0, ends)[block], shapes[block, 1])
        return cls(np.asarray(rows, int)[block] + row, np.asarray(columns, int)[block] + column, flat[cells])

    def __getitem__(self, chosen: Any) -> "Overlaps":
        return Overlaps(self.detection[chosen], self.object[chosen], self.iou[chosen])

    def assign(self, detections: int, shared: Any = ()) -> Any:
        """Go through the pairs in order, and give each detection the first object that is still free, or -1.

        Any number of detections may have an object whose place is in `shared`.
        """
        found: dict[int, int] = {}
        taken: set[int] = set()
        shared = set(shared)
        for detection, target in zip(self.detection.tolist(), self.object.tolist(), strict=True):
            if detection not in found and (target not in taken or target in shared):
                found[detection] = target
                taken.add(target)
        result = np.full(detections, -1, np.int32)
        result[list(found)] = list(found.values())
        return result


def objects_of(evaluation: FinishedEvaluation) -> Shapes:
    entries = evaluation.objects
    image, label, score, box, area = _columns(evaluation, entries)
    order = _by_image(image, label)
    crowd = np.fromiter((evaluation.has_crowds and bool(each.get("iscrowd")) for each in entries), bool)
    ignored = np.fromiter((bool(each.get("ignore")) for each in entries), bool) | _outside(evaluation, area)
    field = {"segm": "segmentation", "keypoints": "keypoints"}.get(evaluation.task)
    outline = np.fromiter((each.get(field) for each in entries), object) if field else None
    return Shapes(*_picked(order, image, label, score, box, area, ignored, outline), crowd=crowd[order])


def detections_of(evaluation: FinishedEvaluation) -> Shapes:
    entries = evaluation.detections
    image, label, score, box, area = _columns(evaluation, entries)
    order = _by_image(image, label)
    order = order[np.argsort(-score[order], kind="stable")]
    ranks = order_of(image[order])
    outline = size = None
    if evaluation.task == "segm":
        masks = list(map(itemgetter("segmentation"), entries))
        outline = np.fromiter(map(itemgetter("counts"), masks), object)
        size = np.fromiter(chain.from_iterable(map(itemgetter("size"), masks)), np.int32).reshape(-1, 2)
    elif evaluation.task == "keypoints":
        outline = np.array(list(map(itemgetter("keypoints"), entries)), np.float32)
    image, label, score, box, area, outline, size = _picked(
        order[ranks], image, label, score, box, area, outline, size
    )
    ignored = _outside(evaluation, area) | _uncounted(evaluation, image, label)
    return Shapes(image, label, score, box, area, ignored, outline, size, ranks)


def overlaps_within_classes(
    evaluation: FinishedEvaluation, detections: Shapes, objects: Shapes, least: float
) -> Overlaps:
    """Take the evaluator's own IoUs, so that keypoints, rotated boxes and a subclass's rules all hold."""
    classes = len(evaluation.categories)
    (rows, row_keys), (columns, column_keys) = (
        _grouped(s.image, s.label, classes) for s in (detections, objects)
    )
    keys, firsts = np.unique(column_keys, return_index=True)
    groups = zip((keys // classes).tolist(), (keys % classes).tolist(), strict=True)
    found = [evaluation.overlaps.get((evaluation.images[i], evaluation.categories[c]), ()) for i, c in groups]
    has = np.fromiter(map(len, found), bool)
    matrices = [np.asarray(matrix) for matrix in compress(found, has)]
    pairs = Overlaps.of(matrices, np.searchsorted(row_keys, keys[has]), firsts[has], least)
    return Overlaps(rows[pairs.detection], columns[pairs.object], pairs.iou)


def _columns(evaluation: FinishedEvaluation, entries: list[Annotation]) -> list[Any]:
    """Return images, classes, scores, boxes and areas. An image or class that is not evaluated is -1."""
    images = index_by_key(evaluation.images)
    classes = index_by_key(evaluation.categories)

    def read(part: list[Annotation]) -> list[Any]:
        def values(field: str, default: Any = None) -> Iterator[Any]:
            return map(dict.get, part, repeat(field), repeat(default))

        return [
            np.fromiter(map(images.get, values("image_id"), repeat(-1)), np.int32),
            np.fromiter(map(classes.get, values("category_id"), repeat(-1)), np.int32),
            np.fromiter(values("score", 0), float),
            np.fromiter(chain.from_iterable(values("bbox", (0, 0, 0, 0))), float),
            np.fromiter(values("area", 0), np.float32),
        ]

    parts = (read(entries[start : start + _CACHED]) for start in range(0, len(entries) + 1, _CACHED))
    image, label, score, box, area = map(np.concatenate, zip(*parts, strict=True))
    return [image, label, score, box.reshape(-1, 4) if len(box) == 4 * len(entries) else None, area]


def _picked(order: Any, *columns: Any) -> list[Any]:
    return [None if column is None else column.take(order, axis=0) for column in columns]


def _by_image(image: Any, label: Any) -> Any:
    known = np.flatnonzero((image >= 0) & (label >= 0))
    return known[order_of(image[known])]


def index_by_key(keys: Iterable[Any]) -> dict[Any, int]:
    """Return each key's position. If a key is repeated, its last position counts."""
    return {key: index for index, key in enumerate(keys)}


def order_of(places: Any) -> Any:
    """Sort images or classes stably. NumPy is several times faster on the narrowest type."""
    return np.argsort(places.astype(np.min_scalar_type(places.max(initial=0))), kind="stable")


def _outside(evaluation: FinishedEvaluation, area: Any) -> Any:
    return (area < evaluation.areas[0]) | (area > evaluation.areas[1])


def _grouped(image: Any, label: Any, classes: int) -> tuple[Any, Any]:
    """Return the places by image and class, and in that order, a number that stands for both."""
    keys = image.astype(np.int64) * classes + label
    order = np.argsort(keys, kind="stable")
    return order, keys[order]


def _uncounted(evaluation: FinishedEvaluation, image: Any, label: Any) -> Any:
    """Find the detections beyond the limit, and those of classes that LVIS has not verified on the image."""
    classes, result = len(evaluation.categories), np.zeros(len(image), bool)
    order, keys = _grouped(image, label, classes)
    result[order] = np.arange(len(keys)) - np.searchsorted(keys, keys) >= evaluation.limit
    if (verified := evaluation.verified) is not None:
        places = index_by_key(evaluation.categories)
        counted = [
            place * classes + places[category]
            for place, key in enumerate(evaluation.images)
            for category in verified[key] & places.keys()
        ]
        result[order] |= ~np.isin(keys, counted)
    return result
