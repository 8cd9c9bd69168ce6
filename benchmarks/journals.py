"""Jobs that record a long run, and that resume it."""

import time
from pathlib import Path

from . import workload, writers
from .line import Line

SERIES = workload.names(30)


def record(line: Line, start: int) -> None:
    """Each request is a number of writes; the answer is their thread CPU seconds. None ends the run."""
    (writer,) = writers.make("ours", ("tensorboard",))
    with workload.open_storage(start) as storage:
        seconds: list[float] = []
        while (writes := line.ask(seconds)) is not None:
            seconds = []
            for _ in range(writes):
                workload.leap(storage, SERIES)
                began = time.thread_time()
                writer.write()
                seconds.append(time.thread_time() - began)
        writer.close()


def resume(line: Line, directory: Path, start: int) -> None:
    """Says how many bytes it read, imports aside, up to its first write."""
    (writer,) = writers.make("ours", ("tensorboard",), directory)
    before = bytes_read("thread-self")
    with workload.open_storage(start) as storage:
        workload.advance(storage, SERIES)
        writer.write()
        line.ask(bytes_read("thread-self") - before)
        writer.close()


def bytes_read(process: int | str) -> int:
    return int(Path(f"/proc/{process}/io").read_text().split()[1])
