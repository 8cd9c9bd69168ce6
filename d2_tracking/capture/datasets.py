"""Describing a data set: its numbers of images and objects, its classes, and a digest of its labels.

The digest is of what detectron2's standard records hold: each image's file name without its folder, and the
boxes, classes, crowd flags, masks, keypoints and label files. Ids and the order of images and objects do not
count. Journals keep digests, so a change to how they are made would make every old run's data look different.
"""

import hashlib
import os
import struct
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from detectron2.data import DatasetCatalog
from detectron2.structures import BoxMode
from detectron2.utils import comm
from pycocotools import mask as mask_util

from ..journal.records import Cell, Dataset, Split, Table
from ..upstream import evaluators, loaders
from ..upstream.side_effects import own_generators_preserved, random_state_preserved
from ..util import digest
from .facts import class_names

# By the name of a registered data set: an `_image_key` for each of its records.
ImageKeys = dict[str, Sequence[int]]

# What reading records of another format than detectron2's raises. Their labels are unknown.
OTHER_FORMAT = (AttributeError, KeyError, TypeError, ValueError, struct.error)
_LABEL_FILES = ("sem_seg_file_name", "pan_seg_file_name")
_LVIS_LISTS = ("neg_category_ids", "not_exhaustive_category_ids")
_TAIL_BYTES = 4096

# Each `COCO` or `LVIS` object as it was before pycocotools replaced its polygons with RLE.
_before_scoring: WeakKeyDictionary[Any, Dataset] = WeakKeyDictionary()


@dataclass
class _Totals:
    """The sums over some images, or over one. A sum does not depend on their order."""

    images: int = 0
    objects: int = 0
    checksum: int = 0

    def add(self, image: "_Totals") -> None:
        self.images += image.images
        self.objects += image.objects
        self.checksum += image.checksum

    def as_dataset(self, name: str, split: Split, classes: list[str]) -> Dataset:
        """Return the record of these images, at iteration 0."""
        return Dataset(
            iteration=0,
            name=name,
            split=split,
            images=self.images,
            objects=self.objects,
            classes=classes,
            digest=digest("\n".join([str(self.checksum), *classes])),
        )


def registered_records(name: str) -> Any:
    """Load a data set's records, without advancing the random generators. An unknown one has none."""
    if name not in DatasetCatalog:
        return []
    with random_state_preserved(), own_generators_preserved(DatasetCatalog[name]):
        return DatasetCatalog.get(name)


def describe(name: str, split: Split, records: Iterable[Any], classes: list[str]) -> Dataset | None:
    """Describe records in detectron2's standard format. Return None for any other format."""
    totals = _Totals()
    try:
        for record in records:
            totals.add(_read_image(record))
    except OTHER_FORMAT:
        return None
    return totals.as_dataset(name, split, classes)


def describe_test_set(name: str | None, evaluator: Any, loader: Any) -> Dataset | None:
    """Describe the labels that an evaluation is about to be scored against, or return None if unknown.

    They are the ground truth of a COCO or LVIS evaluator, which may be an outdated conversion of the
    registered records. For any other evaluator, they are the records that the loader holds.
    """
    title = name or "test set"
    for member in evaluators.members(evaluator):
        truth = evaluators.find_ground_truth(member)
        if truth is not None and evaluators.dataset_name(member) in (None, name):
            with suppress(*OTHER_FORMAT):
                return _describe_ground_truth(title, truth, member)
            return None
    records = loaders.records_of(loader)
    if records is None:
        return None
    if comm.get_world_size() > 1 and not loaders.samples_a_part(loader, records):
        return None  # The script may have given each rank its own share of the records.
    return describe(title, "test", records, class_names([name] if name else []))


def describe_training_sets(
    records: Iterable[Any], configured: list[str], loaded: ImageKeys, classes: list[str]
) -> tuple[list[Dataset], Table | None]:
    """Describe a training loader's records in one pass. Return their data sets, and a table of the classes.

    If each record is of one loaded data set, those are described one by one. Otherwise the records are
    described together, under the configured names.

    Args:
        configured: the config's training sets.
        loaded: the data sets that were loaded before the loader was built, as far as that was seen.
        classes: the model's class names.
    """
    others = [name for name in loaded if name not in configured]
    sources = _names_by_key(others, loaded) | _names_by_key(configured, loaded)
    whole = _Totals()
    parts: dict[str | None, _Totals] = defaultdict(_Totals)
    instances: Counter[int] = Counter()
    images: Counter[int] = Counter()
    try:
        for record in records:
            image = _read_image(record)
            whole.add(image)
            parts[sources.get(_image_key(record))].add(image)
            objects = record.get("annotations", ())
            ids = [int(each["category_id"]) for each in objects if not each.get("iscrowd")]
            instances.update(ids)
            images.update(set(ids))
    except OTHER_FORMAT:
        return [], None
    if None in parts:
        parts = {"+".join(configured) or "training set": whole}
    names = sorted(map(str, parts))
    datasets = [parts[name].as_dataset(name, "train", class_names([name]) or classes) for name in names]
    return datasets, _instances_per_class(instances, images, datasets[0].classes)


def image_keys(records: Any) -> Sequence[int]:
    """Return what recognises a registered data set's records in a loader, without keeping them alive."""
    if not isinstance(records, list):  # An iterator would be used up.
        return ()
    return array("q", (_image_key(record) for record in records if isinstance(record, dict)))


def is_for_validation(loader: Any, configured: list[str], loaded: ImageKeys) -> bool:
    """Return whether a training loader holds another data set, although the configured ones are loaded too.

    Scripts build such a loader to compute a validation loss.
    """
    records = loaders.records_of(loader)
    if not (records and configured and loaded.keys() >= set(configured) and isinstance(records[0], dict)):
        return False
    key = _image_key(records[0])
    sources = {name for name, keys in loaded.items() if key in keys}
    return bool(sources) and sources.isdisjoint(configured)


def _image_key(record: Mapping[str, Any]) -> int:
    """Return a number that stands for a record's image, in this process only."""
    return hash(f"{record.get('file_name')} {record.get('image_id')}")


def _names_by_key(names: list[str], loaded: ImageKeys) -> dict[int, str | None]:
    """Return which of these data sets has each image. None stands for an image that several have."""
    found: dict[int, str | None] = {}
    for name in names:
        own = dict.fromkeys(loaded.get(name, ()), name)
        shared = own.keys() & found.keys()
        found.update(own)
        found.update(dict.fromkeys(shared))
    return found


def _instances_per_class(instances: Counter[int], images: Counter[int], classes: list[str]) -> Table | None:
    """Return the table of each class's instances and images, at iteration 0. None if there is no instance."""
    if not instances:
        return None
    names = dict(enumerate(classes))
    rows: list[list[Cell]] = [
        [names.get(index, str(index)), instances[index], images[index]]
        for index in sorted({*names, *instances})
    ]
    return Table(
        iteration=0,
        name="training data/instances per class",
        columns=["class", "instances", "images"],
        rows=rows,
    )


# A COCO or LVIS evaluator's ground truth.


def _describe_ground_truth(name: str, truth: Any, evaluator: Any) -> Dataset | None:
    """Describe a `COCO` or `LVIS` object as the records that detectron2 would load from its file."""
    if evaluators.has_converted_masks(truth):
        return _before_scoring.get(truth)
    categories = _categories(truth, evaluator)
    classes = [str(truth.cats[category].get("name", category)) for category in categories]
    dataset = describe(name, "test", ground_truth_records(truth, evaluator), classes)
    if dataset:
        _before_scoring[truth] = dataset
    return dataset


def _categories(truth: Any, evaluator: Any) -> list[Any]:
    """Return the ids of the ground truth's categories, in the order of the model's classes."""
    class_of_category = evaluators.class_of_category(evaluator)
    return sorted(sorted(truth.cats), key=lambda category: class_of_category.get(category, len(truth.cats)))


def ground_truth_records(truth: Any, evaluator: Any) -> Iterator[dict[str, Any]]:
    """Yield a record for each image of an evaluator's `COCO` or `LVIS` object."""
    class_ids = {category: index for index, category in enumerate(_categories(truth, evaluator))}
    by_image = defaultdict(list)
    for annotation in truth.dataset.get("annotations", ()):
        if annotation["category_id"] in class_ids:  # Others are not scored.
            by_image[annotation["image_id"]].append(annotation)
    for image_id, image in truth.imgs.items():
        objects = []
        for annotation in by_image[image_id]:
            each = dict(annotation, bbox_mode=BoxMode.XYWH_ABS)
            each["category_id"] = class_ids[annotation["category_id"]]
            if each.get("keypoints"):  # detectron2 moves them from a pixel's corner to its centre.
                each["keypoints"] = (np.reshape(each["keypoints"], (-1, 3)) + (0.5, 0.5, 0)).ravel()
            objects.append(each)
        yield {
            "file_name": image.get("file_name") or image.get("coco_url"),  # LVIS has only the URL.
            "image_id": image_id,
            "annotations": objects,
            **{key: image.get(key, ()) for key in _LVIS_LISTS},
        }


# One record's labels as bytes, which are equal however the record spells them.


def _read_image(record: Mapping[str, Any]) -> _Totals:
    objects = sorted(map(_object_bytes, record.get("annotations", ())))
    segments = sorted(map(_segment_bytes, record.get("segments_info", ())))
    parts = [_base_name(record.get("file_name") or record["image_id"]), _joined(objects), _joined(segments)]
    parts += [_label_file_bytes(record.get(key)) for key in _LABEL_FILES]
    parts += [array("q", sorted(record.get(key, ()))).tobytes() for key in _LVIS_LISTS]
    checksum = int.from_bytes(hashlib.sha256(_joined(parts)).digest(), "big")
    return _Totals(images=1, objects=len(objects) or len(segments), checksum=checksum)


def _joined(parts: list[bytes]) -> bytes:
    """Join parts after their lengths, so that no other parts give the same bytes."""
    return array("q", [len(parts), *map(len, parts)]).tobytes() + b"".join(parts)


def _base_name(path: Any) -> bytes:
    """Return a file's name without its folder, and without the signature that a URL may have."""
    name = str(path)
    if "://" in name:
        name = name.partition("?")[0]
    return name.replace("\\", "/").rpartition("/")[2].encode(errors="backslashreplace")


def _object_bytes(annotation: Mapping[str, Any]) -> bytes:
    box = _box(annotation)
    keypoints = annotation.get("keypoints")
    points = b"" if keypoints is None else np.asarray(keypoints, np.float32).tobytes()
    category = int(annotation["category_id"])
    head = struct.pack("<q?BI", category, annotation.get("iscrowd"), len(box), len(points))
    return head + box + points + _mask_bytes(annotation.get("segmentation"))


def _box(annotation: Mapping[str, Any]) -> bytes:
    """Return a box as `convert_to_coco_dict` computes it: as XYWH, in single precision, to three decimals."""
    box = annotation.get("bbox", ())
    if annotation.get("bbox_mode") == BoxMode.XYXY_ABS:
        left, top, right, bottom = array("f", box)
        box = array("f", (left, top, right - left, bottom - top))
    return array("d", [round(float(number), 3) for number in box]).tobytes()


def _mask_bytes(mask: Any) -> bytes:
    """Return polygons as their points, and any kind of RLE or a bitmask as compressed RLE."""
    if isinstance(mask, np.ndarray):
        mask = mask_util.encode(np.asfortranarray(mask, np.uint8))
    if not mask:
        return b""
    if not isinstance(mask, dict):
        return _joined([array("f", polygon).tobytes() for polygon in mask])
    counts = mask["counts"]
    if isinstance(counts, list):
        counts = mask_util.frPyObjects(mask, *mask["size"])["counts"]
    if isinstance(counts, str):
        counts = counts.encode()
    return b"RLE" + array("q", mask["size"]).tobytes() + bytes(counts)


def _segment_bytes(segment: Mapping[str, Any]) -> bytes:
    """Return a panoptic segment. Its id counts, since that is its colour in the label file."""
    return struct.pack("<qq?", segment["id"], segment["category_id"], segment.get("iscrowd"))


def _label_file_bytes(path: Any) -> bytes:
    """Return a label file's size and its end, or only its name if it is no local file.

    A PNG's pixels end with a checksum of them all, so the rest need not be read.
    """
    if not path:
        return b""
    if not os.path.isfile(path):
        return _base_name(path)
    with open(path, "rb", buffering=0) as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - _TAIL_BYTES))
        return b"%d " % size + file.readall()
