"""Importing directories, once or until their jobs end, and delivering their runs."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from rich.console import Console

from ...delivery.supervisor import Supervisor
from ...delivery.sync import sync
from ...journal.folder import RunFolder
from ...journal.segment import JOB_LOG, JOB_METRICS
from ...plumbing.messages import logger
from ...plumbing.text import printable
from .importer import Importer, Request

_POLL_SECONDS = 0.5
_SETTLE_SECONDS = 3  # A job logs a little more after what shows its end.
_DRAIN_SECONDS = 30  # What is left after that goes by `sync`, which has a progress bar and no limit.


def import_directories(
    directories: Sequence[str],
    request: Request,
    follow: bool,
    console: Console,
    complain: Callable[[Exception], int],
) -> int:
    """Return the exit code: 1 if a tracker lacks something, and that of `complain` if a directory failed."""
    paths = {Path(name).expanduser().resolve(): name for name in reversed(directories)}
    waiting = [
        _DirectoryImport(name, path, request, follow, console) for path, name in reversed(paths.items())
    ]
    code = 0
    with ExitStack() as stack:
        stack.enter_context(_showing_messages(console))
        for each in waiting:
            stack.enter_context(closing(each))
        while waiting:
            for each in list(waiting):
                try:
                    if not each.step():
                        continue
                    code = max(code, 0 if each.finish() else 1)
                except (OSError, ValueError) as error:
                    code = max(code, complain(error))
                waiting.remove(each)
                each.close()
            time.sleep(_POLL_SECONDS if waiting else 0)
    return code


class _DirectoryImport:
    """One directory's importer, the uploaders of its running run, and what the user is told about them."""

    def __init__(self, name: str, path: Path, request: Request, follow: bool, console: Console) -> None:
        self._name, self._path, self._follow, self._console = name, path, follow, console
        self._importer = Importer(path, request, self._say)
        self._supervisors: list[Supervisor] = []
        self._supervised: tuple[str, int] | None = None  # The run and the segment that they follow.
        self._delivered: dict[str, int] = {}  # By run, the count of added records when it was last complete.
        self._announced: set[str] = set()
        self._has_begun = False

    def step(self) -> bool:
        """Import what is new, and return whether the import is over."""
        importer = self._importer
        if not self._path.is_dir() and (self._path.exists() or not self._follow):
            raise FileNotFoundError(
                f"{self._name} {'is not a directory' if self._path.exists() else 'does not exist'}."
            )
        importer.update(_SETTLE_SECONDS if self._follow else 0)
        if not self._follow or importer.is_over:
            return True
        if not (self._has_begun or importer.files.attempts):
            self._say(f"waiting for a job to write {JOB_LOG} or {JOB_METRICS}.")
        self._has_begun = True
        self._deliver_live()
        return False

    def finish(self) -> bool:
        """Deliver the rest and report. Return whether every tracker has everything."""
        importer = self._importer
        self._tell_of_unread_lines()
        if not (importer.runs or importer.tracked):
            raise FileNotFoundError(self._why_nothing())
        if importer.tracked:
            self._say(
                "the rest is tracked already." if importer.runs else "tracked already; nothing to import."
            )
        while not all(each.finished for each in self._supervisors) and not self._running():
            self._check_uploaders()
            time.sleep(0.05)
        self._end_uploaders()
        importer.add_trackers()
        return all([self._deliver(run) for run in importer.runs])  # noqa: C419 (each must be tried)

    def close(self) -> None:
        self._end_uploaders()
        self._importer.close()

    def _tell_of_unread_lines(self) -> None:
        files = self._importer.files
        for file in (files.log.file, files.metrics.file):
            if b"\r" in file.tail.strip() and not file.offset:
                self._say(
                    f"{file.path.name} is left out: its lines end in carriage returns, not in newlines."
                )
            elif file.tail.strip():
                self._say(f"the last line of {file.path.name} has no newline yet, and waits.")
        if count := sum(attempt.damaged_rows for attempt in files.attempts):
            lines = "line" if count == 1 else "lines"
            first = files.metrics.first_damaged or files.metrics.file.line_number + 1
            self._say(f"{count} damaged {lines} in {JOB_METRICS}, from line {first} on: not JSON of numbers.")

    def _running(self) -> list[RunFolder]:
        return [run for run in self._importer.runs if run.standing().status == "running"]

    def _deliver_live(self) -> None:
        for run in self._running()[-1:]:
            if self._supervised != (wanted := (run.id, run.standing().segment)):
                self._end_uploaders()
                self._importer.add_trackers()
                for earlier in self._importer.runs:
                    if earlier.id != run.id:
                        self._deliver(earlier)
                self._say(f"following run {run.id}. Ctrl-C leaves the job alone.")
                self._supervised = wanted
                self._supervisors = [
                    Supervisor(run, tracker, wanted[1], _DRAIN_SECONDS, False, self._aborted, self._announced)
                    for tracker in run.trackers()
                ]
        self._check_uploaders()

    def _deliver(self, run: RunFolder) -> bool:
        added = self._importer.added_to(run)
        if self._delivered.get(run.id) != added:
            standing = run.standing()
            reason = f" ({standing.reason.splitlines()[0]})" if standing.reason else ""
            news = f"{added} {'record' if added == 1 else 'records'} added" if added else "nothing new"
            self._say(f"run {run.id}, {standing.status}{reason}; {news}.")
            if not sync([run], (), False, self._console):
                return False
            self._delivered[run.id] = added
        return True

    def _check_uploaders(self) -> None:
        for supervisor in self._supervisors:
            supervisor.check()

    def _end_uploaders(self) -> None:
        while self._supervisors:
            self._supervisors.pop().end(report=False)

    def _aborted(self, how: str) -> None:
        self._say(f"{how} cannot stop a job that is only followed.")

    def _why_nothing(self) -> str:
        if self._importer.files.attempts:
            return (
                f"{self._name} has nothing to import yet: its {JOB_LOG} shows no training step or evaluation."
            )
        inner = sorted(
            {file.parent for name in (JOB_LOG, JOB_METRICS) for file in self._path.glob(f"*/{name}")}
        )
        hint = f", such as {Path(self._name, inner[0].name)}" if inner else ""
        return f"{self._name} has no {JOB_LOG} or {JOB_METRICS}. Give a job's OUTPUT_DIR{hint}."

    def _say(self, text: str) -> None:
        self._console.print(printable(f"{self._name}: {text}"))


@contextmanager
def _showing_messages(console: Console) -> Iterator[None]:
    """Print what would go into a tracked job's log, such as a tracker's address or its outage."""
    handler, level = logging.StreamHandler(console.file), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
