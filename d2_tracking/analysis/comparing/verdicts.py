"""Differences in plain words."""

import math
from collections.abc import Sequence

from .contenders import At
from .differences import Change, Difference

_MOST_CLASSES = 5
_ENOUGH_IMAGES = 50  # With fewer, the simulation in `make bench` shows the interval to miss too often.


def amount(change: Change) -> str:
    """Return a change as in "+1.20 (-0.31 to +2.75)"."""
    if not math.isfinite(change.value):
        return "not defined"
    interval = "" if change.low is None else f" ({change.low:+.2f} to {change.high:+.2f})"
    return f"{change.value:+.2f}{interval}"


def heading(difference: Difference, baseline: str) -> str:
    evaluation = difference.evaluation
    what = f"{evaluation.title} {evaluation.metric}"
    return f"{difference.run.label} minus {baseline}, {what}: {amount(difference.change)}"


def verdict(difference: Difference, baseline: str) -> str:
    """Say whether the run is better than the baseline, and what that does not cover."""
    low, high, label = difference.change.low, difference.change.high, difference.run.label
    if low is None or high is None:
        return f"There is no interval: {difference.obstacle}."
    images = f"these {difference.images:,} test images"
    if low == high == 0:
        found = f"{label} scores the same as {baseline} on {images}."
    elif low <= 0 <= high:
        found = f"{images.capitalize()} cannot tell {label} from {baseline}."
    else:
        side = "better" if low > 0 else "worse"
        found = f"{label} is {side} than {baseline}, by more than the choice of {images} explains."
    few = " With so few images it is also too narrow." if (difference.images or 0) < _ENOUGH_IMAGES else ""
    return f"{found} The interval does not cover training again with another seed.{few}"


def moved_most(difference: Difference) -> str:
    moved = [(name, change) for name, change in difference.per_class.items() if change.value][:_MOST_CLASSES]
    return ", ".join(f"{name} {amount(change)}" for name, change in moved)


def caveats(differences: Sequence[Difference], at: At) -> list[str]:
    """Return what holds for all the intervals together."""
    count = sum(each.change.low is not None for each in differences)
    said = ["In brackets are paired 95 % intervals, from resampling the test images."] if count else []
    if count > 1:
        said.append("Of many intervals, about one in twenty excludes 0 by chance alone.")
    if differences and at == "best":
        said.append("Each run's best evaluation was picked on the test images themselves, which flatters it.")
    return said
