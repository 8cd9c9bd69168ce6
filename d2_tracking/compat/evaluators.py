"""The private side of detectron2's evaluators."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from detectron2.evaluation import DatasetEvaluator, DatasetEvaluators, LVISEvaluator, SemSegEvaluator

from . import configs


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


def tasks_with_results(evaluator: DatasetEvaluator) -> set[str]:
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
