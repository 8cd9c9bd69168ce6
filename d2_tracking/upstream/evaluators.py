"""Reading detectron2's evaluators, and watching one during an evaluation without changing its results.

`COCOeval` and `LVISEval` differ in the names and shapes of their attributes, so both are read into a
`FinishedEvaluation`.
"""

import importlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from detectron2.evaluation import (
    COCOEvaluator,
    DatasetEvaluator,
    DatasetEvaluators,
    LVISEvaluator,
    SemSegEvaluator,
)
from pycocotools.cocoeval import Params

from . import configs
from .patches import Original, diverted, wrapped, wrapped_for

Annotation = dict[str, Any]

_ANY_CATEGORY = -1  # pycocotools' id for the only category of an evaluation with `useCats=0`.


def members(evaluator: Any) -> Iterator[Any]:
    """Yield the single evaluators in whatever `inference_on_dataset` takes."""
    if isinstance(evaluator, DatasetEvaluators):
        evaluator = evaluator._evaluators
    if isinstance(evaluator, list | tuple):
        for member in evaluator:
            yield from members(member)
    elif evaluator is not None:
        yield evaluator


def surroundings() -> tuple[list[DatasetEvaluator], Any, Any]:
    """In `reset`, return the evaluators listed with the caller, the model and the config, if they show.

    detectron2 tells an evaluator none of them.
    """
    listed: list[DatasetEvaluator] = []
    model = cfg = None
    frame: Any = sys._getframe(1)
    while frame and frame.f_code.co_name != "inference_on_dataset":
        owner = frame.f_locals.get("self") if frame.f_code.co_name == "reset" else None
        listed = list(members(owner)) if isinstance(owner, DatasetEvaluators) else listed
        frame = frame.f_back
    if frame:
        model, caller = frame.f_locals.get("model"), frame.f_back
        cfg = caller.f_locals.get("cfg") if caller and caller.f_locals is not caller.f_globals else None
    return listed, model, cfg if configs.is_config(cfg) else None


def dataset_name(evaluator: DatasetEvaluator) -> str | None:
    name = getattr(evaluator, "_dataset_name", None) or getattr(evaluator, "dataset_name", None)
    name = name or getattr(getattr(evaluator, "_metadata", None), "name", None)
    return name if isinstance(name, str) else None


def is_distributed(evaluator: DatasetEvaluator) -> bool:
    return bool(getattr(evaluator, "_distributed", True))


def ground_truth(evaluator: DatasetEvaluator) -> Any:
    """Return the `COCO` or `LVIS` object. Both have `imgs`, `cats` and `anns`."""
    return evaluator._lvis_api if isinstance(evaluator, LVISEvaluator) else evaluator._coco_api


def _tasks_with_results(evaluator: DatasetEvaluator) -> set[str]:
    return set(getattr(evaluator, "_results", ()))


def pixel_counts(evaluator: SemSegEvaluator) -> Any:
    """Return pixels by true and predicted class, without those that have the ignore label."""
    return np.array(evaluator._conf_matrix).T[:-1, :-1]


def semantic_classes(evaluator: SemSegEvaluator) -> tuple[list[str], int]:
    """Return the class names and the ignore label."""
    return [str(name) for name in evaluator._class_names], evaluator._ignore_label


def predicted_regions(evaluator: SemSegEvaluator) -> dict[str, list[tuple[int, Any]]]:
    """Return each image file's predicted classes with their RLE masks. All ranks' are there on rank 0."""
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
def seeing_matches(evaluator: DatasetEvaluator, seen: Callable[[str, Any], None]) -> Iterator[None]:
    """Hand `seen` each task with its finished `COCOeval` or `LVISEval`, or None if nothing was predicted."""
    done = set()

    def derive(original: Original, coco_eval: Any, *args: Any, **kwargs: Any) -> Any:
        results = original(coco_eval, *args, **kwargs)
        seen(args[0] if args else kwargs.get("iou_type", "bbox"), coco_eval)
        return results

    def run(original: Original, evaluation: Any) -> Any:
        result = original(evaluation)
        done.add(evaluation.params.iou_type)
        seen(evaluation.params.iou_type, evaluation)
        return result

    if isinstance(evaluator, COCOEvaluator):
        with wrapped_for(evaluator, "_derive_coco_results", derive):
            yield
    else:
        with wrapped(sys.modules["lvis"].LVISEval, "run", run):
            yield
        for task in sorted({"bbox", "segm"} & _tasks_with_results(evaluator) - done):
            seen(task, None)


def seeing_panoptic_quality(seen: Callable[..., None]) -> AbstractContextManager[None]:
    """Hand `seen` the result of panopticapi's `pq_compute` and then its four paths, while they exist."""

    def compute(original: Original, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        seen(result, *inspect.signature(original).bind(*args, **kwargs).args)
        return result

    return diverted(importlib.import_module("panopticapi.evaluation"), "pq_compute", compute)


def around_next_evaluate(
    evaluator: DatasetEvaluator, around: Callable[[Callable[[], Any]], Any]
) -> ExitStack:
    """Send the evaluator's next `evaluate()` through `around`. Closing the result calls that off."""

    def evaluate(original: Original, *args: Any, **kwargs: Any) -> Any:
        undo.close()
        return around(lambda: original(*args, **kwargs))

    (undo := ExitStack()).enter_context(wrapped_for(evaluator, "evaluate", evaluate))
    return undo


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


def read_cocoeval(evaluation: Any) -> FinishedEvaluation:
    return _read_lvis(evaluation) if hasattr(evaluation, "lvis_gt") else _read_coco(evaluation)


def cocoeval_of_nothing(truth: Any, task: str) -> FinishedEvaluation:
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


def fastest_cocoeval() -> Any:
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
