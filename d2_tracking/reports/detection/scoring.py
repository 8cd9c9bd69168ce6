"""Matching predictions with pycocotools, where no evaluator of the user's does."""

import contextlib
import copy
import io
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.evaluation.coco_evaluation import instances_to_coco_json
from detectron2.structures import BoxMode
from detectron2.utils.file_io import PathManager
from pycocotools.coco import COCO

from ...coco.objects import repair_objects
from ...compat import cocoeval
from ...compat.cocoeval import Annotation
from ...plumbing.messages import warn_once
from .. import randomness

_FIELDS = {"bbox": "bbox", "segm": "segmentation", "keypoints": "keypoints"}


def detections(instances: Any, image_id: Any) -> list[Annotation]:
    instances = instances.to("cpu")
    if instances.has("pred_keypoints"):  # The conversion shifts them in place.
        instances.pred_keypoints = instances.pred_keypoints.clone()
    return list(instances_to_coco_json(instances, image_id))


def load_truth(dataset: str) -> Any:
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


def evaluations(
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
            evaluation = cocoeval.fastest()(truth, truth.loadRes(results), task)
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
    with randomness.preserved():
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
