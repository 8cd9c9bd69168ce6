"""Scoring a model's outputs for `TrackingEvaluator`, where no evaluator of the user's does.

Detections are matched with pycocotools, and a semantic segmentation's pixels are counted.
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

from ...coco.objects import repair_objects
from ...upstream import evaluators
from ...upstream.evaluators import Annotation
from ...upstream.side_effects import random_state_preserved
from ...util import warn_once
from .detection import DetectionReport
from .report import Report, dataset_records
from .semantic import Pixels, Regions, SemanticReport, read_labels

_FIELDS = {"bbox": "bbox", "segm": "segmentation", "keypoints": "keypoints"}


class PixelCounter:
    """Counts as `SemSegEvaluator` does. That of the 0.6 release does not run on NumPy 1.24 and later."""

    def __init__(self, dataset: str) -> None:
        metadata = MetadataCatalog.get(dataset)
        records = dataset_records(dataset)
        self._files = {r["file_name"]: r["sem_seg_file_name"] for r in records if "sem_seg_file_name" in r}
        self._names = [str(name) for name in metadata.get("stuff_classes", ())]
        self._ignore_label = metadata.get("ignore_label", 255)
        self._counts = np.zeros((len(self._names) + 1,) * 2, np.int64)
        self._predicted: dict[str, Regions] = {}

    def add(self, file: str, scores: Any) -> None:
        """Take a model's scores by class, row and column. An image with no label file is passed over."""
        if file not in self._files or not self._names:
            return
        predicted = scores.argmax(dim=0).cpu().numpy()
        truth = read_labels(self._files[file], np.int64)
        truth[truth == self._ignore_label] = len(self._names)
        cells = (truth * len(self._counts) + predicted).ravel()
        self._counts += np.bincount(cells, minlength=self._counts.size).reshape(self._counts.shape)
        self._predicted[file] = [
            (label, masks.encode(np.asfortranarray(predicted == label, np.uint8)))
            for label in np.unique(predicted).tolist()
        ]

    @staticmethod
    def total(counters: Sequence["PixelCounter"]) -> Pixels | None:
        """Add up the ranks' counts."""
        if not (
            predicted := {file: each for counter in counters for file, each in counter._predicted.items()}
        ):
            return None
        first, counts = counters[0], np.sum([counter._counts for counter in counters], axis=0)
        return Pixels(first._names, first._ignore_label, counts[:-1, :-1], first._files, predicted)


@dataclass
class Share:
    """What one rank has predicted. A part is None until an output has had it."""

    dataset: str
    wants_pixels: bool
    detections: list[Annotation] | None = None
    pixels: PixelCounter | None = None

    def add(self, image: dict[str, Any], output: Any) -> None:
        if "instances" in output:
            self.detections = self.detections or []
            self.detections += _coco_detections(output["instances"], image["image_id"])
        if "sem_seg" in output and self.wants_pixels:
            self.pixels = self.pixels or PixelCounter(self.dataset)
            self.pixels.add(image.get("file_name", ""), output["sem_seg"])


class Scorer:
    """Makes the reports from all ranks' shares. It reads the ground truth only once."""

    def __init__(self, dataset: str) -> None:
        self._dataset = dataset
        self._truth: Any = None

    def reports(
        self, shares: Sequence[Share], empty: DetectionReport, sigmas: Sequence[float]
    ) -> Iterator[Report]:
        """Yield the semantic report, and the detection report if any rank has detected.

        The latter is `empty`, which has been shown this rank's inputs and is filled here. `sigmas` are those
        of the keypoints.
        """
        semantic = SemanticReport(self._dataset)
        semantic.pixels = PixelCounter.total([share.pixels for share in shares if share.pixels])
        yield semantic
        if any(share.detections is not None for share in shares):
            self._truth = self._truth or _load_truth(self._dataset)
            predicted = [each for share in shares for each in share.detections or ()]
            for task, evaluation in _coco_evaluations(self._dataset, self._truth, predicted, sigmas):
                empty.add(self._truth, task, evaluation)
            yield empty


def _coco_detections(instances: Any, image_id: Any) -> list[Annotation]:
    instances = instances.to("cpu")
    if instances.has("pred_keypoints"):  # The conversion shifts them in place.
        instances.pred_keypoints = instances.pred_keypoints.clone()
    return list(instances_to_coco_json(instances, image_id))


def _load_truth(dataset: str) -> Any:
    truth = COCO()
    if file := MetadataCatalog.get(dataset).get("json_file"):
        with PathManager.open(str(file), "rb") as stream:
            truth.dataset = json.load(stream)
    else:
        truth.dataset = _converted(dataset)
    truth.dataset.setdefault("info", {})
    for annotation in truth.dataset.get("annotations", ()):
        annotation.setdefault("iscrowd", 0)
    with contextlib.redirect_stdout(io.StringIO()):
        truth.createIndex()
    return truth


def _coco_evaluations(
    dataset: str, truth: Any, predicted: list[Annotation], sigmas: Sequence[float]
) -> Iterator[tuple[str, Any]]:
    """Yield each task that both sides have, with its finished `COCOeval` or, with no predictions, None."""
    if not truth.anns:
        return
    if not predicted:
        yield "bbox", None
        return
    mapping = MetadataCatalog.get(dataset).get("thing_dataset_id_to_contiguous_id")
    ids = {place: key for key, place in mapping.items()} if mapping else dict(enumerate(sorted(truth.cats)))
    for task, field in _FIELDS.items():
        if field not in predicted[0]:
            continue
        labelled = [bool(each.get(field)) for each in truth.anns.values()]
        if not all(labelled):
            if any(labelled):
                warn_once(f'The report on {dataset} has no {task} scores: some objects have no "{field}".')
            continue
        results = [{**each, "category_id": ids[each["category_id"]]} for each in predicted]
        if task == "segm":  # So that a detection's area is its mask's, as in `COCOEvaluator`.
            results = [{key: value for key, value in each.items() if key != "bbox"} for each in results]
        with contextlib.redirect_stdout(io.StringIO()):
            evaluation = evaluators.fastest_cocoeval()(truth, truth.loadRes(results), task)
            if task == "keypoints":
                if len(sigmas):
                    evaluation.params.kpt_oks_sigmas = np.array(sigmas)
                if 3 * len(evaluation.params.kpt_oks_sigmas) != len(predicted[0][field]):
                    warn_once(f"The report on {dataset} has no keypoints: set TEST.KEYPOINT_OKS_SIGMAS.")
                    continue
            evaluation.evaluate()
            evaluation.accumulate()
        yield task, evaluation


def _converted(dataset: str) -> dict[str, Any]:
    """Convert a data set to COCO's format. `convert_to_coco_dict` would change the user's records."""
    metadata = MetadataCatalog.get(dataset)
    with random_state_preserved():
        records = DatasetCatalog.get(dataset)
    mapping = metadata.get("thing_dataset_id_to_contiguous_id") or {}
    ids = {place: key for key, place in mapping.items()}
    images: list[Annotation] = []
    annotations: list[Annotation] = []
    for place, record in enumerate(records):
        image = {"id": record.get("image_id", place), "file_name": str(record.get("file_name", ""))}
        images.append(image | {"width": int(record["width"]), "height": int(record["height"])})
        for each in record.get("annotations", ()):
            box = BoxMode.convert([float(v) for v in each["bbox"]], each["bbox_mode"], BoxMode.XYWH_ABS)
            category = int(each["category_id"])
            annotation = {"id": len(annotations) + 1, "image_id": image["id"], "bbox": box}
            annotation |= {"category_id": ids.get(category, category), "iscrowd": each.get("iscrowd", 0)}
            if isinstance(mask := each.get("segmentation"), dict):
                annotation["segmentation"] = copy.copy(mask)
            elif isinstance(mask, list):
                annotation["segmentation"] = [np.ravel(ring).tolist() for ring in mask]
            if "keypoints" in each:  # COCO's are pixel indices.
                points = np.reshape(each["keypoints"], (-1, 3)) - [0.5, 0.5, 0]
                annotation["keypoints"] = points.ravel().tolist()
            annotations.append(annotation)
    categories = [{"id": ids.get(place, place), "name": n} for place, n in enumerate(metadata.thing_classes)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    repair_objects(content)
    return content
