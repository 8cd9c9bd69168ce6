"""A job that times a writer's start and end. It imports nothing that a contender would have to."""

import resource
import time
from dataclasses import dataclass
from pathlib import Path

from . import workload, writers
from .line import Line


@dataclass(frozen=True)
class Usage:
    cpu: float
    wall: float
    megabytes: float


def live(line: Line, kind: str) -> None:
    import detectron2.engine  # noqa: F401

    line.ask()
    before = _usage()
    (writer,) = writers.make(kind, ("clearml",))
    with workload.open_storage() as storage:
        workload.advance(storage, series := workload.names(20))
        writer.write()
        line.ask(time.monotonic() - before.wall)
        after = _usage()  # Now that its threads have done their share too.
        line.ask((after.cpu - before.cpu, after.megabytes - before.megabytes))
        workload.advance(storage, series)
        writer.write()
        began = time.monotonic()
        writer.close()
    line.say(time.monotonic() - began)  # Ours waits for delivery when the storage is left.


def _usage() -> Usage:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return Usage(time.process_time(), time.monotonic(), pages * resource.getpagesize() / 1e6)
