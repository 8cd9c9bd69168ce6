"""Importing directories, once or until their jobs end, and delivering their runs."""

import logging
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from rich.console import Console

from ..delivery.supervisor import Supervisor
from ..delivery.sync import sync
from ..journal.folder import RunFolder
from ..journal.segment import JOB_LOG, JOB_METRICS
from ..util import logger, printable
from .importer import Importer, ImportRequest

_POLL_SECONDS = 0.5
_SETTLE_SECONDS = 3  # A job logs a little more after what shows its end.
_DRAIN_SECONDS = 30  # What is left after that goes by `sync`, which has a progress bar and no limit.


def import_directories(
    directories: Sequence[str],
    request: ImportRequest,
    follow: bool,
    console: Console,
    complain: Callable[[Exception], int],
) -> int:
    """Return the exit code: 1 if a tracker lacks something, and that of `complain` if a directory failed."""
    names = {Path(name).expanduser().resolve(): name for name in directories}
    waiting = [_DirectoryImport(name, path, request, console).steps(follow) for path, name in names.items()]
    code = 0
    with ExitStack() as stack:
        # Print what would go into a tracked job's log, such as a tracker's address or its outage.
        handler = logging.StreamHandler(console.file)
        logger.addHandler(handler)
        stack.callback(logger.removeHandler, handler)
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.INFO)
        for steps in waiting:
            stack.callback(steps.close)
        while waiting:
            for steps in list(waiting):
                try:
                    next(steps)
                    continue
                except StopIteration as done:
                    code = max(code, done.value)
                except (OSError, ValueError) as error:
                    code = max(code, complain(error))
                waiting.remove(steps)
            if waiting:
                time.sleep(_POLL_SECONDS)
    return code


class _DirectoryImport:
    """One directory's importer, the uploaders of its running run, and what the user is told about them."""

    def __init__(self, name: str, path: Path, request: ImportRequest, console: Console) -> None:
        self._name = name
        self._path = path
        self._console = console
        self._importer = Importer(path, request, self._say)
        self._supervisors: list[Supervisor] = []
        self._supervised = ("", 0)  # The run and the segment that they follow.
        self._announced: set[str] = set()

    def steps(self, follow: bool) -> Generator[None, None, int]:
        """Import and deliver, and yield whenever that must wait for the job. Return the exit code."""
        importer = self._importer
        if self._path.is_file():
            raise NotADirectoryError(f"{self._name} is not a directory.")
        with closing(importer), closing(self):
            while not importer.update(_SETTLE_SECONDS * follow) and follow:
                if not importer.job.attempts:
                    importer.job.note(f"waiting for a job to write {JOB_LOG} or {JOB_METRICS}.")
                self._deliver_live()
                yield
            importer.job.note_unread_lines()
            if not importer.run_of:
                raise FileNotFoundError(self._why_nothing())
            if importer.run_of.keys() - importer.writers.keys():
                self._say(
                    "the rest is tracked already." if importer.runs else "tracked already; nothing to import."
                )
            deadline = time.monotonic() + _DRAIN_SECONDS
            for supervisor in self._supervisors:
                while not supervisor.finished and time.monotonic() < deadline:
                    supervisor.check()
                    yield
            self.close()
            return self._deliver(importer.runs)

    def close(self) -> None:
        """End the uploaders."""
        while self._supervisors:
            self._supervisors.pop().end(report=False)

    def _deliver_live(self) -> None:
        runs = self._importer.runs
        for run in [each for each in runs if each.run_status().status == "running"][-1:]:
            segment = run.run_status().segment
            if self._supervised != (run.id, segment):
                self._supervised = run.id, segment
                self.close()
                self._deliver([each for each in runs if each.id != run.id])
                self._say(f"following run {run.id}. Ctrl-C leaves the job alone.")
                self._supervisors = [
                    Supervisor(run, tracker, segment, _DRAIN_SECONDS, False, self._aborted, self._announced)
                    for tracker in run.trackers()
                ]
        for supervisor in self._supervisors:
            supervisor.check()

    def _deliver(self, runs: list[RunFolder]) -> int:
        """Report these runs and sync them. Return 1 if a tracker still lacks something."""
        code = 0
        for run in runs:
            added = sum(each.added for each in self._importer.writers.values() if each.folder.id == run.id)
            run_status = run.run_status()
            reason = run_status.reason and f" ({run_status.reason.splitlines()[0]})"
            news = f"records added: {added}" if added else "nothing new"
            self._say(f"run {run.id}, {run_status.status}{reason}; {news}.")
            if not sync([run], (), False, self._console):
                code = 1
        return code

    def _aborted(self, how: str) -> None:
        self._say(f"{how} cannot stop a job that is only followed.")

    def _why_nothing(self) -> str:
        if not self._path.exists():
            return f"{self._name} does not exist."
        if self._importer.job.attempts:
            return (
                f"{self._name} has nothing to import yet: its {JOB_LOG} shows no training step or evaluation."
            )
        inner = sorted([*self._path.glob(f"*/{JOB_LOG}"), *self._path.glob(f"*/{JOB_METRICS}")])
        hint = "".join(f", such as {Path(self._name, file.parent.name)}" for file in inner[:1])
        return f"{self._name} has no {JOB_LOG} or {JOB_METRICS}. Give a job's OUTPUT_DIR{hint}."

    def _say(self, text: str) -> None:
        self._console.print(printable(f"{self._name}: {text}"))
