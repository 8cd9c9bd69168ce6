"""Putting findings and series into a loop's runs, from any thread."""

import threading
from collections.abc import Callable

from PIL import Image

from ..journal.folder import RunFolder
from ..journal.records import Scalars
from ..observe.loop import Loop
from ..recording.findings import Finding
from ..recording.image_store import Picture
from ..recording.job import job
from ..recording.tracked_run import TrackedRun


class Outlet:
    """Records into one loop's runs. A plain loop has none until it writes or fails, so findings wait."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._waiting: list[Callable[[TrackedRun], None]] = []
        self._lock = threading.Lock()

    def add_finding(self, finding: Finding) -> None:
        self._add(finding.record)

    def add_picture(self, iteration: int, picture: Image.Image) -> None:
        size = 3 * picture.width * picture.height
        self._add(
            lambda run: run.segment.add_image("failing batch", iteration, lambda: Picture(picture), size)
        )

    def add_scalars(self, iteration: int, values: dict[str, float]) -> None:
        for run in job.trainings.runs_of(self._loop):
            run.record(Scalars(iteration=iteration, values=values))

    def run_opened(self, folder: RunFolder) -> None:
        self._flush([run for run in job.runs.open if run.is_training and run.folder.path == folder.path])

    def _add(self, record: Callable[[TrackedRun], None]) -> None:
        with self._lock:
            self._waiting.append(record)
        self._flush(job.trainings.runs_of(self._loop))

    def _flush(self, runs: list[TrackedRun]) -> None:
        with self._lock:
            while runs and self._waiting:
                record = self._waiting.pop(0)
                for run in runs:
                    record(run)
