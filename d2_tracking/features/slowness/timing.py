"""Timing each step, and summing up a rank's steps fifty at a time.

A step's time is split into waiting for data, waiting for other ranks, and the rank's own work. Ranks wait for
each other at two places: between the forward and the backward pass, where loops reduce their losses, and
between the last gradient and the optimizer's step. All else counts as a rank's own time. So a wait at some
other place can hide a slow rank, but does not make another look slower than that one.

Timing the waits for other ranks is the one costly part of a step's diagnosis. So it is done in every step
only until a rank's own work is known, and in a few after that. What was known is dropped when the steps get
longer or shorter, as they do on all ranks once one of them slows down or recovers.
"""

import math
import statistics
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from time import perf_counter
from typing import Any, NamedTuple

import torch

from ...delivery.faults import log_errors
from ...upstream import loaders, steps
from ...upstream.events import Loop
from ...upstream.patches import Original
from ...upstream.steps import around_trainers_metrics

Mark = Any  # A time of the host, or an event in a GPU's stream.

_MOST_WAITS = 256  # A loop may call its model for ever without ending a step.
# A broken GPU raises at any call, and does so again at the script's own next one.
_QUIETLY = log_errors("time the step", lambda error: None)


Waits = list[tuple[Mark, Mark]]
# A step's seconds, those of them that went on data, and its waits if they were timed.
Timing = tuple[float, float, Waits | None]

WARM_UP_STEPS = 20
WINDOW_STEPS = 50

_FEWEST_STEPS = 20
_TRIMMED = 0.2  # At each end. Writers and other periodic hooks make some steps long on one rank.
_CHANGE = 1.2
_STRIDE = 47  # A prime, so that it keeps in step with no hook's period.


def _seconds_in(waits: Waits | None) -> float | None:
    """Return the total of the waits. It is None if they were not timed, or the GPU has not got that far."""
    if waits is None:
        return None
    if not waits or isinstance(waits[0][0], float):
        return sum((end - start for start, end in waits), 0.0)
    torch.cuda.set_device(waits[0][0].device)  # For this thread, which would else take memory on GPU 0.
    if not waits[-1][1].query():
        return None
    return float(sum(start.elapsed_time(end) for start, end in waits)) / 1000


def clock_for(device: torch.device) -> Callable[[], Mark]:
    """Return a function that marks the present moment on the device.

    Under NCCL the host runs ahead, and only the device's stream waits for other ranks.
    """
    if device.type != "cuda":
        return perf_counter
    stream = torch.cuda.current_stream(device)

    def mark() -> Mark:
        event = torch.cuda.Event(enable_timing=True)
        event.record(stream)
        return event

    return mark


class Stopwatch:
    """Times the steps of one loop. Its methods are called on that loop's thread."""

    def __init__(self, loop: Loop) -> None:
        self.workers: int | None = None  # Of the loader, if it is one of torch's.
        self._loop = loop
        self._began = perf_counter()
        self._data = self._loading = 0.0
        self.times_waits = False  # In this step.
        self._mark: Callable[[], Mark] | None = None
        self._opened: Mark = None
        self._waits: deque[tuple[Mark, Mark]] = deque(maxlen=_MOST_WAITS)
        self._undo = ExitStack()
        self._loader_wrapper = self._undo.enter_context(ExitStack())
        self._loader_wrapper.enter_context(loaders.around_fetching(self._fetch))
        self._undo.enter_context(around_trainers_metrics(self._write_metrics))
        self._optimizer_hook = self._undo.enter_context(ExitStack())

    def close(self) -> None:
        self.times_waits, self._mark, self._opened = False, None, None
        self._undo.close()

    def time_waits(self) -> None:
        """Time the next step's waits. In a training's first steps, a CUDA graph might capture our events."""
        self.times_waits = True
        self._optimizer_hook.enter_context(steps.before_optimizer_steps(self.end_wait))

    def batch_taken(self) -> None:
        """Count the time since the last step as a wait for data, since a plain loop takes its batch then."""
        self._data = perf_counter() - self._began

    def forward_ended(self, outputs: Iterable[Any]) -> None:
        losses = (each for each in outputs if torch.is_tensor(each) and each.grad_fn and each.numel() == 1)
        if (loss := next(losses, None)) is not None:
            with _QUIETLY:
                self._mark = self._mark or clock_for(loss.device)
                loss.register_hook(self._backward_started)
            self._begin_wait()

    def end_wait(self) -> None:
        if (opened := self._opened) is not None and self._mark:
            self._opened = None
            with _QUIETLY:
                self._waits.append((opened, self._mark()))

    def step_ended(self) -> Timing:
        waits = None
        if self.times_waits:
            self.end_wait()
            waits, self.times_waits = list(self._waits), False
            self._waits.clear()
            self._optimizer_hook.close()
        now = perf_counter()
        timing = now - self._began, self._data if self._data > self._loading else self._loading, waits
        self._began, self._data, self._loading = now, 0.0, 0.0
        return timing

    def _begin_wait(self) -> None:
        if self._mark:
            with _QUIETLY:
                self._opened = self._mark()

    def _backward_started(self, gradient: torch.Tensor) -> None:
        self.end_wait()
        with _QUIETLY:
            steps.after_own_gradients(self._begin_wait)

    def _write_metrics(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        if isinstance(seconds := args[2] if len(args) > 2 else kwargs.get("data_time"), float):
            self._data += seconds
            if self._loading:
                self._loader_wrapper.close()  # It has shown its workers, and the trainer does the timing.
        return original(*args, **kwargs)

    def _fetch(self, original: Original, iterator: Any) -> Any:
        began = perf_counter()
        batch = original(iterator)
        if not self._loop.in_hooks:
            self._loading += perf_counter() - began if threading.get_ident() == self._loop.thread else 0
            self.workers = loaders.workers_of(iterator) if self.workers is None else self.workers
        return batch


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
            if (waited := _seconds_in(waits)) is not None:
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
