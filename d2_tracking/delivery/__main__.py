"""The entry point of an uploader process. `UploaderProcess` starts it, with an `Assignment` as JSON."""

import json
import os
import signal
import sys
from pathlib import Path
from types import FrameType

from ..journal.folder import RunFolder
from .faults import log_errors
from .supervisor import OUTLIVED_SIGNALS, kill_children
from .uploader import Assignment, ExitCode, Uploader, report_problem


def main() -> None:
    assignment = Assignment(**json.loads(sys.argv[1]))
    uploader = Uploader(assignment)

    # Schedulers signal every process of a job. Training may then save a checkpoint and end the run, which
    # must still be delivered. So these signals are ignored, except for a second SIGTERM.
    def outlive(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGTERM:
            signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))

    for number in OUTLIVED_SIGNALS:
        signal.signal(number, outlive)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])

    def report(error: Exception) -> None:
        problem = f"the uploader failed: {type(error).__name__}: {error}"
        report_problem(RunFolder(Path(assignment.folder)), assignment.tracker, problem)

    outcome = ExitCode.STUCK
    try:
        with log_errors("deliver", report):
            outcome = uploader.run()
    finally:
        kill_children(os.getpid())
        os._exit(outcome)  # The SDKs' threads and exit handlers can block for minutes.


if __name__ == "__main__":
    main()
