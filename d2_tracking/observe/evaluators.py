"""Watching one evaluator for the length of one evaluation. Its results stay as they are."""

import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from detectron2.evaluation import COCOEvaluator, DatasetEvaluator

from ..compat import evaluators
from ..compat.patches import Original, diverted, wrapped, wrapped_for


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
        for task in sorted({"bbox", "segm"} & evaluators.tasks_with_results(evaluator) - done):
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
