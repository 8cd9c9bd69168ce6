"""Which of a storage's scalars become points."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from detectron2.utils.events import EventStorage

from ..upstream import trainers
from . import limits

Points = dict[int, dict[str, float]]  # {iteration: {series: value}}


@dataclass(slots=True)
class _Series:
    seen: int = 0
    put_at: int | None = None
    dense: bool = False  # Whether it was ever put on two consecutive iterations.


class ScalarReader:
    """Reads what is new in one storage. Each series has its own place, so none can hide another's points."""

    def __init__(self, window: int, every_iteration: bool, admit: Callable[[str, int], bool]) -> None:
        self.sparse: Points = {}  # Those points of the last `read` that are not from dense series.
        self.window = window
        self._every_iteration = every_iteration
        self._admit = admit
        self._series: dict[str, _Series] = defaultdict(_Series)

    def has_news(self, storage: EventStorage) -> bool:
        return any(
            trainers.puts_since(history, self._series[name].seen)[1]
            for name, history in list(storage.histories().items())
        )

    def read(self, storage: EventStorage, smoothed: bool = True, in_training: bool = True) -> Points:
        """Return the new points. In training, a dense series gives one, or without `smoothed`, none."""
        points: Points = {}
        self.sparse = {}
        hints = storage.smoothing_hints()
        for name, history in list(storage.histories().items()):
            series = self._series[name]
            series.seen, puts = trainers.puts_since(history, series.seen)
            if not puts:
                continue
            before, (value, iteration) = series.put_at, puts[-1]
            series.put_at = iteration
            series.dense = in_training and (series.dense or _has_neighbours(before, puts))
            if series.dense and not self._every_iteration:
                if smoothed and iteration != before and self._admit(name, 1):
                    value = self._median(history.values()) if hints.get(name, True) else value
                    points.setdefault(int(iteration), {})[name] = value
            elif self._admit(name, len(puts)):
                for value, iteration in puts:
                    points.setdefault(int(iteration), {})[name] = value
                    if not series.dense:
                        self.sparse.setdefault(int(iteration), {})[name] = value
        return points

    def _median(self, history: list[tuple[float, int]]) -> float:
        """Return what `metrics.json` gets from NumPy, at a fraction of the cost."""
        recent = history[-self.window :]
        if trainers.WINDOW_COUNTS_ITERATIONS:
            too_old = history[-1][1] - self.window
            first = len(history) - 1
            while first and history[first - 1][1] > too_old:
                first -= 1
            recent = history[first:]
        values = [value for value, _ in recent]
        if math.isnan(sum(values)) and any(map(math.isnan, values)):
            return math.nan
        values.sort()
        middle = len(values) // 2
        return values[middle] if len(values) % 2 else (values[middle - 1] + values[middle]) / 2


def _has_neighbours(before: int | None, puts: list[tuple[float, int]]) -> bool:
    for _, iteration in puts:
        if before == iteration - 1:
            return True
        before = iteration
    return False


class SeriesLimit:
    """Admits a run's series up to the limits on their number and names, and counts the rest as dropped."""

    def __init__(self, drop: Callable[[str, int], None]) -> None:
        self._drop = drop
        self._known: set[str] = set()

    def admit(self, name: str, points: int) -> bool:
        if name in self._known:
            return True
        if len(name) > limits.NAME_LENGTH:
            self._drop(f"names longer than {limits.NAME_LENGTH} characters", points)
        elif len(self._known) >= limits.SERIES:
            self._drop(f"series beyond the first {limits.SERIES}", points)
        else:
            self._known.add(name)
        return name in self._known
