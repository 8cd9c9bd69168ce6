"""Finding the job among this machine's processes. That tells better than silence whether it lives."""

from contextlib import suppress
from pathlib import Path

import psutil

from ...journal import process
from ...journal.records import ProcessId


def appending_to(path: Path) -> list[ProcessId]:
    """Return the processes that append to a file, without their forks, which may outlive them.

    A job on another machine, in another container or of another user cannot be seen.
    """
    parents, name = {}, str(path.resolve())
    for each in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if any(file.path == name and file.mode.startswith("a") for file in each.open_files()):
                parents[each.pid] = each.ppid()
    return [process.identify(pid) for pid, parent in parents.items() if parent not in parents]
