"""Sparing detectron2's evaluators of detections some work that has no effect on their results."""

import gc
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from detectron2.evaluation import COCOEvaluator, DatasetEvaluator, LVISEvaluator, RotatedCOCOEvaluator
from pycocotools.cocoeval import COCOeval

from .patches import Original, wrapped

_NEVER = 2_000_000_011  # A threshold of the garbage collector that is not reached, and is no script's own.

_scripts_threshold = gc.get_threshold()[1]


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
