"""Reading detectron2's evaluators, and watching and speeding up one without changing its results.

`COCOeval` and `LVISEval` differ in the names and shapes of their attributes, so both are read into a
`FinishedEvaluation`.
"""

import gc
import importlib
import inspect
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from detectron2.evaluation import (
    COCOEvaluator,
    DatasetEvaluator,
    DatasetEvaluators,
    LVISEvaluator,
    RotatedCOCOEvaluator,
    SemSegEvaluator,
)
from pycocotools.cocoeval import COCOeval, Params

from . import configs
from .frames import function_locals
from .patches import Original, afterwards, diverted, wrapped, wrapped_for

Annotation = dict[str, Any]
AroundEvaluate = Callable[[Callable[[], Any]], Any]  # Calls the function, and returns its results.

_ANY_CATEGORY = -1  # pycocotools' id for the only category of an evaluation with `useCats=0`.
_NEVER = 2_000_000_011  # A threshold of the garbage collector that is not reached, and is no script's own.

_scripts_threshold = gc.get_threshold()[1]


def members(evaluator: Any) -> Iterator[Any]:
    """Yield the single evaluators in a `DatasetEvaluators`, a list, one evaluator or None."""
    if isinstance(evaluator, DatasetEvaluators):
        evaluator = evaluator._evaluators
    if isinstance(evaluator, list | tuple):
        for member in evaluator:
            yield from members(member)
    elif evaluator is not None:
        yield evaluator


def surroundings() -> tuple[list[DatasetEvaluator], Any, Any, Any]:
    """Return the evaluators, model, loader and config of the `inference_on_dataset` that is under way.

    detectron2 tells an evaluator none of them, so they are read from the stack. Call this from an evaluator's
    `reset`. What cannot be found there is empty or None.
    """
    listed: list[DatasetEvaluator] = []
    frame: Any = sys._getframe(1)
    while frame and frame.f_code.co_name != "inference_on_dataset":
        owner = frame.f_locals.get("self") if frame.f_code.co_name == "reset" else None
        if isinstance(owner, DatasetEvaluators):
            listed = list(members(owner))
        frame = frame.f_back
    if frame is None:
        return listed, None, None, None
    cfg = configs.if_config(function_locals(frame.f_back).get("cfg"))
    return listed, frame.f_locals.get("model"), frame.f_locals.get("data_loader"), cfg


def dataset_name(evaluator: DatasetEvaluator) -> str | None:
    """Return the name of the data set that an evaluator scores, or None if it keeps none."""
    name = getattr(evaluator, "_dataset_name", None) or getattr(evaluator, "dataset_name", None)
    name = name or getattr(getattr(evaluator, "_metadata", None), "name", None)
    return name if isinstance(name, str) else None


def is_stock_coco(evaluator: DatasetEvaluator) -> bool:
    """Return whether this is `COCOEvaluator` itself. A subclass may map or drop the model's classes."""
    return type(evaluator) is COCOEvaluator


def is_distributed(evaluator: DatasetEvaluator) -> bool:
    return bool(getattr(evaluator, "_distributed", True))


def find_ground_truth(evaluator: DatasetEvaluator) -> Any:
    """Return any evaluator's `COCO` or `LVIS` object, or None. Projects copy those evaluators' code."""
    return getattr(evaluator, "_lvis_api", getattr(evaluator, "_coco_api", None))


def class_of_category(evaluator: DatasetEvaluator) -> Mapping[Any, int]:
    """Return the model's class for each category id of the ground truth, if the metadata says that."""
    return getattr(getattr(evaluator, "_metadata", None), "thing_dataset_id_to_contiguous_id", {})


def has_converted_masks(truth: Any) -> bool:
    """Return whether an evaluation of masks has replaced polygons of a `COCO` or `LVIS` object with RLE."""
    # Scoring gives each object the key "ignore". A mask that is as it was in the JSON file has no bytes.
    masks = (each.get("segmentation") for each in truth.anns.values() if "ignore" in each)
    return any(isinstance(mask, dict) and isinstance(mask["counts"], bytes) for mask in masks)


def pixel_counts(evaluator: SemSegEvaluator) -> Any:
    """Return the confusion matrix, with a row for each true class. Ignored pixels are left out."""
    return np.array(evaluator._conf_matrix).T[:-1, :-1]


def semantic_classes(evaluator: SemSegEvaluator) -> tuple[list[str], int]:
    """Return the class names and the ignore label."""
    return [str(name) for name in evaluator._class_names], evaluator._ignore_label


def predicted_regions(evaluator: SemSegEvaluator) -> dict[str, list[tuple[int, Any]]]:
    """Return each image file's predicted classes with their RLE masks. Rank 0 has those of all ranks."""
    places = {key: place for place, key in (evaluator._contiguous_id_to_dataset_id or {}).items()}
    regions: dict[str, list[tuple[int, Any]]] = {}
    for each in getattr(evaluator, "_predictions", ()):
        label = places.get(each["category_id"], each["category_id"])
        regions.setdefault(each["file_name"], []).append((label, each["segmentation"]))
    return regions


def seeing_inputs(evaluator: DatasetEvaluator, seen: Callable[[Any], None]) -> AbstractContextManager[None]:
    """Hand `seen` each batch that the evaluator processes."""

    def process(original: Original, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        seen(inputs)
        return original(inputs, *args, **kwargs)

    return wrapped_for(evaluator, "process", process)


@contextmanager
def seeing_matches(evaluator: DatasetEvaluator, seen: Callable[[str, Any, Any], None]) -> Iterator[None]:
    """Call `seen` whenever the evaluator scores a task.

    It is given the task, the finished `COCOeval` or `LVISEval`, and the AP that the evaluator has taken from
    that. If nothing was predicted, the second is None.
    """
    done = set()

    def derived(results: Any, /, coco_eval: Any, iou_type: str = "bbox", *args: Any, **kwargs: Any) -> None:
        seen(iou_type, coco_eval, result_at(results, "AP"))

    def has_run(_: None, evaluation: Any) -> None:
        done.add(evaluation.params.iou_type)
        seen(evaluation.params.iou_type, evaluation, 100 * evaluation.results.get("AP", math.nan))

    if isinstance(evaluator, COCOEvaluator):
        with wrapped_for(evaluator, "_derive_coco_results", afterwards(derived)):
            yield
    else:
        with wrapped(sys.modules["lvis"].LVISEval, "run", afterwards(has_run)):
            yield
        for task in ("bbox", "segm"):
            if task in getattr(evaluator, "_results", ()) and task not in done:
                seen(task, None, math.nan)


def seeing_semantic_scores(seen: Callable[..., None]) -> AbstractContextManager[None]:
    """Call `seen` with the results and the evaluator of each call of `SemSegEvaluator.evaluate`."""
    return wrapped(SemSegEvaluator, "evaluate", afterwards(seen))


def seeing_panoptic_quality(seen: Callable[..., None]) -> AbstractContextManager[None]:
    """Call `seen` with the result and the path arguments of `pq_compute`, before those files are deleted."""

    def compute(original: Original, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        seen(result, *inspect.signature(original).bind(*args, **kwargs).args)
        return result

    return diverted(importlib.import_module("panopticapi.evaluation"), "pq_compute", compute)


def around_next_evaluate(evaluator: DatasetEvaluator, around: AroundEvaluate) -> ExitStack:
    """Send the evaluator's next `evaluate()` through `around`. Close the returned stack to cancel this."""
    undo = ExitStack()

    def evaluate(original: Original, *args: Any, **kwargs: Any) -> Any:
        undo.close()
        return around(lambda: original(*args, **kwargs))

    undo.enter_context(wrapped_for(evaluator, "evaluate", evaluate))
    return undo


@contextmanager
def around_each_evaluate(evaluator: DatasetEvaluator, around: AroundEvaluate) -> Iterator[None]:
    """Send each `evaluate()` of the evaluator through `around`, but not those that it calls itself."""

    def once(evaluate: Callable[[], Any]) -> Any:
        results = around(evaluate)
        undo.enter_context(around_next_evaluate(evaluator, once))
        return results

    with ExitStack() as undo:
        undo.enter_context(around_next_evaluate(evaluator, once))
        yield


def result_at(results: Any, *keys: str) -> Any:
    """Return the number under these keys in an evaluator's nested results, or None if there is none."""
    for key in keys:
        if not isinstance(results, Mapping):
            return None
        results = results.get(key)
    return results if isinstance(results, Real) else None


@dataclass(frozen=True)
class FinishedEvaluation:
    """What a `COCOeval` or `LVISEval` has computed for one task, such as "bbox".

    The fields refer to the evaluator's own data, so copy what is needed and do not keep this.
    """

    task: str
    images: list[Any]  # Their ids.
    categories: list[Any]  # Their ids.
    objects: list[Annotation]  # Each has `ignore` set if it does not count.
    detections: list[Annotation]
    # By image id and category id: the IoU of each detection, by falling score, with each object.
    overlaps: Mapping[tuple[Any, Any], Any]
    thresholds: Sequence[float]  # Of IoU.
    recall_points: Sequence[float]
    precision: Any  # By threshold, recall point and category; -1 for a category with no object.
    areas: Sequence[float]  # The least and the greatest area of an object that counts.
    limit: int  # How many detections of one category count in an image.
    has_crowds: bool = True
    # LVIS's: by image id, the only categories whose false detections count there.
    verified: Mapping[Any, set[Any]] | None = None


def read_cocoeval(evaluation: Any) -> FinishedEvaluation:
    """Read a `COCOeval` or `LVISEval` on which `accumulate` has run."""
    return _read_lvis(evaluation) if hasattr(evaluation, "lvis_gt") else _read_coco(evaluation)


def cocoeval_of_nothing(truth: Any, task: str) -> FinishedEvaluation:
    """Make the evaluation of a model that has detected nothing. pycocotools and LVIS refuse to run one."""
    params = Params(task)
    categories = sorted(truth.cats)
    objects = [
        {**each, "ignore": each.get("iscrowd") or (task == "keypoints" and not each.get("num_keypoints"))}
        for each in truth.anns.values()
        if each["image_id"] in truth.imgs
    ]
    present = {each["category_id"] for each in objects if not each["ignore"]}
    precision = np.zeros((len(params.iouThrs), len(params.recThrs), len(categories)))
    precision[..., [category not in present for category in categories]] = -1
    return FinishedEvaluation(
        task=task,
        images=sorted(truth.imgs),
        categories=categories,
        objects=objects,
        detections=[],
        overlaps={},
        thresholds=params.iouThrs,
        recall_points=params.recThrs,
        precision=precision,
        areas=params.areaRng[0],
        limit=params.maxDets[-1],
    )


def fastest_cocoeval() -> Any:
    """Return the fastest `COCOeval` class. detectron2 main may be built without its own."""
    module = sys.modules[COCOEvaluator.__module__]
    return getattr(module, "COCOeval_opt", None) or module.COCOeval


def _read_coco(evaluation: Any) -> FinishedEvaluation:
    params = evaluation.params
    categories = np.asarray(params.catIds).tolist()
    objects = evaluation.cocoGt.dataset["annotations"]
    detections = evaluation.cocoDt.dataset["annotations"]
    if not params.useCats:
        joined = list(evaluation._paramsEval.catIds)  # `accumulate` overwrites those in `params`.
        objects = _as_one_category(objects, joined)
        detections = _as_one_category(detections, joined)
        categories = [_ANY_CATEGORY]
    return FinishedEvaluation(
        task=params.iouType,
        images=np.asarray(params.imgIds).tolist(),
        categories=categories,
        objects=objects,
        detections=detections,
        overlaps=evaluation.ious,
        thresholds=params.iouThrs,
        recall_points=params.recThrs,
        precision=evaluation.eval["precision"][..., 0, -1],
        areas=params.areaRng[0],
        limit=params.maxDets[-1],
    )


def _as_one_category(entries: list[Annotation], categories: list[Any]) -> list[Annotation]:
    """Return copies of the annotations that all have one category, in the order of pycocotools' IoUs."""
    places = {key: place for place, key in enumerate(categories)}
    evaluated = [each for each in entries if each["category_id"] in places]
    evaluated.sort(key=lambda each: places[each["category_id"]])
    return [each | {"category_id": _ANY_CATEGORY} for each in evaluated]


def _read_lvis(evaluation: Any) -> FinishedEvaluation:
    params = evaluation.params
    truth = evaluation.lvis_gt
    verified = {}
    for key, image in truth.imgs.items():
        present = {each["category_id"] for each in truth.img_ann_map.get(key, ())}
        verified[key] = (present | set(image["neg_category_ids"])) - set(image["not_exhaustive_category_ids"])
    return FinishedEvaluation(
        task=params.iou_type,
        images=np.asarray(params.img_ids).tolist(),
        categories=np.asarray(params.cat_ids).tolist(),
        objects=truth.dataset["annotations"],
        detections=evaluation.lvis_dt.dataset["annotations"],
        overlaps=evaluation.ious,
        thresholds=params.iou_thrs,
        recall_points=params.rec_thrs,
        precision=evaluation.eval["precision"][..., 0],
        areas=params.area_rng[0],
        limit=sys.maxsize,  # `LVISResults` has applied the limit.
        has_crowds=False,
        verified=verified,
    )


@contextmanager
def scoring_faster(evaluator: DatasetEvaluator) -> Iterator[None]:
    """Speed up the evaluator's `evaluate()` inside the block, if it is one of detectron2's own.

    A subclass is left alone, since its code may leave cycles behind that hold much memory, or a GPU's.
    """
    with ExitStack() as undo:
        if type(evaluator) in (COCOEvaluator, LVISEvaluator, RotatedCOCOEvaluator):
            undo.callback(_resume_collections)
            _postpone_collections()
            if COCOeval.__module__ == "pycocotools.cocoeval":  # Other engines can pose as pycocotools.
                undo.enter_context(wrapped(COCOeval, "computeIoU", _compute_iou))
        yield


def _compute_iou(original: Original, evaluation: Any, imgId: Any, catId: Any) -> Any:
    """Return at once for a class with no object in the image, as most have.

    pycocotools gives the same empty list, but only after it has sorted and converted the detections.
    """
    if evaluation.params.useCats and not evaluation._gts[imgId, catId]:
        return []
    return original(evaluation, imgId, catId)


def _postpone_collections() -> None:
    """Have the garbage collector visit only the youngest of its three generations.

    Scoring builds millions of objects, and each full collection walks them all. `gc.disable` would also keep
    the short-lived cycles, of pycocotools and of the script's other threads.
    """
    global _scripts_threshold
    thresholds = gc.get_threshold()
    if thresholds[1] != _NEVER:
        _scripts_threshold = thresholds[1]
        gc.set_threshold(thresholds[0], _NEVER)


def _resume_collections() -> None:
    """Put the script's threshold back, unless the script has set another meanwhile."""
    thresholds = gc.get_threshold()
    if thresholds[1] == _NEVER:
        gc.set_threshold(thresholds[0], _scripts_threshold)


os.register_at_fork(after_in_child=_resume_collections)  # Another thread may fork a worker meanwhile.
