"""Times each step, and sums up a rank's steps in windows of fifty.

A step's time is split into waiting for data, waiting for other ranks, and the rank's own work. Ranks wait for
each other at two places: between the forward and the backward pass, where loops reduce their losses, and
between the last gradient and the optimizer's step. All else counts as a rank's own time. So a wait at some
other place can hide a slow rank, but does not make another rank look slower than it.

Timing the waits for other ranks is the one costly part of a step's diagnosis. So they are timed in every step
only until a rank's own work is known, and in few steps after that. The measurements are dropped when the
steps get longer or shorter, as they do on all ranks once one rank slows down or recovers.
"""

import math
import statistics
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch

from ...delivery.faults import log_errors
from ...upstream import loaders, steps
from ...upstream.events import Loop
from ...upstream.patches import Original
from ...upstream.steps import around_trainers_metrics

Mark = Any  # A moment: a time on the host, or an event in a GPU's stream.
Waits = list[tuple[Mark, Mark]]  # The start and the end of each wait for other ranks.
# A step's seconds, its seconds of waiting for data, and its waits for other ranks if they were timed.
Timing = tuple[float, float, Waits | None]

WARM_UP_STEPS = 20
WINDOW_STEPS = 50

_MOST_WAITS = 256  # A loop may call its model for ever without ending a step.
_FEWEST_STEPS = 20  # For an estimate.
_TRIMMED = 0.2  # The share cut off at each end of a mean. Writers and periodic hooks make some steps long.
_CHANGE = 1.2  # If the step time changes by this factor, the waits are measured anew.
_STRIDE = 47  # A prime, so that the timed steps coincide with no hook's period.

# A broken GPU raises at every call, so the script will meet the error itself.
_IGNORE_GPU_ERRORS = log_errors("time the step", lambda error: None)


def clock_for(device: torch.device) -> Callable[[], Mark]:
    """Return a function that marks the present moment on the device.

    On a GPU, a mark is a CUDA event. Under NCCL the host runs ahead, and only the device's stream waits for
    other ranks.
    """
    if device.type != "cuda":
        return perf_counter
    stream = torch.cuda.current_stream(device)

    def mark() -> Mark:
        event = torch.cuda.Event(enable_timing=True)
        event.record(stream)
        return event

    return mark


def _seconds_in(waits: Waits | None) -> float | None:
    """Return the total of the waits, or None if they were not timed or the GPU has not got that far."""
    if waits is None:
        return None
    if not waits or isinstance(waits[0][0], float):
        return sum((end - start for start, end in waits), 0.0)
    torch.cuda.set_device(waits[0][0].device)  # Otherwise this thread would take memory on GPU 0.
    if not waits[-1][1].query():
        return None
    return float(sum(start.elapsed_time(end) for start, end in waits)) / 1000


class Stopwatch:
    """Times the steps of one loop. Call its methods on that loop's thread.

    The wait for data is the trainer's own `data_time`, or a plain loop's time between steps. If more time was
    spent inside a `DataLoader`, it is that. This code runs in every step, so it makes few calls.
    """

    def __init__(self, loop: Loop) -> None:
        self.workers: int | None = None  # The loader's number of workers, if it is a `DataLoader`.
        self.times_waits = False  # Whether this step's waits for other ranks are timed.
        self._loop = loop
        self._step_began = perf_counter()
        self._data_seconds = 0.0  # As the trainer or the plain loop has it.
        self._loader_seconds = 0.0  # Inside a `DataLoader`.
        self._clock: Callable[[], Mark] | None = None
        self._wait_began: Mark = None
        self._waits: deque[tuple[Mark, Mark]] = deque(maxlen=_MOST_WAITS)
        self._undo = ExitStack()
        self._loader_wrapper = self._undo.enter_context(ExitStack())
        self._loader_wrapper.enter_context(loaders.around_fetching(self._fetch))
        self._undo.enter_context(around_trainers_metrics(self._write_metrics))
        self._optimizer_hook = self._undo.enter_context(ExitStack())

    def close(self) -> None:
        self.times_waits = False
        self._clock = None
        self._wait_began = None
        self._undo.close()

    def time_waits(self) -> None:
        """Time the next step's waits for other ranks.

        Do not call this in a training's first steps, where a CUDA graph might capture our events.
        """
        self.times_waits = True
        self._optimizer_hook.enter_context(steps.before_optimizer_steps(self.end_wait))

    def batch_taken(self) -> None:
        """Count the time since the last step as a wait for data, since a plain loop takes its batch then."""
        self._data_seconds = perf_counter() - self._step_began

    def forward_ended(self, outputs: Iterable[Any]) -> None:
        """Begin a wait that lasts until the backward pass reaches the first loss among the outputs."""
        for output in outputs:
            if torch.is_tensor(output) and output.grad_fn and output.numel() == 1:
                with _IGNORE_GPU_ERRORS:
                    self._clock = self._clock or clock_for(output.device)
                    output.register_hook(self._backward_started)
                self._begin_wait()
                return

    def end_wait(self) -> None:
        """End the wait for other ranks, if one has begun."""
        began = self._wait_began
        if began is not None and self._clock:
            self._wait_began = None
            with _IGNORE_GPU_ERRORS:
                self._waits.append((began, self._clock()))

    def step_ended(self) -> Timing:
        """Return the timing of the step that has ended, and begin timing the next."""
        waits = None
        if self.times_waits:
            self.end_wait()
            waits = list(self._waits)
            self.times_waits = False
            self._waits.clear()
            self._optimizer_hook.close()
        now = perf_counter()
        data = self._loader_seconds
        if self._data_seconds > data:  # Cheaper than calling `max`.
            data = self._data_seconds
        timing = now - self._step_began, data, waits
        self._step_began = now
        self._data_seconds = 0.0
        self._loader_seconds = 0.0
        return timing

    def _begin_wait(self) -> None:
        if self._clock:
            with _IGNORE_GPU_ERRORS:
                self._wait_began = self._clock()

    def _backward_started(self, gradient: torch.Tensor) -> None:
        """End the step's first wait, and have the second begin once this rank has computed its gradients."""
        self.end_wait()
        with _IGNORE_GPU_ERRORS:
            steps.after_own_gradients(self._begin_wait)

    def _write_metrics(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """Take `data_time` from a call of `SimpleTrainer._write_metrics(self, loss_dict, data_time)`."""
        seconds = args[2] if len(args) > 2 else kwargs.get("data_time")
        if isinstance(seconds, float):
            self._data_seconds += seconds
            if self._loader_seconds:
                self._loader_wrapper.close()  # `workers` is known, and the trainer does the timing.
        return original(*args, **kwargs)

    def _fetch(self, original: Original, iterator: Any) -> Any:
        """Time `next` of a `DataLoader`'s iterator, which any thread may call."""
        began = perf_counter()
        batch = original(iterator)
        if not self._loop.in_hooks:
            if threading.get_ident() == self._loop.thread:
                self._loader_seconds += perf_counter() - began
            if self.workers is None:
                self.workers = loaders.workers_of(iterator)
        return batch


class Window(NamedTuple):
    """One rank's typical step during a window of steps, in seconds."""

    step: float
    data: float  # The wait for data.
    work: float  # The step without the waits for data and for other ranks.
    error: float  # The standard error of `work`. It is infinite if too few steps were timed.

    @property
    def own(self) -> float:
        """The step without the waits for other ranks."""
        return self.work + self.data


class Windows:
    """Turns one rank's timings into `Window`s, and decides how often waits for other ranks are timed."""

    def __init__(self, has_peers: bool) -> None:
        self.stride = int(has_peers)  # Waits are to be timed in one of so many steps; 0 for none.
        # The measured seconds of work, for even and for odd windows. The two draw on different steps, so that
        # two windows in a row are independent evidence.
        self._works: list[deque[float]] = [deque(maxlen=WINDOW_STEPS) for _ in range(2)]
        self._reference_step = 0.0  # How long a step took when those measurements began.

    def summarise(self, number: int, timings: Sequence[Timing]) -> Window | None:
        """Sum up the window with this number and update `stride`. None if there are too few timings."""
        if len(timings) < _FEWEST_STEPS:
            return None
        # Not trimmed: workers that all finish at about the same time make one step in several wait.
        mean_data = statistics.fmean(data for _, data, _ in timings)
        work, error = _trimmed_mean([seconds - data for seconds, data, _ in timings])
        step = work + mean_data
        if not self.stride:
            return Window(step, mean_data, work, error)
        if not self._reference_step / _CHANGE < step < self._reference_step * _CHANGE:
            for works in self._works:
                works.clear()
            self._reference_step = step
        works = self._works[number % 2]
        for seconds, data, waits in timings:
            waited = _seconds_in(waits)
            if waited is not None:
                works.append(seconds - data - waited)
        next_works = self._works[(number + 1) % 2]
        self.stride = _STRIDE if len(next_works) >= 2 * _FEWEST_STEPS else 1
        if len(works) > 1:
            work, error = _trimmed_mean(list(works))
        if len(works) < _FEWEST_STEPS:
            error = math.inf
        return Window(step, mean_data, max(work, 0), error)


def _trimmed_mean(values: list[float]) -> tuple[float, float]:
    """Return the trimmed mean, and its standard error from the winsorised variance."""
    cut = int(len(values) * _TRIMMED)
    middle = sorted(values)[cut : len(values) - cut]
    winsorised = [middle[0]] * cut + middle + [middle[-1]] * cut
    deviation = float(np.std(winsorised, ddof=1))
    return statistics.fmean(middle), deviation * math.sqrt(len(values)) / len(middle)
