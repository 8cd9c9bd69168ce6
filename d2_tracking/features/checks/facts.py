"""Putting into words what a training is about to do. These are facts, which the user alone can judge."""

from torch.nn import Module

from ...capture.facts import class_names
from ...core.placement import Load
from ...upstream import models, trainers
from ...upstream.events import Loop
from ...upstream.schedules import Schedule
from ...util import counted, joined
from .labels import Labels
from .weights import is_untrained, parts_named, still_random

_LIMIT_ATTRIBUTES = ("test_topk_per_image", "max_detections_per_image")


def of_dataset(name: str, images: int, labels: Labels | None, classes: list[str] | None = None) -> str:
    """Describe a data set. `labels` is None until all of them have been counted."""
    parts = [counted(images, "image")]
    if labels and labels.objects:
        parts.append(counted(labels.objects.total(), "object"))
    count = len(classes or class_names([name]))
    if count:
        parts.append(counted(count, "class", "classes"))
    return f"{name}: {', '.join(parts)}"


def of_length(start: int, end: int, batch: int | None, images: int | None) -> str:
    text = counted(end, "iteration")
    if batch:
        text += f" of {counted(batch, 'image')}"
    if batch and images:
        text += f", or {round(end * batch / images, 2):,g} epochs"
    if start > 0:
        text += f"; resumed at iteration {start:,}"
    return text


def of_rate(schedule: Schedule, base_rate: float) -> str:
    return f"a peak of {schedule.peak * base_rate:.3g} at iteration {schedule.peak_at:,}"


def of_weights(model: Module, load: Load | None) -> str:
    """Say what share of the parameters' values a checkpoint has given, and which parts start anew."""
    if load is None or load.effects.missing is None:
        return "none loaded" if is_untrained(model) else ""
    if not load.left_out:
        return f"all loaded from {load.file.name}"
    total = sum(each.numel() for each in models.parameters_of(model))
    left_out = sum(each.numel() for each in load.left_out.values())
    permille = 1000 * (total - left_out) // total  # Rounded down, so that it is never 100 %.
    text = f"{permille / 10:g} % loaded from {load.file.name}"
    parts = parts_named(model, still_random(model, load).values())
    return f"{text}; starting anew: {parts}" if parts else text


def of_evaluations(loop: Loop, end: int | None, test_sets: list[str], configured_period: int) -> str:
    if not test_sets:
        return ""
    periods = trainers.evaluation_periods(loop.trainer)
    if loop.trainer is None and configured_period:
        periods = [configured_period]
    return _when(periods, end, trainers.evaluates_at_the_end(loop.trainer))


def of_checkpoints(loop: Loop, end: int | None) -> str:
    periods = [each.period for each in loop.periodic_checkpointers()]
    return _when(periods, end, is_at_the_end=bool(periods))


def _when(periods: list[int], end: int | None, is_at_the_end: bool) -> str:
    """Return a text such as "every 500 iterations and at the end", without the periods that outlast `end`."""
    due = sorted({period for period in periods if end is None or period < end})
    text = f"every {joined([f'{period:,}' for period in due])} iterations" if due else ""
    return joined([text, "at the end"]) if is_at_the_end else text


def of_detection_limit(model: Module, counted_sets: list[Labels]) -> str:
    """Say how many images have more objects than the model may detect in one."""
    limits = (vars(part).get(name) for part in model.modules() for name in _LIMIT_ATTRIBUTES)
    limit = next((each for each in limits if isinstance(each, int) and each > 0), None)
    if limit is None or not counted_sets:
        return ""
    crowded = []
    for labels in counted_sets:
        images = sum(count for objects, count in labels.images_by_objects.items() if objects > limit)
        if images:
            crowded.append(f"{counted(images, 'image')} of {labels.name}")
    return f"{limit} objects an image, exceeded by {joined(crowded) or 'no image'}"
