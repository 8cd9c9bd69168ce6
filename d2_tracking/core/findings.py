"""`Finding`: what a feature has found to be wrong with a training, and its way into files and runs."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from ..capture.media import Picture
from ..journal.folder import RunFolder
from ..journal.records import HANG_REPORT, FindingKind, Scalars, Text
from ..journal.redaction import redact
from ..upstream import configs
from ..upstream.events import Loop
from .job import job
from .tracked_run import TrackedRun

_NAMES = {"hang": HANG_REPORT, "slow_rank": "slowness report", "slow_data": "slowness report"}


@dataclass(frozen=True)
class Finding:
    """What a feature has found to be wrong with a training."""

    kind: FindingKind
    rank: int | None  # None if it is about all ranks, or none stands out.
    iteration: int
    text: str

    def record(self, run: TrackedRun) -> None:
        """Put it into a run, from any thread. No lock is taken, since a stuck thread may hold it."""
        name = _NAMES.get(self.kind, "failure report")
        run.record(
            Text(iteration=self.iteration, name=name, text=self.text, finding=self.kind, rank=self.rank)
        )


def output_dir_of(loop: Loop) -> str | None:
    """Return where a loop's config or checkpointer puts files. Every rank can tell."""
    checkpointer = getattr(loop.trainer or loop.periodic, "checkpointer", None)
    return configs.output_dir(configs.of(loop.trainer)) or getattr(checkpointer, "save_dir", None) or None


def report_path(directory: str | None, name: str) -> Path:
    """Return a path in the output directory, or in the working directory if that is remote or unknown."""
    path = Path("." if not directory or "://" in str(directory) else directory, name).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def append_report(directory: str | None, name: str, text: str) -> None:
    with report_path(directory, name).open("a", encoding="utf-8", errors="backslashreplace") as file:
        file.write(f"[{time.strftime('%Y-%m-%d %H:%M:%S')}] {redact(text)}\n\n")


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
