"""Putting a difference into words that claim no more than its interval has shown."""

import math
from collections.abc import Iterator
from statistics import fmean

from ..util import listing
from .differences import Difference, Side
from .image_changes import ImageChange
from .intervals import Change

_MOST_CLASSES = 5  # That are named as having moved most.
_MOST_IMAGES = 3  # That are named in a line.


def heading(difference: Difference) -> str:
    """Return a line such as "lr0.005 minus lr0.02, val/bbox AP: -2.64 (-4.40 to -1.15)"."""
    evaluation = difference.evaluation
    what = f"{evaluation.title} {evaluation.metric}"
    if evaluation.explanation:
        what += f" ({evaluation.explanation})"
    change = _format_change(difference.change)
    return f"{difference.other.name} minus {difference.baseline.name}, {what}: {change}"


def details(difference: Difference) -> Iterator[str]:
    """Yield the lines below a heading: the verdict, the groups' means, and the classes that moved most."""
    yield verdict(difference)
    if difference.is_of_groups:
        for side in (difference.other, difference.baseline):
            labels = listing(score.run.label for score in side.scores)
            text = f"{side.name}: {fmean(side.values()):.2f}, the mean of {labels}"
            if side.absent:
                text += f". Without this evaluation at the same iteration: {listing(side.absent)}"
            yield text
    moved = [
        f"{name} {_format_change(change)}" for name, change in difference.per_class.items() if change.value
    ]
    if moved:
        yield f"Moved most: {', '.join(moved[:_MOST_CLASSES])}"


def image_lines(difference: Difference) -> Iterator[str]:
    """Yield a line on the images with the most added mistakes, and one on those with the most removed."""
    more = [image for image in difference.images if image.change > 0]
    fewer = [image for image in reversed(difference.images) if image.change < 0]
    for title, images in (("More", more), ("Fewer", fewer)):
        if images:
            yield f"{title} mistakes on: {', '.join(map(_format_image, images[:_MOST_IMAGES]))}"


def _format_image(image: ImageChange) -> str:
    """Return a text such as "7.jpg (missed 1 to 4, false 0 to 2)"."""
    return f"{image.file} (missed {from_to(image.missed)}, false {from_to(image.false)})"


def from_to(counts: list[float]) -> str:
    """Return the baseline's count and the other side's, as "1 to 4"."""
    return " to ".join(f"{round(count, 1):g}" for count in counts)


def verdict(difference: Difference) -> str:
    """Say what the difference shows. Only of groups may that be "better" or "worse"."""
    text = _finding(difference)
    if difference.is_of_groups and difference.change.low is not None and not difference.num_images:
        text += f" The choice of test images is not covered: {difference.why_not_resampled}."
    return text


def _finding(difference: Difference) -> str:
    change = difference.change
    baseline = difference.baseline
    other = difference.other
    if change.value > 0:
        flattery = _flattery(other)
    elif change.value < 0:
        flattery = _flattery(baseline)
    else:
        flattery = ""
    if change.low is None or change.high is None:
        reason = difference.why_not_resampled
        if difference.is_of_groups and math.isfinite(change.value):
            reason = "within each group, all seeds have the same score"
        return f"There is no interval: {reason}. {flattery}".rstrip()
    if flattery:
        return flattery

    is_shown = change.low > 0 or change.high < 0
    images = f"these {difference.num_images:,} test images"
    if not difference.is_of_groups:
        if not is_shown:
            both = f"the checkpoints of {other.name} and {baseline.name}"
            return f"{images.capitalize()} cannot tell {both} apart."
        direction = "higher" if change.value > 0 else "lower"
        return (
            f"The checkpoint of {other.name} scores {direction} than that of {baseline.name} on {images}, "
            "by more than the choice of images explains."
        )
    early = [score for score in difference.scores if not (score.is_of_final_weights or score.selection)]
    if early and len({score.iteration for score in difference.scores}) > 1:
        return (
            f"{early[0].run.label} has this result only up to iteration {early[0].iteration:,}, "
            "and trained on. That supports no claim about its training."
        )
    chance = f"the seeds and the choice of {images}" if difference.num_images else "the seeds"
    if not is_shown:
        return f"No difference is shown between {other.name} and {baseline.name}: {chance} could explain it."
    direction = "better" if change.value > 0 else "worse"
    where = "" if difference.num_images else " on these test images"
    if early:
        where += f" at iteration {early[0].iteration:,}"
    return f"{other.name} is {direction} than {baseline.name}{where}, by more than {chance} explain."


def _flattery(leader: Side) -> str:
    """Return why the side with the higher score may not be called ahead, or "" if it may."""
    for score in leader.scores:
        if score.selection:
            return (
                f"{score.run.label} {score.selection.how} on these same images, which flatters it. "
                f"That supports no claim that {leader.name} is ahead."
            )
    return ""


def _format_change(change: Change) -> str:
    """Return a text such as "+1.20 (-0.31 to +2.75)"."""
    if not math.isfinite(change.value):
        return "not defined"
    if change.low is None:
        return f"{change.value:+.2f}"
    return f"{change.value:+.2f} ({change.low:+.2f} to {change.high:+.2f})"
