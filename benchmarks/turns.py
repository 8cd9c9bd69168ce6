"""A job that makes writers, and writes when it is told to."""

import time
from dataclasses import dataclass

from . import workload, writers
from .line import Line


@dataclass(frozen=True)
class Turn:
    writes: int
    scalars: int = 20
    image: bool = False
    pause: float = 0  # Seconds before each write.


@dataclass(frozen=True)
class Write:
    iteration: int
    cpu: float  # Seconds of the calling thread.
    wall: float
    returned: float  # On the monotonic clock, which processes share.


@dataclass(frozen=True)
class Played:
    writes: list[Write]
    other_threads: float  # Their CPU seconds since the job began.


def serve(line: Line, kind: str, names: tuple[str, ...]) -> None:
    made = writers.make(kind, names)
    picture = workload.picture()
    turn = Turn(1)
    with workload.open_storage(history=100) as storage:
        while True:
            series, writes = workload.names(turn.scalars), []
            for _ in range(turn.writes):
                time.sleep(turn.pause)
                workload.advance(storage, series)
                if turn.image:
                    storage.put_image("sample", picture)
                wall, cpu = time.monotonic(), time.thread_time()
                for writer in made:
                    writer.write()
                cpu, returned = time.thread_time() - cpu, time.monotonic()
                writes.append(Write(storage.iter, cpu, returned - wall, returned))
                storage._vis_data.clear()
            turn = line.ask(Played(writes, time.process_time() - time.thread_time()))
