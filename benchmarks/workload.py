"""What a training would put into an `EventStorage`, without the training."""

import random
from collections import defaultdict
from typing import Any

import numpy as np
import numpy.typing as npt
from detectron2.utils.events import EventStorage
from fvcore.common.history_buffer import HistoryBuffer

PERIOD = 20  # Iterations from one write to the next, as in `DefaultTrainer`.


def names(count: int) -> list[str]:
    return ["total_loss", *(f"head_{number // 10}/loss_{number}" for number in range(1, count))]


def open_storage(start: int = 0, history: int | None = None) -> Any:
    """With `history`, a series keeps only so many values, so that its own growth hides nothing."""
    storage = EventStorage(start)
    if history:
        storage._history = defaultdict(lambda: HistoryBuffer(history))
    return storage


def advance(storage: Any, series: list[str]) -> None:
    """Puts every series at each iteration up to the next write."""
    first = storage.iter + bool(storage.histories())
    for storage.iter in range(first, first + PERIOD):
        for name in series:
            storage.put_scalar(name, random.random())


def leap(storage: Any, series: list[str]) -> None:
    """`advance` for long runs. The series share their values, which saves minutes and gigabytes."""
    if not storage.histories():
        return advance(storage, series)
    puts = [(random.random(), storage.iter + step) for step in range(1, PERIOD + 1)]
    storage.iter += PERIOD
    for name in series:
        history = storage.history(name)
        history._data += puts
        history._count += PERIOD
        del history._data[: -history._max_length]
        storage._latest_scalars[name] = puts[-1]


def picture(height: int = 800, width: int = 1333) -> npt.NDArray[np.uint8]:
    """Smooth with some grain, so that it compresses about as a photograph does."""
    y, x = np.mgrid[:height, :width]
    smooth = np.stack([np.sin(x / scale) * np.cos(y / 70) for scale in (40, 90, 150)], axis=-1)
    grain = np.random.default_rng(0).normal(0, 3, smooth.shape)
    # Channels last in memory, as `Visualizer` leaves them.
    return (128 + 100 * smooth + grain).astype(np.uint8).transpose(2, 0, 1)
