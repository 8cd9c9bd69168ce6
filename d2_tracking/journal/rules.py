"""What a series' name says about it, and the points by which a series is judged.

Live runs, imported runs and the trackers all ask here.
"""

import math
import re
from collections.abc import Iterable, Mapping, Set

from .records import Scalars, is_headline

# A result for one class, such as `bbox/AP-cat`. The class may be called anything.
_PER_CLASS = re.compile(r"(^|/)(\w*(AP|AR|IoU|ACC)|min\(IoU, B-Iou\))-")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_LOSS_WORDS = {"loss", "losses", "valloss", "validloss"}
_FACTOR_WORDS = {"scale", "weight", "weights"}  # `loss_scale` multiplies a loss, and is none.

THROUGHPUT = "throughput/images_per_second"

Point = tuple[int, float]  # An iteration and its value.
Points = list[Point]


def is_per_class(series: str) -> bool:
    """Return whether a series is an evaluation's result for one class."""
    return _PER_CLASS.search(series) is not None


def is_loss(series: str) -> bool:
    """Return whether a series is a loss: the word "loss" is in the last two parts of its name.

    `loss_cls`, `FocalLoss` and `train_loss/box` are losses. `blossom`, `loss_scale`, `bbox/AP-hair loss`
    and `hair_loss_val/bbox/AP` are not.
    """
    ending = " ".join(series.split("/")[-2:])
    words = {word.lower() for word in _WORD.findall(ending)}
    return bool(words & _LOSS_WORDS) and not words & _FACTOR_WORDS and not is_per_class(series)


def is_training_loss(series: str) -> bool:
    """Return whether a series is a loss other than the validation loss that we compute."""
    return is_loss(series) and not series.startswith("validation/")


def as_series(records: Iterable[Scalars], names: Set[str] | None = None) -> dict[str, Points]:
    """Return the points of these names, or of all, in the order of their iterations."""
    series: dict[str, dict[int, float]] = {}
    for record in records:
        for name in record.values if names is None else filter(names.__contains__, record.values):
            series.setdefault(name, {})[record.iteration] = record.values[name]
    return {name: sorted(points.items()) for name, points in series.items()}


def finite(points: Points) -> Points:
    return [point for point in points if math.isfinite(point[1])]


def best(points: Points, is_loss: bool = False) -> Point | None:
    """Return the earliest point with the highest finite value, or for a loss the lowest."""
    return max(finite(points), key=lambda point: -point[1] if is_loss else point[1], default=None)


def is_stuck(values: Iterable[float]) -> bool:
    """Return whether a score has only ever been 0 or NaN, as the box AP of a model that predicts no boxes."""
    return not any(value and math.isfinite(value) for value in values)


def headlines_of(series: Mapping[str, Points]) -> list[str]:
    """Return the names of the AP, mIoU and PQ series in their order, but with those that are stuck last."""
    names = filter(is_headline, series)
    return sorted(names, key=lambda name: is_stuck(value for _, value in series[name]))


def headline_in(results: Mapping[str, float]) -> str | None:
    """Return the name of one evaluation's headline, if it has one."""
    return next(iter(headlines_of({name: [(0, value)] for name, value in results.items()})), None)


def best_and_last(name: str, points: Points) -> dict[str, float]:
    """Return what a run's summary says of a headline series."""
    if (top := best(points)) is None:
        return {}
    return {f"{name}_best": top[1], f"{name}_best_iteration": top[0], f"{name}_last": finite(points)[-1][1]}
