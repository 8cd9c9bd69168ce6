"""Chooses which scalars of an `EventStorage` become points of a run.

A series is *dense* once it has been put on two consecutive iterations, as a loss is. It then gives one point
for each write, with the value that `metrics.json` gets. Any other series is *sparse*, as an evaluation's
results are, and gives every point exactly as it was put.

This code runs at every write, for every series, so it makes as few calls as it can.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

from detectron2.utils.events import EventStorage

from ..upstream import trainers
from . import limits

Points = dict[int, dict[str, float]]  # {iteration: {series: value}}


@dataclass(slots=True)
class _Series:
    """How far one series has been read."""

    seen: int = 0  # The number of puts.
    put_at: int | None = None  # The iteration of the last of them.
    dense: bool = False


class ScalarReader:
    """Reads the new scalars of one storage.

    It keeps a position for each series, so a series that is ahead cannot hide another's points.
    `window` is that of the smoothing. With `every_iteration`, dense series give every point too.
    """

    def __init__(self, window: int, every_iteration: bool) -> None:
        self.sparse: Points = {}  # The points of sparse series among those of the last `read`.
        self.window = window
        self._every_iteration = every_iteration
        self._series: dict[str, _Series] = defaultdict(_Series)

    def has_news(self, storage: EventStorage) -> bool:
        """Return whether any scalar has been put since the last `read`."""
        return any(
            trainers.puts_since(history, self._series[name].seen)[1]
            for name, history in list(storage.histories().items())
        )

    def read(
        self, storage: EventStorage, limit: "SeriesLimit", smoothed: bool = True, in_training: bool = True
    ) -> Points:
        """Return the points that are new since the last call, of the series that `limit` admits.

        Without `smoothed`, a dense series skips its one point. Without `in_training`, no series is dense.
        """
        points: Points = defaultdict(dict)
        self.sparse = defaultdict(dict)
        hints = storage.smoothing_hints()
        for name, history in dict(storage.histories()).items():  # Another thread may add a series.
            series = self._series[name]
            series.seen, puts = trainers.puts_since(history, series.seen)
            if not puts:
                continue
            previous = series.put_at
            value, iteration = puts[-1]
            series.put_at = iteration
            series.dense = in_training and (series.dense or _has_consecutive_iterations(previous, puts))
            if series.dense and not self._every_iteration:
                if smoothed and iteration != previous and limit.admit(name, 1):
                    if hints.get(name, True):
                        value = self._median(history.values())
                    points[int(iteration)][name] = value
            elif limit.admit(name, len(puts)):
                for value, iteration in puts:
                    points[int(iteration)][name] = value
                    if not series.dense:
                        self.sparse[int(iteration)][name] = value
        return points

    def _median(self, history: list[tuple[float, int]]) -> float:
        """Return the median over the window, as `metrics.json` has it, at a fraction of NumPy's cost."""
        recent = history[-self.window :]
        if trainers.WINDOW_COUNTS_ITERATIONS:
            too_old = history[-1][1] - self.window
            first = len(history) - 1
            while first and history[first - 1][1] > too_old:
                first -= 1
            recent = history[first:]
        values = [value for value, _ in recent]
        # The sum is the quick test, but it is also NaN for infinities of both signs.
        if math.isnan(sum(values)) and any(map(math.isnan, values)):
            return math.nan
        return median(values)


def _has_consecutive_iterations(previous: int | None, puts: list[tuple[float, int]]) -> bool:
    """Return whether a put directly follows the one before. `previous` is the iteration before `puts`."""
    for _, iteration in puts:
        if previous == iteration - 1:
            return True
        previous = iteration
    return False


class SeriesLimit:
    """Holds a run to the limits on the number of its series and the length of their names."""

    def __init__(self, drop: Callable[[str, int], None]) -> None:
        self._drop = drop
        self._known: set[str] = set()

    def admit(self, name: str, points: int) -> bool:
        """Return whether a series may be recorded. If not, count its points as dropped."""
        if name in self._known:
            return True
        if len(name) > limits.NAME_LENGTH:
            self._drop(f"names longer than {limits.NAME_LENGTH} characters", points)
        elif len(self._known) >= limits.SERIES:
            self._drop(f"series beyond the first {limits.SERIES}", points)
        else:
            self._known.add(name)
        return name in self._known
