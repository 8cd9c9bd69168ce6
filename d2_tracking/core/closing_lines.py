"""Logging the lines that end a training: its status, score and checkpoint, and where to see more."""

import logging
import sys

from ..analysis.result import closing_lines
from ..capture.log import NOT_RECORDED
from ..delivery.faults import log_errors
from ..journal.redaction import redact
from ..util import logger
from .tracked_run import RunState, TrackedRun


class ClosingLines:
    """Remembers the runs whose training has ended, and logs each one's result once.

    That does not happen as soon as a loop ends, since the script may go on with another epoch, or evaluate
    the trained model.
    """

    def __init__(self) -> None:
        self._due: set[TrackedRun] = set()

    def add(self, run: TrackedRun) -> None:
        """Note that a run's training has ended."""
        self._due.add(run)

    def discard(self, run: TrackedRun) -> None:
        """Note that a run trains on, so that its result is yet to come."""
        self._due.discard(run)

    def log(self) -> None:
        """Log the results that are due. A run that is still open waits for a later call."""
        closed = [run for run in self._due if run.state is RunState.CLOSED]
        for run in closed:
            self._due.remove(run)
            with log_errors("sum up the run"):
                _log_or_print(redact("\n".join(closing_lines(run.folder))))


def _log_or_print(text: str) -> None:
    """Log a text, or print it if the script has not set up detectron2's logger. No later run records it."""
    if logger.isEnabledFor(logging.INFO) or logging.getLogger("detectron2").level:
        logger.info("%s", text, extra=NOT_RECORDED)
    else:
        print(text, file=sys.stderr)
