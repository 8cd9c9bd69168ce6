"""Timing each step: how long it took, waited for data, and may have waited for other ranks.

Ranks wait for each other at two places: between the forward and the backward pass, where loops reduce their
losses, and between the last gradient and the optimizer's step. All else counts as a rank's own time. So a
wait at some other place can hide a slow rank, but does not make another look slower than that one.
"""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from time import perf_counter
from typing import Any, NamedTuple

import torch

from ..compat import loaders, steps
from ..compat.patches import Original
from ..delivery.boundary import contain
from ..observe.loop import Loop

Mark = Any  # A time of the host, or an event in a GPU's stream.

_MOST_WAITS = 256  # A loop may call its model for ever without ending a step.
# A broken GPU raises at any call, and does so again at the script's own next one.
_QUIETLY = contain("time the step", lambda error: None)


class Timing(NamedTuple):
    seconds: float
    data: float
    waits: list[tuple[Mark, Mark]]

    def waited(self) -> float | None:
        """Return None if the GPU has not got that far. It is never waited for."""
        if not self.waits or isinstance(self.waits[0][0], float):
            return sum((end - start for start, end in self.waits), 0.0)
        if not self.waits[-1][1].query():
            return None
        return float(sum(start.elapsed_time(end) for start, end in self.waits)) / 1000


def clock_for(device: torch.device) -> Callable[[], Mark]:
    """Under NCCL the host runs ahead, and only the device's stream waits for other ranks."""
    if device.type != "cuda":
        return perf_counter
    stream = torch.cuda.current_stream(device)

    def mark() -> Mark:
        event = torch.cuda.Event(enable_timing=True)
        event.record(stream)
        return event

    return mark


class Stopwatch:
    """Is told of one loop's events, on its thread."""

    def __init__(self, loop: Loop) -> None:
        self.workers: int | None = None  # Of the loader, if it is one of torch's.
        self._loop = loop
        self._began = perf_counter()
        self._data = self._loading = 0.0
        self._times_waits = False
        self._mark: Callable[[], Mark] | None = None
        self._opened: Mark = None
        self._waits: deque[tuple[Mark, Mark]] = deque(maxlen=_MOST_WAITS)
        self._undo = ExitStack()
        self._loader_wrapper = self._undo.enter_context(ExitStack())
        self._loader_wrapper.enter_context(loaders.around_fetching(self._fetch))

    def close(self) -> None:
        self._times_waits, self._mark, self._opened = False, None, None
        self._undo.close()

    def time_waits(self) -> None:
        """Time the waits from now on. In the first steps, a CUDA graph might capture our events."""
        self._times_waits = True
        self._undo.enter_context(steps.before_optimizer_steps(self.end_wait))

    def step_started(self) -> None:
        """A plain loop has taken its batch since it ended the last step."""
        if not self._loop.trainer:
            self._data = perf_counter() - self._began

    def trainer_waited(self, data_time: float) -> None:
        self._data += data_time
        if self.workers is not None:
            self._loader_wrapper.close()

    def forward_ended(self, losses: dict[str, torch.Tensor]) -> None:
        if (
            self._times_waits
            and (loss := next((v for v in losses.values() if v.requires_grad), None)) is not None
        ):
            with _QUIETLY:
                self._mark = self._mark or clock_for(loss.device)
                loss.register_hook(self._backward_started)
            self._begin_wait()

    def end_wait(self) -> None:
        opened, self._opened = self._opened, None
        if opened is not None and self._mark:
            with _QUIETLY:
                self._waits.append((opened, self._mark()))

    def step_ended(self) -> Timing:
        self.end_wait()
        now = perf_counter()
        timing = Timing(now - self._began, max(self._data, self._loading), list(self._waits))
        self._began, self._data, self._loading = now, 0.0, 0.0
        self._waits.clear()
        return timing

    def _begin_wait(self) -> None:
        if self._mark:
            with _QUIETLY:
                self._opened = self._mark()

    def _backward_started(self, gradient: torch.Tensor) -> None:
        self.end_wait()
        with _QUIETLY:
            steps.after_own_gradients(self._begin_wait)

    def _fetch(self, original: Original, iterator: Any) -> Any:
        began = perf_counter()
        batch = original(iterator)
        if not self._loop.in_hooks:
            self._loading += perf_counter() - began if threading.get_ident() == self._loop.thread else 0
            self.workers = loaders.workers_of(iterator) if self.workers is None else self.workers
        return batch
