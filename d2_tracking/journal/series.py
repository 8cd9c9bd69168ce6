"""Scalars as series of points, and the points by which a series is judged."""

import math
from collections.abc import Iterable, Set

from .records import Scalars

THROUGHPUT = "throughput/images_per_second"

Point = tuple[int, float]  # An iteration and its value.
Points = list[Point]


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


def best_and_last(name: str, points: Points) -> dict[str, float]:
    """Return what a run's summary says of a headline series."""
    if (top := best(points)) is None:
        return {}
    return {f"{name}_best": top[1], f"{name}_best_iteration": top[0], f"{name}_last": finite(points)[-1][1]}
