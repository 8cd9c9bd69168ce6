"""The private side of detectron2's evaluators, pycocotools and the LVIS API."""

import copy
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from detectron2.evaluation import COCOEvaluator, DatasetEvaluator, DatasetEvaluators, LVISEvaluator

from . import configs

Annotation = dict[str, Any]


@dataclass(frozen=True)
class Pairing:
    """One class on one image, matched at the lowest IoU threshold."""

    truths: list[Annotation]  # Without the ignored ones, such as crowds.
    # By falling score and without the ignored ones, each with the id of the object it found, or 0.
    detections: list[tuple[Annotation, int]]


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


def does_matching(evaluator: DatasetEvaluator) -> bool:
    return isinstance(evaluator, COCOEvaluator | LVISEvaluator)


def ground_truth(evaluator: DatasetEvaluator) -> Any:
    """Return the `COCO` or `LVIS` object. Both have `imgs`, `cats` and `anns`."""
    return evaluator._lvis_api if isinstance(evaluator, LVISEvaluator) else evaluator._coco_api


def tasks_with_results(evaluator: DatasetEvaluator) -> set[str]:
    return set(getattr(evaluator, "_results", ()))


def accumulated(evaluation: Any) -> tuple[list[int], Any, Any]:
    """Category ids, precision[IoU, recall, class] and recall[IoU, class], for objects of every size."""
    precision, recall = evaluation.eval["precision"], evaluation.eval["recall"]
    if hasattr(evaluation, "lvis_gt"):
        return list(evaluation.params.cat_ids), precision[..., 0], recall[..., 0]
    return list(evaluation.params.catIds), precision[..., 0, -1], recall[..., 0, -1]


def pairings(evaluation: Any) -> Iterator[tuple[Any, int, Pairing]]:
    """Yield each image id and category id with its matches.

    detectron2's fast `COCOeval` keeps its matches where Python cannot read them. So the library pairs the
    overlaps that it has computed once more, for one threshold and size range of its forty.
    """
    again = copy.copy(evaluation)
    again.params = params = copy.copy(evaluation.params)
    is_lvis = hasattr(evaluation, "lvis_gt")
    params.iouThrs = params.iou_thrs = [0.5]
    keys = {key for side in (evaluation._gts, evaluation._dts) for key, found in side.items() if found}
    for image, category in sorted(keys):
        if is_lvis:
            result = again.evaluate_img(image, category, params.area_rng[0])
            names = ("dt_ids", "dt_matches", "dt_ignore", "gt_ids", "gt_ignore")
        else:
            result = again.evaluateImg(image, category, params.areaRng[0], params.maxDets[-1])
            names = ("dtIds", "dtMatches", "dtIgnore", "gtIds", "gtIgnore")
        ids, matches, ignored, truth_ids, truth_ignored = (result[name] for name in names)
        truths = {truth["id"]: truth for truth in evaluation._gts[image, category]}
        detections = {detection["id"]: detection for detection in evaluation._dts[image, category]}
        outcomes = zip(ids, matches[0].tolist(), ignored[0].tolist(), strict=True)
        yield (
            image,
            category,
            Pairing(
                [truths[each] for each, skip in zip(truth_ids, truth_ignored, strict=True) if not skip],
                [(detections[each], int(match)) for each, match, skip in outcomes if not skip],
            ),
        )


def fastest_cocoeval() -> Any:
    """detectron2 main may be built without its own."""
    module = sys.modules[COCOEvaluator.__module__]
    return getattr(module, "COCOeval_opt", None) or module.COCOeval
