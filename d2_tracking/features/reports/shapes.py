"""One task's ground-truth objects and detections as NumPy arrays, and the overlaps between them.

The arrays take a twentieth of the memory of the evaluator's dicts. They give an image or a class by its index
in the evaluator's `images` or `categories`, not by its id.

In the comments on array shapes, D is the number of detections, G that of ground-truth objects, N either of
those, and P the number of pairs of a detection and an object.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import chain, compress, repeat
from operator import itemgetter
from typing import Any

import numpy as np

from ...upstream.evaluators import Annotation, FinishedEvaluation

_CHUNK_SIZE = 500  # So many annotations stay in the processor's cache while their fields are read in turn.
_OUTLINE_FIELDS = {"segm": "segmentation", "keypoints": "keypoints"}


@dataclass(frozen=True)
class Shapes:
    """A table of objects or of detections, with an array for each column.

    The rows are sorted by image. Detections on the same image are sorted by falling score.
    """

    image: Any  # (N,)
    label: Any  # (N,) The class.
    score: Any  # (N,) Meaningless for objects.
    area: Any  # (N,)
    ignored: Any  # (N,) An ignored object does not count. An ignored detection counts only if it matches.
    box: Any = None  # (N, 4) x, y, width and height. None if any box is rotated.
    # For "segm", each object's polygons or RLE, or each detection's RLE counts. For "keypoints", the points.
    outline: Any = None
    # For detections only:
    mask_size: Any = None  # (D, 2) The height and width that belong to the RLE counts.
    rank: Any = None  # (D,) The position among all by falling score. The earlier image wins a tie.
    # For objects only:
    crowd: Any = None  # (G,)

    def __len__(self) -> int:
        return len(self.image)

    def take(self, rows: Any) -> "Shapes":
        """Return a table of these rows."""
        columns = {field.name: getattr(self, field.name) for field in fields(self)}
        return Shapes(**{name: each.take(rows, axis=0) for name, each in columns.items() if each is not None})

    def on(self, image: int) -> range:
        """Return the rows that belong to one image."""
        if image + 1 >= len(self._image_starts):
            return range(0)
        return range(self._image_starts[image], self._image_starts[image + 1])

    def mask(self, row: int) -> Any:
        """Return one mask in COCO's format."""
        if self.mask_size is None:
            return self.outline[row]
        return {"counts": self.outline[row], "size": self.mask_size[row].tolist()}

    @cached_property
    def by_score(self) -> Any:
        """(D,) The detections' rows by falling score. This is the inverse permutation of `rank`."""
        rows = np.empty_like(self.rank)
        rows[self.rank] = np.arange(len(self))
        return rows

    @cached_property
    def _image_starts(self) -> list[int]:
        """Each image's first row, up to the last image that has any, and then the number of rows."""
        return [0, *np.bincount(self.image).cumsum().tolist()]


@dataclass(frozen=True)
class Overlaps:
    """A table of pairs of a detection and an object, with their IoU. Index it as you would an array."""

    detection: Any  # (P,) A row of the detections.
    object: Any  # (P,) A row of the objects.
    iou: Any  # (P,)

    @classmethod
    def from_matrices(
        cls, matrices: Sequence[Any], first_detections: Any, first_objects: Any, min_iou: float
    ) -> "Overlaps":
        """Collect the pairs that reach `min_iou` from M matrices of IoU, each of detections by objects.

        A matrix covers consecutive detections and consecutive objects. `first_detections` and
        `first_objects`, both (M,), say where those begin.
        """
        all_ious = np.concatenate([np.zeros(0), *matrices], axis=None)  # All matrices, flattened.
        shapes = np.array([matrix.shape for matrix in matrices], int).reshape(-1, 2)  # (M, 2)
        ends = shapes.prod(axis=1).cumsum()  # (M,) Where each matrix ends in `all_ious`.
        starts = np.append(0, ends)
        cells = np.flatnonzero(all_ious >= min_iou)  # (P,)
        source = np.searchsorted(ends, cells, side="right")  # (P,) The matrix that each cell is from.
        row, column = np.divmod(cells - starts[source], shapes[source, 1])
        return cls(
            detection=np.asarray(first_detections, int)[source] + row,
            object=np.asarray(first_objects, int)[source] + column,
            iou=all_ious[cells],
        )

    def __getitem__(self, selection: Any) -> "Overlaps":
        return Overlaps(self.detection[selection], self.object[selection], self.iou[selection])

    def match_greedily(self, num_detections: int, crowds: Collection[int] = ()) -> Any:
        """Go through the pairs in order, and give each detection the first object that is still free.

        Any number of detections may match an object in `crowds`. Returns (D,): each one's object, or -1.
        """
        matched: dict[int, int] = {}
        taken: set[int] = set()
        for detection, target in zip(self.detection.tolist(), self.object.tolist(), strict=True):
            if detection not in matched and (target not in taken or target in crowds):
                matched[detection] = target
                taken.add(target)
        result = np.full(num_detections, -1, np.int32)
        result[list(matched)] = list(matched.values())
        return result


def objects_of(evaluation: FinishedEvaluation) -> Shapes:
    """Read the ground-truth objects of the images and classes that were evaluated."""
    entries = evaluation.objects
    objects = _read_shapes(evaluation, entries)
    crowd = np.fromiter((evaluation.has_crowds and bool(each.get("iscrowd")) for each in entries), bool)
    ignored = objects.ignored | np.fromiter((bool(each.get("ignore")) for each in entries), bool)
    outline = None
    field = _OUTLINE_FIELDS.get(evaluation.task)
    if field:
        outline = np.fromiter((each.get(field) for each in entries), object)
    objects = replace(objects, ignored=ignored, outline=outline, crowd=crowd)
    return objects.take(_evaluated_by_image(objects))


def detections_of(evaluation: FinishedEvaluation) -> Shapes:
    """Read the detections of the images and classes that were evaluated."""
    entries = evaluation.detections
    detections = _read_shapes(evaluation, entries)
    order = _evaluated_by_image(detections)
    order = order[np.argsort(-detections.score[order], kind="stable")]  # (D,) By falling score, then image.
    rank = stable_argsort(detections.image[order])  # (D,) For each final row, its position in `order`.
    outline = mask_size = None
    if evaluation.task == "segm":
        masks = list(map(itemgetter("segmentation"), entries))
        outline = np.fromiter(map(itemgetter("counts"), masks), object)
        sides = chain.from_iterable(map(itemgetter("size"), masks))
        mask_size = np.fromiter(sides, np.int32).reshape(-1, 2)
    elif evaluation.task == "keypoints":
        outline = np.array(list(map(itemgetter("keypoints"), entries)), np.float32)
    detections = replace(detections, outline=outline, mask_size=mask_size).take(order[rank])
    ignored = detections.ignored | _uncounted_detections(evaluation, detections)
    return replace(detections, ignored=ignored, rank=rank)


def overlaps_within_classes(
    evaluation: FinishedEvaluation, detections: Shapes, objects: Shapes, min_iou: float
) -> Overlaps:
    """Return the pairs of the same class that reach `min_iou`, by the evaluator's own IoUs.

    With those, keypoints, rotated boxes and a subclass's rules need no code here. The evaluator has a matrix
    for each group, that is for each image and class.
    """
    num_classes = len(evaluation.categories)
    detection_rows, detection_groups = _sort_by_group(detections, num_classes)  # (D,)
    object_rows, object_groups = _sort_by_group(objects, num_classes)  # (G,)

    # These have an entry for each group that has objects.
    groups, first_objects = np.unique(object_groups, return_index=True)
    images, labels = np.divmod(groups, num_classes)
    ious = [
        evaluation.overlaps.get((evaluation.images[image], evaluation.categories[label]), ())
        for image, label in zip(images.tolist(), labels.tolist(), strict=True)
    ]
    has_detections = np.fromiter(map(len, ious), bool)

    matrices = [np.asarray(matrix) for matrix in compress(ious, has_detections)]
    first_detections = np.searchsorted(detection_groups, groups[has_detections])
    pairs = Overlaps.from_matrices(matrices, first_detections, first_objects[has_detections], min_iou)
    return Overlaps(detection_rows[pairs.detection], object_rows[pairs.object], pairs.iou)


def index_by_key(keys: Iterable[Any]) -> dict[Any, int]:
    """Return each key's position. If a key is repeated, its last position counts."""
    return {key: index for index, key in enumerate(keys)}


def stable_argsort(indices: Any) -> Any:
    """Return the stable order of image or class indices. NumPy sorts a narrow type several times faster."""
    narrowest = np.min_scalar_type(indices.max(initial=0))
    return np.argsort(indices.astype(narrowest), kind="stable")


def position_among_equals(keys: Any) -> Any:
    """Number each run of equal values in a sorted array from 0: [3, 3, 3, 7, 7] gives [0, 1, 2, 0, 1]."""
    return np.arange(len(keys)) - np.searchsorted(keys, keys)


def split_by_class(values: Any, sorted_labels: Any, num_classes: int) -> list[Any]:
    """Split an array that is sorted by class into one array for each class. Both arguments are (N,)."""
    return np.split(values, np.searchsorted(sorted_labels, np.arange(1, num_classes)))


def _read_shapes(evaluation: FinishedEvaluation, entries: list[Annotation]) -> Shapes:
    """Read the columns that all tasks have, in the entries' order.

    An image or class that is not evaluated is -1. An entry whose area is out of range is ignored.
    """
    image_index = index_by_key(evaluation.images)
    class_index = index_by_key(evaluation.categories)

    def read(chunk: list[Annotation]) -> list[Any]:
        # `map` over built-in functions runs no Python code for each annotation.
        def values(field: str, default: Any = None) -> Iterator[Any]:
            return map(dict.get, chunk, repeat(field), repeat(default))

        return [
            np.fromiter(map(image_index.get, values("image_id"), repeat(-1)), np.int32),
            np.fromiter(map(class_index.get, values("category_id"), repeat(-1)), np.int32),
            np.fromiter(values("score", 0), float),
            np.fromiter(chain.from_iterable(values("bbox", (0, 0, 0, 0))), float),
            np.fromiter(values("area", 0), np.float32),
        ]

    starts = range(0, len(entries) + 1, _CHUNK_SIZE)  # With no entries, there is still one empty chunk.
    chunks = [read(entries[start : start + _CHUNK_SIZE]) for start in starts]
    image, label, score, coordinates, area = map(np.concatenate, zip(*chunks, strict=True))
    box = None
    if len(coordinates) == 4 * len(entries):  # A rotated box has five.
        box = coordinates.reshape(-1, 4)
    ignored = (area < evaluation.areas[0]) | (area > evaluation.areas[1])
    return Shapes(image, label, score, area, ignored, box)


def _evaluated_by_image(shapes: Shapes) -> Any:
    """Return the rows whose image and class were evaluated, sorted by image."""
    rows = np.flatnonzero((shapes.image >= 0) & (shapes.label >= 0))
    return rows[stable_argsort(shapes.image[rows])]


def _sort_by_group(shapes: Shapes, num_classes: int) -> tuple[Any, Any]:
    """Return the rows sorted by image and class, and each one's group, `image * num_classes + label`."""
    groups = shapes.image.astype(np.int64) * num_classes + shapes.label
    order = np.argsort(groups, kind="stable")
    return order, groups[order]


def _uncounted_detections(evaluation: FinishedEvaluation, detections: Shapes) -> Any:
    """Mark the detections beyond the limit, and those of a class that LVIS has not verified on the image."""
    num_classes = len(evaluation.categories)
    order, groups = _sort_by_group(detections, num_classes)
    uncounted = np.zeros(len(detections), bool)  # (D,)
    uncounted[order] = position_among_equals(groups) >= evaluation.limit
    if evaluation.verified is not None:
        class_index = index_by_key(evaluation.categories)
        verified_groups = []
        for index, image_id in enumerate(evaluation.images):
            for category in evaluation.verified[image_id] & class_index.keys():
                verified_groups.append(index * num_classes + class_index[category])
        uncounted[order] |= ~np.isin(groups, verified_groups)
    return uncounted
