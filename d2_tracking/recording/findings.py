"""`Finding`: what a feature has found to be wrong with a training, and the files that hold such reports."""

import time
from dataclasses import dataclass
from pathlib import Path

from ..compat import configs
from ..journal.records import HANG_REPORT, FindingKind, Text
from ..journal.redaction import redact
from ..observe.loop import Loop
from .tracked_run import TrackedRun

_NAMES = {"hang": HANG_REPORT, "slow_rank": "slowness report", "slow_data": "slowness report"}


@dataclass(frozen=True)
class Finding:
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
