"""Recognising the attempts that were tracked while they ran, and so need no import."""

from pathlib import Path

from ...journal.folder import RunFolder, pointers
from ...journal.place import Place
from ...journal.records import Log
from .attempts import Attempt
from .job_files import JobFiles
from .log import header_of


def tracked_run(attempt: Attempt, files: JobFiles, runs: list[RunFolder]) -> RunFolder | None:
    """Return the run that has recorded an attempt by itself."""
    segments = [(run, each) for run in runs for each in run.segments() if not each.is_imported()]
    trainings = [(run, each) for run, each in segments if each.start.role == "training"]
    if not attempt.name:  # Without a log nothing tells one training from another, and none may be doubled.
        return trainings[0][0] if trainings else None
    times = [mark[: len("MM/DD HH:MM:SS")] for mark in attempt.marks]
    for run, segment in segments:
        for record in segment.records(Log.kind):
            if isinstance(record, Log) and any(time in record.text for time in times):
                headers = filter(None, map(header_of, record.text.splitlines()))
                if any(header.mark in attempt.marks for header in headers):
                    return run
    # A job that has just started, or was killed at once, has no lines in its journal.
    began, ended = files.began(attempt), files.ended(attempt)
    for run, segment in trainings:
        is_live = segment.end() is None and attempt is files.attempts[-1]
        if segment.start.iteration == attempt.start and (is_live or began <= segment.start.time < ended + 1):
            return run
    return None


def is_tracked_elsewhere(attempt: Attempt, place: Place) -> bool:
    """Return whether an attempt was tracked into a run that cannot be seen from here.

    An evaluation joins the run of its weights, and a `journal_dir` may be on another machine.
    """
    listed = pointers(Path(place.directory))
    return attempt.mentions_tracking and (not attempt.trains or not all(path.exists() for path in listed))
