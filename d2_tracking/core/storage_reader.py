"""Reading an `EventStorage` into a run, and telling from its series whether its loop is a training."""

import math
import re
import time
from functools import partial
from typing import Any

from detectron2.utils.events import EventStorage

from ..capture import limits, media
from ..capture.media import Picture
from ..capture.scalars import ScalarReader
from ..journal.records import Scalars
from ..journal.rules import THROUGHPUT, Values, evaluated_tasks, is_headline, is_loss
from ..upstream import trainers
from ..upstream.events import Loop
from .tracked_run import TrackedRun

_OF_VALIDATION = re.compile(r"(?<![a-z])(val|valid|validation|eval|test)(loss)?(?![a-z])", re.IGNORECASE)
# detectron2's models put these series whenever they compute a loss.
_OF_MODELS = re.compile(r"(rpn|roi_head|fast_rcnn|mask_rcnn|keypoint_head|point|stage\d)/|num_pos_|kpts_")


def holds_training(storage: EventStorage) -> bool:
    """Return whether a storage's loop trains: it puts a loss, `lr`, or any series at every step.

    People also open and step a storage just to call a model, as for a validation loss. So series that are
    named for validation, or that a model or an evaluation puts, do not count.
    """
    histories = dict(storage.histories())
    of_evaluations = evaluated_tasks(histories)
    for name, history in histories.items():
        if _OF_VALIDATION.search(name) or _OF_MODELS.match(name) or name.startswith(of_evaluations):
            continue
        last_two = [iteration for _, iteration in history.values()[-2:]]
        is_of_every_step = bool(last_two) and last_two[-1] - last_two[0] == 1
        if is_loss(name) or name.lower() == "lr" or is_of_every_step:
            return True
    return False


def holds_only_results(storage: EventStorage, start: int) -> bool:
    """Return whether a storage was opened at a checkpoint's iteration, `start`, only to write results.

    Such a loop is no resume, and must not abandon the run's later points.
    """
    has_results = any(map(is_headline, list(storage.histories()))) or storage.iter == start
    return has_results and not holds_training(storage)


class StorageReader:
    """Records the scalars, images and histograms that are new in one storage since it was last read.

    Each call is handed the storage, so that the reader does not keep it alive.
    """

    def __init__(self, window: int, every_iteration: bool) -> None:
        self.scalars = ScalarReader(window, every_iteration)
        self.run: TrackedRun | None = None  # The run that the storage was last read into.
        self.read_at: int | None = None  # The storage's iteration at that time.
        self.latest: int | None = None  # The highest iteration of a point that was read.
        self._images: media.BufferReader[tuple[str, Any, int]] = media.BufferReader()
        self._histograms: media.BufferReader[dict[str, Any]] = media.BufferReader()
        self._last_write: tuple[int, float] | None = None  # Its iteration and monotonic time.

    def has_news(self, storage: EventStorage) -> bool:
        return self.scalars.has_news(storage) or self.has_media(storage)

    def has_media(self, storage: EventStorage) -> bool:
        """Return whether there is an image or a histogram that has not been read."""
        has_images = self._images.has_news(trainers.images(storage))
        return has_images or self._histograms.has_news(trainers.histograms(storage))

    def record_scalars(self, loop: Loop, run: TrackedRun, smoothed: bool) -> None:
        """Record a loop's new points, and the throughput. `smoothed` is as for `ScalarReader.read`."""
        self.run = run
        self.read_at = int(loop.storage.iter)
        if loop.has_no_step_left or not run.is_training:
            self._record_results(loop, run)
            return
        points = self.scalars.read(loop.storage, run.series, smoothed)
        if not points:
            return
        latest = max(points)
        self.latest = max(latest, self.latest or 0)
        config = run.description.config
        if config and config.images_per_step:
            seconds = self._step_seconds(latest, points[latest])
            if seconds:
                points[latest][THROUGHPUT] = config.images_per_step / seconds
        for iteration, values in points.items():
            # Sparse series may be results, so `Results` says whether and under which name they are recorded.
            # An evaluation has recorded itself, also if it comes at every iteration and so looks dense.
            sparse = self.scalars.sparse.get(iteration, {})
            for name in (*sparse, *run.results.copies_at(iteration)):
                values.pop(name, None)
            if sparse:
                values |= _admit_results(run, iteration, sparse, in_training=True)
        run.segment.append(*(Scalars(iteration=at, values=points[at]) for at in sorted(points) if points[at]))
        run.segment.iteration = max(latest, run.segment.iteration or 0)

    def keep_media(self, storage: EventStorage) -> None:
        """Keep the new images and histograms for the next `record_media`, as the storage is to be cleared."""
        self._images.keep(trainers.images(storage))
        self._histograms.keep(trainers.histograms(storage))

    def record_media(self, storage: EventStorage, run: TrackedRun, is_failing: bool) -> None:
        """Record each new image and histogram, or count it as dropped. A failing job's GPU is not read."""
        segment = run.segment
        for name, image, iteration in media.numbered(self._images.read(trainers.images(storage))):
            with segment.dropping("images that cannot be read"):
                shape = tuple(getattr(image, "shape", ()))
                if len(name) > limits.NAME_LENGTH:
                    segment.drop(f"names longer than {limits.NAME_LENGTH} characters", 1)
                elif not media.is_image(shape):
                    segment.drop("images that are not arrays of (channels, height, width)", 1)
                elif math.prod(shape[-2:]) > limits.IMAGE_PIXELS:
                    segment.drop(f"images of more than {limits.IMAGE_PIXELS} pixels", 1)
                elif is_failing and not media.is_on_host(image):
                    segment.drop("images that were still on the GPU when the job was ending", 1)
                elif segment.admits_image(math.prod(shape)):
                    copy = media.copy_of(image)
                    segment.add_image(name, iteration, partial(_picture, copy), copy.nbytes)
        for histogram in self._histograms.read(trainers.histograms(storage)):
            with segment.dropping("histograms that cannot be read"):
                segment.append(media.to_histogram(histogram))

    def discard_recorded(self, storage: EventStorage) -> None:
        """Remove the images and histograms that have been read, from a storage that no writer clears."""
        self._images.discard_seen(trainers.images(storage))
        self._histograms.discard_seen(trainers.histograms(storage))

    def _record_results(self, loop: Loop, run: TrackedRun) -> None:
        """Record the new points of a storage that trains nothing, as results of the weights that it has."""
        points = self.scalars.read(loop.storage, run.series, in_training=False)
        for put_at in sorted(points):
            self.latest = max(put_at, self.latest or 0)
            iteration = loop.recorded_at(put_at)
            admitted = _admit_results(run, iteration, points[put_at], in_training=False)
            if admitted:
                run.record(Scalars(iteration=iteration, values=admitted))
            run.segment.iteration = max(iteration, run.segment.iteration or 0)

    def _step_seconds(self, iteration: int, values: dict[str, float]) -> float | None:
        """Return the duration of a step, or None if that is not known.

        `IterationTimer` puts it as `time`. A plain loop has no such hook, so it is timed from write to write.
        """
        if "time" in values or "total_loss" not in values:
            return values.get("time")
        now = time.monotonic()
        previous = self._last_write
        self._last_write = (iteration, now)
        if previous is None:
            return None
        previous_iteration, previous_time = previous
        if iteration <= previous_iteration:
            return None
        return (now - previous_time) / (iteration - previous_iteration)


def _admit_results(run: TrackedRun, iteration: int, values: Values, in_training: bool) -> Values:
    """Return the values that the run lacks, under their names there, and give them to its checkpoints."""
    admitted = run.results.admit(iteration, values, in_training, partial(run.claim_for_unseen, iteration))
    run.checkpoints.evaluated(iteration, admitted)
    return admitted


def _picture(array: Any) -> Picture:
    return Picture(media.to_picture(array), is_lossless=True)
