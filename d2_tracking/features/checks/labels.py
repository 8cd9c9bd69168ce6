"""Counting a data set's labels, and finding those that are missing, leaked into the test set or outdated."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from detectron2.data import MetadataCatalog, detection_utils
from detectron2.structures import BoxMode
from torch.nn import Module

from ...capture.datasets import OTHER_FORMAT, ground_truth_records
from ...capture.facts import ConfigSnapshot
from ...capture.samples import Sample, as_array, instances_of, name_of
from ...core.findings import Mistake
from ...upstream import evaluators
from ...util import counted

_LABEL_KINDS = ("mask", "keypoint")  # Each has a head of its own.
_SAMPLED_BYTES = 4096
_BOX_TOLERANCE = 0.1  # In pixels. The conversion to COCO's format rounds.


@dataclass
class Labels:
    """What has been counted so far in a data set's records, or in a model's batches."""

    name: str
    has_stock_mapper: bool = False  # Whether `DatasetMapper` itself is known to load these records.
    images: int = 0
    objects: Counter[int] = field(default_factory=Counter)  # By class id, without crowds.
    objects_with: Counter[str] = field(default_factory=Counter)  # How many have a "mask" or a "keypoint".
    images_by_objects: Counter[int] = field(default_factory=Counter)  # By their number of objects.
    files: Counter[str] = field(default_factory=Counter)  # How many labelled records each image file has.
    # For "objects" and for "pixels": the name of a file that has each class id.
    examples: dict[str, dict[int, str]] = field(default_factory=lambda: defaultdict(dict))

    def add_record(self, record: Mapping[str, Any]) -> None:
        """Count a record in detectron2's standard format. Any other raises one of `OTHER_FORMAT`."""
        objects = [each for each in record.get("annotations", ()) if not each.get("iscrowd")]
        self._add_objects([int(each["category_id"]) for each in objects], record)
        self.objects_with["mask"] += sum(each.get("segmentation") is not None for each in objects)
        self.objects_with["keypoint"] += sum("keypoints" in each for each in objects)
        is_labelled = objects or record.get("sem_seg_file_name") or record.get("segments_info")
        if is_labelled and record.get("file_name"):
            self.files[str(record["file_name"])] += 1

    def add_label_file(self, record: Mapping[str, Any]) -> None:
        """Note the class ids in a record's semantic labels, read as `DatasetMapper` reads them."""
        file = record.get("sem_seg_file_name")
        if file and os.path.isfile(file):
            with suppress(OSError):  # The loader will say so.
                self._add_pixels(detection_utils.read_image(file, "L"), str(file))

    def add_sample(self, sample: Sample) -> None:
        """Count a sample as a model has got it. Tensors on a GPU are left out."""
        fields = instances_of(sample)
        classes = as_array(fields.get("gt_classes"), may_use_device=False)
        if classes is not None and classes.ndim == 1:
            ids = [each for each in map(int, classes) if each != -1]  # A mapper's -1 stands for "ignore".
            self._add_objects(ids, sample)
            for kind in _LABEL_KINDS:
                self.objects_with[kind] += len(ids) * (f"gt_{kind}s" in fields)
        pixels = as_array(sample.get("sem_seg"), may_use_device=False)
        if pixels is not None and pixels.dtype.kind in "iu":
            self._add_pixels(pixels[..., ::4, ::4], name_of(sample))

    def _add_objects(self, ids: list[int], image: Mapping[str, Any]) -> None:
        self.images += 1
        self.images_by_objects[len(ids)] += 1
        self.objects.update(ids)
        for class_id in set(ids).difference(self.examples["objects"]):
            self.examples["objects"][class_id] = os.path.basename(name_of(image))

    def _add_pixels(self, pixels: Any, file: str) -> None:
        for class_id in np.unique(pixels).tolist():
            self.examples["pixels"].setdefault(class_id, os.path.basename(file))


def missing_labels(model: Module, labels: Labels, config: ConfigSnapshot) -> list[Mistake]:
    """Find the mask and keypoint heads for which none of these objects has a label."""
    roi_heads = getattr(model, "roi_heads", None)
    return [
        head_without_labels(kind, labels, config)
        for kind in _LABEL_KINDS
        if labels.objects and not labels.objects_with[kind] and getattr(roi_heads, f"{kind}_on", False)
    ]


def head_without_labels(kind: str, labels: Labels, config: ConfigSnapshot) -> Mistake:
    cure = f"Set MODEL.{kind.upper()}_ON to False"
    if config.is_lazy:
        cure = f"Set model.roi_heads.{kind}_in_features to None"
    text = (
        f"The model has a {kind} head, but {labels.name} gives it no {kind}s: there is none in "
        f"{counted(labels.images, 'image')} with {counted(labels.objects.total(), 'object')}. "
        f"{cure}, or add {kind}s to the labels."
    )
    return Mistake(f"{kind}s", text, symptoms=f"gt_{kind}s")


def overlap_mistake(
    trained: Labels, tested: Labels, is_only_test_set: bool, is_over: Callable[[], bool], key: str
) -> Mistake | None:
    """Find the labelled test images that are training images too, by their path or by their content.

    A test set that lies wholly inside the training set, beside another one, is there to show overfitting.
    """
    training_files = _whole_files(trained)
    test_files = _whole_files(tested)
    same_paths = (file for file in test_files & training_files if "://" in file or os.path.exists(file))
    twins = {file: file for file in same_paths}
    twins |= _equal_files(test_files - twins.keys(), training_files, is_over)
    if not twins or (len(twins) == len(test_files) and not is_only_test_set):
        return None
    file = min(twins)
    example = file if twins[file] == file else f"{file}, which is {twins[file]}"
    text = (
        f"{tested.name} shares {len(twins):,} of its {counted(tested.images, 'image')} with {trained.name}, "
        f"such as {example}. So its scores will be too high. "
        f"Take those images out of one set, or set {key} to images that are not trained on."
    )
    return Mistake(f"images of {tested.name}", text)


def _whole_files(labels: Labels) -> set[str]:
    """Return the files that are one image each. A script's mapper may cut a shared one into tiles."""
    return {file for file, records in labels.files.items() if records == 1 or labels.has_stock_mapper}


def _equal_files(ours: Iterable[str], theirs: Iterable[str], is_over: Callable[[], bool]) -> dict[str, str]:
    """Return one of `theirs` for each of `ours` that has the same content.

    Files are compared by size, then by a few bytes, and only then as a whole. So few are read.
    """
    pairs: list[tuple[list[str], list[str]]] = []
    for feature in (os.path.getsize, _middle_of, _digest_of):
        our_groups = _grouped(ours, feature, is_over)
        their_groups = _grouped(theirs, feature, is_over) if our_groups else {}
        pairs = [(files, their_groups[key]) for key, files in our_groups.items() if key in their_groups]
        ours = [file for files, _ in pairs for file in files]
        theirs = [file for _, files in pairs for file in files]
    return {file: min(twins) for files, twins in pairs for file in files}


def _grouped(
    files: Iterable[str], feature: Callable[[str], Hashable], is_over: Callable[[], bool]
) -> dict[Hashable, list[str]]:
    """Group the local files among these by a feature. Empty and unreadable ones are left out."""
    groups = defaultdict(list)
    for file in files:
        if is_over():
            break
        with suppress(OSError, ValueError):
            groups[feature(file)].append(file)
    groups.pop(0, None)
    return groups


def _middle_of(file: str) -> Hashable:
    size = os.path.getsize(file)
    with open(file, "rb", buffering=0) as content:
        content.seek(size // 2)
        return size, hash(content.read(_SAMPLED_BYTES))


def _digest_of(file: str) -> Hashable:
    with open(file, "rb") as content:
        return hashlib.sha256(content.read()).digest()


def converted_file(evaluator: Any) -> str | None:
    """Return the file to which `COCOEvaluator` has converted its data set, now or in an earlier job."""
    name = evaluators.dataset_name(evaluator)
    if name not in MetadataCatalog or evaluators.find_ground_truth(evaluator) is None:
        return None
    metadata = MetadataCatalog.get(name)
    file = str(metadata.get("json_file", ""))
    # A set that is registered from such a file has an `image_root`, and is that file.
    is_converted = os.path.basename(file) == f"{name}_coco_format.json" and not metadata.get("image_root")
    return file if is_converted else None


def changed_images(evaluator: Any, records: Iterable[Any]) -> list[str]:
    """Return the images that an evaluator's converted file has otherwise than the records, or not at all.

    Classes, boxes and the presence of masks and keypoints count. Records of another format give none.
    """
    truth = evaluators.find_ground_truth(evaluator)
    changed = []
    with suppress(*OTHER_FORMAT):
        if any(each["category_id"] not in truth.cats for each in truth.dataset.get("annotations", ())):
            return []  # Labels without a class name are converted, but are not read back.
        converted = {each["image_id"]: each for each in ground_truth_records(truth, evaluator)}
        for index, record in enumerate(records):
            earlier = converted.pop(record.get("image_id", index), None)
            if earlier is None or not _are_alike(_objects_of(record), _objects_of(earlier)):
                changed.append(str(record["file_name"]))
        return changed + [str(each["file_name"]) for each in converted.values()]
    return []


def _objects_of(record: Mapping[str, Any]) -> list[list[float]]:
    rows = []
    for each in record.get("annotations", ()):
        box = list(map(float, each["bbox"]))
        if len(box) == 4:
            box = BoxMode.convert(box, BoxMode(each["bbox_mode"]), BoxMode.XYWH_ABS)
        kinds = [each["category_id"], bool(each.get("iscrowd")), "segmentation" in each, "keypoints" in each]
        rows.append([*map(float, kinds), *box])
    return rows


def _are_alike(ours: list[list[float]], theirs: list[list[float]]) -> bool:
    """Return whether two images have the same objects, in any order."""
    if not (ours and theirs) or len(ours) != len(theirs):
        return ours == theirs
    if np.allclose(ours, theirs, rtol=1e-6, atol=_BOX_TOLERANCE):
        return True
    return all(np.isclose(row, theirs, rtol=1e-6, atol=_BOX_TOLERANCE).all(axis=1).any() for row in ours)


def stale_file_mistake(dataset: str, file: str, changed: list[str]) -> Mistake:
    text = (
        f"COCOEvaluator scores against {file}, which it converted from earlier labels: {dataset} now differs "
        f"in {counted(len(changed), 'image')}, such as {os.path.basename(min(changed))}. "
        "Delete that file, and start the job or the kernel again."
    )
    symptoms = "Results do not correspond to current coco set"
    return Mistake(f"cached labels of {dataset}", text, symptoms, misnumbers=dataset)
