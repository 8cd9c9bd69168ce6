"""Reading a finished `COCOeval` or `LVISEval`, whose attributes differ in name and shape."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from detectron2.evaluation import COCOEvaluator
from pycocotools.cocoeval import Params

Annotation = dict[str, Any]

_ANY_CATEGORY = -1  # pycocotools' id for the only category of an evaluation with `useCats=0`.


@dataclass(frozen=True)
class FinishedEvaluation:
    """One task as the evaluator saw it. This refers to the evaluator's own data, so do not keep it."""

    task: str
    images: list[Any]  # Ids, like the next.
    categories: list[Any]
    objects: list[Annotation]  # Each has `ignore` set if it does not count.
    detections: list[Annotation]
    # By image id and category id: the IoU of each detection, by falling score, with each object.
    overlaps: Mapping[tuple[Any, Any], Any]
    thresholds: Sequence[float]
    recall_points: Sequence[float]
    precision: Any  # By threshold, recall point and category; -1 for a category with no object.
    areas: Sequence[float]  # The least and the greatest that count.
    limit: int  # Of an image's detections of one category.
    has_crowds: bool = True
    # LVIS's: by image id, the only categories whose false detections count there.
    verified: Mapping[Any, set[Any]] | None = None


def read(evaluation: Any) -> FinishedEvaluation:
    return _read_lvis(evaluation) if hasattr(evaluation, "lvis_gt") else _read_coco(evaluation)


def of_nothing(truth: Any, task: str) -> FinishedEvaluation:
    """Stand in for an evaluation of no detections, which neither pycocotools nor the LVIS API takes."""
    params, categories = Params(task), sorted(truth.cats)
    objects = [
        {**each, "ignore": each.get("iscrowd") or (task == "keypoints" and not each.get("num_keypoints"))}
        for each in truth.anns.values()
        if each["image_id"] in truth.imgs
    ]
    present = {each["category_id"] for each in objects if not each["ignore"]}
    precision = np.zeros((len(params.iouThrs), len(params.recThrs), len(categories)))
    precision[..., [category not in present for category in categories]] = -1
    return FinishedEvaluation(
        task,
        sorted(truth.imgs),
        categories,
        objects,
        [],
        {},
        params.iouThrs,
        params.recThrs,
        precision,
        params.areaRng[0],
        params.maxDets[-1],
    )


def fastest() -> Any:
    """Return the fastest `COCOeval` class. detectron2 main may be built without its own."""
    module = sys.modules[COCOEvaluator.__module__]
    return getattr(module, "COCOeval_opt", None) or module.COCOeval


def _read_coco(evaluation: Any) -> FinishedEvaluation:
    params = evaluation.params
    categories = np.asarray(params.catIds).tolist()
    objects, detections = (each.dataset["annotations"] for each in (evaluation.cocoGt, evaluation.cocoDt))
    if not params.useCats:
        joined = list(evaluation._paramsEval.catIds)  # `accumulate` overwrites those in `params`.
        objects, detections = (_as_one_category(each, joined) for each in (objects, detections))
        categories = [_ANY_CATEGORY]
    return FinishedEvaluation(
        params.iouType,
        np.asarray(params.imgIds).tolist(),
        categories,
        objects,
        detections,
        evaluation.ious,
        params.iouThrs,
        params.recThrs,
        evaluation.eval["precision"][..., 0, -1],
        params.areaRng[0],
        params.maxDets[-1],
    )


def _as_one_category(entries: list[Annotation], categories: list[Any]) -> list[Annotation]:
    """Return copies, in the order in which pycocotools joins the categories to compute their overlaps."""
    places = {key: place for place, key in enumerate(categories)}
    evaluated = [each for each in entries if each["category_id"] in places]
    evaluated.sort(key=lambda each: places[each["category_id"]])
    return [each | {"category_id": _ANY_CATEGORY} for each in evaluated]


def _read_lvis(evaluation: Any) -> FinishedEvaluation:
    params, truth = evaluation.params, evaluation.lvis_gt
    verified = {}
    for key, image in truth.imgs.items():
        present = {each["category_id"] for each in truth.img_ann_map.get(key, ())}
        verified[key] = (present | set(image["neg_category_ids"])) - set(image["not_exhaustive_category_ids"])
    return FinishedEvaluation(
        params.iou_type,
        np.asarray(params.img_ids).tolist(),
        np.asarray(params.cat_ids).tolist(),
        truth.dataset["annotations"],
        evaluation.lvis_dt.dataset["annotations"],
        evaluation.ious,
        params.iou_thrs,
        params.rec_thrs,
        evaluation.eval["precision"][..., 0],
        params.area_rng[0],
        sys.maxsize,  # `LVISResults` has applied the limit.
        has_crowds=False,
        verified=verified,
    )
