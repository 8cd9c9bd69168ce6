"""Timing each step: how long it took, waited for data, and may have waited for other ranks.

Ranks wait for each other at two places: between the forward and the backward pass, where loops reduce their
losses, and between the last gradient and the optimizer's step. All else counts as a rank's own time. So a
wait at some other place can hide a slow rank, but does not make another look slower than that one.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from time import perf_counter
from typing import Any

import torch

from ..compat import loaders, steps
from ..compat.patches import Original
from ..delivery.boundary import contain
from ..observe.inside_steps import around_trainers_metrics
from ..observe.loop import Loop

Mark = Any  # A time of the host, or an event in a GPU's stream.

_MOST_WAITS = 256  # A loop may call its model for ever without ending a step.
# A broken GPU raises at any call, and does so again at the script's own next one.
_QUIETLY = contain("time the step", lambda error: None)


Waits = list[tuple[Mark, Mark]]
# A step's seconds, those of them that went on data, and its waits if they were timed.
Timing = tuple[float, float, Waits | None]


def seconds_in(waits: Waits | None) -> float | None:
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
