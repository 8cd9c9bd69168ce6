"""Scoring a model's outputs for `TrackingEvaluator`, when none of the user's evaluators does.

Each rank collects its predictions in a `Share`. The main process gathers the shares, and its `Scorer` matches
the detections with pycocotools and adds up the pixel counts of a semantic segmentation.
"""

import contextlib
import copy
import io
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.evaluation.coco_evaluation import instances_to_coco_json
from detectron2.structures import BoxMode
from detectron2.utils.file_io import PathManager
from pycocotools import mask as masks
from pycocotools.coco import COCO

from ...capture.datasets import registered_records
from ...coco.objects import repair_objects
from ...upstream import evaluators
from ...upstream.evaluators import Annotation
from ...upstream.side_effects import random_state_preserved
from ...util import warn_once
from .detection import DetectionReport, ScoredTask
from .report import Report
from .semantic import Regions, SemanticReport, SemanticResult, read_labels

_TASK_FIELDS = {"bbox": "bbox", "segm": "segmentation", "keypoints": "keypoints"}


class PixelCounter:
    """Counts one rank's pixels by true and predicted class, as `SemSegEvaluator` does.

    That evaluator is not used, since detectron2 0.6's does not run on NumPy 1.24 and later.
    """

    def __init__(self, dataset: str) -> None:
        metadata = MetadataCatalog.get(dataset)
        self._truth_files = {
            record["file_name"]: record["sem_seg_file_name"]
            for record in registered_records(dataset)
            if "sem_seg_file_name" in record
        }
        self._class_names = [str(name) for name in metadata.get("stuff_classes", ())]
        self._ignore_label = metadata.get("ignore_label", 255)
        side = len(self._class_names) + 1  # The last row is for the ignore label.
        self._counts = np.zeros((side, side), np.int64)
        self._predicted: dict[str, Regions] = {}

    def add(self, file: str, scores: Any) -> None:
        """Count one image, given the model's scores (C, H, W). An image with no label file is skipped."""
        if file not in self._truth_files or not self._class_names:
            return
        predicted = scores.argmax(dim=0).cpu().numpy()  # (H, W)
        truth = read_labels(self._truth_files[file], np.int64)  # (H, W)
        truth[truth == self._ignore_label] = len(self._class_names)
        cells = (truth * len(self._counts) + predicted).ravel()  # Each pixel's flat index in `_counts`.
        self._counts += np.bincount(cells, minlength=self._counts.size).reshape(self._counts.shape)
        self._predicted[file] = [
            (label, masks.encode(np.asfortranarray(predicted == label, np.uint8)))
            for label in np.unique(predicted).tolist()
        ]

    @staticmethod
    def total(counters: Sequence["PixelCounter"]) -> SemanticResult | None:
        """Add up the ranks' counts. Return None if no image was counted."""
        predicted: dict[str, Regions] = {}
        for counter in counters:
            predicted |= counter._predicted
        if not predicted:
            return None
        counts = np.sum([counter._counts for counter in counters], axis=0)
        first = counters[0]
        return SemanticResult(
            first._class_names, first._ignore_label, counts[:-1, :-1], first._truth_files, predicted
        )


@dataclass
class Share:
    """One rank's predictions on a data set."""

    dataset: str
    wants_pixels: bool  # False if a `SemSegEvaluator` counts the pixels.
    detections: list[Annotation] | None = None  # None until an output has "instances".
    pixels: PixelCounter | None = None  # None until an output has "sem_seg".

    def add(self, image: dict[str, Any], output: Any) -> None:
        """Add the model's output for one input."""
        if "instances" in output:
            self.detections = self.detections or []
            self.detections += _coco_detections(output["instances"], image["image_id"])
        if "sem_seg" in output and self.wants_pixels:
            self.pixels = self.pixels or PixelCounter(self.dataset)
            self.pixels.add(image.get("file_name", ""), output["sem_seg"])


class Scorer:
    """Makes a data set's reports from all ranks' predictions. It reads the ground truth only once."""

    def __init__(self, dataset: str) -> None:
        self._dataset = dataset
        self._truth: Any = None

    def reports(
        self, shares: Sequence[Share], detection: DetectionReport, sigmas: Sequence[float]
    ) -> Iterator[Report[Any]]:
        """Yield the semantic report if any rank had pixels, and the detection report if any had instances.

        Args:
            detection: an empty report that has seen this rank's inputs. It is filled here.
            sigmas: the keypoints' OKS sigmas. If there are none, COCO's are used.
        """
        pixels = PixelCounter.total([share.pixels for share in shares if share.pixels])
        if pixels:
            semantic = SemanticReport(self._dataset)
            semantic.contents["sem_seg"] = pixels
            yield semantic
        if any(share.detections is not None for share in shares):
            self._truth = self._truth or _load_truth(self._dataset)
            predictions: list[Annotation] = []
            for share in shares:
                predictions += share.detections or ()
            for task, evaluation in self._coco_evaluations(predictions, sigmas):
                detection.contents[task] = ScoredTask.read(self._truth, task, evaluation)
            yield detection

    def _coco_evaluations(
        self, predictions: list[Annotation], sigmas: Sequence[float]
    ) -> Iterator[tuple[str, Any]]:
        """Yield each task that is both predicted and labelled, with its finished `COCOeval`.

        With no predictions at all, yield only the task "bbox", with None.
        """
        dataset = self._dataset
        truth = self._truth
        if not truth.anns:
            return
        if not predictions:
            yield "bbox", None
            return
        category_ids = _category_ids(dataset) or dict(enumerate(sorted(truth.cats)))
        for task, field in _TASK_FIELDS.items():
            if field not in predictions[0]:
                continue
            has_field = [bool(each.get(field)) for each in truth.anns.values()]
            if not any(has_field):
                continue
            if not all(has_field):
                warn_once(f'The report on {dataset} has no {task} scores: some objects have no "{field}".')
                continue
            results = [{**each, "category_id": category_ids[each["category_id"]]} for each in predictions]
            if task == "segm":
                for result in results:  # So that a detection's area is its mask's, as in `COCOEvaluator`.
                    result.pop("bbox", None)
            with contextlib.redirect_stdout(io.StringIO()):
                evaluation = evaluators.fastest_cocoeval()(truth, truth.loadRes(results), task)
                if task == "keypoints":
                    if len(sigmas):
                        evaluation.params.kpt_oks_sigmas = np.array(sigmas)
                    if 3 * len(evaluation.params.kpt_oks_sigmas) != len(predictions[0][field]):
                        warn_once(f"The report on {dataset} has no keypoints: set TEST.KEYPOINT_OKS_SIGMAS.")
                        continue
                evaluation.evaluate()
                evaluation.accumulate()
            yield task, evaluation


def _coco_detections(instances: Any, image_id: Any) -> list[Annotation]:
    """Convert a model's `Instances` to COCO's result format, and leave them unchanged."""
    instances = instances.to("cpu")
    if instances.has("pred_keypoints"):  # The conversion shifts them in place.
        instances.pred_keypoints = instances.pred_keypoints.clone()
    return list(instances_to_coco_json(instances, image_id))


def _category_ids(dataset: str) -> dict[int, Any]:
    """Return the data set's category id for each of the model's class indices, if the metadata has them."""
    mapping = MetadataCatalog.get(dataset).get("thing_dataset_id_to_contiguous_id") or {}
    return {index: category_id for category_id, index in mapping.items()}


def _load_truth(dataset: str) -> Any:
    """Return a `COCO` object, from the data set's JSON file or else from its records."""
    truth = COCO()
    json_file = MetadataCatalog.get(dataset).get("json_file")
    if json_file:
        with PathManager.open(str(json_file), "rb") as stream:
            truth.dataset = json.load(stream)
    else:
        truth.dataset = _coco_content(dataset)
    truth.dataset.setdefault("info", {})
    for annotation in truth.dataset.get("annotations", ()):
        annotation.setdefault("iscrowd", 0)
    with contextlib.redirect_stdout(io.StringIO()):
        truth.createIndex()
    return truth


def _coco_content(dataset: str) -> dict[str, Any]:
    """Convert a data set to COCO's format. detectron2's `convert_to_coco_dict` would change the records."""
    with random_state_preserved():
        records = DatasetCatalog.get(dataset)
    category_ids = _category_ids(dataset)
    images: list[Annotation] = []
    annotations: list[Annotation] = []
    for index, record in enumerate(records):
        image = {
            "id": record.get("image_id", index),
            "file_name": str(record.get("file_name", "")),
            "width": int(record["width"]),
            "height": int(record["height"]),
        }
        images.append(image)
        for each in record.get("annotations", ()):
            ids = {"id": len(annotations) + 1, "image_id": image["id"]}
            annotations.append(ids | _coco_object(each, category_ids))
    names = MetadataCatalog.get(dataset).thing_classes
    categories = [{"id": category_ids.get(index, index), "name": name} for index, name in enumerate(names)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    repair_objects(content)
    return content


def _coco_object(source: Annotation, category_ids: dict[int, Any]) -> Annotation:
    """Convert one of a record's annotations to COCO's format, but for its `id` and `image_id`."""
    label = int(source["category_id"])
    annotation = {
        "bbox": BoxMode.convert(list(map(float, source["bbox"])), source["bbox_mode"], BoxMode.XYWH_ABS),
        "category_id": category_ids.get(label, label),
        "iscrowd": source.get("iscrowd", 0),
    }
    mask = source.get("segmentation")
    if isinstance(mask, dict):
        annotation["segmentation"] = copy.copy(mask)
    elif isinstance(mask, list):
        annotation["segmentation"] = [np.ravel(polygon).tolist() for polygon in mask]
    if "keypoints" in source:
        # detectron2's keypoints are continuous coordinates, and COCO's are pixel indices.
        points = np.reshape(source["keypoints"], (-1, 3)) - [0.5, 0.5, 0]
        annotation["keypoints"] = points.ravel().tolist()
    return annotation
