"""One `EventStorage`, read piece by piece into a recording."""

import math
import re
import time
from functools import partial
from typing import Any

from ..compat import events
from ..journal.records import Scalars, is_headline
from . import limits, media, taps
from .image_store import Picture
from .recording import Recording
from .scalars import Points, ScalarReader, SeriesLimit

THROUGHPUT = "throughput/images_per_second"
_OF_TRAINING = re.compile(r"lr|(?!.*(val|test)).*loss.*")


def first_iteration(storage: Any) -> int:
    start = taps.sighting(storage).start
    if start is None:
        start = min([storage.iter, *(h.values()[0][1] for h in storage.histories().values() if h.values())])
    return int(start)


def holds_training(storage: Any) -> bool:
    """Models put scalars of their own, so people also open and step a storage just to call one."""
    return any(map(_OF_TRAINING.fullmatch, list(storage.histories())))


def holds_only_results(storage: Any) -> bool:
    """People open a storage at a checkpoint's iteration just to write its evaluation. That is no resume."""
    histories = dict(storage.histories())
    for name, history in histories.items():
        latest = [iteration for _, iteration in history.values()[-2:]]
        if _OF_TRAINING.fullmatch(name) or (latest and latest[-1] - latest[0] == 1):
            return False
    has_moved = storage.iter != first_iteration(storage)
    return bool(histories) and (any(map(is_headline, histories)) or not has_moved)


class Feed:
    def __init__(self, window: int, every_iteration: bool, limit: SeriesLimit) -> None:
        self._scalars = ScalarReader(window, every_iteration, limit.admit)
        self._images: media.BufferReader[tuple[str, Any, int]] = media.BufferReader()
        self._histograms: media.BufferReader[dict[str, Any]] = media.BufferReader()
        self._written: tuple[int, float] | None = None

    def has_news(self, storage: Any) -> bool:
        seen = taps.sighting(storage)
        return bool(
            self._scalars.has_news(storage)
            or self._images.has_news(events.images(storage))
            or self._histograms.has_news(events.histograms(storage))
            or seen.images
            or seen.histograms
        )

    def record_scalars(
        self, storage: Any, recording: Recording, images_per_step: int | None, smoothed: bool
    ) -> Points:
        """Returns the points of those series that are put only now and then."""
        points = self._scalars.read(storage, smoothed)
        if points:
            latest = max(points)
            if images_per_step and (seconds := self._step_seconds(latest, points[latest])):
                points[latest][THROUGHPUT] = images_per_step / seconds
            recording.append(*(Scalars(iteration=at, values=points[at]) for at in sorted(points)))
            recording.iteration = max(latest, recording.iteration or 0)
        return self._scalars.sparse

    def record_media(self, storage: Any, recording: Recording) -> None:
        seen = taps.sighting(storage)
        images, seen.images = seen.images + self._images.read(events.images(storage)), []
        histograms, seen.histograms = seen.histograms + self._histograms.read(events.histograms(storage)), []
        for name, image, iteration in media.numbered(images):
            shape = tuple(getattr(image, "shape", ()))
            if len(name) > limits.NAME_LENGTH:
                recording.drop(f"names longer than {limits.NAME_LENGTH} characters", 1)
            elif not media.is_image(shape):
                recording.drop("images that are not arrays of (channels, height, width)", 1)
            elif math.prod(shape[-2:]) > limits.IMAGE_PIXELS:
                recording.drop(f"images of more than {limits.IMAGE_PIXELS} pixels", 1)
            else:
                copy = media.copy_of(image)
                recording.add_image(name, iteration, partial(_picture, copy), copy.nbytes)
        if histograms:
            recording.append(*map(media.to_histogram, histograms))

    def discard_recorded(self, storage: Any) -> None:
        """For a storage that no writer clears."""
        self._images.discard_seen(events.images(storage))
        self._histograms.discard_seen(events.histograms(storage))

    def _step_seconds(self, iteration: int, values: dict[str, float]) -> float | None:
        """From `IterationTimer` if there is one. A plain loop has none, so there from write to write."""
        if "time" in values or "total_loss" not in values:
            return values.get("time")
        before, self._written = self._written, (iteration, time.monotonic())
        return (
            (self._written[1] - before[1]) / (iteration - before[0])
            if before and iteration > before[0]
            else None
        )


def _picture(array: Any) -> Picture:
    return Picture(media.to_picture(array))
