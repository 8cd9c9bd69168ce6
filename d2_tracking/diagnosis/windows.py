"""Summing up a rank's steps, fifty at a time.

Timing the waits for other ranks is the one costly part of a step's diagnosis. So it is done in every step
only until a rank's own work is known, and in a few after that. What was known is dropped when the steps get
longer or shorter, as they do on all ranks once one of them slows down or recovers.
"""

import math
import statistics
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from .stopwatch import Timing, seconds_in

WARM_UP_STEPS = 20
WINDOW_STEPS = 50

_FEWEST_STEPS = 20
_TRIMMED = 0.2  # At each end. Writers and other periodic hooks make some steps long on one rank.
_CHANGE = 1.2
_STRIDE = 47  # A prime, so that it keeps in step with no hook's period.


class Window(NamedTuple):
    """One rank's typical step over a stretch of steps, in seconds."""

    step: float
    data: float
    work: float  # Without the waits for data and for other ranks.
    error: float  # The standard error of `work`. It is infinite if too few steps were timed.

    @property
    def own(self) -> float:
        return self.work + self.data


class Windows:
    """Turns one rank's timings into a `Window` each time, and decides how many steps need timing."""

    def __init__(self, has_peers: bool) -> None:
        self.stride = int(has_peers)  # Waits are to be timed in one of so many steps; 0 for none.
        # Odd and even windows draw on different steps, so that two in a row are independent evidence.
        self._works: list[deque[float]] = [deque(maxlen=WINDOW_STEPS) for _ in range(2)]
        self._step = 0.0  # How long a step took when these were begun.

    def summarise(self, number: int, timings: Sequence[Timing]) -> Window | None:
        """Return None if too few steps were usual ones."""
        if len(timings) < _FEWEST_STEPS:
            return None
        # Not trimmed: workers that all finish at about the same time make one step in several wait.
        data = statistics.fmean(data for _, data, _ in timings)
        rest, error = _trimmed([seconds - data for seconds, data, _ in timings])
        if not self.stride:
            return Window(rest + data, data, rest, error)
        if not self._step / _CHANGE < rest + data < self._step * _CHANGE:
            self._works, self._step = [deque(maxlen=WINDOW_STEPS) for _ in range(2)], rest + data
        works = self._works[number % 2]
        for seconds, its_data, waits in timings:
            if (waited := seconds_in(waits)) is not None:
                works.append(seconds - its_data - waited)
        self.stride = _STRIDE if len(self._works[1 - number % 2]) >= 2 * _FEWEST_STEPS else 1
        work, error = _trimmed(list(works)) if len(works) > 1 else (rest, math.inf)
        return Window(rest + data, data, max(work, 0), error if len(works) >= _FEWEST_STEPS else math.inf)


def _trimmed(values: list[float]) -> tuple[float, float]:
    """Return the trimmed mean and its standard error."""
    cut = int(len(values) * _TRIMMED)
    middle = sorted(values)[cut : len(values) - cut]
    clipped = [middle[0]] * cut + middle + [middle[-1]] * cut
    centre = statistics.fmean(clipped)
    deviation = math.sqrt(sum((each - centre) ** 2 for each in clipped) / (len(values) - 1))
    return statistics.fmean(middle), deviation * math.sqrt(len(values)) / len(middle)
