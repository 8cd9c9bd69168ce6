"""The loop of `d2-tracking import`: imports directories, once or until their jobs end, and delivers runs."""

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
_SETTLE_SECONDS = 3  # A follower waits this long after a job's end, since the job may log a little more.
# The wait for a followed run's uploaders. `sync` delivers the rest, with a progress bar and no time limit.
_DRAIN_SECONDS = 30


def import_directories(
    directories: Sequence[str],
    request: ImportRequest,
    follow: bool,
    console: Console,
    complain: Callable[[Exception], int],
) -> int:
    """Import directories, and deliver their runs. With `follow`, go on until all their jobs have ended.

    The directories take turns on one thread. `complain` reports a directory's error and returns an exit code.
    The result is the highest such code, or 1 if a tracker lacks something, or else 0.
    """
    names = {Path(name).expanduser().resolve(): name for name in directories}
    waiting = [_DirectoryImport(name, path, request, console).steps(follow) for path, name in names.items()]
    code = 0
    with ExitStack() as stack:
        # Print the messages that would go into a tracked job's log, such as a tracker's address or outage.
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
    """Imports one directory, delivers its runs, and tells the user about both."""

    def __init__(self, name: str, path: Path, request: ImportRequest, console: Console) -> None:
        self._name = name  # The path as the user gave it.
        self._path = path
        self._console = console
        self._importer = Importer(path, request, self._print)
        self._supervisors: list[Supervisor] = []  # One for each tracker of the run that is being followed.
        self._supervised = ("", 0)  # The id of that run, and the number of its segment.

    def steps(self, follow: bool) -> Generator[None, None, int]:
        """Import and deliver, and return the exit code. Yield whenever the job or an upload is waited for."""
        importer = self._importer
        if self._path.is_file():
            raise NotADirectoryError(f"{self._name} is not a directory.")
        with closing(importer), closing(self):
            if follow:
                while not importer.update(_SETTLE_SECONDS):
                    if not importer.job.attempts:
                        importer.job.notify(f"waiting for a job to write {JOB_LOG} or {JOB_METRICS}.")
                    self._deliver_live()
                    yield
            else:
                importer.update()
            importer.job.report_unread_lines()
            if not importer.run_of:
                raise FileNotFoundError(self._why_nothing())
            if importer.run_of.keys() - importer.writers.keys():
                if importer.runs:
                    self._print("the rest is tracked already.")
                else:
                    self._print("tracked already; nothing to import.")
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
        """Keep uploaders at work on the newest run that is still running."""
        running = [run for run in self._importer.runs if run.run_status().status == "running"]
        if running:
            self._follow(running[-1])
        for supervisor in self._supervisors:
            supervisor.check()

    def _follow(self, run: RunFolder) -> None:
        """Start uploaders for a run's latest segment unless it has them, and first deliver the other runs."""
        segment = run.run_status().segment
        if self._supervised == (run.id, segment):
            return
        self._supervised = (run.id, segment)
        self.close()
        self._deliver([each for each in self._importer.runs if each.id != run.id])
        self._print(f"following run {run.id}. Ctrl-C leaves the job alone.")
        self._supervisors = [
            Supervisor(run, tracker, segment, _DRAIN_SECONDS, False, self._aborted)
            for tracker in run.trackers()
        ]

    def _deliver(self, runs: list[RunFolder]) -> int:
        """Print each run's status and sync it. Return 1 if a tracker still lacks something, and else 0."""
        code = 0
        for run in runs:
            added = sum(each.added for each in self._importer.writers.values() if each.folder.id == run.id)
            run_status = run.run_status()
            text = f"run {run.id}, {run_status.status}"
            if run_status.reason:
                text += f" ({run_status.reason.splitlines()[0]})"
            news = f"records added: {added}" if added else "nothing new"
            self._print(f"{text}; {news}.")
            if not sync([run], (), False, self._console):
                code = 1
        return code

    def _aborted(self, how: str) -> None:
        """Answer a request to stop the job, which the user has made in a tracker."""
        self._print(f"{how} cannot stop a job that is only followed.")

    def _why_nothing(self) -> str:
        """Return the message for a directory that has given no run."""
        if not self._path.exists():
            return f"{self._name} does not exist."
        if self._importer.job.attempts:
            return (
                f"{self._name} has nothing to import yet: its {JOB_LOG} shows no training step or evaluation."
            )
        inner = sorted([*self._path.glob(f"*/{JOB_LOG}"), *self._path.glob(f"*/{JOB_METRICS}")])
        hint = f", such as {Path(self._name, inner[0].parent.name)}" if inner else ""
        return f"{self._name} has no {JOB_LOG} or {JOB_METRICS}. Give a job's OUTPUT_DIR{hint}."

    def _print(self, text: str) -> None:
        self._console.print(printable(f"{self._name}: {text}"))
